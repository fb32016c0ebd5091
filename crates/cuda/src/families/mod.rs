//! The hand-written kernels. Each family says which values it needs in memory, and then adds its launches.

mod attention;
mod product;

use sardonyx_compiler::{Group, Opaque};
use sardonyx_ir::{Graph, Op, Result, Value, bail};

use crate::lower::Lowering;
use crate::program::Target;

/// What a node needs, if no generated kernel can compute it.
pub(crate) fn opaque(graph: &Graph, value: Value, _target: Target) -> Option<Opaque> {
    let node = &graph[value];
    match node.op {
        Op::MatMul => Some(product::opaque(graph, value)),
        Op::Attention(op) => Some(attention::opaque(graph, value, op)),
        Op::Scan(_) | Op::Sort { .. } | Op::Scatter { .. } | Op::Compact { .. } => {
            Some(Opaque { reads: node.inputs.clone(), takes_epilogue: false })
        }
        _ => None,
    }
}

/// Adds the launches of a group whose anchor [`opaque`] claimed.
pub(crate) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) -> Result<()> {
    let node = &lowering.graph[anchor];
    match &node.op {
        Op::MatMul => product::lower(lowering, group, anchor),
        Op::Attention(op) => attention::lower(lowering, group, anchor, *op),
        op => bail!(Unsupported, "{}: there is no GPU kernel for {op:?}", node.origin),
    }
    Ok(())
}
