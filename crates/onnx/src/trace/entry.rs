//! What a trace knows when it starts: its position, and the types and sizes of the values that are alive there.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use sardonyx_ir::{DType, Dim, Op, Origin, Result, Value, bail};

use super::Reader;
use crate::code::Slot;
use crate::{Item, Model, Size};

/// The type and sizes of a tensor.
pub type Layout<'a> = (DType, &'a [usize]);

/// The number of the first graph input that stands for a [`Held::Shape`], and that no graph may read.
pub(super) const FIRST_WITHOUT_DATA: usize = usize::MAX / 2;

/// Where a segment starts. Equal entries trace to equal segments, wherever the guards agree.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Entry {
    pub(super) position: usize,
    /// How many inputs the segment has, apart from the last: a uint64 that differs each time that a segment runs.
    pub(super) inputs: usize,
    /// For each output of the model, whether the caller wants it.
    pub(super) wanted: Arc<[bool]>,
    pub(super) slots: Vec<(Slot, Item<Held>)>,
    /// What the instruction at the position has read or settled so far, in order.
    pub(super) answers: Vec<Held>,
    /// Tensors of the slots whose nonzero elements have been found, each with their coordinates.
    pub(super) found: Vec<[Held; 2]>,
    /// The numbers of the inputs that are lists.
    pub(super) lists: Vec<usize>,
    /// The nodes that compute each [`Held::Constant`].
    pub(super) constants: Vec<ConstantNode>,
}

pub(super) type ConstantNode = (Op, Vec<Value>, DType, Vec<Dim>, Origin);

/// How a tensor gets into a segment.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Held {
    /// As the graph's input with this number.
    Input(usize, DType, Vec<Extent>),
    /// As a shape and elements that are all sizes.
    Sizes(DType, Vec<Dim>, Vec<Extent>),
    /// By being built again from weights, so that it still folds.
    Constant(Value),
    /// Without its data.
    Shape(DType, Vec<Extent>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Extent {
    Fixed(i64),
    Symbol(usize),
}

impl Model {
    /// Checks a run's inputs, and gives the entry of its first segment and the values of that one's symbols. The
    /// segment's inputs are the tensors of `inputs`, in order.
    pub fn enter(&self, inputs: &[Item<Layout>], wanted: Arc<[bool]>) -> Result<(Entry, Vec<i64>)> {
        let (mut slots, mut symbols, mut named, mut count) = (Vec::new(), Vec::new(), FxHashMap::default(), 0);
        for (slot, (port, input)) in self.inputs.iter().zip(inputs).enumerate() {
            match input {
                Item::None if port.default.is_some() => continue,
                Item::None if !port.optional => bail!(Input, "input {:?} is missing", port.name),
                Item::Tensor(_) if port.sequence => bail!(Input, "input {:?} must be a sequence of tensors", port.name),
                Item::Sequence(_) if !port.sequence => bail!(Input, "input {:?} must be a tensor", port.name),
                Item::Sequence(tensors) if tensors.iter().any(|tensor| tensor.0 != tensors[0].0) => {
                    bail!(Input, "the tensors of input {:?} differ in their type", port.name)
                }
                _ => {}
            }
            let declared = port.shape.as_deref().filter(|_| !port.sequence).unwrap_or_default();
            let held = input.try_map(|&(dtype, shape)| {
                port.check(dtype, shape)?;
                let extent = |(axis, &size): (usize, &usize)| {
                    let mut fresh = || {
                        symbols.push(size as i64);
                        Extent::Symbol(symbols.len() - 1)
                    };
                    match declared.get(axis) {
                        Some(Size::Fixed(_)) => Extent::Fixed(size as i64),
                        Some(Size::Named(name)) => *named.entry((name, size)).or_insert_with(fresh),
                        _ => fresh(),
                    }
                };
                count += 1;
                Ok(Held::Input(count - 1, dtype, shape.iter().enumerate().map(extent).collect()))
            });
            slots.push((slot, held?));
        }
        Ok((Entry { inputs: count, wanted, slots, ..Entry::default() }, symbols))
    }
}

impl Entry {
    /// Builds the slots, and tells the reader what is known already.
    pub(super) fn build(&self, reader: &Reader, symbols: &[i64]) -> FxHashMap<Slot, Item<Value>> {
        let builder = reader.builder;
        let symbols: Vec<Dim> = symbols.iter().map(|&hint| builder.sizes().symbol(hint)).collect();
        let dims = |extents: &[Extent]| -> Vec<Dim> {
            let dim = |extent: &Extent| match *extent {
                Extent::Fixed(value) => value.into(),
                Extent::Symbol(number) => symbols[number],
            };
            extents.iter().map(dim).collect()
        };
        let mut constants = Vec::new();
        for (op, inputs, dtype, shape, origin) in &self.constants {
            builder.set_origin(origin.clone());
            let inputs: Vec<_> = inputs.iter().map(|input| constants[input.0]).collect();
            constants.push(builder.add(op.clone(), &inputs, *dtype, shape));
        }
        builder.set_origin("the inputs".into());
        let mut without_data = FIRST_WITHOUT_DATA;
        let mut build = |held: &Held| match held {
            Held::Input(number, dtype, shape) => builder.input(*number, *dtype, &dims(shape)).value,
            Held::Sizes(dtype, shape, values) => builder.add(Op::Sizes(dims(values)), &[], *dtype, shape).value,
            Held::Constant(value) => constants[value.0].value,
            Held::Shape(dtype, shape) => {
                without_data += 1;
                builder.input(without_data, *dtype, &dims(shape)).value
            }
        };
        let slots = self.slots.iter().map(|(slot, item)| (*slot, item.map(&mut build))).collect();
        let state = &mut *reader.state.borrow_mut();
        state.lists = self.lists.clone();
        state.found = self.found.iter().map(|pair| pair.each_ref().map(&mut build)).collect();
        (state.answers, state.draw) = (self.answers.iter().map(build).collect(), self.inputs);
        slots
    }
}
