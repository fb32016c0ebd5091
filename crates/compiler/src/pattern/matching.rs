//! Tries a pattern on a value: of a graph under construction, or among the members of a kernel.

use std::fmt;

use sardonyx_ir::{Expr, Op, Value};

use super::Pattern;

/// A value that a pattern can be tried on.
pub trait Subject: Copy {
    /// Its number in its graph.
    fn value(self) -> Value;

    /// Its operands, if it is computed by `op`.
    fn operands_of(self, op: &Op) -> Option<Vec<Self>>;

    /// The constant that all its elements equal, if any.
    fn number(self) -> Option<f64>;

    /// The earliest value with the same elements in the same order.
    fn unreshaped(self) -> Self;
}

impl Subject for Expr<'_> {
    fn value(self) -> Value {
        self.value
    }

    fn operands_of(self, op: &Op) -> Option<Vec<Self>> {
        (self.node().op == *op).then(|| self.operands())
    }

    fn number(self) -> Option<f64> {
        self.as_scalar()
    }

    fn unreshaped(self) -> Self {
        self.before_reshapes()
    }
}

/// The values that a match has named.
#[derive(Clone)]
pub struct Match<T>(Vec<(&'static str, T)>);

impl<T: Subject> Match<T> {
    /// The value with this name, unless the name is in an alternative that was not taken.
    pub fn get(&self, name: &str) -> Option<T> {
        self.0.iter().find(|named| named.0 == name).map(|named| named.1)
    }

    /// The constant that [`super::scalar`] gave this name.
    pub fn number(&self, name: &str) -> Option<f64> {
        self.get(name)?.number()
    }
}

impl<T> std::ops::Index<&str> for Match<T> {
    type Output = T;

    /// The value with a name that every alternative of the pattern gives.
    fn index(&self, name: &str) -> &T {
        &self.0.iter().find(|named| named.0 == name).expect("the pattern gives this name").1
    }
}

/// The place furthest into a pattern at which a match failed.
#[derive(Clone)]
pub struct Mismatch<'g> {
    /// How many operations had matched on the way there.
    pub depth: usize,
    /// The value there.
    pub found: Expr<'g>,
    /// What it should have been.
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
type Failure<'p, T> = (usize, T, &'p Pattern);

impl Pattern {
    /// Every way in which `value` has this form, of which there is at least one.
    pub fn matches<'g>(&self, value: Expr<'g>) -> Result<Vec<Match<Expr<'g>>>, Mismatch<'g>> {
        let mut failure = (0, value, self);
        let matches = self.extend(Match(Vec::new()), value, 0, &mut failure);
        let (depth, found, pattern) = failure;
        if matches.is_empty() { Err(Mismatch { depth, found, wanted: pattern.to_string() }) } else { Ok(matches) }
    }

    /// The first way in which `value` has this form, if any.
    pub fn find<T: Subject>(&self, value: T) -> Option<Match<T>> {
        self.find_all(value).next()
    }

    /// Every way in which `value` has this form, if any.
    pub fn find_all<T: Subject>(&self, value: T) -> impl Iterator<Item = Match<T>> + use<T> {
        self.extend(Match(Vec::new()), value, 0, &mut (0, value, self)).into_iter()
    }

    fn extend<'p, T: Subject>(
        &'p self,
        mut so_far: Match<T>,
        value: T,
        depth: usize,
        failure: &mut Failure<'p, T>,
    ) -> Vec<Match<T>> {
        match self {
            Self::Any => return vec![so_far],
            Self::Scalar if value.number().is_some() => return vec![so_far],
            Self::Number(number) if value.number() == Some(*number) => return vec![so_far],
            Self::Named(name, inner) if so_far.get(name).is_none_or(|known| known.value() == value.value()) => {
                so_far.0.push((name, value));
                return inner.extend(so_far, value, depth, failure);
            }
            Self::Node(op, patterns) if let Some(operands) = value.operands_of(op) => {
                let swaps =
                    matches!(op, Op::Binary(op) if op.is_commutative() && operands[0].value() != operands[1].value());
                let swapped = swaps.then(|| vec![operands[1], operands[0]]);
                let in_order = |order: Vec<T>| {
                    patterns.iter().zip(order).fold(vec![so_far.clone()], |matches, (pattern, operand)| {
                        matches.into_iter().flat_map(|one| pattern.extend(one, operand, depth + 1, failure)).collect()
                    })
                };
                return [operands].into_iter().chain(swapped).flat_map(in_order).collect();
            }
            Self::Reshaped(inner) => return inner.extend(so_far, value.unreshaped(), depth, failure),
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
