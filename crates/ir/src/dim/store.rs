//! Stores each formula once, for as long as an owner of it lives.
//!
//! A [`Dim`] is `Copy`, so it can't count its own uses. It holds a number instead, which is never given out
//! again. A formula that is used after its owners are gone is therefore a panic, and never another formula.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Dim, Term};

/// How many formulas a thread keeps at hand, so that reading them takes no lock.
const AT_HAND: usize = 2048;

/// How many results of arithmetic a thread remembers.
const MOST_RESULTS: usize = 1 << 14;

static STORE: LazyLock<Mutex<Store>> = LazyLock::new(Mutex::default);

thread_local! {
    static OWNER: RefCell<Option<Formulas>> = const { RefCell::new(None) };
    /// Of arithmetic since the owner last changed, which keeps them valid.
    static RESULTS: RefCell<FxHashMap<(char, Dim, Dim), Dim>> = RefCell::default();
    static RECENT: RefCell<Vec<Option<Rc<Formula>>>> = RefCell::new(vec![None; AT_HAND]);
}

#[derive(Default)]
struct Store {
    numbers: FxHashMap<Arc<[Term]>, Interned>,
    /// The terms, and how many owners they have.
    formulas: FxHashMap<Interned, (Arc<[Term]>, u64)>,
    last: u64,
}

/// The number of a stored formula.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Interned(u64);

/// A formula as one thread holds it.
pub(super) struct Formula {
    number: Interned,
    pub terms: Arc<[Term]>,
}

impl Interned {
    /// Stores the terms for this thread's current owner, or for good if it has none.
    pub fn new(terms: Vec<Term>) -> Self {
        let Store { numbers, formulas, last } = &mut *STORE.lock();
        let number = numbers.get(&terms[..]).copied().unwrap_or_else(|| {
            *last += 1;
            let (number, terms) = (Self(*last), Arc::<[Term]>::from(terms));
            numbers.insert(terms.clone(), number);
            formulas.insert(number, (terms, 0));
            number
        });
        if OWNER.with_borrow(|owner| owner.as_ref().is_none_or(|owner| owner.0.0.lock().insert(number))) {
            formulas.entry(number).and_modify(|(_, owners)| *owners += 1);
        }
        number
    }

    pub fn read(self) -> Rc<Formula> {
        RECENT.with_borrow_mut(|recent| match &mut recent[self.0 as usize % AT_HAND] {
            Some(formula) if formula.number == self => formula.clone(),
            place => place.insert(self.fetch()).clone(),
        })
    }

    #[cold]
    fn fetch(self) -> Rc<Formula> {
        let terms = STORE.lock().formulas.get(&self).map(|(terms, _)| terms.clone());
        Rc::new(Formula { number: self, terms: terms.expect("a size is used after its graph was dropped") })
    }
}

/// What `compute` gives for `a operator b`. A model's layers ask the same over and over.
pub(super) fn remembered(a: Dim, operator: char, b: Dim, compute: impl FnOnce() -> Dim) -> Dim {
    RESULTS.with_borrow(|results| results.get(&(operator, a, b)).copied()).unwrap_or_else(|| {
        let result = compute();
        RESULTS.with_borrow_mut(|results| {
            if results.len() == MOST_RESULTS {
                results.clear();
            }
            results.insert((operator, a, b), result);
        });
        result
    })
}

/// By content, not number: the order shows in kernel source, which is a cache key across processes.
impl Ord for Interned {
    fn cmp(&self, other: &Self) -> Ordering {
        if self == other { Ordering::Equal } else { self.read().terms.cmp(&other.read().terms) }
    }
}

impl PartialOrd for Interned {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// An owner of formulas. Whatever keeps a graph's sizes without the graph keeps a clone of this too.
#[derive(Debug, Clone, Default)]
pub struct Formulas(Arc<Owned>);

#[derive(Debug, Default)]
struct Owned(Mutex<FxHashSet<Interned>>);

impl Formulas {
    /// Owns every formula that this thread makes until the result is dropped.
    #[must_use]
    pub fn collect(&self) -> Collecting {
        RESULTS.take();
        Collecting { outer: OWNER.replace(Some(self.clone())), thread: PhantomData }
    }

    /// How many formulas the process stores.
    pub fn stored() -> usize {
        STORE.lock().formulas.len()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let Store { numbers, formulas, .. } = &mut *STORE.lock();
        for number in self.0.get_mut().iter() {
            let Some((terms, owners)) = formulas.get_mut(number) else { continue };
            *owners -= 1;
            if *owners == 0 {
                numbers.remove(terms);
                formulas.remove(number);
            }
        }
    }
}

/// Gives the thread its earlier owner of formulas back when it is dropped.
pub struct Collecting {
    outer: Option<Formulas>,
    thread: PhantomData<*const ()>,
}

impl Drop for Collecting {
    fn drop(&mut self) {
        RESULTS.take();
        OWNER.set(self.outer.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Atom;

    fn times(owner: &Formulas, factor: i64) -> Dim {
        let _collecting = owner.collect();
        Dim::from(Atom::Symbol(0)) * factor
    }

    fn on_new_thread(dim: Dim) -> Option<i64> {
        std::thread::spawn(move || dim.eval(&[2])).join().ok()
    }

    #[test]
    fn a_formula_lives_as_long_as_any_owner() {
        let (first, second) = Default::default();
        let dim = times(&first, 1001);
        assert_eq!(times(&second, 1001), dim);
        drop(first);
        assert_eq!(on_new_thread(dim), Some(2002));
        drop(second);
        assert_ne!(times(&Formulas::default(), 1002), dim);
        assert_eq!(on_new_thread(dim), None);
    }

    #[test]
    fn formulas_that_share_a_place_at_hand_stay_apart() {
        let (owner, factors) = (Formulas::default(), 2000..2000 + 3 * AT_HAND as i64);
        let dims: Vec<Dim> = factors.clone().map(|factor| times(&owner, factor)).collect();
        assert!(dims.iter().map(|dim| dim.eval(&[1])).eq(factors));
    }
}
