//! The instances that a lane keeps, and which of them takes a run.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use sardonyx_driver::Context;
use sardonyx_ir::Result;

use super::executable::Loaded;
use super::instance::{Instance, Purpose};

/// The length of each of a repertoire's lists.
const MOST_KEPT: usize = 128;

/// Each list starts with what ran most recently.
#[derive(Default)]
pub(super) struct Repertoire {
    repeats: Instances,
    scouts: Instances,
    /// What scouts have run. A collision only makes graphs sooner.
    scouted: VecDeque<Key>,
}

/// Each instance has its [`Key`] beside it, so that a search need not visit it.
#[derive(Default)]
struct Instances(VecDeque<(Key, Box<Instance>)>);

/// A program's address, and a hash of sizes.
#[derive(Clone, Copy, PartialEq)]
struct Key(usize, u64);

impl Key {
    fn new(loaded: &Arc<Loaded>, symbols: &[i64]) -> Self {
        Self(Arc::as_ptr(loaded).addr(), FxBuildHasher.hash_one(symbols))
    }
}

impl Instances {
    /// The position of the latest instance of the key's program, and that instance.
    fn latest(&self, key: Key) -> Option<(usize, &Instance)> {
        self.0.iter().position(|(other, _)| other.0 == key.0).map(|position| (position, &*self.0[position].1))
    }

    fn take(&mut self, position: Option<usize>) -> Option<Box<Instance>> {
        Some(self.0.remove(position?)?.1)
    }
}

impl Repertoire {
    /// An instance for these sizes. It leaves its list, so that an error can't leave it there half changed.
    pub fn take(&mut self, context: &'static Context, loaded: &Arc<Loaded>, symbols: &[i64]) -> Result<Box<Instance>> {
        let key = Key::new(loaded, symbols);
        let same =
            self.repeats.0.iter().position(|(other, instance)| *other == key && *instance.sizes.symbols == *symbols);
        if let Some(instance) = self.repeats.take(same) {
            return Ok(instance);
        }
        let (latest, scout) = (self.repeats.latest(key), self.scouts.latest(key));
        let is_first = latest.is_none() && scout.is_none();
        let is_near = |(_, other): &(usize, &Instance)| *other.sizes.symbols != *symbols && other.can_adapt(symbols);
        let (near, is_near_scout) = (latest.filter(is_near), scout.as_ref().is_some_and(is_near));
        let [near, scout] = [near, scout].map(|found| found.map(|(position, _)| position));

        let new = |purpose, direct_runs| Instance::new(context, loaded, symbols, purpose, direct_runs).map(Box::new);
        if let Some(instance) = self.repeats.take(near) {
            instance.adapt(symbols)
        } else if is_first {
            new(Purpose::Repeat, 1)
        } else if is_near_scout {
            new(Purpose::Repeat, 0)
        } else {
            self.scouts.take(scout).map_or_else(|| new(Purpose::Scout, 1), |scout| scout.adapt(symbols))
        }
    }

    /// Notes that a scout runs these sizes, and says whether it has lately.
    pub fn has_scouted(&mut self, scout: &Instance) -> bool {
        let key = Key::new(&scout.loaded, &scout.sizes.symbols);
        let is_known = self.scouted.contains(&key);
        if !is_known {
            push(&mut self.scouted, key);
        }
        is_known
    }

    pub fn keep(&mut self, instance: Box<Instance>) {
        let instances = if instance.purpose == Purpose::Scout { &mut self.scouts } else { &mut self.repeats };
        push(&mut instances.0, (Key::new(&instance.loaded, &instance.sizes.symbols), instance));
    }

    pub fn forget(&mut self, loaded: &Arc<Loaded>) {
        for instances in [&mut self.repeats, &mut self.scouts] {
            instances.0.retain(|(_, instance)| !Arc::ptr_eq(&instance.loaded, loaded));
        }
        // The next program may get this one's address.
        self.scouted.clear();
    }

    pub fn has_scout(&self, loaded: &Arc<Loaded>) -> bool {
        self.scouts.latest(Key::new(loaded, &[])).is_some()
    }
}

fn push<T>(list: &mut VecDeque<T>, item: T) {
    list.truncate(MOST_KEPT - 1);
    list.push_front(item);
}
