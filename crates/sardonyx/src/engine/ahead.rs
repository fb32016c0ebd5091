//! Compiles plans ahead of need. Once the inputs have needed a second plan, the classes of sizes around those seen are
//! compiled all at once, so that a stream of new shapes waits once and not once for each class. Likewise a first run
//! compiles the kernels of its later segments together with those of its first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustc_hash::FxHashSet;
use sardonyx_cuda::program::Program;
use sardonyx_ir::{Error, Graph, Guard, Node, Op, Result, Tensor};
use sardonyx_onnx::Segment;

use super::cache::Link;
use super::plan::{Choice, Plan, evaluate};
use super::values::{HostCopies, Register};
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

/// What the sizes of a segment among several are multiplied by.
const SCALES: [f64; 4] = [2.0, 0.5, 4.0, 0.25];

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
        let varies = |i: &usize| self.varying.contains(i) || symbols[*i] != self.first[*i];
        if plans < 2 || (0..symbols.len()).filter(varies).count() == self.varying.len() {
            return None;
        }
        self.varying = (0..symbols.len()).filter(varies).collect();
        (self.varying.len() <= MOST_VARIED).then(|| self.varying.clone())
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
        let graphs: Vec<_> = segments.map(|segment| segment.graph).collect();
        let programs = sardonyx_cuda::in_parallel(&graphs, graphs.len(), |graph| self.backend.lower(graph)?.ok());
        programs.into_iter().flatten().collect()
    }

    /// Adds plans for the sizes around `symbols`, for a model of one segment.
    pub(super) fn compile_around(&self, link: Link, symbols: &[i64], varying: &[usize]) {
        let trace = |guess: &[i64]| {
            let traced = self.model.trace(link.entry, guess, &evaluate_without_inputs);
            traced.ok().filter(|segment| segment.probes.is_empty())
        };
        self.compile_ahead(link, guesses(symbols, varying), trace);
    }

    /// Adds plans for multiples of this run's sizes, when a segment among several first gets other sizes. They are
    /// scaled together, those read from `inputs` too, since nothing says how they depend on each other.
    pub(super) fn compile_multiples(&self, link: Link, entry_symbols: usize, choice: &Choice, inputs: &[Register]) {
        if !self.backend.compiles_kernels() || !choice.is_first_to_vary() || self.cache.menu(link).plans.len() > 1 {
            return;
        }
        let guesses = SCALES.map(|scale| choice.symbols.iter().map(|&size| scaled(size, scale)).collect::<Vec<_>>());
        let trace = |guess: &[i64]| {
            let scale = SCALES[guesses.iter().position(|known| known == guess)?];
            self.model.trace(link.entry, &guess[..entry_symbols], &|graph| evaluate_scaled(graph, inputs, scale)).ok()
        };
        self.compile_ahead(link, guesses.to_vec(), trace);
    }

    /// Adds plans for those guesses of all symbols that have none, and readies every plan of the entry for new sizes.
    /// A guess may not suit the model, so a failure here is no error: a run that meets its cause reports it.
    fn compile_ahead(&self, link: Link, guesses: Vec<Vec<i64>>, trace: impl Fn(&[i64]) -> Option<Segment>) {
        let known = &self.cache.menu(link).plans;
        let mut kernels: FxHashSet<_> = known.iter().flat_map(|plan| plan.kernel_sources()).collect();
        let (most, enough_kernels) = (most_plans(), kernels.len() + ENOUGH_KERNELS);
        // The number of each plan's symbols, and its guards.
        let mut covered: Vec<_> = known.iter().map(|plan| (plan.hints.len(), plan.guards.clone())).collect();
        let (mut segments, mut programs, mut failures) = (Vec::new(), Vec::new(), 0);
        for guess in guesses {
            let covers = |(count, guards): &(usize, Vec<Guard>)| {
                *count == guess.len() && guards.iter().all(|guard| guard.holds(&guess))
            };
            if segments.len() == most || failures == most || kernels.len() >= enough_kernels {
                break;
            } else if covered.iter().any(covers) {
                continue;
            }
            match trace(&guess).and_then(|segment| Some((self.backend.lower(&segment.graph)?.ok()?, segment))) {
                Some((program, segment)) => {
                    covered.push((segment.graph.sizes.hints().len(), segment.graph.sizes.guards()));
                    segments.push(segment);
                    kernels.extend(program.kernels().map(|kernel| kernel.source.clone()));
                    programs.push(program);
                }
                None => failures += 1,
            }
        }
        tracing::debug!(plans = segments.len(), failures, "compiling ahead");
        let compiled = self.backend.load_all(programs, &Vec::new).unwrap_or_default();
        for (segment, compiled) in segments.into_iter().zip(compiled) {
            if let Ok(plan) = Plan::new(segment, compiled, &self.backend) {
                self.cache.insert(link.entry, Arc::new(plan));
            }
        }
        self.cache.menu(link).plans.iter().for_each(|plan| plan.rehearse());
    }
}

fn most_plans() -> usize {
    (PLANS_PER_PROCESSOR * std::thread::available_parallelism().map_or(1, usize::from)).min(MOST_PLANS)
}

/// Sizes 0 and 1 have a meaning of their own.
fn scaled(size: i64, scale: f64) -> i64 {
    if size < 2 { size } else { ((size as f64 * scale) as i64).max(2) }
}

/// The sizes that `graph` computes from a run's inputs, scaled. It may only read inputs whose shapes are not.
fn evaluate_scaled(graph: &Graph, inputs: &[Register], scale: f64) -> Result<Tensor> {
    let has_other_shape = |node: &Node| {
        let Op::Input(number) = node.op else { return false };
        let given =
            inputs.get(number).and_then(Register::data).map(|data| data.shape().iter().map(|&size| size as i64));
        given.is_none_or(|given| !given.eq(graph.sizes.hint_shape(&node.shape)))
    };
    if graph.inputs().is_empty() || graph.nodes.iter().any(has_other_shape) {
        return evaluate_without_inputs(graph);
    }
    let value = evaluate(graph, &HostCopies::of(inputs))?;
    let Some(sizes) = value.integers() else { return Ok(value) };
    let sizes: Vec<i64> = sizes.into_iter().map(|size| scaled(size, scale)).collect();
    Tensor::from_integers(value.dtype(), value.shape(), &sizes)
}

fn evaluate_without_inputs(graph: &Graph) -> Result<Tensor> {
    if graph.inputs().is_empty() { evaluate_alone(graph) } else { Err(Error::Input("a guess has no values".into())) }
}
