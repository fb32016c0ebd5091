//! Keeps the sequences of a loop out of its plans.
//!
//! A plan knows each tensor of a sequence, so one that is long or grows would make every trip cost as much as all of it.
//! Such a sequence becomes a *list*, which the host holds between segments. A trace sees a list as the first tensor of
//! its sequence: an input without data, of the shape `[length, most axes + 1]`. The tensors after it were appended since.

use sardonyx_ir::{DType, Dim, Expr, Op, Result, Value, ensure};

use super::Source;
use super::reader::{Cut, Reader};
use crate::Item;

/// The most tensors of a sequence that plans know one by one, if its length stays the same from trip to trip.
const MOST_KNOWN: usize = 32;

/// What the host does with the list in the input `list`, to make an input of the next segment.
#[derive(Debug, Clone)]
pub enum ListStep<T = Source> {
    /// Gives the tensor at a position.
    Fetch { list: usize, position: Dim },
    /// Gives an int64 table with a row of `width` for each of `count` tensors: its sizes, and then -1.
    Describe { list: usize, start: Dim, count: usize, width: usize },
    /// Gives another list. At each position in turn a tensor is inserted or, for `None`, erased.
    Change { list: Option<usize>, changes: Vec<(Dim, Option<T>)> },
}

impl<T> ListStep<T> {
    /// The input that it reads, unless it starts a list.
    pub fn list(&self) -> Option<usize> {
        match *self {
            Self::Fetch { list, .. } | Self::Describe { list, .. } => Some(list),
            Self::Change { list, .. } => list,
        }
    }
}

/// A step, with the type and shape of what it gives.
pub(super) type Request = (ListStep<Value>, DType, Vec<Dim>);

/// A sequence as operators use it. Whatever concerns its list ends the segment, as [`Reader::settle`] does.
pub(crate) struct Sequence<'g> {
    reader: &'g Reader<'g>,
    /// The number of the list's input, and that input.
    list: Option<(usize, Expr<'g>)>,
    rest: Vec<Expr<'g>>,
}

impl<'g> Sequence<'g> {
    pub fn new(reader: &'g Reader<'g>, tensors: &[Expr<'g>]) -> Self {
        let list = tensors.first().and_then(|&first| match first.node().op {
            Op::Input(number) if reader.state.borrow().lists.contains(&number) => Some((number, first)),
            _ => None,
        });
        Self { reader, list, rest: tensors[usize::from(list.is_some())..].to_vec() }
    }

    fn listed(&self) -> Dim {
        self.list.map_or(Dim::ZERO, |(_, list)| list.dim(0))
    }

    pub fn length(&self) -> Dim {
        self.listed() + self.rest.len()
    }

    /// Where in `rest` a position is, unless it is in the list.
    fn place(&self, position: Dim) -> Option<usize> {
        let sizes = self.reader.builder.sizes();
        sizes.at_most(self.listed(), position).then(|| sizes.fix(position - self.listed()) as usize)
    }

    /// The tensor at a position below the length.
    pub fn at(&self, position: Dim) -> Result<Expr<'g>> {
        match self.place(position) {
            Some(place) => Ok(self.rest[place]),
            None => Ok(self.fetch(position, 1)?[0]),
        }
    }

    pub fn tensors(&self) -> Result<Vec<Expr<'g>>> {
        let count = self.reader.builder.sizes().fix(self.listed()) as usize;
        Ok([self.fetch(Dim::ZERO, count)?, self.rest.clone()].concat())
    }

    /// The sequence with `tensor` inserted at a position or, for `None`, with the one there erased.
    pub fn changed(mut self, position: Dim, tensor: Option<Expr<'g>>) -> Result<Item<Expr<'g>>> {
        if let (Some(old), Some(new)) = (self.first(), tensor) {
            ensure!(old.dtype() == new.dtype(), Model, "a sequence mixes {} with {}", old.dtype(), new.dtype());
        }
        let list = match (self.place(position), tensor) {
            (Some(place), _) => {
                self.rest.splice(place..place + usize::from(tensor.is_none()), tensor);
                self.list.map(|(_, list)| list)
            }
            // An input with no elements would turn into a constant.
            (None, None) if self.listed() == Dim::ONE => None,
            (None, _) => self.ask(Vec::from_iter(self.change(&[(position, tensor)])))?.pop(),
        };
        Ok(Item::Sequence(list.into_iter().chain(self.rest).collect()))
    }

    /// How to put all of it in a list at the end of a trip, if that is due. It held `before` tensors in the trip.
    pub(super) fn to_list(&self, before: usize) -> Option<Request> {
        let known = usize::from(self.list.is_some()) + self.rest.len();
        let appended = self.rest.iter().enumerate().map(|(place, &x)| (self.listed() + place, Some(x)));
        (known != before || known > MOST_KNOWN).then(|| self.change(&appended.collect::<Vec<_>>()))?
    }

    fn first(&self) -> Option<Expr<'g>> {
        self.list.map(|(_, list)| list).or(self.rest.first().copied())
    }

    /// `None` for an empty sequence, which has no type.
    fn change(&self, changes: &[(Dim, Option<Expr<'g>>)]) -> Option<Request> {
        let inserted: Vec<_> = changes.iter().filter_map(|(_, tensor)| *tensor).collect();
        let length = self.listed() + inserted.len() - (changes.len() - inserted.len());
        let width = inserted.iter().map(|x| x.rank() + 1).fold(self.width(), usize::max);
        let changes = changes.iter().map(|&(position, tensor)| (position, tensor.map(|x| x.value))).collect();
        let step = ListStep::Change { list: self.list.map(|(number, _)| number), changes };
        Some((step, self.first()?.dtype(), vec![length, width.into()]))
    }

    fn width(&self) -> usize {
        self.list.map_or(0, |(_, list)| self.reader.builder.sizes().fix(list.dim(1)) as usize)
    }

    /// Tensors of the list. A segment must know the shapes of its inputs, so those are asked for first.
    fn fetch(&self, start: Dim, count: usize) -> Result<Vec<Expr<'g>>> {
        let Some((list, input)) = self.list else { return Ok(Vec::new()) };
        let (sizes, width) = (self.reader.builder.sizes(), self.width());
        let describe = (ListStep::Describe { list, start, count, width }, DType::I64, vec![count.into(), width.into()]);
        let table = self.reader.dims(self.ask(vec![describe])?[0])?;
        let fetch = |(number, row): (usize, &[Dim])| {
            let shape = row.iter().copied().take_while(|&size| sizes.at_most(0, size)).collect();
            (ListStep::Fetch { list, position: start + number }, input.dtype(), shape)
        };
        self.ask(table.chunks(width).enumerate().map(fetch).collect())
    }

    /// What the host has made of these requests, if it has had them. Otherwise the segment ends for it.
    fn ask(&self, requests: Vec<Request>) -> Result<Vec<Expr<'g>>> {
        let mut state = self.reader.state.borrow_mut();
        let Some(answers) = state.answers.get(state.asked..state.asked + requests.len()) else {
            state.requests = requests;
            drop(state);
            return Err(self.reader.cut(Cut::List));
        };
        let answers = answers.iter().map(|&answer| self.reader.builder.expr(answer)).collect();
        state.asked += requests.len();
        Ok(answers)
    }
}
