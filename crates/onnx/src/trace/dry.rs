//! Traces a model without data, guessing the sizes and values that it leaves open.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use sardonyx_ir::{Builder, Error, Graph, Op, Result, Tensor};

use super::entry::{Entry, Extent, Held};
use super::{End, Evaluate, Layout, Reader, Segment, Tracer};
use crate::code::Step;
use crate::{Item, Model, Size};

/// What stands in for open sizes, and for the elements of values that are only known in a run.
#[derive(Clone, Copy)]
struct Guess {
    size: usize,
    element: f64,
}

const GUESSES: [Guess; 2] = [Guess { size: 64, element: 1.0 }, Guess { size: 1, element: 0.0 }];

/// As a size, this is the least that stays a symbol, and so stands for most others.
const LIKELY_ELEMENT: f64 = 2.0;
/// A wrong guess may size a table that is worked out while compiling.
const LARGEST_ELEMENT: f64 = 512.0;

/// Makes up the values that an instruction reads.
struct Guesser<'a> {
    evaluate: Evaluate<'a>,
    element: f64,
}

impl Guesser<'_> {
    fn evaluate(&self, graph: &Graph) -> Result<Tensor> {
        (self.evaluate)(&graph.rewrite(|builder, value, _| {
            let node = &graph[value];
            Ok(matches!(node.op, Op::Input(_)).then(|| builder.full(node.dtype, &node.shape, self.element)))
        })?)
    }
}

/// How an instruction fared, and whether that is certain.
type Finding = (Result<()>, bool);

impl Model {
    /// Everything that is known to keep the model from running: unsupported operators, attributes and types, and
    /// inconsistent graphs. `evaluate` is only given graphs without inputs.
    pub fn refusals(&self, evaluate: Evaluate) -> Vec<Error> {
        let mut failures = self.survey(GUESSES[0], evaluate);
        failures.retain(|_, (outcome, _)| outcome.is_err());
        // A failure that the guess has caused changes or goes away under another guess.
        let doubtful = failures.values().any(|(_, certain)| !certain);
        let second = if doubtful { self.survey(GUESSES[1], evaluate) } else { BTreeMap::new() };
        let confirm = |(position, (outcome, certain)): (usize, Finding)| {
            let confirmed = match second.get(&position) {
                _ if certain => true,
                Some((again, _)) => *again == outcome && !matches!(outcome, Err(Error::Input(_))),
                None => matches!(outcome, Err(Error::Unsupported(_))),
            };
            outcome.err().filter(|_| confirmed)
        };
        self.unsupported
            .iter()
            .cloned()
            .map(Error::Unsupported)
            .chain(failures.into_iter().filter_map(confirm))
            .collect()
    }

    /// Visits every instruction once, whatever the branches say, and skips those whose inputs are unknown.
    fn survey(&self, guess: Guess, evaluate: Evaluate) -> BTreeMap<usize, Finding> {
        let (entry, symbols) = self.guess_entry(guess.size);
        let guessed = Cell::new(self.inputs.iter().any(|port| !port.is_static() && port.default.is_none()));
        let guesser = Guesser { evaluate, element: guess.element };
        let evaluate = |graph: &Graph| {
            guessed.set(guessed.get() || !graph.inputs().is_empty());
            guesser.evaluate(graph)
        };
        let builder = Builder::new(Arc::default());
        let _collecting = builder.sizes().formulas.collect();
        let reader = Reader::new(&builder, &evaluate, true);
        let mut tracer = match Tracer::new(self, &entry, &symbols, &reader) {
            Ok(tracer) => tracer,
            Err(error) => return [(0, (Err(error), !guessed.get()))].into(),
        };
        let (mut findings, mut conditional_until) = (BTreeMap::new(), 0);
        for (position, instruction) in self.code.instructions.iter().enumerate() {
            let outcome = tracer.visit(position);
            // Code that may never run need not suit these sizes.
            let counts = |outcome: &Result<()>| {
                position >= conditional_until || matches!(outcome, Ok(()) | Err(Error::Unsupported(_)))
            };
            findings.extend(outcome.filter(counts).map(|outcome| (position, (outcome, !guessed.get()))));
            if let Step::Branch { otherwise: end, .. } | Step::Jump(end) = instruction.step {
                conditional_until = conditional_until.max(end);
                guessed.set(true);
            }
        }
        findings
    }

    fn guess_entry(&self, size: usize) -> (Entry, Vec<i64>) {
        let extent =
            |size: &Size| if let Size::Fixed(size) = size { Extent::Fixed(*size as i64) } else { Extent::Symbol(0) };
        let open = self.inputs.iter().enumerate().filter(|(_, port)| port.default.is_none());
        let slots = open.filter_map(|(slot, port)| {
            let held = Held::Input(slot, port.dtype?, port.shape.as_ref()?.iter().map(extent).collect());
            Some((slot, if port.sequence { Item::Sequence(vec![held]) } else { Item::Tensor(held) }))
        });
        let wanted = vec![true; self.outputs.len()].into();
        (Entry { inputs: self.inputs.len(), wanted, slots: slots.collect(), ..Entry::default() }, vec![size as i64])
    }

    /// The segments that a run with such inputs goes through, with at most two segments of each loop. Values that only a
    /// run can give are guessed, so the last entry may be an error that a real run would not meet.
    pub fn outline(&self, inputs: &[Item<Layout>], evaluate: Evaluate) -> Vec<Result<Segment>> {
        let guesser = Guesser { evaluate, element: LIKELY_ELEMENT };
        let evaluate = |graph: &Graph| guesser.evaluate(graph);
        let mut start = self.enter(inputs, vec![true; self.outputs.len()].into());
        let (mut segments, mut repeated) = (Vec::new(), FxHashSet::default());
        loop {
            let segment = start.and_then(|(entry, symbols)| self.trace(&entry, &symbols, &evaluate));
            let Ok(Segment { graph, end: End::Next(next), .. }) = &segment else {
                segments.push(segment);
                return segments;
            };
            let mut entry = next.entry.clone();
            if let Step::Branch { otherwise, .. } = self.code.instructions[entry.position].step
                && entry.answers.is_empty()
                && !repeated.insert(entry.position)
            {
                entry.position = otherwise;
            }
            start = Ok((entry, graph.sizes.hint_shape(&next.symbols)));
            segments.push(segment);
        }
    }

    /// The segments that follow `segment` up to the next branch or failure, with guesses for the values that they read.
    /// Those are mostly counts, which are of the order of the largest size that varies.
    pub fn foresee(&self, segment: &Segment, evaluate: Evaluate) -> impl Iterator<Item = Segment> {
        let largest = segment.graph.sizes.hints().into_iter().max().unwrap_or(0);
        let guesser = Guesser { evaluate, element: (largest as f64).clamp(LIKELY_ELEMENT, LARGEST_ELEMENT) };
        let follow = move |segment: &Segment| {
            let End::Next(next) = &segment.end else { return None };
            let Step::Call(_) = self.code.instructions[next.entry.position].step else { return None };
            let symbols = segment.graph.sizes.hint_shape(&next.symbols);
            self.trace(&next.entry, &symbols, &|graph| guesser.evaluate(graph)).ok()
        };
        std::iter::successors(follow(segment), follow)
    }
}

impl<'g> Tracer<'g> {
    /// Traces one instruction without following it anywhere, unless an input is unknown.
    fn visit(&mut self, position: usize) -> Option<Result<()>> {
        let instruction = &self.model.code.instructions[position];
        let is_known = |slot| self.slots.contains_key(slot) || self.model.code.constants.contains_key(slot);
        let known = instruction.inputs.iter().flatten().all(is_known);
        let written = instruction.outputs.iter().flatten();
        let earlier: FxHashMap<_, _> = written.filter_map(|slot| self.slots.remove_entry(slot)).collect();
        let outcome = match &instruction.step {
            Step::Call(call) | Step::Branch { test: call, .. } if known => {
                let outcome = self.call(call, position);
                outcome.and_then(|(results, attributes)| self.write(instruction, &results).and(attributes))
            }
            Step::Return if known => return Some(self.finish(instruction).map(drop)),
            _ => return None,
        };
        // Where two branches write a slot, only what they agree on is known.
        let layout =
            |item: &Item<_>| item.map(|&value| (self.builder.expr(value).dtype(), self.builder.expr(value).rank()));
        for (slot, item) in earlier {
            if self.slots.get(&slot).is_some_and(|other| layout(other) != layout(&item)) {
                self.slots.remove(&slot);
            }
        }
        Some(outcome.map_err(|error| error.at(&instruction.origin)))
    }
}
