//! A tensor's least or greatest element (`kernels/extreme.cuh`), found by the kernel that stores the tensor if that is
//! generated code, and else by one of its own.

use std::collections::BTreeMap;

use sardonyx_compiler::{Group, Opaque, VECTOR_BYTES};
use sardonyx_ir::{Graph, Op, Value, index};

use super::clear::cleared_words;
use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;
use crate::program::Pointer;

const THREADS: usize = 256;
const RUNS: usize = 4;

/// For each stored value that has extremes, those that no kernel has been given yet.
pub(crate) type Sought = BTreeMap<Value, Vec<Value>>;

/// The earliest value with the same elements as the operand of `extreme`, in any order.
fn source(graph: &Graph, extreme: Value) -> Value {
    let mut value = graph.storage(graph[extreme].inputs[0]);
    while let Op::Reindex(map) = &graph[value].op
        && index::is_transpose(map, &graph[graph[value].inputs[0]].shape, &graph[value].shape)
    {
        value = graph.storage(graph[value].inputs[0]);
    }
    value
}

pub(super) fn opaque(graph: &Graph, value: Value) -> Opaque {
    Opaque { reads: vec![source(graph, value)], ..Opaque::default() }
}

/// Gives all extremes one buffer, and adds the launch that clears it.
pub(crate) fn prepare(lowering: &mut Lowering, groups: &[Group]) {
    let graph = lowering.graph;
    let is_extreme = |group: &&Group| group.anchor.is_some_and(|anchor| matches!(graph[anchor].op, Op::Extreme(_)));
    let groups: Vec<&Group> = groups.iter().filter(is_extreme).collect();
    let Some(first) = groups.first() else { return };
    let results = cleared_words(lowering, first, (groups.len() * VECTOR_BYTES / size_of::<u64>()).into());
    for (number, extreme) in groups.iter().filter_map(|group| group.anchor).enumerate() {
        lowering.place(extreme, Pointer { offset: (number * VECTOR_BYTES).into(), ..results });
        lowering.sought.entry(source(graph, extreme)).or_default().push(extreme);
    }
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) {
    let mut writer = Writer::new(lowering, group);
    let source = source(writer.graph, anchor);
    let (extremes, count) = (writer.extremes(source), writer.graph[source].count());
    if !extremes.is_empty() {
        let (x, length) = (writer.pointer(source), writer.long(count));
        let body = format!("find_extremes<{RUNS}>({x}, {length}, {});", extremes.join(", "));
        writer.launch("extremes", Geometry::new(count.div_ceil(THREADS * RUNS * 4), THREADS as u32), &body);
    }
}
