//! A model as a flat list of instructions over numbered slots.

use std::ops::Range;

use rustc_hash::FxHashMap;
use sardonyx_ir::{Origin, Tensor};

use crate::attribute::Attribute;
use crate::node::Operator;

/// The place of one of the model's values. Its inputs are the first slots.
pub(crate) type Slot = usize;

#[derive(Default)]
pub(crate) struct Code {
    /// The last one is the only [`Step::Return`].
    pub instructions: Vec<Instruction>,
    /// What a slot holds if nothing is written to it.
    pub constants: FxHashMap<Slot, Tensor>,
    /// For each slot, the positions from which its value may still be read.
    pub lifetimes: Vec<Range<usize>>,
}

pub(crate) struct Instruction {
    pub step: Step,
    /// `None` for one that is left out.
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub origin: Origin,
}

pub(crate) enum Step {
    Call(Call),
    /// Goes to `otherwise` unless the test, which gives a constant bool, holds.
    Branch {
        test: Call,
        otherwise: usize,
    },
    /// Goes forward.
    Jump(usize),
    /// Ends a trip of the loop whose [`Step::Branch`] is at `head`. The first `carried` inputs, of which the very first
    /// is the trip's number, replace their outputs all at once. Each of the others is laid on the pile in its output.
    Repeat {
        head: usize,
        carried: usize,
    },
    /// The inputs are the model's outputs.
    Return,
}

pub(crate) struct Call {
    pub operator: Operator,
    pub opset: i64,
    pub attributes: Vec<(String, Attribute)>,
}

impl Code {
    /// A slot that can be read from the next instruction on.
    pub fn slot(&mut self) -> Slot {
        self.lifetimes.push(self.instructions.len()..0);
        self.lifetimes.len() - 1
    }

    pub fn constant(&mut self, tensor: Tensor) -> Slot {
        let slot = self.slot();
        self.constants.insert(slot, tensor);
        slot
    }

    /// Appends an instruction, and gives its position.
    pub fn push(&mut self, instruction: Instruction) -> usize {
        let position = self.instructions.len();
        for &slot in instruction.inputs.iter().flatten() {
            self.lifetimes[slot].end = position + 1;
        }
        if let Step::Repeat { head, .. } = instruction.step {
            // The next trip needs again whatever this one took from outside the loop.
            let read = self.instructions[head..].iter().flat_map(|earlier| &earlier.inputs);
            for &slot in read.chain(&instruction.outputs).flatten() {
                if self.lifetimes[slot].start <= head {
                    self.lifetimes[slot].end = position + 1;
                }
            }
        }
        self.instructions.push(instruction);
        position
    }

    /// Makes the branch or jump at `position` lead to the next instruction to be appended.
    pub fn land(&mut self, position: usize) {
        let here = self.instructions.len();
        if let Step::Branch { otherwise: target, .. } | Step::Jump(target) = &mut self.instructions[position].step {
            *target = here;
        }
    }
}
