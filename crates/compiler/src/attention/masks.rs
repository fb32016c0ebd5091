//! Removes the conditions that exporters put in masks although they always hold. Left in, they would widen a padding
//! mask from one value for each key to one for each score.

use sardonyx_ir::{Binary, Builder, DType, Expr, Node, Op, Tensor};

/// A simpler form of a node with these operands, if it is such a condition or combines one.
pub(super) fn simplify<'g>(builder: &'g Builder, node: &Node, inputs: &[Expr<'g>]) -> Option<Expr<'g>> {
    let everywhere = |value: f64| builder.full(node.dtype, &node.shape, value);
    match (&node.op, inputs) {
        _ if node.dtype != DType::Bool => None,
        (Op::Constant(tensor), _) => uniform(tensor).map(everywhere),
        (Op::Binary(Binary::LessOrEqual), &[least, place]) => {
            (least.as_scalar()? <= 0.0 && place.before_views().node().op == Op::Iota).then(|| everywhere(1.0))
        }
        (Op::Binary(Binary::And), &[a, b]) => {
            [(a, b), (b, a)].into_iter().find(|pair| pair.0.as_scalar() == Some(1.0)).map(|pair| pair.1)
        }
        _ => None,
    }
}

/// The one value of a tensor whose elements are alike and at least a byte wide.
pub(super) fn uniform(tensor: &Tensor) -> Option<f64> {
    let mut elements = tensor.bytes().chunks(tensor.dtype().bytes(1));
    let first = elements.next()?;
    elements.all(|element| element == first).then(|| tensor.floats()[0])
}
