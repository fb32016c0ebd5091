//! Traces a model's instructions into graphs, for given types and sizes.
//!
//! A trace follows branches and calls operators until one needs a value that only running the graph can give, or a loop
//! has made a few trips. What it has built by then is a [`Segment`].

mod dry;
mod entry;
mod handover;
mod lists;
mod reader;
mod trips;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use sardonyx_ir::{Builder, Dim, Error, Expr, Graph, Op, Result, Value, bail, ensure};

use self::entry::FIRST_WITHOUT_DATA;
pub use self::entry::{Entry, Layout};
use self::handover::Handover;
pub use self::handover::{Next, Source};
pub use self::lists::ListStep;
pub(crate) use self::lists::Sequence;
use self::reader::Cut;
pub(crate) use self::reader::Reader;
pub use self::reader::{Evaluate, Probe};
use self::trips::Trips;
use crate::code::{Call, Instruction, Slot, Step};
use crate::node::{Node, Operator};
use crate::{Item, Model};

/// A stretch of a model that runs without the host looking at its values.
///
/// Its symbols are those of its [`Entry`], then the elements of each [`Probe`] in turn. After the inputs that it is
/// handed comes one more, for random operators: a uint64 with no axes that counts the segments that a session has run.
#[derive(Debug)]
pub struct Segment {
    pub graph: Graph,
    pub probes: Vec<Probe>,
    /// The shapes that vary. No guard keeps them within the limit of a tensor's size.
    pub shapes: Vec<Vec<Dim>>,
    pub end: End,
}

/// What comes after a segment.
#[derive(Debug)]
pub enum End {
    Next(Box<Next>),
    /// For each output of the model, the numbers of the graph's outputs that make it up. They count up from 0.
    Return(Vec<Item<usize>>),
}

struct Tracer<'g> {
    model: &'g Model,
    entry: &'g Entry,
    builder: &'g Builder,
    reader: &'g Reader<'g>,
    slots: FxHashMap<Slot, Item<Value>>,
    trips: Trips<'g>,
}

/// What an operator gave, and whether it honoured all its attributes.
type Outcome<'g> = (Vec<Item<Expr<'g>>>, Result<()>);

impl Model {
    /// Traces the segment that starts at `entry`, whose symbols have these values for now.
    pub fn trace(&self, entry: &Entry, symbols: &[i64], evaluate: Evaluate) -> Result<Segment> {
        let builder = Builder::new(Arc::default());
        let _collecting = builder.sizes().formulas.collect();
        let reader = Reader::new(&builder, evaluate, false);
        let (outputs, end) = Tracer::new(self, entry, symbols, &reader)?.run()?;
        let (graph, probes) = (builder.graph(&outputs), reader.state.take().probes);
        let mut nodes = probes.iter().flat_map(|probe| &probe.graph.nodes).chain(&graph.nodes);
        let lacks_data = nodes.any(|node| matches!(node.op, Op::Input(FIRST_WITHOUT_DATA..)));
        let origin = &self.code.instructions[entry.position].origin;
        ensure!(!lacks_data, Internal, "{origin} uses an input that it did not settle");
        Ok(Segment { graph, probes, shapes: builder.varying_shapes(), end })
    }
}

impl<'g> Tracer<'g> {
    fn new(model: &'g Model, entry: &'g Entry, symbols: &[i64], reader: &'g Reader<'g>) -> Result<Self> {
        let slots = entry.build(reader, symbols);
        reader.builder.check()?;
        Ok(Self { model, entry, builder: reader.builder, reader, slots, trips: Trips::default() })
    }

    fn run(mut self) -> Result<(Vec<Expr<'g>>, End)> {
        let mut position = self.entry.position;
        loop {
            let instruction = &self.model.code.instructions[position];
            let at = |error: Error| error.at(&instruction.origin);
            position = match &instruction.step {
                Step::Call(call) | Step::Branch { test: call, .. } => {
                    let outcome = self.call(call, position);
                    let cut = self.reader.state.borrow().cut;
                    if let Some(cut) = cut {
                        return Ok(self.cut(position, cut));
                    }
                    let (results, attributes) = outcome.map_err(at)?;
                    attributes.and_then(|()| self.write(instruction, &results)).map_err(at)?;
                    if let Step::Branch { .. } = instruction.step {
                        self.trips.last_branch = Some((position, self.reader.state.borrow().probes.len()));
                    }
                    match (&instruction.step, &results[..]) {
                        (Step::Branch { otherwise, .. }, [Item::Tensor(test)]) if test.as_scalar() == Some(0.0) => {
                            *otherwise
                        }
                        _ => position + 1,
                    }
                }
                Step::Jump(target) => *target,
                Step::Repeat { head, carried } => match self.repeat(position, *head, *carried).map_err(at)? {
                    Some(end) => return Ok(end),
                    None => *head,
                },
                Step::Return => {
                    let (end, cut) = (self.finish(instruction), self.reader.state.borrow().cut);
                    return cut.map_or(end, |cut| Ok(self.cut(position, cut)));
                }
            };
        }
    }

    fn read(&self, slot: Option<Slot>) -> Result<Item<Expr<'g>>> {
        let Some(slot) = slot else { return Ok(Item::None) };
        match (self.slots.get(&slot), self.model.code.constants.get(&slot)) {
            (Some(item), _) => Ok(item.map(|&value| self.builder.expr(value))),
            (_, Some(tensor)) => Ok(Item::Tensor(self.builder.constant(tensor.clone()))),
            _ => bail!(Unsupported, "it needs a value that an unsupported node makes"),
        }
    }

    fn call(&self, call: &'g Call, position: usize) -> Result<Outcome<'g>> {
        let instruction = &self.model.code.instructions[position];
        self.reader.state.borrow_mut().position = position;
        self.builder.set_origin(instruction.origin.clone());
        let inputs = instruction.inputs.iter().map(|&slot| self.read(slot)).collect::<Result<_>>()?;
        let wanted = instruction.outputs.iter().map(Option::is_some).collect();
        let node = Node::new(self.reader, call.opset, inputs, wanted, &call.attributes);
        let results = match call.operator {
            Operator::One(operator) => operator(&node).map(|result| vec![Item::Tensor(result)]),
            Operator::Many(operator) => operator(&node).map(|results| results.into_iter().map(Item::Tensor).collect()),
            Operator::Any(operator) => operator(&node).map(|result| vec![result]),
        };
        let built = self.builder.check();
        let state = &mut *self.reader.state.borrow_mut();
        if state.cut.is_none() {
            state.answers.clear();
            state.asked = 0;
        }
        built?;
        Ok((results?, node.check_attributes()))
    }

    fn write(&mut self, instruction: &Instruction, results: &[Item<Expr<'g>>]) -> Result<()> {
        for (number, slot) in instruction.outputs.iter().enumerate() {
            let Some(slot) = slot else { continue };
            let Some(result) = results.get(number) else { bail!(Unsupported, "output {number} is not supported") };
            self.slots.insert(*slot, result.map(|tensor| tensor.value));
        }
        Ok(())
    }

    /// The slots that may still be read from `position` on, in order.
    fn alive(&self, position: usize) -> Vec<(Slot, Item<Expr<'g>>)> {
        let alive = self.slots.iter().filter(|(slot, _)| self.model.code.lifetimes[**slot].contains(&position));
        let mut alive: Vec<_> =
            alive.map(|(&slot, item)| (slot, item.map(|&value| self.builder.expr(value)))).collect();
        alive.sort_by_key(|(slot, _)| *slot);
        alive
    }

    /// Ends the segment in the middle of the instruction at `position`.
    fn cut(&self, position: usize, cut: Cut) -> (Vec<Expr<'g>>, End) {
        let mut handover = Handover::new(self.reader);
        let answers = self.reader.state.borrow().answers.clone();
        for (number, &answer) in answers.iter().enumerate() {
            let (answer, is_read) = (self.builder.expr(answer), cut == Cut::Read && number + 1 == answers.len());
            let held = if is_read { handover.store(answer, &answer.shape()) } else { handover.keep(answer) };
            // An operator settles a lone integer or bool because it is a count or flag that it reads next.
            if is_read || answer.rank() == 0 && !answer.dtype().is_float() {
                handover.read_back(&held);
            }
            handover.answers.push(held);
        }
        let requests = std::mem::take(&mut self.reader.state.borrow_mut().requests);
        for request in requests {
            let held = handover.request(request);
            handover.answers.push(held);
        }
        for (slot, item) in self.alive(position) {
            let needed = cut != Cut::Settle || self.model.code.lifetimes[slot].contains(&(position + 1));
            let piled = self.piled(&mut handover, slot, &item);
            let held =
                piled.unwrap_or_else(|| item.map(|&x| if needed { handover.keep(x) } else { handover.shape_of(x) }));
            handover.slots.push((slot, held));
        }
        handover.keep_found();
        let origin = &self.model.code.instructions[position].origin;
        let reason = match cut {
            Cut::Read => format!("{origin} needs a computed value on the host"),
            Cut::List => format!("{origin} needs a sequence that the host holds"),
            Cut::Settle => format!("{origin} has a size that depends on data"),
        };
        let (outputs, next) = handover.finish(self.entry, position, reason);
        (outputs, End::Next(Box::new(next)))
    }

    fn finish(&self, instruction: &Instruction) -> Result<(Vec<Expr<'g>>, End)> {
        self.builder.set_origin(instruction.origin.clone());
        let (mut outputs, mut results) = (Vec::new(), Vec::new());
        for (number, &slot) in instruction.inputs.iter().enumerate() {
            let item = if self.entry.wanted[number] { self.output(number, slot)? } else { Item::None };
            results.push(item.map(|&x| {
                outputs.push(x);
                outputs.len() - 1
            }));
        }
        Ok((outputs, End::Return(results)))
    }

    fn output(&self, number: usize, slot: Option<Slot>) -> Result<Item<Expr<'g>>> {
        let (item, port) = (self.read(slot)?, &self.model.outputs[number]);
        for dtype in item.tensors().iter().map(|tensor| tensor.dtype()) {
            let declared = port.dtype.unwrap_or(dtype);
            ensure!(dtype == declared, Model, "output {:?} is declared as {declared}, but is {dtype}", port.name);
        }
        let Item::Sequence(tensors) = item else { return Ok(item) };
        Sequence::new(self.reader, &tensors).tensors().map(Item::Sequence)
    }
}
