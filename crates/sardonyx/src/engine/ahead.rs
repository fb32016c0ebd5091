//! Compiles plans ahead of need. Once the inputs have needed a second plan, the classes of sizes around those seen are
//! compiled all at once, so that a stream of new shapes waits once and not once for each class.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use sardonyx_ir::{Error, Graph, Guard, Result};
use sardonyx_onnx::Entry;

use super::Engine;
use super::plan::{Plan, evaluate};

/// The most plans that are compiled ahead at a time, if there are as many processors.
const MOST_PLANS: usize = 16;

/// No further plan is added once those so far have this many kernels, which bounds the wait.
const ENOUGH_KERNELS: usize = 128;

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

/// Other values for the `varying` symbols, nearest first. Powers of two alternate with odd sizes.
fn guesses(symbols: &[i64], varying: &[usize]) -> Vec<Vec<i64>> {
    let product = |symbols: &[i64]| varying.iter().fold(1i64, |product, &i| product.saturating_mul(symbols[i].max(1)));
    let reach = product(symbols).saturating_mul(REACH).max(LEAST_REACH);
    let ladder = || (0..32).flat_map(|power| [1i64 << power, (3 << power) - 1]).take_while(|&size| size <= reach);
    let mut guesses = vec![symbols.to_vec()];
    for &i in varying {
        let with = |guess: &Vec<i64>, size: i64| [&guess[..i], &[size], &guess[i + 1..]].concat();
        guesses = guesses.iter().flat_map(|guess| ladder().map(move |size| with(guess, size))).collect();
    }
    guesses.retain(|guess| product(guess) <= reach);
    let octaves = |guess: &[i64], i: usize| (guess[i] as f64 / symbols[i].max(1) as f64).log2().abs();
    guesses.sort_by_cached_key(|guess| varying.iter().map(|&i| (16.0 * octaves(guess, i)) as u32).max());
    guesses
}

impl Engine {
    /// Adds plans for the sizes around `symbols`. A guess may not suit the model, so a failure here is no error: a run
    /// that meets its cause reports it.
    pub(super) fn compile_ahead(&self, entry: &Entry, symbols: &[i64], varying: &[usize], known: &[Arc<Plan>]) {
        let most = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_PLANS);
        // The guards of the others speak of symbols that only a run's values give.
        let known = known.iter().filter(|plan| plan.depends_only_on_sizes());
        let mut covered: Vec<Vec<Guard>> = known.map(|plan| plan.guards.clone()).collect();
        let (mut segments, mut programs, mut failures) = (Vec::new(), Vec::new(), 0);
        let mut kernels = FxHashSet::default();
        for guess in guesses(symbols, varying) {
            if segments.len() == most || failures == most || kernels.len() >= ENOUGH_KERNELS {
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
        for (segment, compiled) in segments.into_iter().zip(self.backend.load_all(programs).unwrap_or_default()) {
            if let Ok(plan) = Plan::new(segment, compiled, &self.backend) {
                self.cache.insert(entry, Arc::new(plan));
            }
        }
    }
}

fn evaluate_without_inputs(graph: &Graph) -> Result<sardonyx_ir::Tensor> {
    if graph.inputs().is_empty() { evaluate(graph, &[]) } else { Err(Error::Input("a guess has no values".into())) }
}
