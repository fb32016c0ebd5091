//! Changes of element type, among them those to and from the floats of 8 and 4 bits.

use sardonyx_ir::{Coding, DType, Expr, Result, Tensor};

use super::Table;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "BitCast", One(|node| Ok(node.input(0)?.bitcast(node.required_attribute("to")?)))),
    ("", "Cast", One(|node| cast(node, node.input(0)?, node.required_attribute("to")?))),
    ("", "CastLike", One(|node| cast(node, node.input(0)?, node.input(1)?.dtype()))),
];

const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const BIAS: i32 = f32::MAX_EXP - 1;

/// `x` as `to`, under the node's attributes `saturate` and `round_mode`.
pub(super) fn cast<'g>(node: &Node<'g>, x: Expr<'g>, to: DType) -> Result<Expr<'g>> {
    let (x, saturate) = (decoded(x)?, node.attribute("saturate", true)?);
    let half = 1 << (MANTISSA_BITS - 1);
    let carry = node.choice("round_mode", &[("up", 2 * half - 1), ("down", 0), ("nearest", half)])?;
    let codes = match to.coding() {
        None if to.bits() < 8 && x.dtype().is_float() => return Ok(within_range(x, to).cast(to)),
        None => return Ok(x.cast(to)),
        Some(coding) if coding.mantissa_bits == 0 => exponent_codes(x.cast(DType::F32), coding, carry, saturate),
        Some(coding) => codes(x.cast(DType::F32), coding, saturate),
    };
    Ok(codes.cast(bits_of(to)).bitcast(to))
}

/// The floats that an integer type can hold once they are cut toward 0, and 0 for the others, as `ml_dtypes` has it.
fn within_range(x: Expr, to: DType) -> Expr {
    let Some((least, most)) = to.integer_range() else { return x };
    (x.greater(least as f64 - 1.0) & x.less(most as f64 + 1.0)).select(x, 0.0)
}

fn bits_of(coded: DType) -> DType {
    if coded.bits() == 4 { DType::U4 } else { DType::U8 }
}

/// A float of 8 or 4 bits as float32, and anything else as it is.
pub(super) fn decoded(x: Expr) -> Result<Expr> {
    let Some(coding) = x.dtype().coding() else { return Ok(x) };
    let values: Vec<f32> = (0..1 << x.dtype().bits()).map(|code| coding.value(code) as f32).collect();
    let table = x.builder.constant(Tensor::new(&[values.len()], values)?);
    Ok(table.take(0, x.bitcast(bits_of(x.dtype())).cast(DType::I32)))
}

/// The uint32 codes of the nearest values, ties to even.
fn codes(x: Expr, coding: Coding, saturate: bool) -> Expr {
    let (shift, least) = (f64::from(MANTISSA_BITS), f64::from(BIAS + 1 - coding.bias));
    let magnitude = x.abs().min(2.0 * coding.value(coding.greatest));
    let exponent = (magnitude.bitcast(DType::U32) >> shift).max(least);
    // Counted in units of the last place, a normal number includes its leading one, which carries into the exponent.
    let per_unit = ((f64::from(2 * BIAS + coding.mantissa_bits as i32) - exponent) << shift).bitcast(DType::F32);
    let code =
        (magnitude * per_unit).round().cast(DType::U32) + ((exponent - least) << f64::from(coding.mantissa_bits));
    let overflow = coding.infinity.or(coding.nan).filter(|_| !saturate).unwrap_or(coding.greatest);
    let code = code.at_most(f64::from(coding.greatest)).select(code, f64::from(overflow));
    let code = (!x.is_nan()).select(code, f64::from(coding.nan.unwrap_or(coding.sign)));
    let signed = code | ((x.bitcast(DType::U32) >> 31.0) * f64::from(coding.sign));
    if coding.nan == Some(coding.sign) { code.equal(0.0).select(code, signed) } else { signed }
}

/// The uint32 codes of a type that is all exponent. Adding `carry` to the mantissa rounds it.
fn exponent_codes(x: Expr, coding: Coding, carry: u32, saturate: bool) -> Expr {
    let (magnitude, least, greatest) = (x.abs(), coding.value(0), f64::from(coding.greatest));
    let rounded = (magnitude.bitcast(DType::U32) + f64::from(carry)) >> f64::from(MANTISSA_BITS);
    let code = magnitude.greater(least).select(rounded, 0.0);
    let is_valid = if saturate { !x.is_nan() } else { magnitude.at_least(least) & code.at_most(greatest) };
    is_valid.select(code.min(greatest), greatest + 1.0)
}
