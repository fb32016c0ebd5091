//! Ways of reading and checking a node's inputs that many operators share.

use sardonyx_ir::{DType, Dim, Expr, Result, bail, ensure};

use super::axes::on_axis;
use crate::node::Node;

impl<'g> Node<'g> {
    /// Integers that older opsets give as the attribute `name`, and newer ones as the input with this number.
    pub(super) fn attribute_or_input(&self, name: &str, input: usize) -> Result<Option<Vec<Dim>>> {
        match self.optional_attribute::<Vec<i64>>(name)? {
            Some(values) => Ok(Some(values.into_iter().map(Dim::from).collect())),
            None => self.optional(input).map(|x| self.dims(x)).transpose(),
        }
    }

    /// The distinct axes in the attribute `axes` or in the input with this number.
    pub(super) fn listed_axes(&self, input: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        self.attribute_or_input("axes", input)?.map(|axes| self.axes(&self.fixed(&axes), rank)).transpose()
    }

    /// The current values, each of which gets a plan of its own.
    pub(super) fn fixed(&self, values: &[Dim]) -> Vec<i64> {
        values.iter().map(|&value| self.sizes.fix(value)).collect()
    }

    /// The axis of `x` that the attribute `axis` names.
    pub(super) fn axis_of(&self, x: Expr, default: i64) -> Result<usize> {
        self.axis(self.attribute("axis", default)?, x.rank())
    }

    /// An attribute that is a count or a size, and so lies in `1..2^31`.
    pub(super) fn positive(&self, name: &str, default: Option<i64>) -> Result<i64> {
        let value = default.map_or_else(|| self.required_attribute(name), |default| self.attribute(name, default))?;
        ensure!((1..1 << 31).contains(&value), Model, "the attribute {name:?} is {value}, but must be from 1 to 2^31");
        Ok(value)
    }

    /// An attribute that names an element type, for which 0 stands for none.
    pub(super) fn type_attribute(&self, name: &str) -> Result<Option<DType>> {
        if self.attribute(name, 0)? == 0 { Ok(None) } else { self.optional_attribute(name) }
    }

    /// Refuses an integer attribute unless it has the one value that is supported.
    pub(super) fn only(&self, name: &str, supported: i64) -> Result<()> {
        let value = self.attribute(name, supported)?;
        ensure!(value == supported, Unsupported, "the attribute {name:?} is {value}; only {supported} is supported");
        Ok(())
    }

    /// The elements of `x` as sizes, none of which is negative.
    pub(super) fn counts(&self, x: Expr<'g>) -> Result<Vec<Dim>> {
        let counts = self.dims(x)?;
        self.check_counts(&counts)?;
        Ok(counts)
    }

    pub(super) fn check_counts(&self, counts: &[Dim]) -> Result<()> {
        let valid = |&count: &Dim| self.sizes.at_most(0, count) && self.sizes.hint(count) <= 1 << 40;
        ensure!(counts.iter().all(valid), Input, "the sizes {} must lie between 0 and 2^40", self.show(counts));
        Ok(())
    }

    /// The current values of a shape, for a message.
    pub(super) fn show(&self, shape: &[Dim]) -> String {
        format!("{:?}", self.sizes.hint_shape(shape))
    }

    /// The sizes of `x`, which must have `N` axes.
    pub(crate) fn sizes_of<const N: usize>(&self, name: &str, x: Expr) -> Result<[Dim; N]> {
        let Ok(sizes) = x.shape().try_into() else {
            bail!(Input, "{name} is {}, but must have {N} axes", self.show(&x.shape()))
        };
        Ok(sizes)
    }

    /// `x`, which must have at least `rank` axes.
    pub(super) fn with_axes(&self, name: &str, x: Expr<'g>, rank: usize) -> Result<Expr<'g>> {
        ensure!(x.rank() >= rank, Input, "{name} is {}, but must have at least {rank} axes", self.show(&x.shape()));
        Ok(x)
    }

    /// `x`, which must have this shape.
    pub(crate) fn shaped(&self, name: &str, x: Expr<'g>, shape: &[Dim]) -> Result<Expr<'g>> {
        let own = x.shape();
        ensure!(
            self.sizes.same_shape(&own, shape),
            Input,
            "{name} is {}, but must be {}",
            self.show(&own),
            self.show(shape)
        );
        Ok(x.reshape(shape))
    }

    /// The input with this number, which must have this shape if it is there.
    pub(super) fn optional_shaped(&self, name: &str, input: usize, shape: &[Dim]) -> Result<Option<Expr<'g>>> {
        self.optional(input).map(|x| self.shaped(name, x, shape)).transpose()
    }

    /// The vector `values`, with one element for each position on `axis` of `x`, shaped to broadcast against `x`.
    pub(super) fn along(&self, name: &str, values: Expr<'g>, x: Expr, axis: usize) -> Result<Expr<'g>> {
        Ok(on_axis(self.shaped(name, values, &[x.dim(axis)])?, axis, x.rank()))
    }

    /// `total / parts`, which must be whole.
    pub(crate) fn divided(&self, what: &str, total: Dim, parts: impl Into<Dim>) -> Result<Dim> {
        let parts = parts.into();
        let whole = self.sizes.less(0, parts) && self.sizes.divisible(total, parts);
        ensure!(
            whole,
            Input,
            "{what} is {}, which is not a multiple of {}",
            self.sizes.hint(total),
            self.sizes.hint(parts)
        );
        Ok(total.div_floor(parts))
    }

    /// The input with this number, which must hold floats.
    pub(crate) fn float_input(&self, number: usize) -> Result<Expr<'g>> {
        let x = self.input(number)?;
        ensure!(x.dtype().is_float(), Model, "input {number} holds {}, but must hold floats", x.dtype());
        Ok(x)
    }

    /// The input with this number, which must hold integers, as int64.
    pub(super) fn index_input(&self, number: usize) -> Result<Expr<'g>> {
        let x = self.input(number)?;
        ensure!(x.dtype().is_integer(), Model, "input {number} holds {}, but must hold integers", x.dtype());
        Ok(x.cast(DType::I64))
    }
}
