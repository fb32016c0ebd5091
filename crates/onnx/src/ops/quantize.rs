//! Linear quantization. Scales and zero points are seen through views, never copied out to the data's size.

use sardonyx_ir::{Binary, DType, Dim, Expr, Op, Result, bail, ensure};

use super::cast::{cast, decoded};
use super::elementwise::plus;
use super::shape::repeat;
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table = &[
    ("", "DequantizeLinear", One(dequantize_linear)),
    ("", "DynamicQuantizeLinear", Many(|node| Ok(quantize_dynamically(node.float_input(0)?)?.to_vec()))),
    ("", "QuantizeLinear", One(quantize_linear)),
    (MICROSOFT, "DequantizeLinear", One(dequantize_linear)),
    (MICROSOFT, "QuantizeLinear", One(quantize_linear)),
];

/// A view of one value for each `block` along `axis` that has one for each of the `size` positions.
pub(super) fn per_block(values: Expr, axis: usize, block: Dim, size: Dim) -> Expr {
    repeat(values, axis, block, axis + 1).slice(axis, 0, size)
}

/// A scale or zero point of `x`, given for the whole tensor, an axis or blocks, in a shape that broadcasts against it.
fn spread<'g>(node: &Node<'g>, name: &str, values: Expr<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let (axis, block) = (node.attribute("axis", 1)?, node.attribute("block_size", 0i64)?);
    ensure!(block >= 0, Model, "block_size is {block}, but can't be negative");
    if values.count() == Dim::ONE && block == 0 {
        return node.single(values);
    }
    let axis = node.axis(axis, x.rank())?;
    if block == 0 {
        return node.along(name, values, x, axis);
    }
    let (mut shape, size) = (x.shape(), x.dim(axis));
    let block = node.sizes.max(node.sizes.min(block, size), 1);
    shape[axis] = size.div_ceil(block);
    Ok(per_block(node.shaped(name, values, &shape)?, axis, block, size))
}

fn parameters<'g>(node: &Node<'g>) -> Result<(Expr<'g>, Option<Expr<'g>>)> {
    let [x, scale] = node.inputs()?;
    let zero = node.optional(2).map(|zero| spread(node, "the zero point", zero, x)).transpose()?;
    Ok((spread(node, "the scale", decoded(scale)?, x)?, zero))
}

/// The float `quotient` rounded to even, shifted by `zero` and saturated to the integer type `to`. NaN gives the least
/// value, as in ONNX Runtime.
pub(super) fn round_to<'g>(quotient: Expr<'g>, zero: Option<Expr<'g>>, to: DType) -> Result<Expr<'g>> {
    let Some((least, most)) = to.integer_range().filter(|_| to.is_integer() && to.bits() <= 16) else {
        bail!(Model, "{to} is not a quantized type")
    };
    let shifted = zero.map_or(quotient.round(), |zero| quotient.round() + zero.cast(quotient.dtype()));
    Ok(shifted.at_least(least as f64).select(shifted, least as f64).min(most as f64).cast(to))
}

/// The bytes that `x` was dequantized from, if that was with this one scale and zero point. Quantizers put such pairs
/// around every reshape and transpose.
fn dequantized_from<'g>(x: Expr<'g>, scale: Expr<'g>, zero: Expr<'g>) -> Option<Expr<'g>> {
    let is_moderate = scale.as_scalar().is_some_and(|scale| (1e-30..1e30).contains(&scale));
    let source = x.before_views();
    let steps = std::iter::successors(Some(source), |step| step.operands().first().copied());
    let bytes =
        steps.take(4).find(|step| step.dtype() == zero.dtype() && matches!(zero.dtype(), DType::U8 | DType::I8))?;
    let is_scalar = scale.rank() == 0 && zero.rank() == 0;
    (is_moderate && is_scalar && dequantize(bytes, scale, Some(zero)).value == source.value).then(|| bytes.viewed_as(x))
}

fn quantize_linear<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, (scale, zero)) = (node.input(0)?, parameters(node)?);
    let to = node.type_attribute("output_dtype")?.or(zero.map(Expr::dtype)).unwrap_or(DType::U8);
    ensure!(zero.is_none_or(|zero| zero.dtype() == to), Model, "the zero point's type differs from output_dtype, {to}");
    let precision = node.type_attribute("precision")?.unwrap_or(DType::F32);
    ensure!(precision.is_float(), Model, "the precision is {precision}, but must be a float type");
    if let Some(bytes) = zero.and_then(|zero| dequantized_from(x, scale, zero)).filter(|_| precision == DType::F32) {
        node.ignore(&["saturate"]);
        return Ok(bytes);
    }
    let quotient = (x.cast(precision).widen() / scale.cast(precision).widen()).cast(precision);
    if to.is_coded() {
        return cast(node, plus(quotient.widen(), zero.map(decoded).transpose()?), to);
    }
    node.ignore(&["saturate"]);
    round_to(quotient.widen(), zero, to)
}

/// The float32 `y` quantized with the scale in the input with this number and the optional zero point after it.
pub(super) fn requantize<'g>(node: &Node<'g>, y: Expr<'g>, input: usize, to: DType) -> Result<Expr<'g>> {
    let zero = node.optional(input + 1).map(|zero| node.single(zero)).transpose()?;
    round_to(y / node.single(node.input(input)?)?.widen(), zero, to)
}

/// `(x - zero) * scale` in float32.
pub(super) fn dequantize<'g>(x: Expr<'g>, scale: Expr<'g>, zero: Option<Expr<'g>>) -> Expr<'g> {
    let exact = if x.dtype().bits() <= 16 { DType::F32 } else { x.dtype() };
    zero.map_or(x, |zero| x.cast(exact) - zero.cast(exact)).cast(DType::F32) * scale.cast(DType::F32)
}

fn dequantize_linear<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, (scale, zero)) = (node.input(0)?, parameters(node)?);
    ensure!(zero.is_none_or(|zero| zero.dtype() == x.dtype()), Model, "the zero point must be {}, as x is", x.dtype());
    let to = node.type_attribute("output_dtype")?.unwrap_or(scale.dtype());
    Ok(dequantize(decoded(x)?, scale, zero.map(decoded).transpose()?).cast(to))
}

/// `x` as uint8 over its own range, with the scale and the zero point. A tensor of zeros gets the scale 1.
pub(super) fn quantize_dynamically(x: Expr) -> Result<[Expr; 3]> {
    let (x, builder) = (x.cast(DType::F32), x.builder);
    let extreme = |op: Binary| builder.add(Op::Extreme(op), &[x], DType::F32, &[]);
    let least = (!is_rectified(x)).then(|| extreme(Binary::Min));
    let step = least.map_or(extreme(Binary::Max), |least| extreme(Binary::Max) - least) / 255.0;
    let scale = (!step.equal(0.0)).select(step, 1.0);
    let zero = least.map(|least| round_to(-least / scale, None, DType::U8)).transpose()?;
    Ok([round_to(x / scale, zero, DType::U8)?, scale, zero.unwrap_or(builder.scalar(DType::U8, 0.0))])
}

/// Whether `x` comes from a ReLU, bounded or not, and so has the zero point 0.
fn is_rectified(x: Expr) -> bool {
    let is_bounded = |x: Expr, op| x.node().op == Op::Binary(op) && x.operand(1).as_scalar() >= Some(0.0);
    is_bounded(if is_bounded(x, Binary::Min) { x.operand(0) } else { x }, Binary::Max)
}
