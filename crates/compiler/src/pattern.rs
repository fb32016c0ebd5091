//! Finds formulas in a graph. A pattern reads like the formula, and a failed match says how far it got.

use std::fmt;
use std::ops::{Add, BitOr, Div, Mul, Not, Sub};
use std::rc::Rc;

use sardonyx_ir::{Binary, Expr, Op, Unary};

/// The form of a value. The operands of a commutative operation match in either order.
#[derive(Debug, Clone)]
pub enum Pattern {
    Any,
    /// A value whose elements all equal one constant.
    Scalar,
    /// The same, for this constant.
    Number(f64),
    /// Gives the value a name. Every use of one name must find the same value.
    Named(&'static str, Rc<Self>),
    Node(Op, Vec<Self>),
    /// Any number of views that leave the elements in their order.
    Reshaped(Rc<Self>),
    /// Each that matches, in this order. Written `a | b`.
    Either(Rc<Self>, Rc<Self>),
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

/// The values that a match has named.
#[derive(Clone, Default)]
pub struct Match<'g>(Vec<(&'static str, Expr<'g>)>);

impl<'g> Match<'g> {
    /// The value with this name, unless the name is in an alternative that was not taken.
    pub fn get(&self, name: &str) -> Option<Expr<'g>> {
        self.0.iter().find(|named| named.0 == name).map(|named| named.1)
    }

    /// The constant that [`scalar`] gave this name.
    pub fn number(&self, name: &str) -> Option<f64> {
        self.get(name)?.as_scalar()
    }
}

impl<'g> std::ops::Index<&str> for Match<'g> {
    type Output = Expr<'g>;

    /// The value with a name that every alternative of the pattern gives.
    fn index(&self, name: &str) -> &Expr<'g> {
        &self.0.iter().find(|named| named.0 == name).expect("the pattern gives this name").1
    }
}

/// The place furthest into a pattern at which a match failed.
#[derive(Clone)]
pub struct Mismatch<'g> {
    /// How many operations had matched on the way there.
    pub depth: usize,
    pub found: Expr<'g>,
    pub wanted: String,
}

impl Mismatch<'_> {
    /// Whichever of the two got further; this one if they are level.
    pub fn furthest(self, other: Self) -> Self {
        if other.depth > self.depth { other } else { self }
    }
}

impl fmt::Display for Mismatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expected {} at {}", self.wanted, self.found.node().origin)
    }
}

/// The furthest failure so far. Its text is only made if there is no match at all.
type Failure<'p, 'g> = (usize, Expr<'g>, &'p Pattern);

impl Pattern {
    pub fn named(self, name: &'static str) -> Self {
        Self::Named(name, Rc::new(self))
    }

    pub fn reshaped(self) -> Self {
        Self::Reshaped(Rc::new(self))
    }

    /// This pattern inside `wrap`, or else bare.
    pub fn maybe(self, wrap: impl FnOnce(Self) -> Self) -> Self {
        wrap(self.clone()) | self
    }

    pub fn cast(self) -> Self {
        Self::Node(Op::Cast, vec![self])
    }

    pub fn softmax(self) -> Self {
        Self::Node(Op::Softmax, vec![self])
    }

    pub fn unary(self, op: Unary) -> Self {
        Self::Node(Op::Unary(op), vec![self])
    }

    /// The sum of each row.
    pub fn sum(self) -> Self {
        Self::Node(Op::Reduce(Binary::Add), vec![self])
    }

    pub fn binary(self, op: Binary, other: Self) -> Self {
        Self::Node(Op::Binary(op), vec![self, other])
    }

    pub fn matmul(self, other: Self) -> Self {
        Self::Node(Op::MatMul, vec![self, other])
    }

    pub fn select(self, yes: Self, no: Self) -> Self {
        Self::Node(Op::Select, vec![self, yes, no])
    }

    /// Every way in which `value` has this form, of which there is at least one.
    pub fn matches<'g>(&self, value: Expr<'g>) -> Result<Vec<Match<'g>>, Mismatch<'g>> {
        let mut failure = (0, value, self);
        let matches = self.extend(Match::default(), value, 0, &mut failure);
        let (depth, found, pattern) = failure;
        if matches.is_empty() { Err(Mismatch { depth, found, wanted: pattern.to_string() }) } else { Ok(matches) }
    }

    /// The first way in which `value` has this form, if any.
    pub fn find<'g>(&self, value: Expr<'g>) -> Option<Match<'g>> {
        self.extend(Match::default(), value, 0, &mut (0, value, self)).into_iter().next()
    }

    fn extend<'p, 'g>(
        &'p self,
        mut so_far: Match<'g>,
        value: Expr<'g>,
        depth: usize,
        failure: &mut Failure<'p, 'g>,
    ) -> Vec<Match<'g>> {
        match self {
            Self::Any => return vec![so_far],
            Self::Scalar if value.as_scalar().is_some() => return vec![so_far],
            Self::Number(number) if value.as_scalar() == Some(*number) => return vec![so_far],
            Self::Named(name, inner) if so_far.get(name).is_none_or(|known| known.value == value.value) => {
                so_far.0.push((name, value));
                return inner.extend(so_far, value, depth, failure);
            }
            Self::Node(op, operands) if value.node().op == *op => {
                let mut orders = vec![value.operands()];
                if matches!(op, Op::Binary(op) if op.is_commutative()) && orders[0][0].value != orders[0][1].value {
                    orders.push(vec![orders[0][1], orders[0][0]]);
                }
                let in_order = |order: Vec<Expr<'g>>| {
                    operands.iter().zip(order).fold(vec![so_far.clone()], |matches, (pattern, operand)| {
                        matches.into_iter().flat_map(|one| pattern.extend(one, operand, depth + 1, failure)).collect()
                    })
                };
                return orders.into_iter().flat_map(in_order).collect();
            }
            Self::Reshaped(inner) => return inner.extend(so_far, value.before_reshapes(), depth, failure),
            Self::Either(first, second) => {
                let mut matches = first.extend(so_far.clone(), value, depth, failure);
                matches.extend(second.extend(so_far, value, depth, failure));
                return matches;
            }
            _ => {}
        }
        if depth > failure.0 {
            *failure = (depth, value, self);
        }
        Vec::new()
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
        Self::Either(Rc::new(self), Rc::new(other))
    }
}
