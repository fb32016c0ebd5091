//! RNN, GRU and LSTM. The inputs of all steps are projected in one product, and the steps are then one recurrence.

use sardonyx_ir::{DType, Dim, Expr, Result, ensure};

use super::axes::{at, merge, on_axis, positions, regroup};
use super::elementwise::plus;
use super::named_activation::Activation;
use super::quantize::dequantize;
use super::shape::repeat;
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::Many;

pub(super) const OPERATORS: Table = &[
    ("", "GRU", Many(|node| layer(node, gru(node)?, &plain_weights))),
    ("", "LSTM", Many(|node| layer(node, lstm(node)?, &plain_weights))),
    ("", "RNN", Many(|node| layer(node, Kind::Plain, &plain_weights))),
    (MICROSOFT, "DynamicQuantizeLSTM", Many(|node| layer(node, lstm(node)?, &quantized_weights))),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Gru { linear_before_reset: bool },
    Lstm { input_forget: bool },
}

fn gru(node: &Node) -> Result<Kind> {
    Ok(Kind::Gru { linear_before_reset: node.attribute("linear_before_reset", false)? })
}

fn lstm(node: &Node) -> Result<Kind> {
    Ok(Kind::Lstm { input_forget: node.attribute("input_forget", false)? })
}

impl Kind {
    /// The number of gates and of states, and the default activations.
    fn parts(self) -> (usize, usize, &'static [&'static str]) {
        match self {
            Self::Plain => (1, 1, &["Tanh"]),
            Self::Gru { .. } => (3, 1, &["Sigmoid", "Tanh"]),
            Self::Lstm { .. } => (4, 2, &["Sigmoid", "Tanh", "Tanh"]),
        }
    }
}

/// Reads W (input 1) or R (input 2) as `[directions, gates * hidden, inputs]`, in at least float32.
type Weights<'a, 'g> = &'a dyn Fn(&Node<'g>, usize) -> Result<Expr<'g>>;

fn plain_weights<'g>(node: &Node<'g>, input: usize) -> Result<Expr<'g>> {
    node.sizes_of::<3>("a weight", node.input(input)?)?;
    Ok(node.float_input(input)?.widen())
}

fn quantized_weights<'g>(node: &Node<'g>, input: usize) -> Result<Expr<'g>> {
    let (codes, scale, zero) = (node.input(input)?, node.input(6 + 2 * input)?, node.input(7 + 2 * input)?);
    let [directions, _, _] = node.sizes_of("a weight", codes)?;
    let columns = node.divided("the number of scales", scale.count(), directions)?;
    let [scale, zero] = [scale, zero].map(|values| values.reshape(&[directions, columns, Dim::ONE]));
    Ok(dequantize(codes.transposed(), scale, Some(zero)))
}

/// What the steps of some directions compute.
struct Formula<'a> {
    kind: Kind,
    activations: &'a [Activation],
    clip: Option<f64>,
    backwards: &'a [bool],
    /// Whether sequences may end early.
    has_lengths: bool,
    is_half: bool,
}

impl Formula<'_> {
    /// The next states. The operands are 0 past a sequence's end if there are lengths, each gate's projected input, and
    /// then GRU's last recurrent bias or LSTM's peepholes.
    fn step<'g>(&self, states: &[Expr<'g>], products: &[Expr<'g>], operands: &[Expr<'g>]) -> Vec<Expr<'g>> {
        let (inputs, extras) = operands[usize::from(self.has_lengths)..].split_at(products.len());
        let activate = |number: usize, x: Expr<'g>| {
            self.activations[number].apply(self.clip.map_or(x, |clip| x.max(-clip).min(clip)))
        };
        let sum = |gate: usize| inputs[gate] + products[gate];
        let next = match self.kind {
            Kind::Plain => vec![activate(0, sum(0))],
            Kind::Gru { linear_before_reset } => {
                let (update, reset) = (activate(0, sum(0)), activate(0, sum(1)));
                let recalled = plus(products[2], extras.first().copied());
                let blend = |update: Expr<'g>, recalled: Expr<'g>, hidden: Expr<'g>| {
                    (1.0 - update) * activate(1, inputs[2] + recalled) + update * hidden
                };
                if linear_before_reset {
                    vec![blend(update, reset * recalled, states[0])]
                } else {
                    // The first half of a step leaves the reset state to be multiplied, and saves what the second needs.
                    let (hidden, saved_update, half) = (states[0], states[2], states[3]);
                    let next = half.equal(0.0).select(reset * hidden, blend(saved_update, recalled, states[1]));
                    vec![next, hidden, update, 1.0 - half]
                }
            }
            Kind::Lstm { input_forget } => {
                let opening = |gate: usize, cell: Expr<'g>| {
                    activate(0, plus(sum(gate), extras.get(gate).map(|&peephole| peephole * cell)))
                };
                let admit = opening(0, states[1]);
                let keep = if input_forget { 1.0 - admit } else { opening(2, states[1]) };
                let cell = keep * states[1] + admit * activate(1, sum(3));
                vec![opening(1, cell) * self.activations[2].apply(cell), cell]
            }
        };
        if !self.has_lengths {
            return next;
        }
        next.iter().zip(states).map(|(&next, &state)| operands[0].equal(0.0).select(state, next)).collect()
    }

    /// What [`sardonyx_ir::Builder::recur`] gives. A step with two products in a row is taken in two halves.
    fn run<'g>(&self, initial: Expr<'g>, weights: Expr<'g>, operands: &[Expr<'g>]) -> Result<Expr<'g>> {
        let recur = |initial: Expr<'g>, operands: &[Expr<'g>]| {
            initial.builder.recur(
                initial,
                weights,
                operands,
                self.backwards,
                self.is_half,
                &|states, products, operands| self.step(states, products, operands),
            )
        };
        if self.kind != (Kind::Gru { linear_before_reset: false }) {
            return recur(initial, operands);
        }
        let doubled: Vec<Expr> = operands.iter().map(|&operand| repeat(operand, 0, 2.into(), 1)).collect();
        let halves = recur(initial.pad(0, 0, 3, 0.0), &doubled)?.slice(0, 0, 1);
        let second_halves = |(layer, &is_backwards): (usize, &bool)| {
            halves.slice(3, layer, 1).slice_by(1, i64::from(!is_backwards), operands[0].dim(0), 2)
        };
        Ok(initial.builder.concat(&Vec::from_iter(self.backwards.iter().enumerate().map(second_halves)), 3))
    }
}

fn stack<'g>(parts: &[Expr<'g>]) -> Expr<'g> {
    parts[0].builder.concat(&parts.iter().map(|part| part.unsqueeze(0)).collect::<Vec<_>>(), 0)
}

/// The activations of each direction in turn.
fn activations(node: &Node, kind: Kind, directions: usize) -> Result<Vec<Activation>> {
    let defaults = kind.parts().2.repeat(directions);
    let names = node.attribute("activations", defaults.clone())?;
    ensure!(names.len() >= defaults.len(), Model, "the activations are {names:?}, but {} are needed", defaults.len());
    let values = |name: &str| node.attribute::<Vec<f64>>(name, Vec::new()).map(Vec::into_iter);
    let mut parameters = [values("activation_alpha")?, values("activation_beta")?];
    names[..defaults.len()].iter().map(|name| Activation::with(name, &mut |which| parameters[which].next())).collect()
}

fn layer<'g>(node: &Node<'g>, kind: Kind, weights: Weights<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let backwards: &[bool] = node
        .choice("direction", &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])])?;
    let ((gates, states, defaults), batch_first) = (kind.parts(), node.attribute("layout", false)?);
    let relayout = |x: Expr<'g>| if batch_first && x.rank() > 1 { x.swap_axes(0, 1) } else { x };
    let (x, recurrent) = (relayout(node.float_input(0)?), weights(node, 2)?);
    let [steps, batch, features] = node.sizes_of("X", x)?;
    let size = node.optional_attribute::<i64>("hidden_size")?.map_or(recurrent.dim(2), Dim::from);
    let (directions, width) = (Dim::from(backwards.len()), size * gates);
    let recurrent = regroup(node.shaped("R", recurrent, &[directions, width, size])?, 1..2, &[gates.into(), size]);
    let lengths =
        node.optional_shaped("sequence_lens", 4, &[batch])?.map(|lengths| on_axis(lengths.cast(DType::I64), 1, 4));
    let zeros = node.builder.full(x.dtype(), &[directions, batch, size], 0.0);
    let initial = |state: usize| {
        node.shaped("an initial state", node.optional(5 + state).map_or(zeros, relayout), &zeros.shape())
    };
    let initial = stack(&(0..states).map(initial).collect::<Result<Vec<_>>>()?).widen();

    // From here on values are `[steps, batch, directions, ..]`. A direction that runs backwards keeps its initial state
    // until it reaches the end of a sequence.
    let projection = merge(node.shaped("W", weights(node, 1)?, &[directions, width, features])?, 0..2).transposed();
    let projected =
        merge(x, 0..2).matmul(projection.cast(x.dtype())).widen().reshape(&[steps, batch, directions, width]);
    let running = lengths.map(|lengths| positions(projected, 0).less(lengths));
    let operands = step_operands(node, kind, projected, running, size)?;

    let (activations, clip) = (activations(node, kind, backwards.len())?, node.optional_attribute("clip")?);
    let together = if activations.ends_with(&activations[..defaults.len()]) { backwards.len() } else { 1 };
    let run = |first: usize| {
        let (activations, backwards) = (&activations[first * defaults.len()..], &backwards[first..first + together]);
        let formula = Formula {
            kind,
            activations,
            clip,
            backwards,
            has_lengths: lengths.is_some(),
            is_half: x.dtype().is_half(),
        };
        let operands: Vec<Expr> = operands.iter().map(|operand| operand.slice(2, first, together)).collect();
        formula.run(initial.slice(1, first, together), recurrent.slice(0, first, together), &operands)
    };
    let history = node.builder.concat(&(0..backwards.len()).step_by(together).map(run).collect::<Result<Vec<_>>>()?, 3);

    let y = running.map_or(at(history, 0, 0), |running| running.select(at(history, 0, 0), 0.0));
    let last = |state: usize| {
        let end = |direction: usize| if backwards[direction] { Dim::ZERO } else { steps - 1 };
        let own = |direction: usize| at(at(at(history, 0, state), 2, direction), 0, end(direction));
        if steps == Dim::ZERO { at(initial, 0, state) } else { stack(&Vec::from_iter((0..backwards.len()).map(own))) }
    };
    let outputs = [y.transpose(if batch_first { &[1, 0, 2, 3] } else { &[0, 2, 1, 3] })].into_iter();
    Ok(outputs.chain((0..states).map(|state| relayout(last(state)))).map(|y| y.cast(x.dtype())).collect())
}

/// The operands of [`Formula::step`] for every step, from the projected inputs `[steps, batch, directions, gates * size]`.
fn step_operands<'g>(
    node: &Node<'g>,
    kind: Kind,
    projected: Expr<'g>,
    running: Option<Expr<'g>>,
    size: Dim,
) -> Result<Vec<Expr<'g>>> {
    let (gates, directions) = (kind.parts().0, projected.dim(2));
    let parameter = |name: &str, input: usize, parts: usize| {
        let values = node.optional_shaped(name, input, &[directions, size * parts])?;
        Ok::<_, sardonyx_ir::Error>(values.map(|values| values.cast(projected.dtype()).unsqueeze(0).unsqueeze(0)))
    };
    let part = |values: Expr<'g>, first: usize, count: usize| values.slice(3, size * first, size * count);
    let (mut inputs, mut extras) = (projected, Vec::new());
    if let Some(biases) = parameter("B", 3, 2 * gates)? {
        // The reset gate of a GRU may scale the last recurrent bias, so that one stays apart.
        let merged = if matches!(kind, Kind::Gru { .. }) { gates - 1 } else { gates };
        inputs =
            inputs + (part(biases, 0, gates) + part(biases, gates, merged).pad(3, 0, size * (gates - merged), 0.0));
        extras.extend((merged..gates).map(|gate| part(biases, gates + gate, 1)));
    }
    extras
        .extend(parameter("P", 7, 3)?.into_iter().flat_map(|peepholes| [0, 1, 2].map(|gate| part(peepholes, gate, 1))));
    let running = running.map(|running| running.cast(projected.dtype()));
    let operands = running.into_iter().chain((0..gates).map(|gate| part(inputs, gate, 1))).chain(extras);
    Ok(operands.map(|operand| operand.broadcast_to(&part(projected, 0, 1).shape())).collect())
}
