//! Symbolic integers: the sizes of tensors, and the index arithmetic of kernels.
//!
//! A [`Dim`] is a polynomial in canonical form, so equal formulas compare equal. A remainder is written
//! `a - b * (a / b)`, which makes an index that was split into coordinates cancel back to itself when it is joined.

mod division;
mod store;

use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::rc::Rc;

pub use self::store::{Collecting, Formulas};
use self::store::{Formula, Interned, remembered};

/// An integer that may depend on the sizes of a run's inputs. It is valid while its [`Formulas`] live.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim(Repr);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Constant(i64),
    Sum(Interned),
}

/// One term of a polynomial: a factor times a sorted product of atoms.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    pub atoms: Vec<Atom>,
    pub factor: i64,
}

/// What polynomials are made of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// A size given to the run. It is at least 2: smaller sizes become constants.
    Symbol(u32),
    /// A position within `0..extent`, such as a thread's number.
    Index { id: u32, extent: Dim },
    /// A quotient rounded down. The divisor is positive.
    Quotient(Dim, Dim),
}

/// The terms of a [`Dim`] that have atoms.
struct Varying(Option<Rc<Formula>>);

impl Varying {
    fn iter(&self) -> impl Iterator<Item = &Term> {
        self.0.as_ref().map_or(&[][..], |formula| &formula.terms).iter().filter(|term| !term.atoms.is_empty())
    }
}

impl Dim {
    /// The constant 0.
    pub const ZERO: Self = Self(Repr::Constant(0));
    /// The constant 1.
    pub const ONE: Self = Self(Repr::Constant(1));

    /// The sum of `terms`, in any order.
    pub fn sum(terms: impl IntoIterator<Item = Term>) -> Self {
        let terms = canonical(terms);
        match &terms[..] {
            [] => Self::ZERO,
            [term] if term.atoms.is_empty() => term.factor.into(),
            _ => Self(Repr::Sum(Interned::new(terms))),
        }
    }

    /// The product of `dims`; 1 if there are none.
    pub fn product(dims: &[Self]) -> Self {
        dims.iter().fold(Self::ONE, |product, &dim| product * dim)
    }

    /// A position within `0..extent`.
    pub fn index(id: u32, extent: Self) -> Self {
        if extent == Self::ONE { Self::ZERO } else { Atom::Index { id, extent }.into() }
    }

    /// The value, if it depends on nothing.
    pub fn as_constant(self) -> Option<i64> {
        match self.0 {
            Repr::Constant(value) => Some(value),
            Repr::Sum(_) => None,
        }
    }

    /// The terms, highest degree first.
    pub fn terms(self) -> Vec<Term> {
        match self.0 {
            Repr::Constant(0) => Vec::new(),
            Repr::Constant(factor) => vec![Term { atoms: Vec::new(), factor }],
            Repr::Sum(sum) => sum.read().terms.to_vec(),
        }
    }

    pub(crate) fn term_count(self) -> usize {
        self.varying().iter().count() + usize::from(self.constant_term() != 0)
    }

    /// How long the formula is when it is written out. A constant has the length 1.
    pub(crate) fn length(self) -> usize {
        let atom = |atom: &Atom| if let Atom::Quotient(a, b) = atom { a.length() + b.length() } else { 1 };
        1 + self.varying().iter().flat_map(|term| &term.atoms).map(atom).sum::<usize>()
    }

    fn varying(self) -> Varying {
        Varying(if let Repr::Sum(sum) = self.0 { Some(sum.read()) } else { None })
    }

    /// The term without atoms.
    pub fn constant_term(self) -> i64 {
        match self.0 {
            Repr::Constant(value) => value,
            Repr::Sum(sum) => {
                sum.read().terms.last().filter(|term| term.atoms.is_empty()).map_or(0, |term| term.factor)
            }
        }
    }

    /// The greatest common divisor of the factors of all terms but the constant one.
    pub fn common_factor(self) -> i64 {
        self.varying().iter().fold(0, |common, term| gcd(common, term.factor))
    }

    /// Whether the value is free of [`Atom::Index`], and so the same for every thread.
    pub fn is_uniform(self) -> bool {
        self.varying().iter().all(|term| term.atoms.iter().all(|atom| atom.is_uniform()))
    }

    /// The numbers of the symbols that it names, with repeats.
    pub fn symbols(self) -> Vec<u32> {
        let within = |&atom: &Atom| match atom {
            Atom::Symbol(id) => vec![id],
            Atom::Quotient(a, b) => [a.symbols(), b.symbols()].concat(),
            Atom::Index { .. } => Vec::new(),
        };
        self.terms().iter().flat_map(|term| &term.atoms).flat_map(within).collect()
    }

    /// The value when symbol `i` is `symbols[i]` and every index is 0.
    pub fn eval(self, symbols: &[i64]) -> i64 {
        let atom = |atom: &Atom| match *atom {
            Atom::Symbol(id) => symbols[id as usize],
            Atom::Index { .. } => 0,
            Atom::Quotient(a, b) => a.eval(symbols).checked_div_euclid(b.eval(symbols)).unwrap_or(0),
        };
        let term = |term: &Term| term.atoms.iter().map(atom).fold(term.factor, i64::wrapping_mul);
        match self.0 {
            Repr::Constant(value) => value,
            Repr::Sum(sum) => sum.read().terms.iter().map(term).fold(0, i64::wrapping_add),
        }
    }

    /// A number that the value is never below, if one is easy to see.
    pub fn lower_bound(self) -> Option<i64> {
        self.varying().iter().try_fold(self.constant_term(), |sum, term| {
            let least = term.atoms.iter().try_fold(term.factor, |least, atom| least.checked_mul(atom.lower_bound()?));
            sum.checked_add(least.filter(|_| term.factor > 0)?)
        })
    }

    /// Whether the value is provably at least 0.
    pub fn is_nonnegative(self) -> bool {
        self.lower_bound().is_some_and(|least| least >= 0) || self.without_remainder().is_some_and(Self::is_nonnegative)
    }

    /// A value no greater than this one with one quotient fewer, using that `a - b * (a / b)` lies within `0..b`.
    fn without_remainder(self) -> Option<Self> {
        self.varying().iter().find_map(|term| {
            let (at, a, b) = term.atoms.iter().enumerate().find_map(|(at, atom)| match *atom {
                Atom::Quotient(a, b) if !a.is_uniform() => Some((at, a, b)),
                _ => None,
            })?;
            let [divisor] = &(b * term.atoms[at]).terms()[..] else { return None };
            let times = Dim::from(term.divided_by(divisor)?);
            let remainder = a - b * term.atoms[at];
            let (times, slack) = if term.factor < 0 { (-times, remainder) } else { (times, b - 1 - remainder) };
            (times.is_uniform() && times.lower_bound()? >= 0).then(|| self - times * slack)
        })
    }

    /// A uniform value that this one never exceeds, whatever its indices are, if one is easy to see.
    pub fn upper_bound(self) -> Option<Self> {
        self.varying().iter().try_fold(self.constant_term().into(), |sum: Self, term| {
            if term.atoms.iter().all(|atom| atom.is_uniform()) {
                return Some(sum + Self::from(term.clone()));
            }
            let most = term.atoms.iter().try_fold(Self::from(term.factor.max(0)), |most, &atom| {
                atom.lower_bound()?;
                Some(match atom {
                    Atom::Symbol(_) => most * Self::from(atom),
                    Atom::Index { extent, .. } => most * (extent - 1),
                    Atom::Quotient(a, b) => most * a.upper_bound()?.div_floor(b),
                })
            });
            Some(sum + most?)
        })
    }
}

impl Atom {
    /// Whether the value is the same for every thread.
    pub fn is_uniform(self) -> bool {
        match self {
            Self::Symbol(_) => true,
            Self::Index { .. } => false,
            Self::Quotient(a, _) => a.is_uniform(),
        }
    }

    /// The least value, if it is provably not negative.
    fn lower_bound(self) -> Option<i64> {
        match self {
            Self::Symbol(_) => Some(2),
            Self::Index { .. } => Some(0),
            Self::Quotient(a, b) => {
                let least = a.lower_bound().filter(|&least| least >= 0)?;
                Some(b.as_constant().and_then(|b| least.checked_div(b)).unwrap_or(0))
            }
        }
    }
}

impl Term {
    fn times(&self, other: &Self) -> Self {
        let mut atoms = [&self.atoms[..], &other.atoms[..]].concat();
        atoms.sort();
        Self { atoms, factor: self.factor.wrapping_mul(other.factor) }
    }
}

/// The terms of a sum in order, with like ones merged.
fn canonical(terms: impl IntoIterator<Item = Term>) -> Vec<Term> {
    let mut terms: Vec<Term> = terms.into_iter().collect();
    terms.sort_by(|a, b| (b.atoms.len(), &b.atoms).cmp(&(a.atoms.len(), &a.atoms)));
    terms.dedup_by(|next, kept| {
        let alike = next.atoms == kept.atoms;
        if alike {
            kept.factor = kept.factor.wrapping_add(next.factor);
        }
        alike
    });
    terms.retain(|term| term.factor != 0);
    terms
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.wrapping_abs() } else { gcd(b, a.wrapping_rem(b)) }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(Repr::Constant(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        (value as i64).into()
    }
}

impl From<Term> for Dim {
    fn from(term: Term) -> Self {
        Self::sum([term])
    }
}

impl From<Atom> for Dim {
    fn from(atom: Atom) -> Self {
        Term { atoms: vec![atom], factor: 1 }.into()
    }
}

impl<T: Into<Self>> Add<T> for Dim {
    type Output = Self;
    fn add(self, other: T) -> Self {
        let other = other.into();
        match (self.as_constant(), other.as_constant()) {
            (Some(a), Some(b)) => a.wrapping_add(b).into(),
            (Some(0), _) => other,
            (_, Some(0)) => self,
            _ => remembered(self, '+', other, || Self::sum(self.terms().into_iter().chain(other.terms()))),
        }
    }
}

impl<T: Into<Self>> Mul<T> for Dim {
    type Output = Self;
    fn mul(self, other: T) -> Self {
        let other = other.into();
        match (self.as_constant(), other.as_constant()) {
            (Some(a), Some(b)) => a.wrapping_mul(b).into(),
            (Some(1), _) => other,
            (_, Some(1)) => self,
            _ => remembered(self, '*', other, || {
                let (left, right) = (self.terms(), other.terms());
                Self::sum(left.iter().flat_map(|a| right.iter().map(|b| a.times(b))))
            }),
        }
    }
}

impl Neg for Dim {
    type Output = Self;
    fn neg(self) -> Self {
        self * -1
    }
}

impl<T: Into<Self>> Sub<T> for Dim {
    type Output = Self;
    fn sub(self, other: T) -> Self {
        self + -other.into()
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(value) = self.as_constant() {
            return write!(f, "{value}");
        }
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(id) => format!("s{id}"),
            Atom::Index { id, .. } => format!("i{id}"),
            Atom::Quotient(a, b) => format!("floor({a}, {b})"),
        };
        let term = |term: &Term| {
            let factor = (term.factor != 1 || term.atoms.is_empty()).then(|| term.factor.to_string());
            factor.into_iter().chain(term.atoms.iter().map(atom)).collect::<Vec<_>>().join("*")
        };
        f.write_str(&self.terms().iter().map(term).collect::<Vec<_>>().join(" + ").replace("+ -", "- "))
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
