//! Arithmetic, comparisons, logic and the functions of one number.

use sardonyx_ir::{Binary, DType, Expr, Result, Unary};

use super::cast::decoded;
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "Abs", One(|node| unary(node, Unary::Abs))),
    ("", "Acos", One(|node| unary(node, Unary::Acos))),
    ("", "Acosh", One(|node| unary(node, Unary::Acosh))),
    ("", "Add", One(|node| binary(node, Binary::Add))),
    ("", "And", One(|node| binary(node, Binary::And))),
    ("", "Asin", One(|node| unary(node, Unary::Asin))),
    ("", "Asinh", One(|node| unary(node, Unary::Asinh))),
    ("", "Atan", One(|node| unary(node, Unary::Atan))),
    ("", "Atanh", One(|node| unary(node, Unary::Atanh))),
    ("", "BitShift", One(bit_shift)),
    ("", "BitwiseAnd", One(|node| binary(node, Binary::And))),
    ("", "BitwiseNot", One(|node| unary(node, Unary::Not))),
    ("", "BitwiseOr", One(|node| binary(node, Binary::Or))),
    ("", "BitwiseXor", One(|node| binary(node, Binary::Xor))),
    ("", "Ceil", One(|node| unary(node, Unary::Ceil))),
    ("", "Cos", One(|node| unary(node, Unary::Cos))),
    ("", "Cosh", One(|node| unary(node, Unary::Cosh))),
    ("", "Div", One(|node| binary(node, Binary::Div))),
    ("", "Equal", One(|node| binary(node, Binary::Equal))),
    ("", "Erf", One(erf)),
    ("", "Exp", One(|node| unary(node, Unary::Exp))),
    ("", "Floor", One(|node| unary(node, Unary::Floor))),
    ("", "Greater", One(|node| node.inputs().map(|[a, b]| a.greater(b)))),
    ("", "GreaterOrEqual", One(|node| node.inputs().map(|[a, b]| a.at_least(b)))),
    ("", "IsInf", One(is_inf)),
    ("", "IsNaN", One(|node| Ok(decoded(node.input(0)?)?.is_nan()))),
    ("", "Less", One(|node| binary(node, Binary::Less))),
    ("", "LessOrEqual", One(|node| binary(node, Binary::LessOrEqual))),
    ("", "Log", One(|node| unary(node, Unary::Log))),
    ("", "Max", One(|node| Ok(fold(Binary::Max, &node.variadic()?)))),
    ("", "Mean", One(|node| sum(node, node.variadic()?.len() as f64))),
    ("", "Min", One(|node| Ok(fold(Binary::Min, &node.variadic()?)))),
    ("", "Mod", One(modulo)),
    ("", "Mul", One(|node| binary(node, Binary::Mul))),
    ("", "Neg", One(|node| unary(node, Unary::Neg))),
    ("", "Not", One(|node| unary(node, Unary::Not))),
    ("", "Or", One(|node| binary(node, Binary::Or))),
    ("", "Pow", One(pow)),
    ("", "Reciprocal", One(|node| Ok(node.float_input(0)?.reciprocal()))),
    ("", "Round", One(|node| unary(node, Unary::Round))),
    ("", "Sign", One(sign)),
    ("", "Sin", One(|node| unary(node, Unary::Sin))),
    ("", "Sinh", One(|node| unary(node, Unary::Sinh))),
    ("", "Sqrt", One(|node| unary(node, Unary::Sqrt))),
    ("", "Sub", One(|node| binary(node, Binary::Sub))),
    ("", "Sum", One(|node| sum(node, 1.0))),
    ("", "Tan", One(|node| unary(node, Unary::Tan))),
    ("", "Where", One(|node| node.inputs().map(|[condition, yes, no]| condition.select(yes, no)))),
    ("", "Xor", One(|node| binary(node, Binary::Xor))),
    (MICROSOFT, "BiasAdd", One(|node| sum(node, 1.0))),
];

fn unary<'g>(node: &Node<'g>, op: Unary) -> Result<Expr<'g>> {
    Ok(node.input(0)?.unary(op))
}

fn erf<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    Ok(if x.dtype().is_float() { x.erf() } else { as_float(x).erf().cast(x.dtype()) })
}

fn binary<'g>(node: &Node<'g>, op: Binary) -> Result<Expr<'g>> {
    node.inputs().map(|[a, b]| a.binary(op, b))
}

/// One or more `terms`, combined from the left.
pub(super) fn fold<'g>(op: Binary, terms: &[Expr<'g>]) -> Expr<'g> {
    terms[1..].iter().fold(terms[0], |result, &term| result.binary(op, term))
}

/// `x` plus `term`, if there is one, in the type of `x`.
pub(super) fn plus<'g>(x: Expr<'g>, term: Option<Expr<'g>>) -> Expr<'g> {
    term.map_or(x, |term| x + term.cast(x.dtype()))
}

/// `x` in a type for formulas: a float is widened, and anything else becomes float64.
pub(super) fn as_float(x: Expr) -> Expr {
    if x.dtype().is_float() { x.widen() } else { x.cast(DType::F64) }
}

fn sum<'g>(node: &Node<'g>, divisor: f64) -> Result<Expr<'g>> {
    let terms: Vec<Expr> = node.variadic()?.into_iter().map(Expr::widen).collect();
    Ok((fold(Binary::Add, &terms) / divisor).cast(node.input(0)?.dtype()))
}

fn bit_shift<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    node.required_attribute::<&str>("direction")?;
    binary(node, node.choice("direction", &[("LEFT", Binary::ShiftLeft), ("RIGHT", Binary::ShiftRight)])?)
}

fn is_inf<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = as_float(decoded(node.input(0)?)?);
    Ok(match (node.attribute("detect_negative", true)?, node.attribute("detect_positive", true)?) {
        (true, true) => x.abs().equal(f64::INFINITY),
        (true, false) => x.equal(f64::NEG_INFINITY),
        (false, true) => x.equal(f64::INFINITY),
        (false, false) => node.builder.full(DType::Bool, &x.shape(), 0.0),
    })
}

fn modulo<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [a, b] = node.inputs()?;
    Ok(if node.attribute("fmod", false)? { a % b } else { floor_remainder(a, b) })
}

/// The remainder that has the sign of the divisor.
pub(super) fn floor_remainder<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let (rest, dtype) = (a % b, a.dtype());
    if !dtype.is_signed() {
        return rest;
    }
    let zero = b.less(0.0).select(a.builder.scalar(dtype, -0.0), 0.0);
    rest.equal(0.0).select(zero, (rest.less(0.0) ^ b.less(0.0)).select(rest + b, rest))
}

fn pow<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [base, exponent] = node.inputs()?;
    if exponent.dtype() == base.dtype() {
        return Ok(base.pow(exponent));
    }
    let wide = match (base.dtype().is_float(), exponent.dtype()) {
        (_, DType::F64) => base.cast(DType::F64),
        (false, dtype) if dtype.is_integer() => base.cast(DType::I64),
        _ => as_float(base),
    };
    let exponent = match exponent.as_scalar() {
        Some(value) if wide.dtype().is_float() => node.builder.full(wide.dtype(), &exponent.shape(), value),
        _ => exponent.cast(wide.dtype()),
    };
    Ok(wide.pow(exponent).cast(base.dtype()))
}

fn sign<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let number = |value: f64| node.builder.scalar(x.dtype(), value);
    Ok(x.greater(0.0).select(number(1.0), x.less(0.0).select(number(-1.0), x)))
}
