//! Running sums and products (`kernels/scan.cuh`), in one pass over memory. The elements that are combined form a
//! *line*, and a long line is cut into tiles.

use sardonyx_compiler::{Group, VECTOR_BYTES};
use sardonyx_ir::{Dim, Scan, Value};

use super::clear::cleared_words;
use crate::codegen::{Geometry, Writer, combiner, computed_type, literal};
use crate::lower::Lowering;

/// The threads of a block, at least and where lines have several tiles.
const THREADS: usize = 256;
const TILED_THREADS: usize = 512;

/// The elements of one thread: where a line is one tile of neighbours in memory, and otherwise. It takes twice as many
/// of a narrow type that lie apart.
const ITEMS: usize = 8;
const MORE_ITEMS: usize = 16;

/// How many threads may share a line of neighbours that is one tile.
const SHARING: [usize; 5] = [1, 4, 32, 256, 1024];

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, scan: Scan) {
    let Scan { op, axis, is_backward, is_exclusive } = scan;
    let (node, sizes) = (&lowering.graph[anchor], &lowering.graph.sizes);
    let (length, inner) = (node.shape[axis], Dim::product(&node.shape[axis + 1..]));
    let (lines, bytes) = (Dim::product(&node.shape[..axis]) * inner, node.dtype.bytes(1));
    // So many neighbouring threads have neighbouring lines.
    let apart = inner.as_constant().map_or(32, |inner| (inner as usize).min(32).next_power_of_two());
    let items = if apart == 1 {
        ITEMS
    } else if bytes < 4 {
        2 * MORE_ITEMS
    } else {
        MORE_ITEMS
    };
    // A few lines of varying length are not worth a plan for each short class.
    let is_few = length.as_constant().is_none() && sizes.at_most(lines, THREADS);
    let choices = if apart == 1 { &SHARING[..] } else { &[1, 4, TILED_THREADS / apart] };
    let mut choices = choices.iter().copied().filter(|&sharing| !is_few || sharing * apart >= THREADS);
    let whole = choices.find(|&sharing| sizes.at_most(length, sharing * items));
    let sharing = whole.unwrap_or(TILED_THREADS / apart);
    let items = if whole.is_none() { items.max(MORE_ITEMS) } else { items };
    let threads = THREADS.max(sharing * apart);
    let tiles = if whole.is_some() { Dim::ONE } else { length.div_ceil(sharing * items) };
    let slots = whole.is_none().then(|| cleared_words(lowering, group, tiles * lines * bytes.div_ceil(4)));

    // Only a fixed length is asked about, so that one which varies needs no plan for each remainder.
    let widest = (VECTOR_BYTES / bytes).min(items);
    let lanes = if apart == 1 && length.mod_floor(widest) == Dim::ZERO { widest } else { 1 };
    let position = if sizes.less(node.count(), 1i64 << 31) { "u32" } else { "u64" };
    let mut writer = Writer::new(lowering, group);
    let [from, to] = [node.inputs[0], anchor].map(|value| writer.pointer(value));
    let slots = slots.map_or_else(|| "nullptr".into(), |slots| writer.memory("u64", slots));
    let [count, length, inner] = [lines, length, inner].map(|size| writer.long(size));
    let body = format!(
        "scan_tiles<{threads}, {sharing}, {apart}, {items}, {lanes}, {is_backward}, {is_exclusive}, {position}, {}>({from}, {to}, {slots}, {count}, \
         {length}, {inner}, {}, {});",
        computed_type(node.dtype),
        literal(node.dtype, op.identity()),
        combiner(op),
    );
    writer.include("scan.cuh");
    writer.launch("scan", Geometry::new(tiles * lines.div_ceil(threads / sharing), threads as u32), &body);
}
