//! Finds quantization by a constant scale among a kernel's nodes. As one function it gives the same bytes with no
//! division, branch or conversion, each of which runs at a fraction of the speed of other arithmetic.

use sardonyx_compiler::Group;
use sardonyx_ir::{Binary, DType, Graph, Op, Unary, Value};

use super::formulas::literal;

/// Scales for which no step of `op::quantize` overflows or loses digits that count.
const SCALES: std::ops::Range<f64> = 1e-25..1e25;

/// `x` and the further arguments of `op::quantize`, if the group computes `value` as `round(x / scale) + zero`,
/// saturated to its type.
pub(super) fn quantized_operand(graph: &Graph, group: &Group, value: Value) -> Option<(Value, String)> {
    let operands = |op: Op, value: Value| {
        (graph[value].op == op && group.members.binary_search(&value).is_ok()).then(|| graph[value].inputs.as_slice())
    };
    let with_number = |op: Binary, value: Value| {
        operands(Op::Binary(op), value).and_then(|operands| Some((operands[0], graph.scalar(operands[1])?)))
    };
    let (rest, most) = with_number(Binary::Min, operands(Op::Cast, value)?[0])?;
    let (rest, least) = with_number(Binary::Max, rest)?;
    let (rest, zero) = with_number(Binary::Add, rest).unwrap_or((rest, 0.0));
    let (x, scale) = with_number(Binary::Div, operands(Op::Unary(Unary::Round), rest)?[0])?;
    let suits = graph[x].dtype == DType::F32
        && graph[value].dtype.is_integer()
        && matches!(graph[value].dtype.bits(), 8 | 16)
        && graph[value].dtype.integer_range() == Some((least as i128, most as i128))
        && [least, zero, most].is_sorted()
        && [least, zero, most].iter().all(|number| number.fract() == 0.0)
        && SCALES.contains(&scale);
    let [scale, inverse] = [scale, (scale as f32).recip().into()].map(|number| literal(DType::F32, number));
    suits.then(|| (x, format!("{scale}, {inverse}, {zero}")))
}
