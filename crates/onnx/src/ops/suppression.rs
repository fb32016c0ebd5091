//! Non-maximum suppression: a box is kept if no better kept box overlaps it.

use sardonyx_ir::{DType, Expr, Op, Result};

use super::Table;
use super::axes::{at, flat};
use super::select::find_true;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[("", "NonMaxSuppression", One(suppress))];

fn suppress<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (scores, is_centred) = (node.float_input(1)?, node.attribute("center_point_box", false)?);
    let [batch, classes, count] = node.sizes_of("scores", scores)?;
    let boxes = node.shaped("boxes", node.float_input(0)?, &[batch, count, 4.into()])?.widen();
    let setting = |input: usize, dtype: DType| {
        node.optional(input).map_or(Ok(node.builder.scalar(dtype, 0.0)), |value| Ok(node.single(value)?.cast(dtype)))
    };
    let passes =
        if node.optional(4).is_some() { scores.greater(setting(4, scores.dtype())?) } else { !scores.is_nan() };
    // NaN sorts last.
    let order = passes.select(-scores, f64::NAN).argsort(2, false);
    let (a, b) = (boxes.slice(2, 0, 2), boxes.slice(2, 2, 2));
    let corners = if is_centred { [a - b * 0.5, a + b * 0.5] } else { [a.min(b), a.max(b)] };
    let inputs = [node.builder.concat(&corners, 2), order, passes, setting(2, DType::I64)?, setting(3, boxes.dtype())?];
    let kept = node.builder.add(Op::Suppress, &inputs, DType::I64, &scores.shape());
    let (found, [kept]) = find_true(node, kept.at_least(0.0), [kept])?;
    let place = (at(found, 0, 0) * classes + at(found, 0, 1)) * count + at(found, 0, 2);
    Ok(node.builder.concat(&[found.slice(0, 0, 2), flat(kept).take(0, place).unsqueeze(0)], 0).transposed())
}
