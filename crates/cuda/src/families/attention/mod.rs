//! Fused attention: finds how the operands lie in memory, and chooses a kernel.

mod hopper;
mod warps;

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{Attention, AttentionOperands, DType, Dim, Graph, NanGuard, Sizes, Value};

use crate::codegen::{Writer, stored_type};
use crate::lower::Lowering;
use crate::program::Target;

/// An attention node as the kernels see it. Every view is over `[batch, head, row, column]`.
struct Problem {
    result: Value,
    attention: Attention,
    dtype: DType,
    operands: AttentionOperands<Strided>,
    output: Strided,
    batches: Dim,
    heads: Dim,
    /// How many neighbouring heads share a key head.
    group: Dim,
    queries: Dim,
    keys: Dim,
    head_size: u32,
    value_size: u32,
}

impl Problem {
    fn of(graph: &Graph, result: Value, attention: Attention) -> Self {
        let values = attention.operands(&graph[result].inputs);
        let [query, key, value] = [values.query, values.key, values.value].map(|x| aligned_rows(graph, x));
        let bias = values.bias.map(|x| Strided::of(graph, x));
        let [tiled_bias, spans] = [values.tiled_bias, values.spans].map(|x| x.map(|x| Strided::dense(graph, x)));
        let has_bias_by_head = bias.as_ref().is_some_and(|bias| bias.strides[1] != Dim::ZERO);
        let mut output = Strided::dense(graph, result);
        output.strides.swap(1, 2);
        let (queries, keys) = (&graph[values.query].shape, &graph[values.key].shape);
        let mut problem = Self {
            result,
            attention,
            dtype: graph[result].dtype,
            operands: AttentionOperands { query, key, value, bias, tiled_bias, spans },
            output,
            batches: queries[0],
            heads: queries[1],
            group: queries[1].div_floor(keys[1]),
            queries: queries[2],
            keys: keys[2],
            head_size: graph.sizes.fix(queries[3]) as u32,
            value_size: graph.sizes.fix(graph[result].columns()) as u32,
        };
        if problem.queries == Dim::ONE && attention.causal.is_none() && !has_bias_by_head {
            problem.stack_heads(keys[1]);
        }
        problem
    }

    /// Makes the single queries of heads that share their keys the rows of one head, so that the keys are read once.
    fn stack_heads(&mut self, key_heads: Dim) {
        for view in [&mut self.operands.query, &mut self.output] {
            view.strides[2] = if self.group == Dim::ONE { Dim::ZERO } else { view.strides[1] };
            view.strides[1] = view.strides[1] * self.group;
        }
        (self.heads, self.queries, self.group) = (key_heads, self.group, Dim::ONE);
    }

    /// How many pieces of `rows` queries there are in all heads.
    fn pieces(&self, rows: u32) -> Dim {
        self.batches * self.heads * self.queries.div_ceil(i64::from(rows))
    }

    /// Whether one warp's rows hold all of a head's queries, whatever the input sizes are.
    fn has_few_queries(&self) -> bool {
        self.queries.as_constant().is_some_and(|queries| queries <= 16)
    }

    /// Whether so few tokens follow a cache that each 16 of a head's queries can have a multiprocessor to themselves.
    fn is_short_prompt(&self, sizes: &Sizes, target: Target) -> bool {
        let is_narrow = self.dtype.is_half() && self.head_size.max(self.value_size) <= 64;
        is_narrow && self.operands.spans.is_some() && sizes.at_most(self.pieces(16), i64::from(target.multiprocessors))
    }

    /// Whether there are too few queries to fill the GPU, and enough keys to spread each one over several blocks.
    fn splits_keys(&self, sizes: &Sizes, target: Target) -> bool {
        sizes.less(1024, self.keys) && sizes.at_most(self.pieces(16) * 2, i64::from(target.multiprocessors))
    }

    fn flops(&self) -> Dim {
        self.batches * self.heads * self.queries * self.keys * i64::from(2 * (self.head_size + self.value_size))
    }

    fn biases(&self) -> impl Iterator<Item = &Strided> {
        self.operands.bias.iter().chain(&self.operands.tiled_bias)
    }

    fn bias_type(&self, graph: &Graph) -> DType {
        self.biases().next().map_or(self.dtype, |bias| graph[bias.base].dtype)
    }

    /// Declares `Kernel`, the template `kernel` for this problem and these further members.
    fn declare(&self, graph: &Graph, kernel: &str, members: &[(&str, u32)]) -> String {
        let AttentionOperands { bias, tiled_bias, spans, .. } = &self.operands;
        let bias_type = stored_type(self.bias_type(graph));
        let guard = match self.attention.guard {
            NanGuard::Never => "never",
            NanGuard::Masked => "masked",
            NanGuard::Always => "always",
        };
        let shared = [
            ("head_size", self.head_size),
            ("value_size", self.value_size),
            ("causal", self.attention.causal.is_some().into()),
            ("key_bias", bias.is_some().into()),
            ("tiled_bias", tiled_bias.is_some().into()),
            ("spans", spans.is_some().into()),
        ];
        let members: Vec<String> =
            shared.iter().chain(members).map(|(name, value)| format!("{name} = {value}")).collect();
        format!(
            "struct Shape {{ enum {{ {} }}; }};\n\
             using Kernel = {kernel}<AttentionConfig<{}, {bias_type}, NanGuard::{guard}, Shape>>;\n",
            members.join(", "),
            stored_type(self.dtype),
        )
    }

    /// The kernels' argument of type `AttentionSizes`.
    fn sizes(&self, writer: &mut Writer) -> String {
        let offset = self.attention.causal.unwrap_or(Dim::ZERO);
        let sizes =
            [self.batches, self.heads, self.group, self.queries, self.keys, offset].map(|size| writer.int(size));
        format!("{{{}, {:e}f}}", sizes.join(", "), self.attention.scale() as f32)
    }

    fn spans(&self, writer: &mut Writer) -> String {
        self.operands.spans.as_ref().map_or("nullptr".into(), |spans| writer.operand(spans))
    }

    /// The kernels' argument of type `Biases`.
    fn bias(&self, writer: &mut Writer) -> String {
        let AttentionOperands { bias, tiled_bias, .. } = &self.operands;
        let [keys, tiles] =
            [bias, tiled_bias].map(|view| view.as_ref().map_or("{}".into(), |view| operand(writer, view)));
        format!("{{{keys}, {}, {tiles}}}", writer.long(bias.as_ref().map_or(Dim::ZERO, |bias| bias.strides[3])))
    }
}

/// A value where it lies, if each of its rows is contiguous and aligned there, and else in memory of its own.
fn aligned_rows(graph: &Graph, value: Value) -> Strided {
    let (view, chunk) = (Strided::of(graph, value), 16 / graph[value].dtype.bytes(1));
    let aligned = view.strides[..3].iter().chain([&view.offset]).all(|&step| graph.sizes.divisible(step, chunk));
    if aligned && view.strides[3] == Dim::ONE { view } else { Strided::dense(graph, value) }
}

/// An argument of type `Heads`.
fn heads(writer: &mut Writer, pointer: &str, strides: &[Dim]) -> String {
    format!("{{{pointer}, {}}}", [0, 1, 2].map(|axis| writer.long(strides[axis])).join(", "))
}

fn operand(writer: &mut Writer, view: &Strided) -> String {
    let pointer = writer.operand(view);
    heads(writer, &pointer, &view.strides)
}

pub(super) fn opaque(graph: &Graph, value: Value, attention: Attention) -> Opaque {
    let AttentionOperands { query, key, value, bias, tiled_bias, spans } =
        Problem::of(graph, value, attention).operands;
    let reads =
        [query, key, value].into_iter().chain(bias).chain(tiled_bias).chain(spans).map(|view| view.base).collect();
    Opaque { reads, takes_epilogue: false, ..Opaque::default() }
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, attention: Attention) {
    let problem = Problem::of(lowering.graph, anchor, attention);
    match hopper::Tiling::choose(&problem, lowering.graph, lowering.target) {
        Some(tiling) => tiling.lower(lowering, group, &problem),
        None => {
            warps::Tiling::choose(&problem, &lowering.graph.sizes, lowering.target).lower(lowering, group, &problem)
        }
    }
}
