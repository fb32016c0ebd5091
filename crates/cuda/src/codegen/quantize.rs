//! Quantization among a kernel's nodes. By a constant scale it is one function, which gives the same bytes with no
//! division, branch or conversion: each of those runs at a fraction of the speed of other arithmetic.

use sardonyx_compiler::Group;
use sardonyx_ir::{Binary, DType, Graph, Op, Unary, Value};

use super::Writer;
use super::formulas::computed_type;
use crate::program::Argument;

/// Scales for which no step of `op::quantize` overflows or loses digits that count.
const SCALES: std::ops::Range<f64> = 1e-25..1e25;

impl Writer<'_, '_> {
    /// The call that quantizes `x` to `dtype`.
    pub(super) fn quantize(&mut self, dtype: DType, x: &str, scale: f32, zero: i32) -> String {
        let ([scale, inverse], zero) = ([scale, scale.recip()].map(|x| self.float(x)), self.integer(zero));
        format!("op::quantize<{}>({x}, {scale}, {inverse}, {zero})", computed_type(dtype))
    }

    /// In a kernel over bytes, a number that `op` takes, as a parameter. Each layer has scales and zero points of its
    /// own, and would otherwise be compiled apart.
    pub(super) fn layer_constant(&mut self, op: &Op, value: Value) -> Option<String> {
        let (graph, number) = (self.graph, self.graph.scalar(value)?);
        let is_bytes = |value: &Value| matches!(graph[*value].dtype, DType::U8 | DType::I8);
        let mut values = self.group.members.iter().flat_map(|member| graph[*member].inputs.iter().chain([member]));
        match graph[value].dtype {
            _ if !matches!(op, Op::Binary(Binary::Add | Binary::Sub | Binary::Mul)) || !values.any(is_bytes) => None,
            DType::F32 => Some(self.float(number as f32)),
            DType::I32 => Some(self.integer(number as i32)),
            _ => None,
        }
    }

    fn integer(&mut self, number: i32) -> String {
        self.parameter("i32", Argument::I32(i64::from(number).into()))
    }

    fn float(&mut self, number: f32) -> String {
        format!("bit_cast<f32>({})", self.integer(number.to_bits().cast_signed()))
    }
}

/// `x`, `scale` and `zero`, if the group computes `value` as `round(x / scale) + zero`, saturated to its type.
pub(super) fn quantized_operand(graph: &Graph, group: &Group, value: Value) -> Option<(Value, f32, i32)> {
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
    suits.then_some((x, scale as f32, zero as i32))
}
