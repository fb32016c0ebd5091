//! Compiles plans ahead of need. Once the inputs have needed a second plan, the classes of sizes around those seen are
//! compiled all at once, so that a stream of new shapes waits once and not once for each class. Likewise a first run
//! compiles the kernels of its later segments together with those of its first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustc_hash::FxHashSet;
use sardonyx_cuda::program::Program;
use sardonyx_ir::{Error, Graph, Guard, Result};
use sardonyx_onnx::{Entry, Segment};

use super::plan::{Plan, evaluate};
use super::{Engine, evaluate_alone};

/// The most plans that are compiled ahead at a time, and the most for each processor.
const MOST_PLANS: usize = 32;
const PLANS_PER_PROCESSOR: usize = 2;

/// No further plan is added once those so far have this many new kernels, which bounds the wait.
const ENOUGH_KERNELS: usize = 128;

/// Only the nearest guesses count.
const MOST_GUESSES: usize = 2048;

/// The most sizes that are varied together. The number of combinations grows with their power.
const MOST_VARIED: usize = 3;

/// Guesses reach this many times the product of the varying sizes, or [`LEAST_REACH`].
const REACH: i64 = 16;
const LEAST_REACH: i64 = 2048;

/// The symbols of an entry's first run, and which of them have had another value since.
#[derive(Default)]
pub(super) struct Variation {
    first: Vec<i64>,
    varying: Vec<usize>,
}

impl Variation {
    /// The symbols that vary, if this run adds to them. While one plan serves every run, none counts.
    pub fn widen(&mut self, symbols: &[i64], plans: usize) -> Option<Vec<usize>> {
        if self.first.is_empty() {
            self.first = symbols.to_vec();
        }
        if plans < 2 {
            return None;
        }
        let known = self.varying.len();
        self.varying =
            (0..symbols.len()).filter(|i| self.varying.contains(i) || symbols[*i] != self.first[*i]).collect();
        (self.varying.len() > known && self.varying.len() <= MOST_VARIED).then(|| self.varying.clone())
    }
}

/// Other values for the `varying` symbols, nearest first. Each doubling has one size of each remainder by 4.
fn guesses(symbols: &[i64], varying: &[usize]) -> Vec<Vec<i64>> {
    let product = |symbols: &[i64]| varying.iter().fold(1i64, |product, &i| product.saturating_mul(symbols[i].max(1)));
    let reach = product(symbols).saturating_mul(REACH).max(LEAST_REACH);
    let sizes = (0..32).flat_map(|power| [1 << power, (1 << power) + 1, (5 << power >> 2) + 2, (3 << power >> 1) - 1]);
    let ladder: BTreeSet<i64> = sizes.filter(|size| (1..=reach).contains(size)).collect();
    let octaves = |guess: &[i64], i: usize| (guess[i] as f64 / symbols[i].max(1) as f64).log2().abs();
    let mut guesses = vec![symbols.to_vec()];
    for &i in varying {
        let with = |guess: &Vec<i64>, size: i64| [&guess[..i], &[size], &guess[i + 1..]].concat();
        guesses = guesses.iter().flat_map(|guess| ladder.iter().map(move |&size| with(guess, size))).collect();
        guesses.sort_by_cached_key(|guess| varying.iter().map(|&i| (16.0 * octaves(guess, i)) as u32).max());
        guesses.truncate(MOST_GUESSES);
    }
    guesses.retain(|guess| product(guess) <= reach);
    guesses
}

impl Engine {
    /// The programs that are likely to follow the session's first segment. A failure is left for a run to report.
    pub(super) fn foresee(&self, segment: &Segment) -> Vec<Program> {
        if self.has_foreseen.swap(true, Ordering::Relaxed) {
            return Vec::new();
        }
        let segments = self.model.foresee(segment, &evaluate_alone).take(most_plans());
        segments.filter_map(|segment| self.backend.lower(&segment.graph)?.ok()).collect()
    }

    /// Adds plans for the sizes around `symbols`. A guess may not suit the model, so a failure here is no error: a run
    /// that meets its cause reports it.
    pub(super) fn compile_ahead(&self, entry: &Entry, symbols: &[i64], varying: &[usize], known: &[Arc<Plan>]) {
        let mut kernels: FxHashSet<_> = known.iter().flat_map(|plan| plan.kernel_sources()).collect();
        let (most, enough_kernels) = (most_plans(), kernels.len() + ENOUGH_KERNELS);
        // The guards of the others speak of symbols that only a run's values give.
        let known = known.iter().filter(|plan| plan.depends_only_on_sizes());
        let mut covered: Vec<Vec<Guard>> = known.map(|plan| plan.guards.clone()).collect();
        let (mut segments, mut programs, mut failures) = (Vec::new(), Vec::new(), 0);
        for guess in guesses(symbols, varying) {
            if segments.len() == most || failures == most || kernels.len() >= enough_kernels {
                break;
            } else if covered.iter().any(|guards| guards.iter().all(|guard| guard.holds(&guess))) {
                continue;
            }
            let traced = self.model.trace(entry, &guess, &evaluate_without_inputs);
            let lowered = traced.ok().filter(|segment| segment.probes.is_empty());
            match lowered.and_then(|segment| Some((self.backend.lower(&segment.graph)?.ok()?, segment))) {
                Some((program, segment)) => {
                    covered.push(segment.graph.sizes.guards());
                    segments.push(segment);
                    kernels.extend(program.kernels().map(|kernel| kernel.source.clone()));
                    programs.push(program);
                }
                None => failures += 1,
            }
        }
        tracing::debug!(plans = segments.len(), failures, ?symbols, "compiling ahead");
        for (segment, compiled) in segments.into_iter().zip(self.backend.load_all(programs, &Vec::new).unwrap_or_default()) {
            if let Ok(plan) = Plan::new(segment, compiled, &self.backend) {
                self.cache.insert(entry, Arc::new(plan));
            }
        }
    }
}

fn most_plans() -> usize {
    (PLANS_PER_PROCESSOR * std::thread::available_parallelism().map_or(1, usize::from)).min(MOST_PLANS)
}

fn evaluate_without_inputs(graph: &Graph) -> Result<sardonyx_ir::Tensor> {
    if graph.inputs().is_empty() { evaluate(graph, &[]) } else { Err(Error::Input("a guess has no values".into())) }
}
