//! Quotients and remainders of symbolic integers, simplified as far as is easy to prove.

use super::{Atom, Dim, Term, canonical, gcd, remembered};

impl Dim {
    /// The quotient, rounded down. The divisor must be positive and uniform.
    pub fn div_floor(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        if let (Some(a), Some(b)) = (self.as_constant(), divisor.as_constant()) {
            return a.checked_div_euclid(b).unwrap_or(0).into();
        }
        remembered(self, '/', divisor, || {
            let (whole, rest) = self.long_division(divisor);
            whole + rest.irreducible_quotient(divisor)
        })
    }

    /// The quotient, rounded up.
    pub fn div_ceil(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + divisor - 1).div_floor(divisor)
    }

    /// The remainder of [`Self::div_floor`], which is never negative.
    pub fn mod_floor(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        self - self.div_floor(divisor) * divisor
    }

    /// Takes whole multiples of `divisor` out, for as long as that leaves fewer terms.
    fn long_division(self, divisor: Self) -> (Self, Self) {
        let (whole, rest) = match &divisor.terms()[..] {
            [] => return (Self::ZERO, self),
            [only] => (
                Self::sum(self.terms().iter().filter_map(|term| term.divided_by(only))),
                Self::sum(self.terms().into_iter().filter(|term| term.divided_by(only).is_none())),
            ),
            // Trials stay lists of terms, since every `Dim` is stored for as long as its graph.
            [lead, ..] => {
                let (mut steps, mut terms, negated) = (Vec::new(), self.terms(), (-divisor).terms());
                let shorten = |terms: &[Term]| {
                    terms.iter().filter_map(|term| term.divided_by(lead)).find_map(|step| {
                        let left = canonical(negated.iter().map(|term| term.times(&step)).chain(terms.to_vec()));
                        (left.len() < terms.len()).then_some((step, left))
                    })
                };
                while let Some((step, left)) = shorten(&terms) {
                    steps.push(step);
                    terms = left;
                }
                (Self::sum(steps), Self::sum(terms))
            }
        };
        let step = divisor.as_constant().and_then(|b| rest.constant_term().checked_div_euclid(b)).unwrap_or(0);
        (whole + step, rest - divisor * step)
    }

    fn irreducible_quotient(self, divisor: Self) -> Self {
        let below = |most: Self| (divisor - most - 1).is_nonnegative();
        if self == Self::ZERO || self.is_nonnegative() && self.upper_bound().is_some_and(below) {
            return Self::ZERO;
        }
        let offset = self.constant_term();
        let common = gcd(self.common_factor(), gcd(divisor.common_factor(), divisor.constant_term()));
        if common > 1 {
            return self.div_floor(common).div_floor(divisor.div_floor(common));
        }
        let terms = [self.terms(), divisor.terms()].concat();
        let in_all = |atom: &&Atom| atom.lower_bound().is_some() && terms.iter().all(|term| term.atoms.contains(atom));
        if let Some(&shared) = terms[0].atoms.iter().find(in_all) {
            return self.div_floor(shared).div_floor(divisor.div_floor(shared));
        }
        if let [Term { atoms, factor: 1 }] = &(self - offset).terms()[..]
            && let [Atom::Quotient(a, b)] = atoms[..]
        {
            return (a + b * offset).div_floor(b * divisor);
        }
        Atom::Quotient(self, divisor).into()
    }
}

impl Term {
    pub(super) fn divided_by(&self, divisor: &Self) -> Option<Self> {
        let mut atoms = self.atoms.clone();
        for atom in &divisor.atoms {
            atoms.remove(atoms.iter().position(|other| other == atom)?);
        }
        (self.factor.checked_rem(divisor.factor)? == 0).then(|| Self { atoms, factor: self.factor / divisor.factor })
    }
}
