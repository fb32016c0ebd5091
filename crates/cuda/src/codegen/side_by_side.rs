//! Puts neighbouring kernels that don't depend on each other into one launch, each with a range of its blocks.

use std::fmt::Write;

use sardonyx_ir::Dim;

use super::writer::{Definition, Geometry, Parameter, indented};
use crate::lower::Lowering;
use crate::program::{Argument, BufferId};

/// Bounds on one launch, which keep its source short and its parameters within CUDA's limit.
const MOST_PARTS: usize = 4;
const MOST_PARAMETERS: usize = 96;

/// The parts of the launch with this number.
#[derive(Default)]
pub(crate) struct Shared {
    launch: usize,
    parts: Vec<Definition>,
}

/// Merges the last launch, whose kernel is `part`, into the one before it if that is possible.
pub(super) fn share(lowering: &mut Lowering, part: Definition) {
    let (Shared { launch, mut parts }, last) =
        (std::mem::take(&mut lowering.shared), lowering.program.launches.len() - 1);
    let has_room = parts.iter().chain([&part]).map(|part| part.parameters.len()).sum::<usize>() <= MOST_PARAMETERS;
    let is_apart = |earlier: &Definition| are_apart(lowering, earlier, &part);
    if launch + 1 != last || !(1..MOST_PARTS).contains(&parts.len()) || !has_room || !parts.iter().all(is_apart) {
        lowering.shared = Shared { launch: last, parts: vec![part] };
        return;
    }
    parts.push(part);
    lowering.merge_launches(joined(&parts).kernel());
    lowering.shared = Shared { launch, parts };
}

/// The buffers that a kernel names, and whether it may write to each.
fn buffers(kernel: &Definition) -> impl Iterator<Item = (BufferId, bool)> {
    kernel.parameters.iter().filter_map(|Parameter { kind, argument, .. }| match argument {
        Argument::Pointer(pointer) => Some((pointer.buffer, !kind.starts_with("const "))),
        _ => None,
    })
}

fn are_apart(lowering: &Lowering, a: &Definition, b: &Definition) -> bool {
    let written: Vec<_> = buffers(a).chain(buffers(b)).filter(|buffer| buffer.1).map(|buffer| buffer.0).collect();
    let is_changed = |id: BufferId| written.iter().any(|&stored| stored == id || lowering.may_overwrite(stored, id));
    a.geometry.threads == b.geometry.threads
        && !buffers(a).any(|(id, _)| buffers(b).any(|other| other.0 == id) && is_changed(id))
}

/// Each part becomes a function, whose first parameters hide CUDA's variables of the same names.
fn joined(parts: &[Definition]) -> Definition {
    let mut whole = Definition::new(Geometry::new(Dim::ZERO, parts[0].geometry.threads));
    let mut start = String::from("0");
    for (number, part) in parts.iter().enumerate() {
        part.words.iter().for_each(|word| whole.add_word(word));
        part.includes.iter().for_each(|header| whole.include(header));
        let _ = write!(
            whole.helpers,
            "namespace part{number} {{\n{}INLINE void run(dim3 blockIdx, dim3 gridDim, {}) {{\n{}}}\n}}\n\n",
            part.helpers,
            part.signature(),
            indented(&part.body)
        );
        whole.geometry.grid[0] = whole.geometry.grid[0] + part.geometry.grid[0];
        let end = whole.int(whole.geometry.grid[0]);
        let pass = |Parameter { kind, argument, .. }: &Parameter| {
            let scope = if kind.ends_with("Index") { format!("part{number}::") } else { String::new() };
            whole.parameter(&(scope + kind), argument.clone())
        };
        let arguments = part.parameters.iter().map(pass).collect::<Vec<_>>().join(", ");
        let _ = writeln!(
            whole.body,
            "if (blockIdx.x < {end}) return part{number}::run(blockIdx.x - {start}, {end} - {start}, {arguments});"
        );
        start = end;
    }
    whole
}
