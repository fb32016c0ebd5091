//! Hands the values that outlive a segment over to the next one, keeping what is known about them.

use rustc_hash::FxHashMap;
use sardonyx_ir::{Dim, Expr, Op, Result, Value, bail, ensure};

use super::entry::{ConstantNode, Entry, Extent, FIRST_WITHOUT_DATA, Held};
use super::lists::{ListStep, Request};
use super::reader::Reader;
use crate::Item;
use crate::code::Slot;

/// The segment that follows another, and how it gets its inputs and symbols.
#[derive(Debug)]
pub struct Next {
    pub entry: Entry,
    /// No input or output of the earlier segment is named twice.
    pub inputs: Vec<Source>,
    /// What the host does with lists before the segment starts.
    pub list_steps: Vec<ListStep>,
    /// In terms of the earlier segment's symbols.
    pub symbols: Vec<Dim>,
    /// The outputs of the earlier segment that will be read on the host.
    pub read_back: Vec<usize>,
    /// Those that go on a pile or into a list.
    pub gathered: Vec<usize>,
    /// Why the earlier segment ends, for people.
    pub reason: String,
}

/// Where an input of a segment comes from, in the segment before it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    Input(usize),
    Output(usize),
    /// A tensor from each trip of a loop, joined along the first axis: those of the input `below`, then the output `top`.
    Pile {
        below: Option<usize>,
        top: usize,
    },
    /// What this one of the [`Next::list_steps`] gives.
    ListStep(usize),
}

/// Fails unless `top` can lie on `below` in a pile.
pub(super) fn check_layers(top: Expr, below: Expr) -> Result<()> {
    let (dtype, before) = (top.dtype(), below.dtype());
    ensure!(dtype == before, Input, "a loop gathers {dtype} in one trip, but {before} in an earlier one");
    let (sizes, shape, earlier) = (top.builder.sizes(), &top.shape()[1..], &below.shape()[1..]);
    let (now, then) = (sizes.hint_shape(shape), sizes.hint_shape(earlier));
    let alike = sizes.same_shape(shape, earlier);
    ensure!(alike, Input, "a scan output has the shape {now:?} in one trip, but {then:?} in an earlier one");
    Ok(())
}

pub(super) struct Handover<'g> {
    reader: &'g Reader<'g>,
    outputs: Vec<Expr<'g>>,
    inputs: Vec<Source>,
    list_steps: Vec<ListStep>,
    symbols: Vec<Dim>,
    shared: FxHashMap<Dim, Extent>,
    constants: Vec<Expr<'g>>,
    held: FxHashMap<Value, Held>,
    read_back: Vec<usize>,
    gathered: Vec<usize>,
    found: Vec<[Held; 2]>,
    pub slots: Vec<(Slot, Item<Held>)>,
    pub answers: Vec<Held>,
}

impl<'g> Handover<'g> {
    pub fn new(reader: &'g Reader<'g>) -> Self {
        Self {
            reader,
            outputs: Vec::new(),
            inputs: Vec::new(),
            list_steps: Vec::new(),
            symbols: Vec::new(),
            shared: FxHashMap::default(),
            constants: Vec::new(),
            held: FxHashMap::default(),
            read_back: Vec::new(),
            gathered: Vec::new(),
            found: Vec::new(),
            slots: Vec::new(),
            answers: Vec::new(),
        }
    }

    /// Hands `x` over in the cheapest way.
    pub fn keep(&mut self, x: Expr<'g>) -> Held {
        match self.for_free(x) {
            Some(held) => held,
            None if matches!(x.node().op, Op::Input(FIRST_WITHOUT_DATA..)) => self.shape_of(x),
            None => self.store(x, &x.shape()),
        }
    }

    /// Hands `x` over without computing it.
    pub fn shape_of(&mut self, x: Expr<'g>) -> Held {
        self.for_free(x).unwrap_or_else(|| Held::Shape(x.dtype(), self.extents(&x.shape())))
    }

    fn for_free(&mut self, x: Expr<'g>) -> Option<Held> {
        if let Some(held) = self.held.get(&x.value) {
            Some(held.clone())
        } else if let Some(values) = x.as_dims() {
            Some(Held::Sizes(x.dtype(), x.shape(), self.extents(&values)))
        } else if self.reader.is_constant(x) {
            self.constants.push(x);
            Some(Held::Constant(Value(self.constants.len() - 1)))
        } else {
            None
        }
    }

    /// Has `x` computed. Sizes that differ from those of `before` become symbols of their own.
    pub fn store(&mut self, x: Expr<'g>, before: &[Dim]) -> Held {
        if let Some(held) = self.held.get(&x.value) {
            return held.clone();
        }
        let extent = |(axis, &size): (usize, &Dim)| {
            if before.get(axis) == Some(&size) { self.extent(size) } else { self.symbol(size) }
        };
        let shape = x.shape().iter().enumerate().map(extent).collect();
        let source = self.source(x);
        self.inputs.push(source);
        let held = Held::Input(self.inputs.len() - 1, x.dtype(), shape);
        self.held.insert(x.value, held.clone());
        held
    }

    /// Hands over the coordinates that were found in the tensors that have been handed over.
    pub fn keep_found(&mut self) {
        let found = self.reader.state.borrow().found.clone();
        for [searched, coordinates] in found {
            if let Some(searched) = self.held.get(&searched).cloned() {
                let coordinates = self.reader.builder.expr(coordinates);
                let coordinates = self.store(coordinates, &coordinates.shape());
                self.found.push([searched, coordinates]);
            }
        }
    }

    /// Asks for an input of the next segment to be delivered to the host.
    pub fn read_back(&mut self, held: &Held) {
        if let Held::Input(number, ..) = held
            && let Source::Output(output) = self.inputs[*number]
        {
            self.read_back.push(output);
        }
    }

    /// Hands over the number of a loop's next trip, in a way that doesn't depend on its value.
    pub fn trip_number(&mut self, x: Expr<'g>) -> Result<Held> {
        let Some(&[number]) = x.as_dims().as_deref() else { bail!(Internal, "the number of a trip is not known") };
        Ok(Held::Sizes(x.dtype(), Vec::new(), vec![self.symbol(number)]))
    }

    /// Hands over the value that a loop carries in place of `before`. Whatever has changed is no longer taken as fixed,
    /// so that later trips share a plan.
    pub fn carry(&mut self, x: Expr<'g>, before: Option<Expr<'g>>) -> Held {
        let is_known_flag = x.dtype() == sardonyx_ir::DType::Bool && x.count() == Dim::ONE && x.as_dims().is_some();
        if is_known_flag || before.is_some_and(|before| before.value == x.value) {
            return self.keep(x);
        }
        self.store(x, &before.unwrap_or(x).shape())
    }

    /// Joins `top`, along its first axis, to what earlier trips have piled up.
    pub fn pile(&mut self, top: Expr<'g>, below: Option<Expr<'g>>) -> Held {
        let height = self.symbol(below.map_or(Dim::ZERO, |below| below.dim(0)) + top.dim(0));
        // A pile of empty tensors is no input, and is never read.
        let below = below.and_then(|below| if let Op::Input(number) = below.node().op { Some(number) } else { None });
        self.gathered.push(self.outputs.len());
        let source = Source::Pile { below, top: self.output(top) };
        self.inputs.push(source);
        Held::Input(self.inputs.len() - 1, top.dtype(), [vec![height], self.extents(&top.shape()[1..])].concat())
    }

    /// Hands over what the host makes of a request.
    pub fn request(&mut self, (step, dtype, shape): Request) -> Held {
        let (step, shape) = match step {
            ListStep::Fetch { list, position } => (ListStep::Fetch { list, position }, self.extents(&shape)),
            ListStep::Describe { list, start, count, width } => {
                (ListStep::Describe { list, start, count, width }, self.extents(&shape))
            }
            ListStep::Change { list, changes } => {
                let earlier_outputs = self.outputs.len();
                let mut source = |value| self.source(self.reader.builder.expr(value));
                let changes = changes.into_iter().map(|(position, value)| (position, value.map(&mut source))).collect();
                self.gathered.extend(earlier_outputs..self.outputs.len());
                (ListStep::Change { list, changes }, vec![self.symbol(shape[0]), self.extent(shape[1])])
            }
        };
        self.inputs.push(Source::ListStep(self.list_steps.len()));
        self.list_steps.push(step);
        Held::Input(self.inputs.len() - 1, dtype, shape)
    }

    fn source(&mut self, x: Expr<'g>) -> Source {
        if let Op::Input(number) = x.node().op { Source::Input(number) } else { Source::Output(self.output(x)) }
    }

    fn output(&mut self, x: Expr<'g>) -> usize {
        self.outputs.push(x);
        self.outputs.len() - 1
    }

    fn extents(&mut self, dims: &[Dim]) -> Vec<Extent> {
        dims.iter().map(|&dim| self.extent(dim)).collect()
    }

    fn extent(&mut self, dim: Dim) -> Extent {
        let known = dim.as_constant().map(Extent::Fixed).or_else(|| self.shared.get(&dim).copied());
        known.unwrap_or_else(|| {
            let symbol = self.symbol(dim);
            self.shared.insert(dim, symbol);
            symbol
        })
    }

    fn symbol(&mut self, dim: Dim) -> Extent {
        self.symbols.push(dim);
        Extent::Symbol(self.symbols.len() - 1)
    }

    /// The values that the ending segment must compute, and the segment that starts at `position`.
    pub fn finish(mut self, from: &Entry, position: usize, reason: String) -> (Vec<Expr<'g>>, Next) {
        let graph = self.reader.builder.graph(&self.constants);
        let renumber = |held: &Held| match held {
            Held::Constant(number) => Held::Constant(graph.outputs[number.0]),
            _ => held.clone(),
        };
        self.slots.sort_by_key(|(slot, _)| *slot);
        let slots = self.slots.iter().map(|(slot, item)| (*slot, item.map(renumber))).collect();
        let answers = self.answers.iter().map(renumber).collect();
        let nodes = graph.nodes.into_iter();
        let constants: Vec<ConstantNode> =
            nodes.map(|node| (node.op, node.inputs, node.dtype, node.shape, node.origin)).collect();
        let is_list = |&number: &usize| match self.inputs[number] {
            Source::Input(earlier) => from.lists.contains(&earlier),
            Source::ListStep(step) => matches!(self.list_steps[step], ListStep::Change { .. }),
            _ => false,
        };
        let entry = Entry {
            lists: (0..self.inputs.len()).filter(is_list).collect(),
            position,
            inputs: self.inputs.len(),
            wanted: from.wanted.clone(),
            slots,
            answers,
            found: self.found,
            constants,
        };
        let Self { outputs, inputs, list_steps, symbols, read_back, gathered, .. } = self;
        (outputs, Next { entry, inputs, list_steps, symbols, read_back, gathered, reason })
    }
}
