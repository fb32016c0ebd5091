//! Finds formulas in a graph. A pattern reads like the formula, and a failed match says how far it got.

mod matching;

use std::fmt;
use std::ops::{Add, BitOr, Div, Mul, Not, Sub};

use sardonyx_ir::{Binary, Expr, Op, Unary};

pub use self::matching::{Match, Mismatch, Subject};

/// The form of a value. The operands of a commutative operation match in either order.
#[derive(Debug, Clone)]
pub enum Pattern {
    /// Any value.
    Any,
    /// A value whose elements all equal one constant.
    Scalar,
    /// The same, for this constant.
    Number(f64),
    /// Gives the value a name. Every use of one name must find the same value.
    Named(&'static str, Box<Self>),
    /// This operation, on operands of these forms.
    Node(Op, Vec<Self>),
    /// Any number of views that leave the elements in their order.
    Reshaped(Box<Self>),
    /// Each that matches, in this order. Written `a | b`.
    Either(Box<Self>, Box<Self>),
}

/// Any value, under a name.
pub fn any(name: &'static str) -> Pattern {
    Pattern::Any.named(name)
}

/// A value whose elements all equal one constant, under a name.
pub fn scalar(name: &'static str) -> Pattern {
    Pattern::Scalar.named(name)
}

/// The sum of each row of the `squares` of `x`.
pub fn sum_of_squares() -> Pattern {
    (any("x") * any("x")).reshaped().named("squares").sum().reshaped()
}

/// `x` without its last axis, along which it must repeat: the way from a broadcast back to what a row was reduced to.
pub fn per_row(x: Expr<'_>) -> Option<Expr<'_>> {
    let last = x.rank().checked_sub(1)?;
    x.repeats_along(last).then(|| x.slice(last, 0, 1).squeeze(last))
}

impl Pattern {
    /// With a name for the value.
    pub fn named(self, name: &'static str) -> Self {
        Self::Named(name, Box::new(self))
    }

    /// Behind any reshapes.
    pub fn reshaped(self) -> Self {
        Self::Reshaped(Box::new(self))
    }

    /// This pattern inside `wrap`, or else bare.
    pub fn maybe(self, wrap: impl FnOnce(Self) -> Self) -> Self {
        wrap(self.clone()) | self
    }

    /// Cast to any type.
    pub fn cast(self) -> Self {
        Self::Node(Op::Cast, vec![self])
    }

    /// The softmax of each row.
    pub fn softmax(self) -> Self {
        Self::Node(Op::Softmax, vec![self])
    }

    /// A function of one value.
    pub fn unary(self, op: Unary) -> Self {
        Self::Node(Op::Unary(op), vec![self])
    }

    /// The sum of each row.
    pub fn sum(self) -> Self {
        Self::Node(Op::Reduce(Binary::Add), vec![self])
    }

    /// A function of two values.
    pub fn binary(self, op: Binary, other: Self) -> Self {
        Self::Node(Op::Binary(op), vec![self, other])
    }

    /// The matrix product.
    pub fn matmul(self, other: Self) -> Self {
        Self::Node(Op::MatMul, vec![self, other])
    }

    /// `yes` where this holds, else `no`.
    pub fn select(self, yes: Self, no: Self) -> Self {
        Self::Node(Op::Select, vec![self, yes, no])
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any value"),
            Self::Scalar => f.write_str("a constant number"),
            Self::Number(number) => write!(f, "the number {number}"),
            Self::Named(name, _) => write!(f, "the {name}"),
            Self::Node(Op::Unary(op), _) => write!(f, "{op:?}"),
            Self::Node(Op::Binary(op), _) => write!(f, "{op:?}"),
            Self::Node(op, _) => write!(f, "{op:?}"),
            Self::Reshaped(inner) => inner.fmt(f),
            Self::Either(first, second) => write!(f, "{first} or {second}"),
        }
    }
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => { $(
        impl $op for Pattern {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$op, other)
            }
        }
    )* };
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Not for Pattern {
    type Output = Self;
    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}

impl BitOr for Pattern {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self::Either(Box::new(self), Box::new(other))
    }
}
