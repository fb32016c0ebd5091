//! Many [`Dim`]s as one flat list of steps, for working them all out quickly when a run has new sizes. What they have
//! in common, as a network's sizes have those of its earlier layers, is worked out once.

use rustc_hash::FxHashMap;

use crate::{Atom, Dim, Guard};

/// Names the result of one step of a [`Worksheet`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Line(u32);

/// Operands are the results of earlier steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Constant(i64),
    Symbol(u32),
    MultiplyAdd(Line, Line, Line),
    Quotient(Line, Line),
    Equal(Line, Line, bool),
    Less(Line, Line, bool),
}

/// The steps, in the order in which their formulas were added to a [`WorksheetBuilder`].
#[derive(Debug, Default)]
pub struct Worksheet(Vec<Step>);

/// The results of the first steps of a [`Worksheet`], for some values of the symbols.
#[derive(Debug, Clone, Default)]
pub struct Evaluation(Vec<i64>);

#[derive(Default)]
pub struct WorksheetBuilder {
    steps: Vec<Step>,
    known_steps: FxHashMap<Step, Line>,
    known_dims: FxHashMap<Dim, Line>,
}

impl WorksheetBuilder {
    /// A line with the value of [`Dim::eval`].
    pub fn dim(&mut self, dim: Dim) -> Line {
        if let Some(&known) = self.known_dims.get(&dim) {
            return known;
        }
        let (zero, mut sum) = (self.step(Step::Constant(0)), self.step(Step::Constant(dim.constant_term())));
        for term in dim.terms() {
            let Some((&last, others)) = term.atoms.split_last() else { continue };
            let mut product = self.step(Step::Constant(term.factor));
            for &other in others {
                let other = self.atom(other);
                product = self.step(Step::MultiplyAdd(product, other, zero));
            }
            let last = self.atom(last);
            sum = self.step(Step::MultiplyAdd(product, last, sum));
        }
        self.known_dims.insert(dim, sum);
        sum
    }

    /// A line that is 1 where the guard holds, and 0 elsewhere.
    pub fn guard(&mut self, guard: Guard) -> Line {
        let step = match guard {
            Guard::Equal(a, b) => Step::Equal(self.dim(a), self.dim(b), true),
            Guard::Unequal(a, b) => Step::Equal(self.dim(a), self.dim(b), false),
            Guard::Less(a, b) => Step::Less(self.dim(a), self.dim(b), true),
            Guard::AtLeast(a, b) => Step::Less(self.dim(a), self.dim(b), false),
        };
        self.step(step)
    }

    pub fn finish(self) -> Worksheet {
        Worksheet(self.steps)
    }

    fn atom(&mut self, atom: Atom) -> Line {
        let step = match atom {
            Atom::Symbol(id) => Step::Symbol(id),
            Atom::Index { .. } => Step::Constant(0),
            Atom::Quotient(a, b) => Step::Quotient(self.dim(a), self.dim(b)),
        };
        self.step(step)
    }

    fn step(&mut self, step: Step) -> Line {
        *self.known_steps.entry(step).or_insert_with(|| {
            self.steps.push(step);
            Line(self.steps.len() as u32 - 1)
        })
    }
}

impl Worksheet {
    /// Works out every line.
    pub fn evaluate(&self, symbols: &[i64]) -> Evaluation {
        let mut evaluation = Evaluation::default();
        self.extend(&mut evaluation, symbols, self.0.len());
        evaluation
    }

    /// Carries an evaluation on as far as `line`. Symbols that only later lines name may still be missing.
    pub fn value(&self, line: Line, evaluation: &mut Evaluation, symbols: &[i64]) -> i64 {
        if evaluation.0.len() <= line.0 as usize {
            self.extend(evaluation, symbols, line.0 as usize + 1);
        }
        evaluation.of(line)
    }

    fn extend(&self, done: &mut Evaluation, symbols: &[i64], count: usize) {
        done.0.reserve_exact(self.0.len() - done.0.len());
        for &step in &self.0[done.0.len()..count] {
            done.0.push(match step {
                Step::Constant(value) => value,
                Step::Symbol(id) => symbols[id as usize],
                Step::MultiplyAdd(a, b, c) => done.of(a).wrapping_mul(done.of(b)).wrapping_add(done.of(c)),
                Step::Quotient(a, b) => done.of(a).checked_div_euclid(done.of(b)).unwrap_or(0),
                Step::Equal(a, b, expected) => i64::from((done.of(a) == done.of(b)) == expected),
                Step::Less(a, b, expected) => i64::from((done.of(a) < done.of(b)) == expected),
            });
        }
    }
}

impl Evaluation {
    /// The value of a line that has been worked out.
    #[inline]
    pub fn of(&self, line: Line) -> i64 {
        self.0[line.0 as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_have_the_values_of_their_dims_and_guards() {
        let [a, b] = [0, 1].map(|id| Dim::from(Atom::Symbol(id)));
        let halved = (a + 1).div_floor(2);
        let dims = [a, halved, Dim::from(-7), halved.div_ceil(3) * b * b * 5 - a, (a - b * 9).div_floor(b) + 4, b];
        let pairs = dims.iter().flat_map(|&x| dims.map(|y| (x, y)));
        let guards: Vec<_> = pairs
            .flat_map(|(x, y)| [Guard::Equal(x, y), Guard::Unequal(x, y), Guard::Less(x, y), Guard::AtLeast(x, y)])
            .collect();
        let mut builder = WorksheetBuilder::default();
        let sizes = dims.map(|dim| builder.dim(dim));
        let answers: Vec<_> = guards.iter().map(|&guard| builder.guard(guard)).collect();
        let worksheet = builder.finish();
        for symbols in [[2, 2], [7, 4], [225, 3], [i64::MAX, 1 << 40]] {
            let all = worksheet.evaluate(&symbols);
            assert_eq!(sizes.map(|size| all.of(size)), dims.map(|dim| dim.eval(&symbols)));
            for (guard, &answer) in guards.iter().zip(&answers) {
                assert_eq!(all.of(answer), i64::from(guard.holds(&symbols)), "{guard:?} at {symbols:?}");
            }
        }
        assert_eq!(worksheet.value(sizes[1], &mut Evaluation::default(), &[7]), 4);
    }
}
