//! The instances that a lane keeps, and which of them takes a run.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use sardonyx_driver::Context;
use sardonyx_ir::Result;

use super::executable::Loaded;
use super::instance::{Instance, Purpose};

/// The instances, and so the graphs, that a lane keeps, and the runs of scouts that it remembers.
const MOST_INSTANCES: usize = 128;

#[derive(Default)]
pub(super) struct Repertoire {
    /// The first is the one that ran most recently.
    instances: VecDeque<Box<Instance>>,
    /// Hashes of the programs and sizes that scouts have run. A collision only makes graphs sooner.
    scouted: VecDeque<u64>,
}

impl Repertoire {
    /// An instance for these sizes. It leaves the list, so that an error can't leave it there half changed.
    pub fn take(&mut self, context: &'static Context, loaded: &Arc<Loaded>, symbols: &[i64]) -> Result<Box<Instance>> {
        let same = |instance: &Instance| *instance.symbols == *symbols;
        if let Some(instance) = self.remove(self.position(loaded, Purpose::Repeat, same)) {
            return Ok(instance);
        }
        let latest = self.position(loaded, Purpose::Repeat, |_| true);
        if let Some(instance) = self.remove(latest.filter(|&position| self.instances[position].can_adapt(symbols))) {
            return instance.adapt(symbols);
        }
        let new = |purpose, direct_runs| Instance::new(context, loaded, symbols, purpose, direct_runs).map(Box::new);
        let scout = self.position(loaded, Purpose::Scout, |_| true);
        let key = FxBuildHasher.hash_one((Arc::as_ptr(loaded), symbols));
        if latest.is_none() && scout.is_none() {
            return new(Purpose::Repeat, 1);
        } else if self.scouted.contains(&key) || scout.is_some_and(|at| self.suits_few(at, symbols)) {
            return new(Purpose::Repeat, 0);
        }
        self.scouted.truncate(MOST_INSTANCES - 1);
        self.scouted.push_front(key);
        self.remove(scout).map_or_else(|| new(Purpose::Scout, 1), |scout| scout.adapt(symbols))
    }

    /// Whether these sizes differ from an instance's, but only in what few of its steps depend on.
    fn suits_few(&self, position: usize, symbols: &[i64]) -> bool {
        *self.instances[position].symbols != *symbols && self.instances[position].can_adapt(symbols)
    }

    pub fn keep(&mut self, instance: Box<Instance>) {
        self.instances.truncate(MOST_INSTANCES - 1);
        self.instances.push_front(instance);
    }

    pub fn forget(&mut self, loaded: &Arc<Loaded>) {
        self.instances.retain(|instance| !Arc::ptr_eq(&instance.loaded, loaded));
        // The next program may get this one's address.
        self.scouted.clear();
    }

    pub fn has_scout(&self, loaded: &Arc<Loaded>) -> bool {
        self.position(loaded, Purpose::Scout, |_| true).is_some()
    }

    fn position(&self, loaded: &Arc<Loaded>, purpose: Purpose, suits: impl Fn(&Instance) -> bool) -> Option<usize> {
        let is_kin = |instance: &Instance| Arc::ptr_eq(&instance.loaded, loaded) && instance.purpose == purpose;
        self.instances.iter().position(|instance| is_kin(instance) && suits(instance))
    }

    fn remove(&mut self, position: Option<usize>) -> Option<Box<Instance>> {
        self.instances.remove(position?)
    }
}
