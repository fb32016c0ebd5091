//! Quantization among a kernel's nodes. By a constant scale it is one function, which gives the same bytes with no
//! division, branch or conversion: each of those runs at a fraction of the speed of other arithmetic.

use std::sync::LazyLock;

use sardonyx_compiler::Group;
use sardonyx_compiler::pattern::{Pattern, Subject, any, scalar};
use sardonyx_ir::{Binary, DType, Graph, Op, Unary, Value};

use super::Writer;
use super::formulas::computed_type;
use crate::program::Argument;

/// Scales for which no step of `op::quantize` overflows or loses digits that count.
const SCALES: std::ops::Range<f64> = 1e-25..1e25;

static QUANTIZED: LazyLock<Pattern> = LazyLock::new(|| {
    let shifted = (any("x") / scalar("scale")).unary(Unary::Round).maybe(|steps| steps + scalar("zero"));
    let raised =
        scalar("least").binary(Binary::LessOrEqual, shifted.named("shifted")).select(any("shifted"), any("least"));
    raised.binary(Binary::Min, scalar("most")).cast()
});

static CENTRED: LazyLock<Pattern> = LazyLock::new(|| any("bytes").cast().maybe(|wide| wide - scalar("zero")));

impl Writer<'_, '_> {
    /// The call that quantizes `x`.
    pub(super) fn quantize(
        &mut self,
        x: &str,
        Quantization { dtype, scale, zero, is_centred, .. }: Quantization,
    ) -> String {
        let ([scale, inverse], zero) = ([scale, scale.recip()].map(|x| self.float(x)), self.integer(zero));
        let function = if is_centred { "quantize_centred" } else { "quantize" };
        format!("op::{function}<{}>({x}, {scale}, {inverse}, {zero})", computed_type(dtype))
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

/// `round(x / scale) + zero`, saturated to `dtype`. If it `is_centred`, then widened again and less `zero`.
#[derive(Clone, Copy)]
pub(super) struct Quantization {
    pub x: Value,
    dtype: DType,
    scale: f32,
    zero: i32,
    is_centred: bool,
}

impl Quantization {
    /// The one that the group computes `value` as, if any.
    pub fn of(graph: &Graph, group: &Group, value: Value) -> Option<Self> {
        let dtype = graph[value].dtype;
        if dtype == DType::F32 {
            let found = CENTRED.find(group.subject(graph, value))?;
            let inner = Self::of(graph, group, found["bytes"].value())?;
            let is_undone = f64::from(inner.zero) == found.number("zero").unwrap_or(0.0);
            return is_undone.then_some(Self { is_centred: true, ..inner });
        }
        let found = QUANTIZED.find(group.subject(graph, value))?;
        let (x, scale) = (found["x"].value(), found.number("scale")?);
        let [least, zero, most] = ["least", "zero", "most"].map(|name| found.number(name).unwrap_or(0.0));
        let suits = graph[x].dtype == DType::F32
            && matches!(dtype, DType::U8 | DType::I8 | DType::U16 | DType::I16)
            && dtype.integer_range() == Some((least as i128, most as i128))
            && [least, zero, most].is_sorted()
            && [least, zero, most].iter().all(|number| number.fract() == 0.0)
            && SCALES.contains(&scale);
        suits.then_some(Self { x, dtype, scale: scale as f32, zero: zero as i32, is_centred: false })
    }
}
