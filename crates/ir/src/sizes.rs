//! Questions about symbolic sizes, and the guards that their answers leave behind.

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Atom, Dim, Formulas};

/// A formula can double with each node or axis. These bound the terms of a tensor's count, and the length of one size.
const MOST_TERMS: usize = 400;
const MOST_LENGTH: usize = 1 << 13;

/// A fact about sizes that a plan relies on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Guard {
    Equal(Dim, Dim),
    Unequal(Dim, Dim),
    Less(Dim, Dim),
    AtLeast(Dim, Dim),
}

impl Guard {
    /// Whether the fact is true of these values of the symbols.
    pub fn holds(self, symbols: &[i64]) -> bool {
        match self {
            Self::Equal(a, b) => a.eval(symbols) == b.eval(symbols),
            Self::Unequal(a, b) => a.eval(symbols) != b.eval(symbols),
            Self::Less(a, b) => a.eval(symbols) < b.eval(symbols),
            Self::AtLeast(a, b) => a.eval(symbols) >= b.eval(symbols),
        }
    }
}

/// The symbols of one graph with their current values. Every question is answered for those values, and an answer that
/// could differ for others is recorded as a [`Guard`].
#[derive(Debug, Default)]
pub struct Sizes {
    state: Mutex<State>,
    /// Each stage that works on the graph collects its formulas here.
    pub formulas: Formulas,
}

#[derive(Debug, Default)]
struct State {
    hints: Vec<i64>,
    guards: Vec<Guard>,
    seen: FxHashSet<Guard>,
    /// The values that some symbols are tuned for.
    usual: FxHashMap<u32, i64>,
}

impl Sizes {
    /// Adds the next symbol, whose current value is `hint`. A value below 2 comes back as a constant, under a guard.
    pub fn symbol(&self, hint: i64) -> Dim {
        let mut state = self.state.lock();
        let symbol = Atom::Symbol(state.hints.len() as u32).into();
        state.hints.push(hint);
        if hint < 2 {
            state.guards.push(Guard::Equal(symbol, hint.into()));
            hint.into()
        } else {
            state.guards.push(Guard::AtLeast(symbol, 2.into()));
            symbol
        }
    }

    /// The current value of every symbol.
    pub fn hints(&self) -> Vec<i64> {
        self.state.lock().hints.clone()
    }

    /// The guards so far. Read them after compiling, which adds more, and check them in this order.
    pub fn guards(&self) -> Vec<Guard> {
        self.state.lock().guards.clone()
    }

    /// How many guards there are so far.
    pub fn guard_count(&self) -> usize {
        self.state.lock().guards.len()
    }

    /// The current value, with no guard: for messages, and for choices that are right either way.
    pub fn hint(&self, dim: Dim) -> i64 {
        dim.as_constant().unwrap_or_else(|| dim.eval(&self.state.lock().hints))
    }

    /// The current values of a shape, with no guard.
    pub fn hint_shape(&self, shape: &[Dim]) -> Vec<i64> {
        shape.iter().map(|&dim| self.hint(dim)).collect()
    }

    /// The current value, under a guard that it stays so: any other value gets a plan of its own.
    pub fn fix(&self, dim: Dim) -> i64 {
        let value = self.hint(dim);
        self.equal(dim, value);
        value
    }

    /// Whether `a == b`.
    pub fn equal(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> bool {
        let (a, b) = (a.into(), b.into());
        let equal = self.hint(a) == self.hint(b);
        self.record(if equal { Guard::Equal(a, b) } else { Guard::Unequal(a, b) }, a, b);
        equal
    }

    /// Whether two shapes are equal.
    pub fn same_shape(&self, a: &[Dim], b: &[Dim]) -> bool {
        a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| self.equal(a, b))
    }

    /// Whether `a < b`.
    pub fn less(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> bool {
        let (a, b) = (a.into(), b.into());
        let less = self.hint(a) < self.hint(b);
        self.record(if less { Guard::Less(a, b) } else { Guard::AtLeast(a, b) }, a, b);
        less
    }

    /// Whether `a <= b`.
    pub fn at_most(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> bool {
        !self.less(b, a)
    }

    /// Whether `dim` is a multiple of the positive `divisor`.
    pub fn divisible(&self, dim: Dim, divisor: impl Into<Dim>) -> bool {
        self.equal(dim.mod_floor(divisor), 0)
    }

    /// The lesser value; `a` if they are equal.
    pub fn min(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> Dim {
        let (a, b) = (a.into(), b.into());
        if self.at_most(a, b) { a } else { b }
    }

    /// The greater value; `a` if they are equal.
    pub fn max(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> Dim {
        let (a, b) = (a.into(), b.into());
        if self.at_most(b, a) { a } else { b }
    }

    /// The first of the rising `classes` that is not below `dim`, or else the last, which therefore needs no guard.
    pub fn class(&self, dim: Dim, classes: &[i64]) -> i64 {
        let (bounded, last) = classes.split_at(classes.len() - 1);
        bounded.iter().copied().find(|&class| self.at_most(dim, class)).unwrap_or(last[0])
    }

    /// `dim` itself if it is a constant, and else its [class](Self::class).
    pub fn constant_or_class(&self, dim: Dim, classes: &[i64]) -> i64 {
        dim.as_constant().unwrap_or_else(|| self.class(dim, classes))
    }

    /// Gives each symbol in `dim` that has none yet a value to be tuned for, which `class` must choose under guards.
    pub fn tune(&self, dim: Dim, class: impl Fn(Dim) -> i64) {
        for id in dim.symbols() {
            // `class` takes the lock too, so it can't be held across the call.
            let is_tuned = self.state.lock().usual.contains_key(&id);
            if !is_tuned {
                let usual = class(Atom::Symbol(id).into());
                self.state.lock().usual.insert(id, usual);
            }
        }
    }

    /// The value to be tuned for, if every symbol in `dim` has one.
    pub fn usual(&self, dim: Dim) -> Option<i64> {
        let state = self.state.lock();
        let mut values = state.hints.clone();
        for id in dim.symbols() {
            values[id as usize] = *state.usual.get(&id)?;
        }
        Some(dim.eval(&values))
    }

    /// Whether to tune for `dim` being at least `least`. If it has a usual value, that answers with no further guard.
    pub fn usually_reaches(&self, dim: Dim, least: i64) -> bool {
        self.usual(dim).map_or_else(|| self.at_most(least, dim), |usual| usual >= least)
    }

    /// The form that sizes take in a shape: a constant if it is below 2, else under a guard that it stays above 1. A size
    /// that would make the formulas too long is a constant too.
    pub(crate) fn classify(&self, shape: &[Dim]) -> Vec<Dim> {
        let mut terms = 1;
        let classify = |&size: &Dim| {
            if size.as_constant().is_some() {
                size
            } else if terms * size.term_count() > MOST_TERMS || size.length() > MOST_LENGTH || self.less(size, 2) {
                self.fix(size).into()
            } else {
                terms *= size.term_count();
                size
            }
        };
        shape.iter().map(classify).collect()
    }

    /// The operands of a model's own arithmetic on sizes, as constants if their product would be too long a formula.
    pub(crate) fn shorten(&self, operands: [Dim; 2]) -> [Dim; 2] {
        let is_short = operands[0].length() * operands[1].length() <= MOST_LENGTH;
        operands.map(|operand| if is_short { operand } else { self.fix(operand).into() })
    }

    /// Keeps a guard that compares `a` with `b`, unless it always holds. Passes ask again, so the proof is tried once.
    fn record(&self, guard: Guard, a: Dim, b: Dim) {
        if a == b || a.as_constant().and(b.as_constant()).is_some() {
            return;
        }
        let mut state = self.state.lock();
        if state.seen.insert(guard) && !provably_less(a, b) && !provably_less(b, a) {
            state.guards.push(guard);
        }
    }
}

fn provably_less(a: Dim, b: Dim) -> bool {
    // Models use the ends of the int64 range for "no limit", where a difference would overflow.
    let moderate = |dim: Dim| dim.constant_term().unsigned_abs() < 1 << 61;
    match a.as_constant() {
        Some(a) => b.lower_bound().is_some_and(|least| a < least),
        None => moderate(a) && moderate(b) && (b - a - 1).is_nonnegative(),
    }
}
