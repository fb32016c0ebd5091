//! Formulas that take fewer instructions than a kernel's nodes as they are spelled, for the same accuracy.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};
use std::sync::LazyLock;

use sardonyx_compiler::pattern::{Match, Pattern, Subject, any, scalar};
use sardonyx_ir::{Binary, DType, Node, Op, Unary, Value};

use super::Writer;
use super::formulas::{function, literal};

static GELU: LazyLock<Pattern> = LazyLock::new(|| {
    let (x, half) = (|| any("x"), || Pattern::Number(0.5));
    let sum = || ((x() / scalar("root")) | (x() * scalar("inverse"))).unary(Unary::Erf) + scalar("one");
    (x() * half() * sum()) | (x() * sum() * half()) | (sum() * half() * x())
});

impl Writer<'_, '_> {
    /// `x`, if the kernel computes `value` as its GELU. As one function that takes a quarter fewer instructions, which a
    /// product's epilogue pays for in full.
    pub(super) fn gelu_operand(&self, value: Value) -> Option<Value> {
        let dtype = self.graph[value].dtype;
        if dtype.widened() != DType::F32 || self.lowering.quantizes_dynamically() {
            return None;
        }
        // A model in a half type has rounded its constants to that type.
        let tolerance = if dtype.is_half() { 2e-4 } else { 1e-7 };
        let has_constants = |found: &Match<_>| {
            let is_near =
                |(name, exact): (&str, f64)| found.number(name).is_none_or(|x| (x / exact - 1.0).abs() < tolerance);
            [("root", SQRT_2), ("inverse", FRAC_1_SQRT_2), ("one", 1.0)].into_iter().all(is_near)
        };
        GELU.find_all(self.group.subject(self.graph, value)).find(has_constants).map(|found| found["x"].value())
    }

    /// A faster formula for `value` of `x`, where what it loses is below the rounding of the steps that follow.
    pub(super) fn shortcut(&self, value: Value, x: &str) -> Option<String> {
        let (graph, group) = (self.graph, self.group);
        let node = &graph[value];
        let ends_in_half = || {
            let is_smooth = |other: &Node| other.op == Op::Cast && other.dtype.is_float();
            let steps = |other: &Node| other.op.rounds_operands() && !is_smooth(other) && other.dtype != DType::Bool;
            group.stores.iter().all(|&stored| graph[stored].dtype.is_half())
                && !group.members.iter().any(|&member| member > value && steps(&graph[member]))
        };
        match node.op {
            _ if node.dtype.widened() != DType::F32 => None,
            Op::Unary(Unary::Exp | Unary::Expm1 | Unary::Sigmoid) if ends_in_half() => {
                Some(format!("{}({x})", function(&node.op).replace("op::", "quick::")))
            }
            Op::Binary(Binary::Div) => {
                let inverse =
                    graph.scalar(node.inputs[1]).map(f64::recip).filter(|&inverse| (inverse as f32).is_normal())?;
                ends_in_half().then(|| format!("{x} * {}", literal(DType::F32, inverse)))
            }
            _ => None,
        }
    }
}
