//! Operators that make a tensor from a few numbers.

use sardonyx_ir::{DType, Dim, Expr, Op, Result, Tensor, ensure};

use super::Table;
use super::axes::{at, on_axis, positions};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "ConstantOfShape", One(constant_of_shape)),
    ("", "EyeLike", One(eye_like)),
    ("", "OneHot", One(one_hot)),
    ("", "Range", One(range)),
];

fn constant_of_shape<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let value = node.single(node.builder.constant(node.attribute("value", Tensor::scalar(0f32))?))?;
    Ok(value.broadcast_to(&node.counts(node.input(0)?)?))
}

fn eye_like<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    node.sizes_of::<2>("the input", x)?;
    let diagonal = Dim::from(node.attribute("k", 0i64)?);
    Ok((positions(x, 1) - positions(x, 0)).equal(diagonal).cast(node.attribute("dtype", x.dtype())?))
}

fn one_hot<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [indices, depth, values] = node.inputs()?;
    let (rank, values) = (indices.rank() + 1, node.shaped("values", values, &[2.into()])?);
    let axis = node.axis(node.attribute("axis", -1)?, rank)?;
    let depth = node.counts(node.single(depth)?.cast(DType::I64))?[0];
    let mut indices = indices.cast(DType::I64).unsqueeze(axis);
    if node.opset >= 11 {
        indices = indices.less(0.0).select(indices + depth, indices);
    }
    Ok(indices.equal(on_axis(node.builder.iota(depth), axis, rank)).select(at(values, 0, 1), at(values, 0, 0)))
}

fn range<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    node.ignore(&["stash_type"]);
    let [start, limit, delta] = node.inputs()?;
    let [start, limit, delta] = [node.single(start)?, node.single(limit)?, node.single(delta)?];
    let count = if let [Some(start), Some(limit), Some(delta)] =
        [whole(node, start)?, whole(node, limit)?, whole(node, delta)?]
    {
        let step = node.sizes.fix(delta);
        ensure!(step != 0, Input, "delta is 0");
        let distance = i128::from(node.sizes.hint(limit)) - i128::from(node.sizes.hint(start));
        ensure!(distance.abs().max(i128::from(step).abs()) < 1 << 62, Input, "the range spans more than 2^62");
        node.sizes.max((limit - start) * step.signum(), 0).div_ceil(step.abs())
    } else {
        let count = ((limit.widen() - start.widen()) / delta.widen()).ceil();
        // A delta of 0 gives no count, and is told from an empty range by -1.
        let count = node.dim((!delta.equal(0.0)).select(count.max(0.0), -1.0).cast(DType::I64))?;
        ensure!(node.sizes.at_most(0, count), Input, "delta is 0");
        count
    };
    Ok((node.builder.iota(count).cast(start.dtype().widened()) * delta.widen() + start.widen()).cast(start.dtype()))
}

/// A number as a size, if it is an integer, a whole constant, or an integer that was cast to a type that holds it.
fn whole<'g>(node: &Node<'g>, x: Expr<'g>) -> Result<Option<Dim>> {
    const EXACT: i64 = 1 << 24;
    if !x.dtype().is_float() {
        return node.dim(x).map(Some);
    }
    if let Some(value) = x.as_scalar() {
        return Ok((value.fract() == 0.0 && value.abs() <= EXACT as f64).then(|| (value as i64).into()));
    }
    let source = (x.node().op == Op::Cast && x.dtype().bits() >= 32).then(|| x.operand(0).as_dims()).flatten();
    Ok(source.map(|values| values[0]).filter(|&value| node.sizes.at_most(0, value) && node.sizes.at_most(value, EXACT)))
}
