//! Scratch memory that starts as zeros, for families whose blocks meet in it.

use sardonyx_compiler::Group;
use sardonyx_ir::Dim;

use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;
use crate::program::Pointer;

const THREADS: u32 = 256;
const WORDS_PER_THREAD: usize = 4;

/// So many words of 8 bytes, and a launch that clears them.
pub(super) fn cleared_words(lowering: &mut Lowering, group: &Group, count: Dim) -> Pointer {
    let words = lowering.scratch(count * 8);
    let mut writer = Writer::new(lowering, group);
    let body = format!("clear_words<{WORDS_PER_THREAD}>({}, {});", writer.memory("u64", words), writer.long(count));
    writer.include("clear.cuh");
    writer.launch("clear", Geometry::new(count.div_ceil(THREADS as usize * WORDS_PER_THREAD), THREADS), &body);
    words
}
