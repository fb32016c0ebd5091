//! A lane, which finds an instance and memory for a run and queues its work.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use sardonyx_driver::{self as driver, Context, Event, PinnedMemory};
use sardonyx_ir::{Result, Tensor};

use super::executable::Loaded;
use super::host_tensors::pin_ahead;
use super::instance::{Instance, Purpose};
use super::layout::ALIGNMENT;
use super::link::Link;
use super::placement::{Given, Placement, Route, TRAY_BYTES, scratch_start};
use super::pool::{Block, Lifetime};
use super::profile::Stopwatch;
use super::repertoire::Repertoire;
use super::run::Run;
use super::step::Addresses;
use super::{Gpu, failed};
use crate::program::Role;

/// The most that an arena holds beyond what a run has needed.
const MOST_SPARE_BYTES: usize = 256 << 20;
/// Once sizes vary, memory is set aside for tensors this many times as large, up to a limit.
const EXPECTED_GROWTH: usize = 64;
const MOST_BYTES_SET_ASIDE: usize = 96 << 20;

/// All that one run in flight needs for itself.
pub(super) struct Lane {
    pub repertoire: Repertoire,
    pub link: Link,
    pub tray: PinnedMemory,
    arena: Option<Block>,
    /// Marks the place in a followed stream.
    start: Event,
    given: Vec<Given>,
}

impl Lane {
    pub fn new(context: &'static Context) -> driver::Result<Box<Self>> {
        let (link, tray, start) = (Link::new(context)?, PinnedMemory::new(context, TRAY_BYTES)?, Event::new(context)?);
        Ok(Box::new(Self { repertoire: Repertoire::default(), link, tray, arena: None, start, given: Vec::new() }))
    }

    pub fn run(&mut self, mut run: Run, loaded: &Arc<Loaded>, symbols: &[i64]) -> Result<Vec<Tensor>> {
        let mut instance = self.repertoire.take(run.gpu.0.context, loaded, symbols)?;
        if instance.purpose == Purpose::Scout && !instance.is_bound() {
            self.make_room(run.gpu, &instance);
        }
        self.bind(&mut run, &mut instance, loaded)?;
        // SAFETY: the instance was just bound, and we wait even if only a part was queued.
        let queued = unsafe { self.queue(&mut run, &mut instance) };
        let queued = queued.and_then(|()| self.prepare_repeats(run.gpu, &instance));
        let waited = self.link.stream.synchronize().map_err(failed);
        let outcome = queued.and(waited).and_then(|()| self.collect(run, &instance));
        self.repertoire.keep(instance);
        outcome
    }

    /// As [`Executable::rehearse`](super::Executable::rehearse).
    pub fn rehearse(&mut self, gpu: &Gpu, loaded: &Arc<Loaded>, symbols: &[i64]) -> Result<()> {
        if self.repertoire.has_scout(loaded) {
            return Ok(());
        }
        let mut scout = Box::new(Instance::new(gpu.0.context, loaded, symbols, Purpose::Scout, 0)?);
        self.make_room(gpu, &scout);
        let arena = grow(&mut self.arena, gpu, ALIGNMENT)?;
        // Any address will do for the ports, which have no place yet.
        let buffers = buffer_addresses(&scout, arena);
        scout.bind(Addresses { buffers, fault: self.tray.address(), workspace: arena });
        scout.capture(gpu, &self.link.stream)?;
        self.link.stream.synchronize().map_err(failed)?;
        self.repertoire.keep(scout);
        Ok(())
    }

    /// Sets memory aside for sizes larger than a new scout's, since getting it takes longer than a small run does.
    fn make_room(&mut self, gpu: &Gpu, scout: &Instance) {
        if gpu.saves_memory() {
            return;
        }
        let (program, uses) = (&scout.loaded.program, &scout.loaded.uses);
        let largest = |is: fn(&Role) -> bool| {
            uses.ports.iter().filter(|&&id| is(&program.buffers[id].role)).map(|&id| scout.bytes[id]).max().unwrap_or(0)
        };
        let result_bytes = largest(|role| matches!(role, Role::Output(_)));
        let input_bytes = largest(|role| matches!(role, Role::Input(_)));
        if input_bytes > TRAY_BYTES / 8 {
            // A run that needs them reports a failure.
            let _ = self.link.make_room(4 * input_bytes);
        }
        pin_ahead(gpu.0.context, result_bytes * EXPECTED_GROWTH);
        let bytes =
            (scout.scratch.1 + input_bytes + result_bytes).saturating_mul(EXPECTED_GROWTH).min(MOST_BYTES_SET_ASIDE);
        let bytes = scratch_start(&scout.loaded) + bytes;
        if self.arena.as_ref().map_or(0, Block::bytes) < bytes {
            self.arena = gpu.allocate_if_free(bytes).or(self.arena.take());
        }
    }

    /// If a scout has met its sizes before, makes them graphs of their own while the device is busy with its run.
    fn prepare_repeats(&mut self, gpu: &Gpu, running: &Instance) -> Result<()> {
        if running.purpose == Purpose::Scout && self.repertoire.has_scouted(running) {
            let mut instance = Box::new(running.for_repeats()?);
            instance.capture(gpu, &self.link.stream)?;
            self.repertoire.keep(instance);
        }
        Ok(())
    }

    /// Gives an instance the addresses of the run's memory.
    fn bind(&mut self, run: &mut Run, instance: &mut Instance, loaded: &Loaded) -> Result<()> {
        self.given.clear();
        for &id in &loaded.uses.ports {
            self.given.push(run.given(&loaded.program.buffers[id].role, instance.bytes[id])?);
        }
        let arena = self.arena.as_ref().map(Block::address);
        let placement = &instance.placement;
        let same_memory = placement.arena == Some(arena.unwrap_or(0));
        let fits = placement.arena_bytes <= self.arena.as_ref().map_or(0, Block::bytes);
        if same_memory && fits && placement.given == self.given && !run.gpu.0.isolated {
            return Ok(());
        }

        let mut placement = Placement::new(loaded, &instance.bytes, instance.scratch.1, &self.given)?;
        let arena = grow(&mut self.arena, run.gpu, placement.arena_bytes)?;
        let mut buffers = buffer_addresses(instance, arena);
        for (&id, route) in loaded.uses.ports.iter().zip(&placement.routes) {
            buffers[id] = match *route {
                Route::Direct(address) => address,
                Route::Mapped { tray } => self.tray.address() + tray as u64,
                Route::Tray { arena: offset, .. } | Route::Staged { arena: offset } => arena + offset as u64,
            };
        }
        if run.gpu.0.isolated {
            let ports = loaded.uses.ports.iter().zip(&mut placement.routes);
            let indirect = ports.filter(|(_, route)| !matches!(route, Route::Direct(_))).map(|(&id, route)| {
                *route = Route::Staged { arena: 0 };
                id
            });
            for id in indirect.chain(instance.scratch.0.iter().map(|&(id, _)| id)) {
                let block = run.gpu.allocate(instance.bytes[id], Lifetime::Long)?;
                buffers[id] = block.address();
                run.isolated.push(block);
            }
            placement.packed.2 = 0;
        }
        instance.bind(Addresses { buffers, fault: self.tray.address(), workspace: arena });
        instance.placement = Placement { arena: Some(arena), ..placement };
        Ok(())
    }

    /// # Safety
    /// The instance must have been bound for `run`, which must live until the stream is done.
    unsafe fn queue(&mut self, run: &mut Run, instance: &mut Instance) -> Result<()> {
        if let Some(followed) = run.gpu.0.followed.get() {
            followed.record(&self.start).and_then(|()| self.link.stream.wait_for(&self.start)).map_err(failed)?;
        }
        // SAFETY: the caller's promise, and the tray starts with the fault word.
        unsafe {
            self.tray.pointer().cast::<u32>().write_volatile(0);
            self.send_inputs(run, instance).map_err(failed)?;
            if run.gpu.0.profiling.load(Ordering::Relaxed) {
                instance.update(0..instance.steps.len())?;
                let stopwatch = Stopwatch::launch(run.gpu.0.context, instance, &self.link.stream);
                run.stopwatch = Some(stopwatch.map_err(failed)?);
            } else {
                instance.launch(run.gpu, &self.link.stream)?;
            }
            self.fetch_outputs(run, instance)
        }
    }
}

/// The addresses of the weights and scratch buffers, with the arena's for all others.
fn buffer_addresses(instance: &Instance, arena: u64) -> Vec<u64> {
    let weights = instance.loaded.weights.iter();
    let mut buffers: Vec<_> = weights.map(|weight| weight.as_ref().map_or(arena, |weight| weight.1)).collect();
    for &(id, offset) in &instance.scratch.0 {
        buffers[id] = arena + (scratch_start(&instance.loaded) + offset) as u64;
    }
    buffers
}

/// The address of an arena of at least `bytes`. It grows in leaps, since each move means binding every instance anew.
fn grow(arena: &mut Option<Block>, gpu: &Gpu, bytes: usize) -> Result<u64> {
    if arena.as_ref().map_or(0, Block::bytes) < bytes {
        let roomy = if arena.take().is_some() { bytes + bytes.min(MOST_SPARE_BYTES) } else { bytes }.max(2 << 20);
        let exact = || gpu.allocate(bytes, Lifetime::Long).map_err(|error| error.at("the run's working memory"));
        *arena = Some(gpu.allocate_if_free(roomy).map_or_else(exact, Ok)?);
    }
    Ok(arena.as_ref().map_or(0, Block::address))
}
