//! The tuned kernels. Each family says which values it needs in memory, and then adds its launches.

mod attention;
mod blend;
mod cell;
mod clear;
mod compact;
mod conv;
mod decoder;
pub(crate) mod extreme;
mod product;
mod scan;
mod scatter;
mod sort;
mod suppression;

use sardonyx_compiler::{Group, Opaque};
use sardonyx_ir::{Graph, Op, Result, Value, bail};

use crate::lower::Lowering;

/// What a node needs, if no generated kernel can compute it.
pub(crate) fn opaque(graph: &Graph, value: Value) -> Option<Opaque> {
    let node = &graph[value];
    match node.op {
        Op::Conv(ref op) => Some(conv::opaque(graph, value, op)),
        Op::Standardize { .. } => Some(conv::moments::opaque(graph, value)),
        Op::Cell(_) => Some(cell::opaque(graph, value)),
        Op::Extreme(_) => Some(extreme::opaque(graph, value)),
        Op::MatMul => Some(product::opaque(graph, value)),
        Op::Attention(op) => Some(attention::opaque(graph, value, op)),
        Op::Append { .. } => Some(decoder::append::opaque(graph, value)),
        Op::Choose => Some(decoder::choice::opaque(graph, value)),
        Op::Step(_) => Some(decoder::step::opaque(graph, value)),
        Op::Projection(op) => Some(decoder::projection::opaque(graph, value, op)),
        Op::Recurrence(_) => Some(decoder::recurrence::opaque(graph, value)),
        Op::Scatter { axis, .. } => Some(scatter::opaque(graph, value, axis)),
        Op::Scan(_) | Op::Sort { .. } | Op::Compact { .. } | Op::Moments | Op::Suppress | Op::Blend(_) => {
            Some(Opaque { reads: node.inputs.clone(), ..Opaque::default() })
        }
        _ => None,
    }
}

/// Adds the launches of a group whose anchor [`opaque`] claimed.
pub(crate) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) -> Result<()> {
    let node = &lowering.graph[anchor];
    match &node.op {
        Op::Conv(op) => conv::lower(lowering, group, anchor, op),
        Op::Cell(cell) => cell::lower(lowering, group, anchor, cell)?,
        Op::Standardize { group: channels } => conv::moments::standardize(lowering, group, anchor, *channels),
        Op::Moments => conv::moments::lower(lowering, group, anchor),
        Op::Extreme(_) => extreme::lower(lowering, group, anchor),
        Op::MatMul => product::lower(lowering, group, anchor),
        Op::Attention(op) => attention::lower(lowering, group, anchor, *op),
        Op::Append { .. } => decoder::append::lower(lowering, group, anchor),
        Op::Step(op) => decoder::step::lower(lowering, group, anchor, *op),
        Op::Choose => decoder::choice::lower(lowering, group, anchor),
        Op::Projection(op) => decoder::projection::lower(lowering, group, anchor, *op),
        Op::Recurrence(op) => decoder::recurrence::lower(lowering, group, anchor, *op),
        Op::Scan(op) if node.dtype.bits() >= 8 => scan::lower(lowering, group, anchor, *op),
        Op::Sort { descending } => sort::lower(lowering, group, anchor, *descending),
        Op::Scatter { axis, combine } if node.dtype.bits() >= 8 => {
            scatter::lower(lowering, group, anchor, *axis, *combine)
        }
        Op::Blend(op) => blend::lower(lowering, group, anchor, *op),
        Op::Suppress => suppression::lower(lowering, group, anchor),
        Op::Compact { shape } => compact::lower(lowering, group, anchor, shape),
        op => bail!(Unsupported, "{}: there is no GPU kernel for {op:?}", node.origin),
    }
    Ok(())
}
