//! Non-maximum suppression.
//!
//! A box is kept if no better kept box overlaps it. Applying that rule to all boxes at once, over and over, settles at
//! least one more box each time and ends at the greedy answer, usually within a few rounds. Each round is a segment.

use sardonyx_ir::{Binary, DType, Dim, Expr, Result};

use super::Table;
use super::arguments::{at, flat, positions};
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
    let passed = passes.cast(DType::I64).sum(&[2]);
    let order = passes.select(scores, f64::NEG_INFINITY).argsort(2, true);
    let most_passed = flat(passed).reduce(Binary::Max, &[0]).max(0.0);
    let [boxes, order, passed, most_passed, limit, threshold] =
        node.settle([boxes, order, passed, most_passed, setting(2, DType::I64)?, setting(3, boxes.dtype())?])?;

    let order = order.slice(2, 0, node.dim(most_passed)?);
    let shape = [batch, classes, order.dim(2), 4.into()];
    let boxes = boxes.unsqueeze(1).broadcast_to(&[batch, classes, count, 4.into()]);
    let boxes = boxes.gather_elements(2, order.unsqueeze(3).broadcast_to(&shape));
    let candidates = positions(order, 2).less(passed);
    let mut state = [candidates, candidates, boxes, order, limit, threshold];
    loop {
        let [kept, candidates, boxes, order, limit, threshold] = state;
        let beats = positions(kept, 2).unsqueeze(2).less(positions(kept, 2).unsqueeze(3)) & kept.unsqueeze(2);
        let survives =
            candidates & !(beats & overlaps(boxes, is_centred).greater(threshold)).reduce(Binary::Max, &[3]).squeeze(3);
        let next = survives & survives.cast(DType::I64).scan(Binary::Add, 2).at_most(limit);
        let changed = flat(next ^ kept).cast(DType::I32).reduce(Binary::Max, &[0]).squeeze(0).max(0.0);
        let [changed, settled @ ..] = node.settle([changed, next, candidates, boxes, order, limit, threshold])?;
        state = settled;
        if node.int(changed)? != 1 {
            break;
        }
    }
    let (found, [order]) = find_true(node, state[0], [state[3]])?;
    let place = (at(found, 0, 0) * classes + at(found, 0, 1)) * order.dim(2) + at(found, 0, 2);
    Ok(node.builder.concat(&[found.slice(0, 0, 2), flat(order).take(0, place).unsqueeze(0)], 0).transposed())
}

/// The intersection over union of each pair of the boxes `[batch, class, box, 4]`.
fn overlaps<'g>(boxes: Expr<'g>, is_centred: bool) -> Expr<'g> {
    let [(height, shared_height), (width, shared_width)] = [0, 1].map(|axis| {
        let (a, b) = (at(boxes, 3, axis), at(boxes, 3, Dim::from(axis + 2)));
        let (low, high) = if is_centred { (a - b * 0.5, a + b * 0.5) } else { (a.min(b), a.max(b)) };
        (high - low, (high.unsqueeze(2).min(high.unsqueeze(3)) - low.unsqueeze(2).max(low.unsqueeze(3))).max(0.0))
    });
    let (area, shared) = (height * width, shared_height * shared_width);
    shared / (area.unsqueeze(2) + area.unsqueeze(3) - shared)
}
