//! Values of a graph under construction, and the arithmetic on them.

use std::ops;
use std::rc::Rc;

use crate::{Binary, Builder, COMPACT_BLOCK_WORDS, DType, Dim, Error, Node, Op, Unary, Value};

/// A value of a [`Builder`]. Arithmetic broadcasts as NumPy does. An axis given to a method must exist.
#[derive(Clone, Copy)]
pub struct Expr<'g> {
    pub builder: &'g Builder,
    pub value: Value,
}

/// The second operand of arithmetic: another value, or a number or size that takes the first one's type.
pub trait Operand<'g> {
    /// As a value that can be combined with `first`.
    fn like(self, first: Expr<'g>) -> Expr<'g>;
}

impl<'g> Operand<'g> for Expr<'g> {
    fn like(self, _: Expr<'g>) -> Expr<'g> {
        self
    }
}

impl<'g> Operand<'g> for f64 {
    fn like(self, first: Expr<'g>) -> Expr<'g> {
        first.builder.scalar(first.dtype(), self)
    }
}

impl<'g> Operand<'g> for Dim {
    fn like(self, first: Expr<'g>) -> Expr<'g> {
        first.builder.integer(first.dtype(), self)
    }
}

macro_rules! unary_methods {
    ($($method:ident $op:ident),*) => {
        $(#[doc = concat!("See [`Unary::", stringify!($op), "`].")] pub fn $method(self) -> Self { self.unary(Unary::$op) })*
    };
}

macro_rules! binary_methods {
    ($($method:ident $op:ident),*) => {
        $(#[doc = concat!("See [`Binary::", stringify!($op), "`].")]
        pub fn $method(self, other: impl Operand<'g>) -> Self { self.binary(Binary::$op, other.like(self)) })*
    };
}

impl<'g> Expr<'g> {
    /// The node that computes this value.
    pub fn node(self) -> Rc<Node> {
        self.builder.node(self.value)
    }

    /// The operand of this value's node with this number.
    pub fn operand(self, number: usize) -> Self {
        self.builder.expr(self.node().inputs[number])
    }

    /// The operands of this value's node.
    pub fn operands(self) -> Vec<Self> {
        self.node().inputs.iter().map(|&input| self.builder.expr(input)).collect()
    }

    /// The type of the elements.
    pub fn dtype(self) -> DType {
        self.node().dtype
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<Dim> {
        self.node().shape.clone()
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.node().shape.len()
    }

    /// The size of one axis.
    pub fn dim(self, axis: usize) -> Dim {
        self.node().shape[axis]
    }

    /// The number of elements.
    pub fn count(self) -> Dim {
        self.node().count()
    }

    /// The number that every element equals, if this is a constant of one element or a view of one.
    pub fn as_scalar(self) -> Option<f64> {
        match &self.node().op {
            Op::Constant(tensor) if tensor.count() == 1 => Some(tensor.floats()[0]),
            op if op.is_view() => self.operand(0).as_scalar(),
            _ => None,
        }
    }

    /// `op` of each element.
    pub fn unary(self, op: Unary) -> Self {
        self.builder.add(Op::Unary(op), &[self], self.dtype(), &self.shape())
    }

    /// `op` of each pair of elements.
    pub fn binary(self, op: Binary, other: Self) -> Self {
        let dtype = if op.is_comparison() { DType::Bool } else { self.dtype() };
        self.elementwise(Op::Binary(op), &[self, other], dtype)
    }

    fn elementwise(self, op: Op, inputs: &[Self], dtype: DType) -> Self {
        let shape = self.builder.broadcast_shapes(&inputs.iter().map(|input| input.shape()).collect::<Vec<_>>());
        let inputs: Vec<Self> = inputs.iter().map(|input| input.broadcast_to(&shape)).collect();
        self.builder.add(op, &inputs, dtype, &shape)
    }

    unary_methods!(abs Abs, floor Floor, ceil Ceil, round Round, sqrt Sqrt, exp Exp, expm1 Expm1, log Log);
    unary_methods!(log1p Log1p, sigmoid Sigmoid, erf Erf, tanh Tanh, sin Sin, cos Cos);
    binary_methods!(pow Pow, min Min, max Max, equal Equal, less Less, at_most LessOrEqual);

    /// Where this is above `other`.
    pub fn greater(self, other: impl Operand<'g>) -> Self {
        other.like(self).less(self)
    }

    /// Where this is above or equal to `other`.
    pub fn at_least(self, other: impl Operand<'g>) -> Self {
        other.like(self).at_most(self)
    }

    /// Where this is NaN.
    pub fn is_nan(self) -> Self {
        !self.equal(self)
    }

    /// `1 / self`.
    pub fn reciprocal(self) -> Self {
        1.0 / self
    }

    /// `yes` where this bool is true, else `no`.
    pub fn select(self, yes: Self, no: impl Operand<'g>) -> Self {
        self.elementwise(Op::Select, &[self, yes, no.like(yes)], yes.dtype())
    }

    /// See [`Op::Cast`].
    pub fn cast(self, dtype: DType) -> Self {
        self.builder.add(Op::Cast, &[self], dtype, &self.shape())
    }

    /// See [`Op::Bitcast`].
    pub fn bitcast(self, dtype: DType) -> Self {
        self.builder.add(Op::Bitcast, &[self], dtype, &self.shape())
    }

    /// A narrow float as float32, in which a formula of several steps keeps its precision and its constants'.
    pub fn widen(self) -> Self {
        self.cast(self.dtype().widened())
    }

    /// Combines the elements along the distinct `axes`, which stay with size 1.
    pub fn reduce(self, op: Binary, axes: &[usize]) -> Self {
        let shape = self.shape();
        let (reduced, kept): (Vec<usize>, Vec<usize>) = (0..shape.len()).partition(|axis| axes.contains(axis));
        let sizes = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).collect::<Vec<_>>();
        let rows = |columns: Dim| [sizes(&kept), vec![columns]].concat();
        let lined_up =
            self.transpose(&[&kept[..], &reduced[..]].concat()).reshape(&rows(Dim::product(&sizes(&reduced))));
        let result: Vec<Dim> =
            (0..shape.len()).map(|axis| if axes.contains(&axis) { Dim::ONE } else { shape[axis] }).collect();
        self.builder.add(Op::Reduce(op), &[lined_up], self.dtype(), &rows(Dim::ONE)).reshape(&result)
    }

    /// The sum along `axes`, which stay with size 1.
    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce(Binary::Add, axes)
    }

    /// The mean along `axes`, which stay with size 1.
    pub fn mean(self, axes: &[usize]) -> Self {
        let count = Dim::product(&axes.iter().map(|&axis| self.dim(axis)).collect::<Vec<_>>());
        (self.widen().sum(axes) / count).cast(self.dtype())
    }

    /// Applies an operation on the last axis to `axis` instead.
    fn along(self, axis: usize, op: Op, dtype: DType) -> Self {
        let last = self.rank() - 1;
        let lined_up = self.swap_axes(axis, last);
        self.builder.add(op, &[lined_up], dtype, &lined_up.shape()).swap_axes(axis, last)
    }

    /// The inclusive running sum or product along `axis`.
    pub fn scan(self, op: Binary, axis: usize) -> Self {
        let scan = crate::Scan { op, axis, is_backward: false, is_exclusive: false };
        self.builder.add(Op::Scan(scan), &[self], self.dtype(), &self.shape())
    }

    /// The int64 positions that put `axis` in order.
    pub fn argsort(self, axis: usize, descending: bool) -> Self {
        let whole_bytes = if self.dtype().bits() < 8 { self.cast(DType::I8) } else { self };
        whole_bytes.along(axis, Op::Sort { descending }, DType::I64)
    }

    /// The softmax along `axis`.
    pub fn softmax(self, axis: usize) -> Self {
        let is_last = self.shape()[axis + 1..].iter().all(|&size| size == Dim::ONE);
        if is_last { self.along(axis, Op::Softmax, self.dtype()) } else { self.spelled_softmax(axis) }
    }

    /// A softmax made of primitives.
    pub(crate) fn spelled_softmax(self, axis: usize) -> Self {
        let powers = (self.widen() - self.widen().reduce(Binary::Max, &[axis])).exp();
        (powers * powers.sum(&[axis]).reciprocal()).cast(self.dtype())
    }

    /// The matrix product, with NumPy's rules for vectors and leading axes.
    pub fn matmul(self, other: Self) -> Self {
        match (self.rank(), other.rank()) {
            (0, _) | (_, 0) => {
                self.builder.fail(Error::Input("an operand of a matrix product has no axes".into()));
                self
            }
            (rank, 1) => self.matmul(other.unsqueeze(1)).squeeze(rank - 1),
            (1, rank) => self.unsqueeze(0).matmul(other).squeeze(rank - 2),
            (left, right) => {
                let (a, b) = (self.shape(), other.shape());
                let ((a_batch, a), (b_batch, b)) = (a.split_at(left - 2), b.split_at(right - 2));
                let batch = self.builder.broadcast_shapes(&[a_batch.to_vec(), b_batch.to_vec()]);
                let batched = |matrix: &[Dim]| [&batch[..], matrix].concat();
                let operands = [self.broadcast_to(&batched(a)), other.broadcast_to(&batched(b))];
                self.builder.add(Op::MatMul, &operands, self.dtype(), &batched(&[a[0], b[1]]))
            }
        }
    }

    /// The first half of finding a bool mask's true elements: the two operands of [`Op::Compact`], then the int64 count
    /// of true elements, which must reach the host before [`Builder::compact`].
    pub fn count_true(self) -> [Self; 3] {
        let (word, block) = (Dim::from(32), Dim::from(COMPACT_BLOCK_WORDS));
        let bits = self.builder.sizes().max(self.count(), 1);
        let flat = self.reshape(&[self.count()]).pad_to(0, bits, 0.0).cast(DType::U32).split_padded(word * block, 0.0);
        let blocks = flat.dim(0);
        let places = self.builder.iota(word).cast(DType::U32);
        let words = (flat.reshape(&[blocks, block, word]) << places).sum(&[2]).reshape(&[blocks, block]);
        let counts = words.unary(Unary::CountOnes).sum(&[1]).reshape(&[blocks]);
        let ends = counts.cast(DType::I64).scan(Binary::Add, 0);
        [words, ends, ends.slice(0, blocks - 1, 1).squeeze(0)]
    }
}

impl Builder {
    /// The coordinates of the `count` true elements of a mask of `shape`, from [`Expr::count_true`]'s results.
    pub fn compact<'g>(&'g self, words: Expr<'g>, ends: Expr<'g>, shape: &[Dim], count: Dim) -> Expr<'g> {
        self.add(Op::Compact { shape: shape.to_vec() }, &[words, ends], DType::I64, &[shape.len().into(), count])
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => { $(
        impl<'g, T: Operand<'g>> ops::$trait<T> for Expr<'g> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other.like(self))
            }
        }

        impl<'g> ops::$trait<Expr<'g>> for f64 {
            type Output = Expr<'g>;
            fn $method(self, other: Expr<'g>) -> Expr<'g> {
                self.like(other).binary(Binary::$op, other)
            }
        }
    )* };
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight);

impl ops::Neg for Expr<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl ops::Not for Expr<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}
