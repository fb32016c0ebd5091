//! A node of the model as its operator sees it: inputs, attributes, and values read on the host.

use std::cell::RefCell;

use sardonyx_ir::{Builder, DType, Dim, Error, Expr, Result, Sizes, Tensor, bail, ensure};

use crate::attribute::{Attribute, FromAttribute};
use crate::trace::{Reader, Sequence};

/// The function that spells an operator out in primitives.
#[derive(Clone, Copy)]
pub(crate) enum Operator {
    One(for<'g> fn(&Node<'g>) -> Result<Expr<'g>>),
    /// The outputs in order. Those after the last wanted one may be left off, and unwanted ones cost nothing.
    Many(for<'g> fn(&Node<'g>) -> Result<Vec<Expr<'g>>>),
    /// For an output that may be a sequence or an empty optional.
    Any(for<'g> fn(&Node<'g>) -> Result<Item<Expr<'g>>>),
}

/// What a name in a model stands for. An optional that has an element is that element.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub enum Item<T> {
    /// An input that was left out, or an empty optional.
    #[default]
    None,
    /// One tensor.
    Tensor(T),
    /// Any number of tensors of one type.
    Sequence(Vec<T>),
}

impl<T> Item<T> {
    /// The tensors inside.
    pub fn tensors(&self) -> &[T] {
        match self {
            Self::None => &[],
            Self::Tensor(tensor) => std::slice::from_ref(tensor),
            Self::Sequence(tensors) => tensors,
        }
    }

    /// The same structure with each tensor converted.
    pub fn try_map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> Result<U>) -> Result<Item<U>> {
        Ok(match self {
            Self::None => Item::None,
            Self::Tensor(tensor) => Item::Tensor(convert(tensor)?),
            Self::Sequence(tensors) => Item::Sequence(tensors.iter().map(convert).collect::<Result<_>>()?),
        })
    }

    /// The same structure with each tensor converted.
    pub fn map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> U) -> Item<U> {
        self.try_map(|tensor| Ok(convert(tensor))).unwrap_or(Item::None)
    }
}

/// One use of an operator.
///
/// [`Self::dims`], [`Self::ints`], [`Self::floats`], [`Self::tensor`] and [`Self::settle`] may end the segment. They do
/// so with an error, which the operator must pass on with `?`; it is then called again in the next segment.
pub(crate) struct Node<'g> {
    pub builder: &'g Builder,
    pub sizes: &'g Sizes,
    /// The version of the operator's domain that the model imports.
    pub opset: i64,
    inputs: Vec<Item<Expr<'g>>>,
    wanted: Vec<bool>,
    attributes: &'g [(String, Attribute)],
    read: RefCell<Vec<bool>>,
    reader: &'g Reader<'g>,
}

impl<'g> Node<'g> {
    pub fn new(
        reader: &'g Reader<'g>,
        opset: i64,
        inputs: Vec<Item<Expr<'g>>>,
        wanted: Vec<bool>,
        attributes: &'g [(String, Attribute)],
    ) -> Self {
        let (builder, read) = (reader.builder, RefCell::new(vec![false; attributes.len()]));
        Self { builder, sizes: builder.sizes(), opset, inputs, wanted, attributes, read, reader }
    }

    /// The input with this number, which must be there.
    pub fn input(&self, number: usize) -> Result<Expr<'g>> {
        match self.inputs.get(number) {
            Some(Item::Tensor(input)) => Ok(*input),
            Some(Item::Sequence(_)) => bail!(Model, "input {number} is a sequence, but must be a tensor"),
            _ => bail!(Model, "input {number} is missing"),
        }
    }

    /// The first `N` inputs, which must be there: `let [a, b] = node.inputs()?`.
    pub fn inputs<const N: usize>(&self) -> Result<[Expr<'g>; N]> {
        let mut inputs = [self.input(0)?; N];
        for (number, input) in inputs.iter_mut().enumerate() {
            *input = self.input(number)?;
        }
        Ok(inputs)
    }

    /// The input with this number, unless it was left out.
    pub fn optional(&self, number: usize) -> Option<Expr<'g>> {
        self.input(number).ok()
    }

    /// Every input, of which there is at least one.
    pub fn variadic(&self) -> Result<Vec<Expr<'g>>> {
        (0..self.inputs.len().max(1)).map(|number| self.input(number)).collect()
    }

    /// The input with this number, whatever it is.
    pub fn item(&self, number: usize) -> Item<Expr<'g>> {
        self.inputs.get(number).cloned().unwrap_or_default()
    }

    /// The input with this number, which must be a sequence.
    pub fn sequence(&self, number: usize) -> Result<Sequence<'g>> {
        let Some(Item::Sequence(tensors)) = self.inputs.get(number) else {
            bail!(Model, "input {number} must be a sequence")
        };
        Ok(Sequence::new(self.reader, tensors))
    }

    /// Every input, whatever it is.
    pub fn items(&self) -> &[Item<Expr<'g>>] {
        &self.inputs
    }

    /// How many outputs the node lists.
    pub fn output_count(&self) -> usize {
        self.wanted.len()
    }

    /// Whether the output with this number has a name.
    pub fn wants(&self, output: usize) -> bool {
        self.wanted.get(output) == Some(&true)
    }

    /// An attribute, or `default`, as an `i64`, `bool`, `DType`, `f64`, `&str`, `Tensor`, `Vec<i64>`, `Vec<f64>` or
    /// `Vec<&str>`. A node with an attribute that its operator neither reads nor ignores is refused.
    pub fn attribute<T: FromAttribute<'g>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.optional_attribute(name)?.unwrap_or(default))
    }

    pub fn required_attribute<T: FromAttribute<'g>>(&self, name: &str) -> Result<T> {
        self.optional_attribute(name)?.ok_or_else(|| Error::Model(format!("the attribute {name:?} is missing")))
    }

    pub fn optional_attribute<T: FromAttribute<'g>>(&self, name: &str) -> Result<Option<T>> {
        self.take_attribute(name).map(|attribute| attribute.read(name)).transpose()
    }

    /// What a string attribute stands for in `choices`. The first is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.optional_attribute::<&str>(name)?.unwrap_or(choices[0].0);
        choices.iter().find(|choice| choice.0 == given).map(|choice| choice.1).ok_or_else(|| {
            let known: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
            Error::Unsupported(format!("the attribute {name:?} is {given:?}, but must be one of {known:?}"))
        })
    }

    /// Accepts attributes that have no bearing on the result.
    pub fn ignore(&self, names: &[&str]) {
        for name in names {
            self.take_attribute(name);
        }
    }

    fn take_attribute(&self, name: &str) -> Option<&'g Attribute> {
        let position = self.attributes.iter().position(|attribute| attribute.0 == name)?;
        self.read.borrow_mut()[position] = true;
        Some(&self.attributes[position].1)
    }

    /// Refuses the attributes that nobody has read.
    pub fn check_attributes(&self) -> Result<()> {
        let read = self.read.borrow();
        let unread = self.attributes.iter().zip(read.iter()).filter(|(_, read)| !**read);
        let names: Vec<String> = unread.map(|((name, _), _)| format!("{name:?}")).collect();
        ensure!(names.is_empty(), Unsupported, "the attribute {} is not supported", names.join(", "));
        Ok(())
    }

    /// An axis of `rank` axes. A negative one counts from the end.
    pub fn axis(&self, axis: i64, rank: usize) -> Result<usize> {
        let rank = rank as i64;
        ensure!((-rank..rank).contains(&axis), Input, "axis {axis} is out of range for {rank} axes");
        Ok(axis.rem_euclid(rank) as usize)
    }

    /// Distinct axes of `rank` axes, in the order given.
    pub fn axes(&self, axes: &[i64], rank: usize) -> Result<Vec<usize>> {
        let mut distinct = Vec::new();
        for &axis in axes {
            let axis = self.axis(axis, rank)?;
            ensure!(!distinct.contains(&axis), Input, "the axes {axes:?} name axis {axis} twice");
            distinct.push(axis);
        }
        Ok(distinct)
    }

    /// The elements of an integer or bool tensor as sizes. One plan serves all values that its guards allow.
    pub fn dims(&self, x: Expr<'g>) -> Result<Vec<Dim>> {
        ensure!(!x.dtype().is_float(), Model, "an input holds {}, but must hold integers", x.dtype());
        self.reader.dims(x)
    }

    /// The only element of an integer or bool tensor, as a size.
    pub fn dim(&self, x: Expr<'g>) -> Result<Dim> {
        Ok(self.dims(self.single(x)?)?[0])
    }

    /// The elements of an integer or bool tensor. Other values get a plan of their own.
    pub fn ints(&self, x: Expr<'g>) -> Result<Vec<i64>> {
        Ok(self.dims(x)?.into_iter().map(|dim| self.sizes.fix(dim)).collect())
    }

    /// The only element of an integer or bool tensor. Another value gets a plan of its own.
    pub fn int(&self, x: Expr<'g>) -> Result<i64> {
        Ok(self.sizes.fix(self.dim(x)?))
    }

    /// The elements of any tensor. Other values get a plan of their own.
    pub fn floats(&self, x: Expr<'g>) -> Result<Vec<f64>> {
        Ok(self.tensor(x)?.floats())
    }

    /// The only element of any tensor. Another value gets a plan of its own.
    pub fn float(&self, x: Expr<'g>) -> Result<f64> {
        Ok(self.floats(self.single(x)?.cast(DType::F64))?[0])
    }

    /// A value on the host. Other values get a plan of their own.
    pub fn tensor(&self, x: Expr<'g>) -> Result<Tensor> {
        self.reader.tensor(x)
    }

    /// A tensor of one element, without its axes.
    pub fn single(&self, x: Expr<'g>) -> Result<Expr<'g>> {
        let shape = self.sizes.hint_shape(&x.shape());
        ensure!(x.count() == Dim::ONE, Input, "an input has the shape {shape:?}, but must have one element");
        Ok(x.reshape(&[]))
    }

    /// A uint64 with no axes that differs from node to node, from run to run and from trip to trip of a loop.
    pub fn draw_number(&self) -> Expr<'g> {
        self.reader.draw_number()
    }

    /// The coordinates of the nonzero elements of `x`: those that an earlier node found, which spares a read-back, or
    /// else what `find` gives.
    pub fn coordinates(&self, x: Expr<'g>, find: impl FnOnce() -> Result<Expr<'g>>) -> Result<Expr<'g>> {
        self.reader.coordinates(x, find)
    }

    /// Ends the segment once `values` are computed, and hands them back as inputs of the next one.
    ///
    /// List every value that is needed afterwards: the node's other inputs keep only their types and shapes.
    pub fn settle(&self, values: &mut [Expr<'g>]) -> Result<()> {
        self.reader.settle(values)
    }
}
