//! Ends the trips of a loop. Several trips of a short body share a segment, and so a launch and a wait.

use rustc_hash::FxHashMap;
use sardonyx_ir::{Dim, Expr, Result, bail};

use super::entry::Held;
use super::handover::{Handover, check_layers};
use super::{End, Sequence, Tracer};
use crate::Item;
use crate::code::{Instruction, Slot};

/// How many trips may share a segment. With so few choices, a loop needs few plans however many trips it makes.
const BATCHES: [usize; 2] = [16, 4];

/// The most instructions in the trips of one segment. Longer ones take far more time than ending a segment does.
const MOST_INSTRUCTIONS: usize = 512;

/// The most elements that a trip which shares a segment lays on a pile. They are copied once more, to join them.
const MOST_PILED: i64 = 1 << 20;

/// The trips of one loop that the current segment has been through.
#[derive(Default)]
pub(super) struct Trips<'g> {
    /// The position of the latest branch, and how many probes there were after it.
    pub last_branch: Option<(usize, usize)>,
    /// How many there are to be.
    batch: Option<usize>,
    /// For each pile, what they have laid on it.
    layers: FxHashMap<Slot, Vec<Expr<'g>>>,
}

impl<'g> Tracer<'g> {
    /// Ends a trip, and with it the segment unless the next trip follows in this one.
    pub(super) fn repeat(
        &mut self,
        position: usize,
        head: usize,
        carried: usize,
    ) -> Result<Option<(Vec<Expr<'g>>, End)>> {
        let instruction = &self.model.code.instructions[position];
        self.builder.set_origin(instruction.origin.clone());
        let mut changes = Vec::new();
        for (number, (&input, &output)) in instruction.inputs.iter().zip(&instruction.outputs).enumerate() {
            let Some(slot) = output else { continue };
            let (new, old) = (self.read(input)?, self.read(output)?);
            match new {
                _ if number < carried => changes.push(Change { slot, old, new }),
                Item::Tensor(top) => {
                    let layers = self.trips.layers.entry(slot).or_default();
                    layers.last().or(old.tensors().first()).map_or(Ok(()), |&below| check_layers(top, below))?;
                    layers.push(top);
                }
                _ => bail!(Model, "a scan output must be a tensor"),
            }
        }
        if !self.stays(head, position - head, &changes)? {
            return self.hand_over(instruction, head, &changes).map(Some);
        }
        self.slots.extend(changes.iter().map(|change| (change.slot, change.new.map(|x| x.value))));
        self.reader.state.borrow_mut().trip += 1;
        Ok(None)
    }

    /// Whether the next trip belongs to this segment. That takes a body that neither branches nor reads a value, and
    /// that keeps its shapes: otherwise each combination of the trips' courses would need a plan.
    fn stays(&mut self, head: usize, length: usize, changes: &[Change<'g>]) -> Result<bool> {
        let (sizes, state) = (self.builder.sizes(), self.reader.state.borrow());
        let &[_, limit, condition] = &self.model.code.instructions[head].inputs[..] else { return Ok(false) };
        let is_steady = |Change { slot, old, new }: &Change| {
            let same = |equal: fn(&Expr, &Expr) -> bool| {
                let (old, new) = (old.tensors(), new.tensors());
                old.len() <= new.len() && old.iter().zip(new).all(|(old, new)| equal(old, new))
            };
            match Some(*slot) == condition {
                true => same(|old, new| old.value == new.value || new.as_scalar() == Some(1.0)),
                false => same(|old, new| (old.dtype(), old.shape()) == (new.dtype(), new.shape())),
            }
        };
        let is_small = |layers: &Vec<Expr>| layers.last().is_none_or(|top| sizes.at_most(top.count(), MOST_PILED));
        if self.trips.last_branch != Some((head, state.probes.len())) || !changes.iter().all(is_steady) {
            return Ok(false);
        }
        let (Some(number), Some(limit)) = (size(&changes[0].old), size(&self.read(limit)?)) else { return Ok(false) };
        let fits = |&batch: &usize| {
            batch * length <= MOST_INSTRUCTIONS
                && sizes.at_most(number + batch, limit)
                && self.trips.layers.values().all(is_small)
        };
        let batch = self.trips.batch.or_else(|| BATCHES.into_iter().find(fits));
        self.trips.batch = batch;
        Ok(Some(state.trip + 1) < batch)
    }

    /// Ends the segment before the trip that takes these values.
    fn hand_over(&mut self, repeat: &Instruction, head: usize, changes: &[Change<'g>]) -> Result<(Vec<Expr<'g>>, End)> {
        let mut handover = Handover::new(self.reader);
        for (number, Change { slot, old, new }) in changes.iter().enumerate() {
            let mut before = old.tensors().iter().copied();
            let held = match new {
                Item::Tensor(x) if number == 0 => Item::Tensor(handover.trip_number(*x)?),
                _ => self
                    .listed(&mut handover, new, old)
                    .unwrap_or_else(|| new.map(|&x| handover.carry(x, before.next()))),
            };
            if self.model.code.instructions[head].inputs.contains(&Some(*slot)) {
                held.tensors().iter().for_each(|held| handover.read_back(held));
            }
            handover.slots.push((*slot, held));
            self.slots.remove(slot);
        }
        for (slot, item) in self.alive(head) {
            let held = self.piled(&mut handover, slot, &item).or_else(|| self.listed(&mut handover, &item, &item));
            let held = held.unwrap_or_else(|| item.map(|&x| handover.keep(x)));
            handover.slots.push((slot, held));
        }
        self.builder.check()?;
        let (outputs, next) = handover.finish(self.entry, head, format!("{} starts its next trip", repeat.origin));
        Ok((outputs, End::Next(Box::new(next))))
    }

    /// Hands over a sequence as a list, if it is long or its length has changed.
    fn listed(&self, handover: &mut Handover<'g>, new: &Item<Expr<'g>>, old: &Item<Expr<'g>>) -> Option<Item<Held>> {
        let Item::Sequence(tensors) = new else { return None };
        let request = Sequence::new(self.reader, tensors).to_list(old.tensors().len())?;
        Some(Item::Sequence(vec![handover.request(request)]))
    }

    /// Hands over the pile in a slot, if this segment has added to it.
    pub(super) fn piled(&self, handover: &mut Handover<'g>, slot: Slot, below: &Item<Expr<'g>>) -> Option<Item<Held>> {
        let top = self.builder.concat(self.trips.layers.get(&slot)?, 0);
        Some(Item::Tensor(handover.pile(top, below.tensors().first().copied())))
    }
}

/// What a trip does to a slot that the loop carries. The first is the trip's number.
struct Change<'g> {
    slot: Slot,
    old: Item<Expr<'g>>,
    new: Item<Expr<'g>>,
}

fn size(item: &Item<Expr>) -> Option<Dim> {
    item.tensors().first()?.as_dims()?.first().copied()
}
