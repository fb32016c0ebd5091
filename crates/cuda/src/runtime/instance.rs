//! A program worked out for one set of sizes at a time, and the CUDA graphs that launch it.

use std::ops::Range;
use std::sync::Arc;

use sardonyx_driver::{Context, Stream};
use sardonyx_ir::{Error, Result};

use super::executable::Loaded;
use super::placement::{Placement, Route};
use super::replay::Replay;
use super::step::{Addresses, Change, Sizes, Step};
use super::{Gpu, failed, symbols};
use crate::program::{BufferId, Launch, Role, Work};

/// After a capture has failed, as another library's device-wide wait can make it, the runs until the next try.
const RUNS_BETWEEN_CAPTURES: u32 = 256;
/// No GPU has this much, and sums of such sizes don't overflow.
const MOST_BYTES: usize = 1 << 44;
/// An instance adapts to new sizes that concern at most one in this many of its steps.
const ADAPTED_SHARE: usize = 4;
/// The most room that a scratch buffer gets beyond its size once it has grown, so that the others seldom move.
const MOST_HEADROOM_BYTES: usize = 1 << 20;
/// A scout's buffers have this many times their size to spare from the start, up to a limit.
const SCOUT_HEADROOM: usize = 8;
const MOST_SCOUT_HEADROOM_BYTES: usize = 8 << 20;

/// The steps of a scout's first graph. Each later one is as long as the host can work out while the last one runs.
const FIRST_PIECE: usize = 12;
const PIECE_GROWTH: usize = 6;

/// What an instance is kept for, which decides how its steps are grouped into graphs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// Sizes that come again: as few graphs as can be.
    Repeat,
    /// One new set of sizes after another: a chain of growing graphs, each worked out while those before it run.
    Scout,
}

pub(super) struct Instance {
    /// Before `loaded`, so that graphs go before their kernels.
    replays: Vec<Replay>,
    pub steps: Vec<Step>,
    context: &'static Context,
    pub purpose: Purpose,
    /// For each step. It is updated just before its launch, so that the GPU need not wait for all of them.
    changes: Vec<Change>,
    pub loaded: Arc<Loaded>,
    pub sizes: Sizes,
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

impl Instance {
    /// An instance that launches its steps one by one for `direct_runs` runs, and then captures them.
    pub fn new(
        context: &'static Context,
        loaded: &Arc<Loaded>,
        symbols: &[i64],
        purpose: Purpose,
        direct_runs: u32,
    ) -> Result<Self> {
        let sizes = Sizes::new(loaded, symbols);
        let bytes = buffer_sizes(loaded, &sizes)?;
        let is_roomy = purpose == Purpose::Scout && !loaded.has_memory_limit;
        let room: Vec<_> =
            bytes.iter().map(|&size| if is_roomy { room(loaded, purpose, size) } else { size }).collect();
        Ok(Self {
            replays: Vec::new(),
            steps: new_steps(loaded)?,
            context,
            purpose,
            changes: vec![Change::Anything; loaded.kernels.len()],
            loaded: loaded.clone(),
            sizes,
            scratch: loaded.uses.lay_out(&room),
            room,
            bytes,
            placement: Placement::default(),
            bound: Addresses::default(),
            runs_until_capture: Some(direct_runs),
        })
    }

    /// An instance for repeating the run that this one is bound for, in the same memory. It has no graphs yet.
    pub fn for_repeats(&self) -> Result<Self> {
        Ok(Self {
            replays: Vec::new(),
            steps: new_steps(&self.loaded)?,
            context: self.context,
            purpose: Purpose::Repeat,
            changes: vec![Change::Anything; self.steps.len()],
            loaded: self.loaded.clone(),
            sizes: self.sizes.clone(),
            bytes: self.bytes.clone(),
            room: self.room.clone(),
            scratch: self.scratch.clone(),
            placement: self.placement.clone(),
            bound: self.bound.clone(),
            runs_until_capture: Some(0),
        })
    }

    /// Whether other sizes concern only a few kernels, so that patching its whole graphs is quicker than a scout. That
    /// is how a decoder whose mask grows at every step still replays.
    pub fn can_adapt(&self, symbols: &[i64]) -> bool {
        let (uses, changed) = (&self.loaded.uses, symbols::changed(&self.sizes.symbols, symbols));
        let concerned = || (0..self.steps.len()).filter(|&position| uses.symbols[position] & changed != 0);
        concerned().count() <= self.steps.len() / ADAPTED_SHARE && concerned().all(|at| self.loaded.is_kernel(at))
    }

    /// The instance for other sizes, if it is a scout or [can adapt](Self::can_adapt) to them. It must be bound again.
    pub fn adapt(mut self: Box<Self>, symbols: &[i64]) -> Result<Box<Self>> {
        let (loaded, changed) = (&self.loaded, symbols::changed(&self.sizes.symbols, symbols));
        for (change, _) in self.changes.iter_mut().zip(&loaded.uses.symbols).filter(|(_, used)| *used & changed != 0) {
            *change = Change::Sizes.max(*change);
        }
        self.sizes = Sizes::new(loaded, symbols);
        self.bytes = buffer_sizes(loaded, &self.sizes)?;
        let mut outgrown = false;
        for &(id, _) in &self.scratch.0 {
            if self.bytes[id] > self.room[id] {
                self.room[id] = room(loaded, self.purpose, self.bytes[id]);
                outgrown = true;
            }
        }
        if outgrown {
            self.scratch = loaded.uses.lay_out(&self.room);
        }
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

    pub fn is_bound(&self) -> bool {
        !self.bound.buffers.is_empty()
    }

    /// Gives new addresses to the steps that they concern.
    pub fn bind(&mut self, to: Addresses) {
        let (from, loaded) = (&self.bound, &self.loaded);
        let mut library_moved = false;
        let mut renew = |position: usize| {
            self.changes[position] = Change::Anything;
            library_moved |=
                !loaded.is_kernel(position) && self.replays.iter().any(|replay| replay.steps.contains(&position));
        };
        if from.fault != to.fault {
            (0..self.steps.len()).for_each(&mut renew);
        } else if from.workspace != to.workspace {
            (0..self.steps.len()).filter(|&position| !loaded.is_kernel(position)).for_each(&mut renew);
        }
        let moved = (0..to.buffers.len()).filter(|&id| from.buffers.get(id) != Some(&to.buffers[id]));
        moved.flat_map(|id| &loaded.uses.launches[id]).copied().for_each(renew);
        if library_moved {
            self.replays.clear();
            self.runs_until_capture = Some(0);
        }
        self.bound = to;
    }

    /// Brings these steps up to date, in graphs too. The instance must be bound.
    pub fn update(&mut self, steps: Range<usize>) -> Result<()> {
        for position in steps {
            if self.changes[position] == Change::Nothing {
                continue;
            }
            let step = &mut self.steps[position];
            step.update(self.context, (&self.loaded, position), self.changes[position], &self.sizes, &self.bound)?;
            let index = self.replays.partition_point(|replay| replay.steps.end <= position);
            if let Some(replay) = self.replays.get_mut(index).filter(|replay| replay.steps.contains(&position)) {
                // SAFETY: a run launches each graph once, after this, and is waited for.
                unsafe { replay.follow(position, step) }.map_err(failed)?;
            }
            self.changes[position] = Change::Nothing;
        }
        Ok(())
    }

    /// # Safety
    /// The instance must be bound to memory that stays valid until the stream has done the work.
    pub unsafe fn launch(&mut self, gpu: &Gpu, stream: &Stream) -> Result<()> {
        if self.runs_until_capture == Some(0) {
            self.capture(gpu, stream)?;
        }
        self.runs_until_capture = self.runs_until_capture.map(|runs| runs - 1);

        let (mut position, mut after_kernel, mut replayed) = (0, false, 0);
        while position < self.steps.len() {
            let replay = self.replays.get(replayed).filter(|replay| replay.steps.start == position);
            if let Some(steps) = replay.map(|replay| replay.steps.clone()) {
                self.update(steps.clone())?;
                // SAFETY: the caller's promise, and the graph is up to date.
                unsafe { self.replays[replayed].graph.launch(stream) }.map_err(failed)?;
                (position, after_kernel, replayed) = (steps.end, false, replayed + 1);
            } else {
                self.update(position..position + 1)?;
                // SAFETY: the caller's promise.
                unsafe { self.steps[position].launch(stream, after_kernel) }
                    .map_err(|error| failed(error).at(name(&self.loaded.program.launches[position])))?;
                (position, after_kernel) = (position + 1, self.loaded.is_kernel(position));
            }
        }
        Ok(())
    }

    /// Makes the graphs of an instance that is bound. Nothing runs, so its addresses need not be valid.
    pub fn capture(&mut self, gpu: &Gpu, stream: &Stream) -> Result<()> {
        self.update(0..self.steps.len())?;
        let replay = |steps: Range<usize>| match self.purpose {
            Purpose::Repeat => Replay::plain(stream, &mut self.steps, steps),
            Purpose::Scout => Replay::amendable(self.context, stream, &mut self.steps, steps, gpu.amending_kernel()?),
        };
        match pieces(&self.loaded, self.purpose).into_iter().map(replay).collect() {
            Ok(replays) => (self.replays, self.runs_until_capture) = (replays, None),
            Err(error) => {
                tracing::warn!("launching without a CUDA graph for now: {error}");
                self.runs_until_capture = Some(RUNS_BETWEEN_CAPTURES);
            }
        }
        Ok(())
    }
}

/// The steps that become graphs. One that is bound to change, but can't in a graph, stays between them.
fn pieces(loaded: &Loaded, purpose: Purpose) -> Vec<Range<usize>> {
    let Loaded { program, uses, .. } = loaded;
    let is_port = |&id: &BufferId| matches!(program.buffers[id].role, Role::Input(_) | Role::Output(_));
    let joins = |&position: &usize| match (purpose, program.launches[position].work.as_kernel()) {
        (Purpose::Repeat, kernel) => kernel.is_some() || !uses.buffers[position].iter().any(is_port),
        (Purpose::Scout, kernel) => kernel.is_some_and(|kernel| !kernel.is_cooperative),
    };
    let (mut pieces, mut start, count) = (Vec::new(), 0, program.launches.len());
    while start < count {
        let wanted = if purpose == Purpose::Scout { FIRST_PIECE.max(PIECE_GROWTH * start) } else { count };
        // A short rest is not worth a graph of its own.
        let most = if count - start <= wanted * 3 / 2 { count } else { wanted };
        let length = (start..count).take(most).take_while(joins).count();
        pieces.push(start..start + length);
        start += length.max(1);
    }
    // A graph starts sooner than a direct launch, but not a lone kernel that must be amended or follows other work.
    pieces.retain(|steps| steps.len() > 1 || (steps.len(), purpose) == (count, Purpose::Repeat));
    pieces
}

/// The room for a scratch buffer of this size that is expected to grow.
fn room(loaded: &Loaded, purpose: Purpose, bytes: usize) -> usize {
    if purpose == Purpose::Scout && !loaded.has_memory_limit {
        bytes + (SCOUT_HEADROOM * bytes).min(MOST_SCOUT_HEADROOM_BYTES)
    } else {
        bytes + bytes.min(MOST_HEADROOM_BYTES)
    }
}

fn new_steps(loaded: &Loaded) -> Result<Vec<Step>> {
    let launches = loaded.program.launches.iter().zip(&loaded.kernels);
    launches.map(|(launch, kernel)| Step::new(&launch.work, kernel.clone())).collect()
}

fn buffer_sizes(loaded: &Loaded, sizes: &Sizes) -> Result<Vec<usize>> {
    let bytes: Vec<_> = loaded.recipes.bytes.iter().map(|&size| sizes.values.of(size) as usize).collect();
    match bytes.iter().find(|&&size| size > MOST_BYTES) {
        Some(size) => Err(Error::Memory(format!("a tensor of {size} bytes fits no GPU"))),
        None => Ok(bytes),
    }
}

/// What messages and profiles call a launch.
pub(super) fn name(launch: &Launch) -> &str {
    match &launch.work {
        Work::Kernel(kernel) => &kernel.name,
        Work::Blas(_) => "cuBLASLt",
    }
}
