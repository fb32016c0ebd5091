//! Finds GELU among a kernel's nodes. As one function it takes a quarter fewer instructions, which a product's epilogue
//! pays for in full.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use sardonyx_compiler::Group;
use sardonyx_ir::{Binary, DType, Graph, Op, Unary, Value};

/// `x`, if the group computes `value` as `x * 0.5 * (erf(x / sqrt(2)) + 1)`, with its factors in any order.
pub(super) fn gelu_operand(graph: &Graph, group: &Group, value: Value) -> Option<Value> {
    let operands = |op: Op, value: Value| group.operands(graph, op, value);
    let both_ways = |op: Binary, value: Value| {
        operands(Op::Binary(op), value).into_iter().flat_map(|x| [(x[0], x[1]), (x[1], x[0])])
    };
    // A model in a half type has rounded its constants to that type.
    let tolerance = if graph[value].dtype.is_half() { 2e-4 } else { 1e-7 };
    let is_number =
        |value: Value, number: f64| graph.scalar(value).is_some_and(|x| (x / number - 1.0).abs() < tolerance);
    let with_number = |op: Binary, value: Value, number: f64| {
        both_ways(op, value).find(|&(_, other)| is_number(other, number)).map(|(x, _)| x)
    };
    let under_erf = |sum: Value| {
        let scaled = operands(Op::Unary(Unary::Erf), with_number(Binary::Add, sum, 1.0)?)?[0];
        let quotient = operands(Op::Binary(Binary::Div), scaled);
        let dividend = quotient.filter(|x| is_number(x[1], SQRT_2)).map(|x| x[0]);
        dividend.or_else(|| with_number(Binary::Mul, scaled, FRAC_1_SQRT_2))
    };
    let products = both_ways(Binary::Mul, value).filter(|_| graph[value].dtype.widened() == DType::F32);
    let triples = products.flat_map(|(a, rest)| both_ways(Binary::Mul, rest).map(move |(b, c)| [a, b, c]));
    let mut orders = triples.flat_map(|[a, b, c]| [[a, b, c], [b, c, a], [c, a, b]]);
    orders.find(|&[x, half, sum]| graph.scalar(half) == Some(0.5) && under_erf(sum) == Some(x)).map(|[x, ..]| x)
}
