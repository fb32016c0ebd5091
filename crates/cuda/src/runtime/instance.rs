//! A program worked out for one set of sizes. It launches directly at first, and as CUDA graphs once it is seen again.

use std::ops::Range;
use std::sync::Arc;

use sardonyx_driver::{self as driver, Capture, Context, Graph, Node, Stream};
use sardonyx_ir::{Error, Result};

use super::executable::Loaded;
use super::placement::{Placement, Route};
use super::step::{Addresses, Step};
use super::{failed, symbols};
use crate::program::{BufferId, Launch, Role, Work};

/// After a capture has failed, as another library's device-wide wait can make it, the runs until the next try.
const RUNS_BETWEEN_CAPTURES: u32 = 256;
/// No GPU has this much, and sums of such sizes don't overflow.
const MOST_BYTES: usize = 1 << 44;
/// An instance adapts to new sizes that concern at most one in this many of its steps.
const ADAPTED_SHARE: usize = 4;
/// The most room that a scratch buffer gets beyond its size once it has grown, so that the others seldom move.
const MOST_HEADROOM_BYTES: usize = 1 << 20;

pub(super) struct Instance {
    /// Before `loaded`, so that graphs go before their kernels.
    replays: Vec<Replay>,
    /// The first run makes each just before it launches it, so that the GPU need not wait for all of them.
    pub steps: Vec<Step>,
    context: &'static Context,
    /// For each step, whether it is new since the last binding.
    unbound: Vec<bool>,
    pub loaded: Arc<Loaded>,
    pub symbols: Box<[i64]>,
    /// The size of each buffer.
    pub bytes: Vec<usize>,
    /// The size that each scratch buffer was laid out with.
    room: Vec<usize>,
    /// The scratch buffers' offsets, and the bytes that they span.
    pub scratch: (Vec<(BufferId, usize)>, usize),
    /// Of the last run's inputs and outputs.
    pub placement: Placement,
    bound: Addresses,
    runs_until_capture: Option<u32>,
}

/// Neighbouring steps as one graph.
struct Replay {
    steps: Range<usize>,
    graph: Graph,
    /// For each step that is a kernel.
    nodes: Vec<Option<Node>>,
}

impl Instance {
    pub fn new(context: &'static Context, loaded: &Arc<Loaded>, symbols: &[i64]) -> Result<Self> {
        let (bytes, count) = (buffer_sizes(loaded, symbols)?, loaded.program.launches.len());
        Ok(Self {
            replays: Vec::new(),
            steps: Vec::with_capacity(count),
            context,
            unbound: vec![false; count],
            loaded: loaded.clone(),
            symbols: symbols.into(),
            scratch: loaded.uses.lay_out(&bytes),
            room: bytes.clone(),
            bytes,
            placement: Placement::default(),
            bound: Addresses::default(),
            runs_until_capture: Some(1),
        })
    }

    /// Makes and binds the first `count` steps, as far as they are missing. The instance must be bound.
    pub fn make_steps(&mut self, count: usize) -> Result<()> {
        for position in self.steps.len()..count {
            let mut step = new_step(self.context, &self.loaded, position, &self.symbols)?;
            step.bind(self.context, &self.loaded.program.launches[position].work, &self.symbols, &self.bound)?;
            self.steps.push(step);
        }
        Ok(())
    }

    /// The steps that depend on a size which differs in `symbols`.
    fn concerned(&self, symbols: &[i64]) -> Vec<usize> {
        let changed = symbols::changed(&self.symbols, symbols);
        (0..self.steps.len()).filter(|&position| self.loaded.uses.symbols[position] & changed != 0).collect()
    }

    /// Whether other sizes concern only a few kernels, so that patching the graphs beats starting anew. That is how a
    /// decoder whose mask grows at every step still replays.
    pub fn can_adapt(&self, symbols: &[i64]) -> bool {
        let concerned = self.concerned(symbols);
        concerned.len() <= self.steps.len() / ADAPTED_SHARE && concerned.iter().all(|&at| self.steps[at].is_kernel())
    }

    /// The instance for sizes that it [can adapt](Self::can_adapt) to. It must be bound again.
    pub fn adapt(mut self: Box<Self>, symbols: &[i64]) -> Result<Box<Self>> {
        let loaded = &self.loaded;
        for position in self.concerned(symbols) {
            self.steps[position] = new_step(self.context, loaded, position, symbols)?;
            self.unbound[position] = true;
        }
        self.bytes = buffer_sizes(loaded, symbols)?;
        let mut outgrown = false;
        for &(id, _) in &self.scratch.0 {
            if self.bytes[id] > self.room[id] {
                self.room[id] = self.bytes[id] + self.bytes[id].min(MOST_HEADROOM_BYTES);
                outgrown = true;
            }
        }
        if outgrown {
            self.scratch = loaded.uses.lay_out(&self.room);
        }
        self.symbols = symbols.into();
        self.placement.arena = None;
        Ok(self)
    }

    /// The role, route, address and size of each input and then each output.
    pub fn ports(&self) -> impl Iterator<Item = (&Role, Route, u64, usize)> {
        let Loaded { program, uses, .. } = &*self.loaded;
        let port =
            |(&id, &route): (&BufferId, _)| (&program.buffers[id].role, route, self.bound.buffers[id], self.bytes[id]);
        uses.ports.iter().zip(&self.placement.routes).map(port)
    }

    /// The ports that have data to be copied.
    pub fn indirect_ports(&self) -> impl Iterator<Item = (&Role, Route, u64, usize)> {
        self.ports().filter(|&(_, route, _, bytes)| !matches!(route, Route::Direct(_)) && bytes > 0)
    }

    /// Gives new addresses to the steps that they concern, in graphs too. After an error the instance is of no use.
    pub fn bind(&mut self, to: Addresses) -> Result<()> {
        let from = &self.bound;
        let mut library_moved = false;
        for (position, step) in self.steps.iter_mut().enumerate() {
            let moved = std::mem::take(&mut self.unbound[position])
                || !step.is_kernel() && from.workspace != to.workspace
                || self.loaded.uses.buffers[position].iter().any(|&id| from.buffers[id] != to.buffers[id]);
            if !moved {
                continue;
            }
            step.bind(self.context, &self.loaded.program.launches[position].work, &self.symbols, &to)?;
            let index = self.replays.partition_point(|replay| replay.steps.end <= position);
            if let Some(replay) = self.replays.get_mut(index).filter(|replay| replay.steps.contains(&position)) {
                match replay.nodes[position - replay.steps.start] {
                    // SAFETY: the node is this step's.
                    Some(node) => unsafe { step.patch(&mut replay.graph, node) }.map_err(failed)?,
                    None => library_moved = true,
                }
            }
        }
        if library_moved {
            self.replays.clear();
            self.runs_until_capture = Some(0);
        }
        self.bound = to;
        Ok(())
    }

    /// # Safety
    /// The instance must be bound to memory that stays valid until the stream has done the work.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        let count = self.loaded.program.launches.len();
        if self.runs_until_capture == Some(0) {
            self.make_steps(count)?;
            // SAFETY: the caller's promise.
            let outcome = unsafe { self.capture(stream) };
            if let Err(error) = &outcome {
                tracing::warn!("launching without a CUDA graph for now: {error}");
            }
            self.runs_until_capture = outcome.is_err().then_some(RUNS_BETWEEN_CAPTURES);
        }
        self.runs_until_capture = self.runs_until_capture.map(|runs| runs - 1);

        let (mut position, mut after_kernel) = (0, false);
        let mut replayed = 0;
        while position < count {
            if let Some(replay) = self.replays.get_mut(replayed).filter(|replay| replay.steps.start == position) {
                replayed += 1;
                // SAFETY: the caller's promise, and `bind` keeps graphs up to date.
                unsafe { replay.graph.launch(stream) }.map_err(failed)?;
                (position, after_kernel) = (replay.steps.end, false);
            } else {
                self.make_steps(position + 1)?;
                let step = &mut self.steps[position];
                // SAFETY: the caller's promise.
                unsafe { step.launch(stream, after_kernel) }
                    .map_err(|error| failed(error).at(name(&self.loaded.program.launches[position])))?;
                (position, after_kernel) = (position + 1, step.is_kernel());
            }
        }
        Ok(())
    }

    /// A library's node can't be patched, so a library call that touches the caller's tensors stays between graphs.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn capture(&mut self, stream: &Stream) -> driver::Result<()> {
        let Loaded { uses, program, .. } = &*self.loaded;
        let is_port = |&id: &BufferId| matches!(program.buffers[id].role, Role::Input(_) | Role::Output(_));
        let stays_out =
            |&position: &usize| !self.steps[position].is_kernel() && uses.buffers[position].iter().any(is_port);
        let ends: Vec<_> = (0..self.steps.len()).filter(stays_out).chain([self.steps.len()]).collect();
        let starts = [0].into_iter().chain(ends.iter().map(|end| end + 1));
        let mut replays = Vec::new();
        // A lone kernel is as quick to launch as a graph.
        for steps in starts.zip(&ends).map(|(start, &end)| start..end).filter(|steps| steps.len() > 1) {
            let (capture, mut nodes, mut after_kernel) = (Capture::begin(stream)?, Vec::new(), false);
            for step in &mut self.steps[steps.clone()] {
                // SAFETY: the caller's promise.
                unsafe { step.launch(stream, after_kernel) }?;
                after_kernel = step.is_kernel();
                nodes.push(after_kernel.then(|| capture.last_node()).transpose()?);
            }
            replays.push(Replay { steps, graph: capture.finish()?, nodes });
        }
        self.replays = replays;
        Ok(())
    }
}

fn buffer_sizes(loaded: &Loaded, symbols: &[i64]) -> Result<Vec<usize>> {
    let bytes: Vec<_> = loaded.program.buffers.iter().map(|buffer| buffer.bytes.eval(symbols) as usize).collect();
    match bytes.iter().find(|&&size| size > MOST_BYTES) {
        Some(size) => Err(Error::Memory(format!("a tensor of {size} bytes fits no GPU"))),
        None => Ok(bytes),
    }
}

fn new_step(context: &'static Context, loaded: &Loaded, position: usize, symbols: &[i64]) -> Result<Step> {
    match (&loaded.program.launches[position].work, loaded.kernels[position].clone()) {
        (Work::Kernel(work), Some(kernel)) => Step::kernel(work, kernel, symbols),
        (Work::Blas(blas), _) => Step::blas(context, blas, symbols),
        (Work::Kernel(work), None) => Err(Error::Internal(format!("the kernel {} was not compiled", work.name))),
    }
}

/// What messages and profiles call a launch.
pub(super) fn name(launch: &Launch) -> &str {
    match &launch.work {
        Work::Kernel(kernel) => &kernel.name,
        Work::Blas(_) => "cuBLASLt",
    }
}
