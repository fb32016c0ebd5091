//! The schedule of a large kernel whose neighbours along some axis share most of their work: the indices and weights of
//! a resized image's channels, or the loads of overlapping windows. Each thread takes several places on that axis.

use sardonyx_ir::{Dim, Op, Value, index};

use super::block::Block;
use super::evaluate::Position;
use super::writer::indented;
use super::{Geometry, Writer};

const THREADS: usize = 256;

/// How many places a thread takes on an axis whose size varies, and at most where it shares loads or indices. It takes
/// twice as many of the last kind if their type is narrow.
const USUAL_DEPTH: usize = 3;
const LOADS_DEPTH: usize = 4;
const INDICES_DEPTH: usize = 8;

/// A bound on the loads of one place times the places that a thread takes, which keeps the source short.
const MOST_UNROLLED: usize = 160;

/// A thread that gathers stores this many bits at a time. More would spread a warp's loads over more cache lines.
const STORED_BITS: usize = 32;

/// Loads are shared if the next place needs at most this percentage anew.
const MOST_NEW: usize = 40;

/// Loads count unless the result is this many times as large as their value, which then stays in the cache.
const MOST_SPREAD: i64 = 32;

pub(super) struct Patch {
    axis: usize,
    /// The places that a thread takes on the axis, and the most neighbours that it takes at each.
    depth: usize,
    lanes: usize,
}

impl Patch {
    pub fn choose(writer: &mut Writer) -> Option<Self> {
        if has_gathers(writer) { Self::of_gathers(writer) } else { Self::of_loads(writer) }
    }

    /// The innermost axis along which several gathered indices stay the same. There is none if the last axis is one,
    /// since a thread's vector then shares its indices already.
    pub fn of_gathers(writer: &mut Writer) -> Option<Self> {
        let shape = writer.stored_shape().filter(|_| has_gathers(writer) && writer.is_bulky())?;
        let (indices, growth) = growth(writer, shape, |probe| probe.checked.len());
        let (last, outer) = growth.split_last().filter(|_| indices > 1)?;
        let is_free =
            |&&(axis, more): &&(usize, usize)| more == 0 && writer.graph.sizes.at_most(USUAL_DEPTH, shape[axis]);
        let &(axis, _) = outer.iter().rev().filter(|_| last.1 > 0).find(is_free)?;
        let lanes = STORED_BITS.div_ceil(writer.graph[writer.group.stores[0]].dtype.bits());
        let most = INDICES_DEPTH * lanes.min(2);
        Some(Self { axis, depth: depth(shape[axis], (MOST_UNROLLED / indices).clamp(USUAL_DEPTH, most)), lanes })
    }

    /// The outermost axis of a fixed size along which most loads serve the next place too.
    fn of_loads(writer: &mut Writer) -> Option<Self> {
        let (graph, members) = (writer.graph, &writer.group.members);
        let has_views = members.iter().any(|&member| matches!(graph[member].op, Op::Reindex(_)));
        let shape = writer.stored_shape().filter(|_| has_views && writer.is_bulky())?;
        let is_bulk =
            |&(value, _): &(Value, Dim)| (graph[value].count() * MOST_SPREAD - Dim::product(shape)).is_nonnegative();
        let (loads, growth) = growth(writer, shape, |probe| probe.loaded().filter(is_bulk).count());
        let (_, outer) = growth.split_last().filter(|_| (1..=MOST_UNROLLED / LOADS_DEPTH).contains(&loads))?;
        let is_shared =
            |&&(axis, more): &&(usize, usize)| more * 100 <= loads * MOST_NEW && shape[axis].as_constant().is_some();
        let (&(axis, _), lanes) = (outer.iter().find(is_shared)?, writer.lanes());
        let has_vectors = writer.is_multiple(Dim::product(&shape[axis + 1..]), lanes);
        has_vectors.then(|| Self { axis, depth: depth(shape[axis], LOADS_DEPTH), lanes })
    }

    pub fn write(self, mut writer: Writer) {
        let Self { axis, depth, mut lanes } = self;
        let shape = &writer.graph[writer.group.stores[0]].shape;
        let (size, [outer, inner]) = (shape[axis], [&shape[..axis], &shape[axis + 1..]].map(Dim::product));
        while !writer.is_multiple(inner, lanes) {
            lanes /= 2;
        }
        let (vectors, groups) = (inner.div_floor(lanes), size.div_ceil(depth));

        let mut block = Block::new(&mut writer, lanes);
        let mut results = Vec::new();
        for place in 0..depth {
            let position = |lane: usize| {
                let divide = |a, b| block.divide(a, b);
                let before = index::unflatten(Dim::index(0, outer), &shape[..axis], divide);
                let after = index::unflatten(Dim::index(2, vectors) * lanes + lane, &shape[axis + 1..], divide);
                Position::at([before, vec![Dim::index(1, size) + place], after].concat(), shape)
            };
            let positions: Vec<Position> = (0..lanes).map(position).collect();
            results.extend(block.evaluate_run(&positions));
        }
        results.iter().for_each(|(stored, start, elements)| block.store(*stored, *start, elements, &Vec::new()));
        let [images, last, per_image, per_group] =
            [outer, size - depth, groups, vectors].map(|size| block.index(size).0);
        // The last group overlaps the one before it, and stores some of the same results again.
        let body = format!(
            "release_dependents();\nconst Index t = Index(blockIdx.x) * {THREADS} + threadIdx.x, group = t / ({per_group});\n\
         const Index i0 = group / ({per_image}), i1 = op::min<Index>(group % ({per_image}) * {depth}, {last});\n\
         const Index i2 = t % ({per_group});\nif (i0 < {images}) {{\n{}}}",
            indented(&block.finish_with("wait_for_inputs();\n"))
        );
        writer.launch("patch", Geometry::new((outer * groups * vectors).div_ceil(THREADS), THREADS as u32), &body);
    }
}

fn has_gathers(writer: &Writer) -> bool {
    writer.group.members.iter().any(|&member| matches!(writer.graph[member].op, Op::Gather { .. }))
}

/// What `count` says of the work for one place of `shape`, and for each axis that is longer than 1, how much the next
/// place along it adds.
fn growth(writer: &mut Writer, shape: &[Dim], count: impl Fn(&Block) -> usize) -> (usize, Vec<(usize, usize)>) {
    let mut probe = Block::new(writer, 1);
    let at: Vec<Dim> = shape.iter().map(|&size| Dim::index(probe.fresh(), size)).collect();
    let mut added = |at: Vec<Dim>| {
        let before = count(&probe);
        probe.evaluate_run(&[Position::at(at, shape)]);
        count(&probe) - before
    };
    let first = added(at.clone());
    let next = |axis: usize| {
        let mut moved = at.clone();
        moved[axis] = moved[axis] + 1;
        (axis, added(moved))
    };
    (first, (0..shape.len()).filter(|&axis| shape[axis] != Dim::ONE).map(next).collect())
}

/// The depth, up to `most`, that cuts an axis most evenly.
fn depth(size: Dim, most: usize) -> usize {
    size.as_constant().map_or(USUAL_DEPTH, |size| (size as usize).div_ceil((size as usize).div_ceil(most)))
}
