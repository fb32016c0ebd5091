//! The plans that a session keeps. No lock here is held while anything is compiled, run or freed.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxBuildHasher, FxHashMap};
use sardonyx_onnx::{Entry, Item};
use smallvec::SmallVec;

use super::ahead::Variation;
use super::menu::Menu;
use super::plan::{Choice, Plan};
use super::{Destination, Value};

/// The most plans in all, and for one entry. The one that has gone unused for longest makes room.
const MOST_PLANS: usize = 2048;
const MOST_PLANS_PER_ENTRY: usize = 64;

/// How many signatures are remembered with what they lead to.
const MOST_STARTS: usize = 32;

#[derive(Default)]
pub(super) struct Cache {
    stages: Mutex<FxHashMap<Entry, Arc<Stage>>>,
    /// The newest comes first. Each has its signature's hash beside it, so that a search need not visit it.
    starts: RwLock<Vec<(u64, Arc<Start>)>>,
    clock: AtomicU64,
}

/// What is kept for one entry.
#[derive(Default)]
pub(super) struct Stage {
    menu: Mutex<Arc<Menu>>,
    variation: Mutex<Variation>,
}

/// Finds a stage again without hashing its entry. It is weak because the stages of a loop form a ring.
pub(super) type Shortcut = Mutex<Weak<Stage>>;

/// The way to the plans of an entry.
#[derive(Clone, Copy)]
pub(super) struct Link<'a> {
    pub entry: &'a Entry,
    shortcut: &'a Shortcut,
}

impl<'a> Link<'a> {
    pub fn new(entry: &'a Entry, shortcut: &'a Shortcut) -> Self {
        Self { entry, shortcut }
    }
}

/// The types and sizes of a run's inputs, and which outputs it wants.
#[derive(PartialEq, Hash)]
pub(super) struct Signature(SmallVec<[usize; 32]>);

impl Signature {
    pub fn new(inputs: &[Value], outputs: &[Destination]) -> Self {
        let mut words = SmallVec::new();
        for input in inputs {
            words.push(input.tensors().len() << 1 | usize::from(matches!(input, Item::Sequence(_))));
            for tensor in input.tensors() {
                words.push(tensor.shape().len() << 8 | tensor.dtype() as usize);
                words.extend_from_slice(tensor.shape());
            }
        }
        words.extend(outputs.iter().map(|output| usize::from(matches!(output, Destination::Skip))));
        Self(words)
    }
}

/// What a signature leads to.
pub(super) struct Start {
    pub signature: Signature,
    pub entry: Entry,
    pub stage: Shortcut,
    pub symbols: Vec<i64>,
    /// The first segment's plan, unless that depends on the inputs' values.
    pub choice: Option<Choice>,
}

impl Start {
    pub fn link(&self) -> Link<'_> {
        Link::new(&self.entry, &self.stage)
    }
}

impl Cache {
    pub fn recall(&self, signature: &Signature) -> Option<Arc<Start>> {
        let (hash, starts) = (FxBuildHasher.hash_one(signature), self.starts.read());
        starts
            .iter()
            .find(|(other, start)| *other == hash && start.signature == *signature)
            .map(|(_, start)| start.clone())
    }

    pub fn remember(&self, start: Start) -> Arc<Start> {
        let start = Arc::new(start);
        let _oldest = {
            let mut starts = self.starts.write();
            starts.insert(0, (FxBuildHasher.hash_one(&start.signature), start.clone()));
            (starts.len() > MOST_STARTS).then(|| starts.pop())
        };
        start
    }

    fn stage(&self, link: Link) -> Option<Arc<Stage>> {
        let known = link.shortcut.lock().upgrade();
        known.or_else(|| {
            let stage = self.stages.lock().get(link.entry).cloned()?;
            *link.shortcut.lock() = Arc::downgrade(&stage);
            Some(stage)
        })
    }

    pub fn menu(&self, link: Link) -> Arc<Menu> {
        self.stage(link).map(|stage| stage.menu()).unwrap_or_default()
    }

    /// Notes a run's symbols. Gives those that vary between the entry's runs, if there are now more of them.
    pub fn widen(&self, link: Link, symbols: &[i64]) -> Option<Vec<usize>> {
        let stage = self.stage(link)?;
        stage.variation.lock().widen(symbols, stage.len())
    }

    pub fn touch(&self, plan: &Plan) {
        plan.last_used.store(self.clock.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
    }

    pub fn insert(&self, entry: &Entry, plan: Arc<Plan>) {
        self.touch(&plan);
        let mut evicted = Vec::new();
        let mut stages = self.stages.lock();
        let stage = stages.entry(entry.clone()).or_default().clone();
        let plans = &stage.menu().plans;
        // Another thread may have compiled the same plan meanwhile.
        if !plans.iter().any(|known| known.repeats(&plan)) {
            stage.set(plans.iter().cloned().chain([plan]).collect());
        }
        evicted.extend(evict(&[&stage], MOST_PLANS_PER_ENTRY));
        evicted.extend(evict(&stages.values().collect::<Vec<_>>(), MOST_PLANS));
        stages.retain(|_, stage| stage.len() > 0);
        drop(stages);
    }
}

impl Stage {
    fn menu(&self) -> Arc<Menu> {
        self.menu.lock().clone()
    }

    fn len(&self) -> usize {
        self.menu.lock().plans.len()
    }

    fn set(&self, plans: Vec<Arc<Plan>>) {
        *self.menu.lock() = Arc::new(Menu::new(plans));
    }
}

/// Takes out the plan that has gone unused for longest, if the stages have more than `most` together.
fn evict(stages: &[&Arc<Stage>], most: usize) -> Option<Arc<Plan>> {
    if stages.iter().map(|stage| stage.len()).sum::<usize>() <= most {
        return None;
    }
    let age = |plan: &Arc<Plan>| plan.last_used.load(Ordering::Relaxed);
    let oldest = stages
        .iter()
        .filter_map(|stage| Some((stage, stage.menu().plans.iter().min_by_key(|plan| age(plan))?.clone())));
    let (stage, plan) = oldest.min_by_key(|(_, plan)| age(plan))?;
    let others = stage.menu().plans.iter().filter(|other| !Arc::ptr_eq(other, &plan)).cloned().collect();
    stage.set(others);
    Some(plan)
}

#[cfg(test)]
mod tests {
    use sardonyx_ir::Builder;
    use sardonyx_onnx::{End, Segment};

    use super::*;
    use crate::engine::backend::{Backend, Compiled};

    /// A plan that serves only this value, which is below 2, of its one symbol.
    fn plan(value: i64) -> Arc<Plan> {
        let builder = Builder::new(Arc::default());
        builder.sizes().symbol(value);
        let segment = Segment { graph: builder.graph(&[]), probes: vec![], shapes: vec![], end: End::Return(vec![]) };
        Arc::new(Plan::new(segment, Compiled::Nothing, &Backend::new(None, &Default::default())).unwrap())
    }

    #[test]
    fn the_plan_unused_for_longest_is_freed() {
        let (cache, entry, shortcut) = (Cache::default(), Entry::default(), Shortcut::default());
        let plans: Vec<Weak<Plan>> = (0..=MOST_PLANS_PER_ENTRY as i64)
            .map(|number| {
                let plan = plan(-number);
                cache.insert(&entry, plan.clone());
                cache.touch(&cache.menu(Link::new(&entry, &shortcut)).plans[0]);
                Arc::downgrade(&plan)
            })
            .collect();
        let freed: Vec<usize> = (0..plans.len()).filter(|&number| plans[number].strong_count() == 0).collect();
        assert_eq!(freed, [1]);
    }

    #[test]
    fn a_plan_that_two_threads_compiled_is_kept_once() {
        let (cache, entry) = (Cache::default(), Entry::default());
        cache.insert(&entry, plan(0));
        cache.insert(&entry, plan(0));
        assert_eq!(cache.menu(Link::new(&entry, &Shortcut::default())).plans.len(), 1);
    }
}
