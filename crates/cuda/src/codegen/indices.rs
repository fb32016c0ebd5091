//! Index arithmetic in a block: simplifying it with guards, and spelling it.

use sardonyx_compiler::Domain;
use sardonyx_ir::{Atom, Dim, Term};

use super::Writer;
use super::block::{Block, Stage};
use crate::program::Argument;

/// Facts of the form `dim >= 0`, all of which must hold. Where one fails, positions are meaningless and loads give 0.
pub(super) type Condition = Vec<Dim>;

/// A kernel with fewer elements than this gains less from knowing a varying size's class than a new plan costs.
const BULKY: i64 = 1 << 20;

impl Writer<'_, '_> {
    /// Whether the kernel is large enough to be specialised, under guards, on the sizes that vary.
    pub(super) fn is_bulky(&self) -> bool {
        let count = match self.group.domain {
            Domain::Elements(count) | Domain::Tiles(count) => count,
            Domain::Rows { rows, columns, .. } => rows * columns,
        };
        self.graph.sizes.usually_reaches(count, BULKY)
    }

    /// Whether `dim` is known to be a multiple of `divisor` at every position.
    pub(super) fn is_multiple(&self, dim: Dim, divisor: impl Into<Dim>) -> bool {
        let (uniform, varying): (Vec<Term>, Vec<Term>) =
            dim.terms().into_iter().partition(|term| term.atoms.iter().all(|atom| atom.is_uniform()));
        let coefficient = |mut term: Term| {
            term.atoms.retain(|atom| atom.is_uniform());
            Dim::from(term)
        };
        let divisor = divisor.into();
        let parts = varying.into_iter().map(coefficient).chain([Dim::sum(uniform)]);
        let mut remainders: Vec<Dim> = parts.map(|part| part.mod_floor(divisor)).collect();
        // Constants come first, so that a plain no leaves no guard.
        remainders.sort();
        let is_zero = |rest: Dim| (rest.as_constant().is_some() || self.is_bulky()) && self.graph.sizes.equal(rest, 0);
        remainders.into_iter().all(is_zero)
    }
}

impl Block<'_, '_, '_> {
    /// `dim` with its constant term rounded down to what the rest of it and `other` are multiples of. That changes
    /// neither its sign nor its quotient by `other`, and makes the lanes of a vector agree.
    fn snapped(&self, dim: Dim, other: Dim) -> Dim {
        let offset = dim.constant_term();
        let steps = [16, 8, 4, 2].into_iter().filter(|&step| step <= self.lanes as i64 && offset % step != 0);
        let fits = |&step: &i64| self.writer.is_multiple(dim - offset, step) && self.writer.is_multiple(other, step);
        steps.into_iter().find(fits).map_or(dim, |step| dim - offset.rem_euclid(step))
    }

    pub fn divide(&self, dim: Dim, divisor: Dim) -> Dim {
        if divisor == Dim::ONE || dim.is_uniform() { dim } else { self.snapped(dim, divisor) }.div_floor(divisor)
    }

    /// So many indices into `extent`, which lie `step` apart from the C++ variable `first` on, and the code that defines
    /// them. One past the end repeats the last place, whose results are then stored again.
    pub fn spaced(&mut self, first: &str, count: usize, step: usize, extent: Dim) -> (Vec<Dim>, String) {
        let (last, _) = self.index(extent - 1);
        let place = |number: usize| {
            let id = self.fresh();
            (
                Dim::index(id, extent),
                format!("const Index i{id} = op::min<Index>({first} + {}, {last});\n", number * step),
            )
        };
        (0..count).map(place).unzip()
    }

    /// `condition` and also `dim >= 0`, or `None` if that can never hold.
    pub fn and(&self, condition: &Condition, dim: Dim) -> Option<Condition> {
        let sizes = &self.writer.graph.sizes;
        if dim.is_uniform() {
            return sizes.at_most(0, dim).then(|| condition.clone());
        }
        let is_negative = |dim: Dim| {
            (-dim - 1).is_nonnegative() || dim.upper_bound().is_some_and(|most| (-most - 1).is_nonnegative())
        };
        if is_negative(-dim - 1) {
            return Some(condition.clone());
        }
        (!is_negative(dim)).then(|| [condition, &[self.snapped(dim, Dim::ZERO)][..]].concat())
    }

    /// A C++ expression of type `Index`, and the earliest stage that can compute it. Sums wrap around, which is harmless
    /// because every final value fits.
    pub fn index(&mut self, dim: Dim) -> (String, Stage) {
        let (mut text, mut stage) = (String::new(), Stage::Weights);
        let mut terms = dim.terms();
        terms.sort_by_key(|term| term.factor < 0);
        for term in terms {
            let (uniform, varying): (Vec<Atom>, Vec<Atom>) = term.atoms.iter().partition(|atom| atom.is_uniform());
            let mut factors = Vec::new();
            for atom in varying {
                let (name, needs) = self.atom(atom);
                factors.push(name);
                stage = stage.max(needs);
            }
            if !uniform.is_empty() {
                let size = Term { atoms: uniform, factor: 1 }.into();
                let argument = if self.writer.is_wide { Argument::I64(size) } else { Argument::I32(size) };
                factors.push(self.writer.parameter("Index", argument));
            }
            let magnitude = term.factor.unsigned_abs();
            if magnitude != 1 || factors.is_empty() {
                factors.push(if self.writer.is_wide {
                    format!("{magnitude}ull")
                } else {
                    format!("{}u", magnitude as u32)
                });
            }
            text += match (text.is_empty(), term.factor < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            text += &factors.join(" * ");
        }
        (if text.is_empty() { "Index(0)".into() } else { text }, stage)
    }

    fn atom(&mut self, atom: Atom) -> (String, Stage) {
        if let Some(known) = self.atoms.get(&atom) {
            return known.clone();
        }
        let named = match atom {
            Atom::Quotient(dividend, divisor) => {
                let ((a, stage), (b, _)) = (self.index(dividend), self.index(divisor));
                let quotient = match dividend.is_nonnegative() {
                    true => format!("({a}) / ({b})"),
                    false => format!("floor_divide<SignedIndex>({a}, {b})"),
                };
                (self.define(stage, "Index", &quotient), stage)
            }
            // The schedule defines these, around the block.
            Atom::Index { id, .. } | Atom::Symbol(id) => (format!("i{id}"), Stage::Weights),
        };
        self.atoms.insert(atom, named.clone());
        named
    }

    /// A C++ expression of type `bool`.
    pub fn test(&mut self, condition: &Condition) -> (String, Stage) {
        let tests: Vec<(String, Stage)> = condition.iter().map(|&dim| self.index(dim)).collect();
        let stage = tests.iter().map(|test| test.1).max().unwrap_or(Stage::Weights);
        let tests: Vec<String> = tests.iter().map(|(dim, _)| format!("SignedIndex({dim}) >= 0")).collect();
        (if tests.is_empty() { "true".into() } else { tests.join(" && ") }, stage)
    }
}
