//! Scatters (`kernels/scatter.cuh`): short lines of the data in shared memory, tallies where the updates are
//! many (`kernels/scatter_tally.cuh`), or else a copy of the data and one of three ways to settle indices that collide.

use sardonyx_compiler::{Group, Opaque, Strided, VECTOR_BYTES};
use sardonyx_ir::{Binary, DType, Dim, Graph, Value, index};

use super::clear::cleared_words;
use super::sort::Sort;
use crate::codegen::{Geometry, Writer, combiner, computed_type, stored_type};
use crate::lower::Lowering;

const THREADS: u32 = 256;
/// Up to this many indices along the axis are compared with each other.
const MOST_SEARCHED: i64 = 32;
/// The most updates of one element that a thread combines one by one.
const CHUNK: usize = 256;
/// A warp takes a line alone if it has at most this many bytes and updates. A block has so many warps.
const WARP_BYTES: usize = 8 * 1024;
const WARP_UPDATES: i64 = 2048;
const WARPS: usize = 4;
/// Tallies are kept for at most so many elements for each update, in so many words, and for lines of fewer updates.
const MOST_PER_UPDATE: usize = 2;
const MOST_TALLY_WORDS: i64 = 1 << 25;
const MOST_TALLIED: i64 = 1 << 23;
/// Where whole rows move, only one index for each is sorted. That takes as long as so many tallies do, for each index
/// and in all.
const PER_ROW: usize = 4;
const SPARE_TALLIES: usize = 1 << 19;
/// A thread counts so many updates, and settles so many words or one tally.
const TALLY_TURNS: usize = 4;

/// The kernels' tally for this way to combine elements, and its number of words.
fn tally(dtype: DType, combine: Option<Binary>) -> Option<(&'static str, usize)> {
    Some(match combine {
        Some(Binary::Add) if dtype.is_integer() => ("IntegerSum{}", 1),
        _ if dtype.bits() > 32 => return None,
        Some(Binary::Add) => ("FloatSum{}", 16),
        Some(Binary::Max) => ("greatest_update()", 1),
        Some(Binary::Min) => ("least_update()", 1),
        None => ("last_update()", 1),
        Some(_) => return None,
    })
}

/// The indices without their broadcast over the axes after `axis`, if they have one and are dense otherwise.
fn row_indices(graph: &Graph, indices: Value, axis: usize) -> Option<Strided> {
    let (view, shape) = (Strided::of(graph, indices), &graph[indices].shape);
    let dense = index::strides(&shape[..=axis]).into_iter().chain(std::iter::repeat(Dim::ZERO));
    let agree = |((dense, &stride), &size): ((Dim, &Dim), &Dim)| size == Dim::ONE || stride == dense;
    dense.zip(&view.strides).zip(shape).all(agree).then_some(view)
}

pub(super) fn opaque(graph: &Graph, value: Value, axis: usize) -> Opaque {
    let mut reads = graph[value].inputs.clone();
    reads[1] = row_indices(graph, reads[1], axis).map_or(reads[1], |view| view.base);
    Opaque { reads, takes_epilogue: false, ..Opaque::default() }
}

struct Scatter<'a> {
    group: &'a Group,
    anchor: Value,
    axis: usize,
    indices: Strided,
    /// As the fields of the kernels' `Scatter`.
    outer: Dim,
    size: Dim,
    count: Dim,
    inner: Dim,
    varying: Dim,
    /// The elements of a `Strip`, in which `inner` is counted.
    lanes: usize,
    /// Of a position.
    bits: usize,
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, axis: usize, combine: Option<Binary>) {
    let (graph, node) = (lowering.graph, &lowering.graph[anchor]);
    let [data, indices, updates] = [0, 1, 2].map(|input| node.inputs[input]);
    let [outer, inner] = [&node.shape[..axis], &node.shape[axis + 1..]].map(Dim::product);
    let (size, count) = (node.shape[axis], graph[updates].shape[axis]);
    let (indices, varying) = row_indices(graph, indices, axis)
        .map_or_else(|| (Strided::dense(graph, indices), inner), |rows| (rows, Dim::ONE));
    let is_narrow = [anchor, updates].iter().all(|&value| graph.sizes.less(graph[value].count(), 1i64 << 31));
    if ![indices.base, graph.storage(updates)].contains(&graph.storage(data)) {
        lowering.allow_in_place(anchor, data);
    }
    let bits = if is_narrow { 32 } else { 64 };
    let widest = VECTOR_BYTES / node.dtype.widened().bytes(1);
    let lanes = if varying == Dim::ONE && inner.mod_floor(widest) == Dim::ZERO { widest } else { 1 };
    let scatter = Scatter {
        group,
        anchor,
        axis,
        indices,
        outer,
        size,
        count,
        inner: inner.div_floor(lanes),
        varying,
        lanes,
        bits,
    };
    let is_searched = count.as_constant().is_some_and(|count| count <= MOST_SEARCHED);
    let room = WARP_BYTES / node.dtype.widened().bytes(1).max(4);
    if !is_searched && inner == Dim::ONE && graph.sizes.at_most(size, room) && graph.sizes.at_most(count, WARP_UPDATES)
    {
        return scatter.by_warp(lowering, size.as_constant().unwrap_or(room as i64), combine);
    }
    let suits = |&(_, words): &(&str, usize)| {
        !is_searched
            && match varying == inner {
                true => graph.sizes.at_most(size, count * MOST_PER_UPDATE),
                false => combine.is_some() && graph.sizes.at_most(node.count(), count * PER_ROW + SPARE_TALLIES),
            }
            && graph.sizes.at_most(node.count() * words, MOST_TALLY_WORDS)
            && graph.sizes.less(count, MOST_TALLIED)
    };
    if let Some((tally, words)) = tally(node.dtype, combine).filter(suits) {
        return Scatter { inner, lanes: 1, ..scatter }.by_tally(lowering, tally, words);
    }
    scatter.copy(lowering);
    match combine {
        _ if is_searched => scatter.by_search(lowering, combine),
        None => scatter.by_claim(lowering),
        Some(op) => scatter.by_sort(lowering, op),
    }
}

impl Scatter<'_> {
    fn copy(&self, lowering: &mut Lowering) {
        let node = &lowering.graph[self.anchor];
        let pointers = [node.inputs[0], self.anchor].map(|value| lowering.pointer(value));
        // Enough blocks to fill the GPU, and few enough that an update in place costs next to nothing.
        let most = Dim::from(lowering.target.multiprocessors as usize * 8);
        let blocks = lowering.graph.sizes.min(node.bytes().div_ceil(THREADS as usize * 16), most);
        let mut writer = Writer::new(lowering, self.group);
        let ([from, to], bytes) = (pointers.map(|pointer| writer.memory("u8", pointer)), writer.long(node.bytes()));
        writer.include("scatter.cuh");
        writer.launch("copy", Geometry::new(blocks, THREADS), &format!("copy_unless_in_place({from}, {to}, {bytes});"));
    }

    fn by_warp(&self, lowering: &mut Lowering, room: i64, combine: Option<Binary>) {
        let mut writer = Writer::new(lowering, self.group);
        let node = &writer.graph[self.anchor];
        let [from, to, updates] = [node.inputs[0], self.anchor, node.inputs[2]].map(|value| writer.pointer(value));
        let (object, computed, combine) =
            (self.object(&mut writer), computed_type(node.dtype), combiner_or_last(combine));
        let body = format!("{object}.by_warp<{WARPS}, {room}, {computed}>({from}, {to}, {updates}, {combine});");
        writer.launch("scatter_lines", Geometry::new(self.outer.div_ceil(WARPS), 32 * WARPS as u32), &body);
    }

    fn by_tally(&self, lowering: &mut Lowering, tally: &str, words: usize) {
        let node = &lowering.graph[self.anchor];
        let (tallies, computed) =
            (cleared_words(lowering, self.group, node.count() * words), computed_type(node.dtype));
        let mut launch = |name: &str, count: Dim, turns: usize, arguments: &dyn Fn(&mut Writer) -> Vec<String>| {
            let mut writer = Writer::new(lowering, self.group);
            let (tallies, arguments) = (writer.memory("u64", tallies), arguments(&mut writer).join(", "));
            writer.include("scatter_tally.cuh");
            let body = format!("{name}<{turns}, {computed}>({arguments}, {tallies}, {tally});");
            let blocks = count.div_ceil(THREADS as usize * turns);
            writer.launch(&format!("scatter_{name}"), Geometry::new(blocks, THREADS), &body);
        };
        launch("count_updates", self.outer * self.count * self.inner, TALLY_TURNS, &|writer| {
            vec![self.object(writer), writer.pointer(node.inputs[2])]
        });
        launch("settle_tallies", node.count(), TALLY_TURNS.div_ceil(words), &|writer| {
            vec![writer.pointer(node.inputs[0]), writer.pointer(self.anchor), writer.long(node.count())]
        });
    }

    fn by_search(&self, lowering: &mut Lowering, combine: Option<Binary>) {
        let combine = combiner_or_last(combine);
        self.launch(lowering, "scatter", self.count * self.inner, |writer| {
            let ([data, updates], computed) = (self.tensors(writer), self.computed(writer));
            format!("by_search<{computed}>({data}, {updates}, for_strips({combine}))")
        });
    }

    fn by_claim(&self, lowering: &mut Lowering) {
        let last = lowering.scratch(self.outer * self.varying * self.size * (self.bits / 8));
        let last = |writer: &mut Writer| writer.memory(&format!("u{}", self.bits), last);
        for pass in ["clear_claims", "claim"] {
            let (name, threads) = (format!("scatter_{pass}"), self.count * self.varying);
            self.launch(lowering, &name, threads, |writer| format!("{pass}({})", last(writer)));
        }
        self.launch(lowering, "scatter_by_claim", self.count * self.inner, |writer| {
            let [data, updates] = self.tensors(writer);
            format!("by_claim({data}, {updates}, {})", last(writer))
        });
    }

    fn by_sort(&self, lowering: &mut Lowering, op: Binary) {
        let sort = Sort { group: self.group, rows: self.outer * self.varying, columns: self.count, bits: self.bits };
        let (entry, sorted, combine) = (sort.entry(), sort.entries(lowering), combiner(op));
        sort.lower(lowering, (&entry, sorted), |writer| {
            format!("[&](i64 row, i64 column) {{ return {}.target(row, column); }}", self.object(writer))
        });

        let (chunks, dtype) = (self.count.div_ceil(CHUNK), lowering.graph[self.anchor].dtype);
        let heads = lowering.scratch(self.outer * chunks * self.inner * dtype.widened().bytes(self.lanes));
        let rest = |writer: &mut Writer| {
            let (heads, updates) = (writer.memory(&self.computed(writer), heads), self.updates(writer));
            format!("{heads}, {updates}, {}, for_strips({combine})", writer.memory(&entry, sorted))
        };
        self.launch(lowering, "scatter_heads", chunks * self.inner, |w| format!("combine_heads<{CHUNK}>({})", rest(w)));
        self.launch(lowering, "scatter_by_sort", self.count * self.inner, |writer| {
            format!("by_sort<{CHUNK}>({}, {})", self.strips(writer, self.anchor), rest(writer))
        });
    }

    /// A kernel that makes `call` on the scatter, with `threads` for each outer position.
    fn launch(&self, lowering: &mut Lowering, name: &str, threads: Dim, call: impl FnOnce(&mut Writer) -> String) {
        let mut writer = Writer::new(lowering, self.group);
        let body = format!("{}.{};", self.object(&mut writer), call(&mut writer));
        writer.launch(name, Geometry::new((self.outer * threads).div_ceil(THREADS as usize), THREADS), &body);
    }

    /// An expression for the kernels' `Scatter`.
    fn object(&self, writer: &mut Writer) -> String {
        let (graph, axis, bits) = (writer.graph, self.axis, self.bits);
        let sizes = [self.outer, self.size, self.count, self.inner, self.varying];
        let sizes = sizes.map(|size| format!("u{bits}({})", writer.long(size))).join(", ");
        let fault = writer.fault(format!("{}: an index is out of range for axis {axis}", graph[self.anchor].origin));
        let (given, indices) = (computed_type(graph[self.indices.base].dtype), writer.operand(&self.indices));
        writer.include("scatter.cuh");
        format!("Scatter<u{bits}, {given}>{{{indices}, {sizes}, {fault}}}")
    }

    fn strips(&self, writer: &mut Writer, value: Value) -> String {
        let pointer = writer.lowering.pointer(value);
        writer.memory(&format!("Strip<{}, {}>", stored_type(writer.graph[value].dtype), self.lanes), pointer)
    }

    fn updates(&self, writer: &mut Writer) -> String {
        self.strips(writer, writer.graph[self.anchor].inputs[2])
    }

    fn tensors(&self, writer: &mut Writer) -> [String; 2] {
        [self.strips(writer, self.anchor), self.updates(writer)]
    }

    fn computed(&self, writer: &Writer) -> String {
        format!("Strip<{}, {}>", computed_type(writer.graph[self.anchor].dtype), self.lanes)
    }
}

fn combiner_or_last(combine: Option<Binary>) -> String {
    combine.map_or_else(|| "[](auto, auto b) { return b; }".into(), combiner)
}
