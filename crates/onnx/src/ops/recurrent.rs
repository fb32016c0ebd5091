//! RNN, GRU and LSTM. The inputs of all steps are projected in one product, and the steps are then laid end to end.

use sardonyx_ir::{DType, Dim, Expr, Result, ensure};

use super::arguments::{at, flip, on_axis, plus, positions};
use super::integer_product::{product, rescaled};
use super::named_activation::Activation;
use super::quantize::quantize_dynamically;
use super::slice::reverse_prefixes;
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::Many;

pub(super) const OPERATORS: Table = &[
    (
        "",
        "GRU",
        Many(|node| {
            recur(node, Kind::Gru { linear_before_reset: node.attribute("linear_before_reset", false)? }, false)
        }),
    ),
    ("", "LSTM", Many(|node| recur(node, lstm(node)?, false))),
    ("", "RNN", Many(|node| recur(node, Kind::Plain, false))),
    (MICROSOFT, "DynamicQuantizeLSTM", Many(|node| recur(node, lstm(node)?, true))),
];

/// Each step adds nodes to the graph.
const MOST_STEPS: i64 = 8192;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Gru { linear_before_reset: bool },
    Lstm { input_forget: bool },
}

fn lstm(node: &Node) -> Result<Kind> {
    Ok(Kind::Lstm { input_forget: node.attribute("input_forget", false)? })
}

impl Kind {
    /// The number of gates, and the default activations.
    fn parts(self) -> (i64, &'static [&'static str]) {
        match self {
            Self::Plain => (1, &["Tanh"]),
            Self::Gru { .. } => (3, &["Sigmoid", "Tanh"]),
            Self::Lstm { .. } => (4, &["Sigmoid", "Tanh", "Tanh"]),
        }
    }
}

/// One direction's matrix `[inputs, gates * hidden]`, with its scale and zero point if it is quantized.
#[derive(Clone, Copy)]
struct Weights<'g> {
    matrix: Expr<'g>,
    quantization: Option<[Expr<'g>; 2]>,
}

impl<'g> Weights<'g> {
    /// The input with this number, which is W (1) or R (2), for one of the `[directions, outputs, inputs]` in `shape`.
    fn of(node: &Node<'g>, input: usize, shape: [Dim; 3], direction: usize, is_quantized: bool) -> Result<Self> {
        let (name, all) = (if input == 1 { "W" } else { "R" }, node.input(input)?);
        if !is_quantized {
            return Ok(Self {
                matrix: at(node.shaped(name, all, &shape)?, 0, direction).transposed(),
                quantization: None,
            });
        }
        let parameter =
            |input: usize| node.with_axes("a scale or zero point", node.input(input)?, 1).map(|x| at(x, 0, direction));
        let matrix = at(node.shaped(name, all, &[shape[0], shape[2], shape[1]])?, 0, direction);
        Ok(Self { matrix, quantization: Some([parameter(6 + 2 * input)?, parameter(7 + 2 * input)?]) })
    }

    /// `x` times these weights, in at least float32.
    fn apply(self, x: Expr<'g>) -> Result<Expr<'g>> {
        let Some([scale, zero]) = self.quantization else {
            return Ok(x.cast(self.matrix.dtype()).matmul(self.matrix).widen());
        };
        let [codes, x_scale, x_zero] = quantize_dynamically(x)?;
        Ok(rescaled(product(codes, Some(x_zero), self.matrix, Some(zero)), x_scale, scale))
    }
}

/// What one direction does at each step.
struct Cell<'a, 'g> {
    kind: Kind,
    recurrence: Weights<'g>,
    bias: Option<Expr<'g>>,
    peepholes: Option<Expr<'g>>,
    activations: &'a [Activation],
    clip: Option<f64>,
}

impl<'g> Cell<'_, 'g> {
    /// The next hidden and cell state, each `[batch, hidden]`, from the projected input of a step.
    fn step(&self, input: Expr<'g>, [hidden, cell]: [Expr<'g>; 2]) -> Result<[Expr<'g>; 2]> {
        let size = hidden.dim(1);
        let gate = |gates: Expr<'g>, number: i64| gates.slice(gates.rank() - 1, size * number, size);
        let activate = |number: usize, x: Expr<'g>| {
            self.activations[number].apply(self.clip.map_or(x, |clip| x.max(-clip).min(clip)))
        };
        let recurrent = plus(self.recurrence.apply(hidden)?, self.bias);
        let sum = |number: i64| gate(input, number) + gate(recurrent, number);
        Ok(match self.kind {
            Kind::Plain => [activate(0, sum(0)), cell],
            Kind::Gru { linear_before_reset } => {
                let (update, reset) = (activate(0, sum(0)), activate(0, sum(1)));
                let recalled = if linear_before_reset {
                    reset * gate(recurrent, 2)
                } else {
                    let weights = Weights { matrix: gate(self.recurrence.matrix, 2), ..self.recurrence };
                    plus(weights.apply(reset * hidden)?, self.bias.map(|bias| gate(bias, 2)))
                };
                [(1.0 - update) * activate(1, gate(input, 2) + recalled) + update * hidden, cell]
            }
            Kind::Lstm { input_forget } => {
                let opening = |number: i64, cell: Expr<'g>| {
                    activate(0, plus(sum(number), self.peepholes.map(|p| gate(p, number) * cell)))
                };
                let admit = opening(0, cell);
                let keep = if input_forget { 1.0 - admit } else { opening(2, cell) };
                let cell = keep * cell + admit * activate(1, sum(3));
                [opening(1, cell) * self.activations[2].apply(cell), cell]
            }
        })
    }
}

fn activations(node: &Node, kind: Kind, directions: usize) -> Result<Vec<Activation>> {
    let defaults = kind.parts().1.repeat(directions);
    let names = node.attribute("activations", defaults.clone())?;
    ensure!(names.len() >= defaults.len(), Model, "the activations are {names:?}, but {} are needed", defaults.len());
    let values = |name: &str| node.attribute::<Vec<f64>>(name, Vec::new()).map(Vec::into_iter);
    let mut parameters = [values("activation_alpha")?, values("activation_beta")?];
    names.iter().map(|name| Activation::with(name, &mut |which| parameters[which].next())).collect()
}

fn recur<'g>(node: &Node<'g>, kind: Kind, is_quantized: bool) -> Result<Vec<Expr<'g>>> {
    let backwards: &[bool] = node
        .choice("direction", &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])])?;
    let (batch_first, activations) = (node.attribute("layout", false)?, activations(node, kind, backwards.len())?);
    let relayout = |x: Expr<'g>| if batch_first && x.rank() > 1 { x.swap_axes(0, 1) } else { x };
    let x = relayout(node.float_input(0)?);
    let [steps, batch, features] = node.sizes_of("X", x)?;
    let size = node.sizes_of::<3>("R", node.input(2)?)?[if is_quantized { 1 } else { 2 }];
    let size = node.optional_attribute::<i64>("hidden_size")?.map_or(size, Dim::from);
    let (directions, width, count) = (Dim::from(backwards.len()), size * kind.parts().0, node.sizes.fix(steps));
    ensure!(count <= MOST_STEPS, Unsupported, "the sequence has {count} steps, but the limit is {MOST_STEPS}");
    let biases = node.optional_shaped("B", 3, &[directions, width * 2])?;
    let lengths =
        node.optional_shaped("sequence_lens", 4, &[batch])?.map(|lengths| on_axis(lengths.cast(DType::I64), 1, 3));
    let peepholes = node.optional_shaped("P", 7, &[directions, size * 3])?;
    let zeros = node.builder.full(x.dtype(), &[directions, batch, size], 0.0);
    let initial =
        |name: &str, input: usize| node.shaped(name, node.optional(input).map_or(zeros, relayout), &zeros.shape());
    let initial = [initial("initial_h", 5)?, initial("initial_c", 6)?];

    let mut results = [Vec::new(), Vec::new(), Vec::new()];
    for (direction, &is_backward) in backwards.iter().enumerate() {
        let own = |all: Expr<'g>| at(all, 0, direction).widen();
        let bias = |half: i64| biases.map(|biases| own(biases).slice(0, width * half, width));
        let orient = |x: Expr<'g>| {
            if is_backward { lengths.map_or(flip(x, 0), |lengths| reverse_prefixes(x, 0, lengths)) } else { x }
        };
        let inputs = orient(plus(
            Weights::of(node, 1, [directions, width, features], direction, is_quantized)?.apply(x)?,
            bias(0),
        ));
        let cell = Cell {
            kind,
            recurrence: Weights::of(node, 2, [directions, width, size], direction, is_quantized)?,
            bias: bias(1),
            peepholes: peepholes.map(own),
            activations: &activations[direction * kind.parts().1.len()..],
            clip: node.optional_attribute("clip")?,
        };
        let running = lengths.map_or(node.builder.scalar(DType::Bool, 1.0), |lengths| positions(x, 0).less(lengths));
        let running = running.broadcast_to(&[steps, batch, Dim::ONE]);
        let mut state = initial.map(own);
        let mut outputs = vec![state[0].unsqueeze(0).slice(0, 0, 0)];
        for step in 0..count {
            let next = cell.step(at(inputs, 0, step), state)?;
            state = [0, 1].map(|i| at(running, 0, step).select(next[i], state[i]));
            outputs.push(state[0].unsqueeze(0));
        }
        results[0].push(orient(running.select(node.builder.concat(&outputs, 0), 0.0)).unsqueeze(1));
        (0..2).for_each(|i| results[1 + i].push(state[i].unsqueeze(0)));
    }
    let y = node.builder.concat(&results[0], 1);
    let last = |i: usize| relayout(node.builder.concat(&results[i], 0));
    Ok([if batch_first { y.transpose(&[2, 0, 1, 3]) } else { y }, last(1), last(2)].map(|y| y.cast(x.dtype())).to_vec())
}
