//! One run of an [`Executable`], on a lane that it has to itself.

use std::sync::atomic::Ordering;

use sardonyx_driver::{self as driver, Context, Event, PinnedMemory};
use sardonyx_ir::{DType, Error, Result, Tensor, bail, ensure};

use super::executable::Loaded;
use super::host_tensors::{Landing, pin_ahead};
use super::instance::{Instance, Purpose};
use super::layout::ALIGNMENT;
use super::link::Link;
use super::placement::{Given, Placement, Route, TRAY_BYTES, scratch_start};
use super::pool::{Block, Lifetime};
use super::probe::mark;
use super::profile::Stopwatch;
use super::repertoire::Repertoire;
use super::step::Addresses;
use super::{DeviceTensor, Executable, Gpu, failed};
use crate::program::Role;

/// The most that an arena holds beyond what a run has needed.
const MOST_SPARE_BYTES: usize = 256 << 20;
/// Once sizes vary, memory is set aside for tensors this many times as large, up to a limit.
const EXPECTED_GROWTH: usize = 64;
const MOST_BYTES_SET_ASIDE: usize = 96 << 20;

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Host(&'a Tensor),
    Device(&'a DeviceTensor),
    /// One that the program does not read.
    Unused,
}

#[derive(Clone, Copy)]
pub enum Output<'a> {
    /// To be returned as a tensor of this type and shape.
    Host(DType, &'a [usize]),
    Device(&'a DeviceTensor),
    Unused,
}

/// All that one run in flight needs for itself.
pub(super) struct Lane {
    pub repertoire: Repertoire,
    link: Link,
    tray: PinnedMemory,
    arena: Option<Block>,
    /// Marks the place in a followed stream.
    start: Event,
    given: Vec<Given>,
}

/// A run's arguments, and what must live until its stream is done.
struct Run<'a> {
    gpu: &'a Gpu,
    inputs: &'a [Input<'a>],
    outputs: &'a [Output<'a>],
    /// By the outputs' numbers.
    landings: Vec<(usize, Landing)>,
    isolated: Vec<Block>,
    stopwatch: Option<Stopwatch>,
}

impl Executable {
    /// Runs the program for these values of its symbols and waits for it. Returns the [`Output::Host`] tensors.
    pub fn run(&self, symbols: &[i64], inputs: &[Input], outputs: &[Output]) -> Result<Vec<Tensor>> {
        let mut run = Run { gpu: &self.gpu, inputs, outputs, landings: vec![], isolated: vec![], stopwatch: None };
        self.on_a_lane(|lane| {
            mark("lane");
            let mut instance = lane.repertoire.take(self.gpu.0.context, &self.loaded, symbols)?;
            if instance.purpose == Purpose::Scout && !instance.is_bound() && !run.updates_in_place() {
                lane.make_room(&self.gpu, &instance);
            }
            mark("take");
            lane.bind(&mut run, &mut instance, &self.loaded)?;
            mark("bind");
            // SAFETY: the instance was just bound, and we wait even if only a part was queued.
            let queued = unsafe { lane.queue(&mut run, &mut instance) };
            mark("fetch");
            let queued = queued.and_then(|()| lane.prepare_repeats(&self.gpu, &instance));
            mark("prepare");
            let waited = lane.link.stream.synchronize().map_err(failed);
            mark("wait");
            let outcome = queued.and(waited).and_then(|()| lane.collect(run, &instance));
            lane.repertoire.keep(instance);
            outcome
        })
    }

    /// Makes the graphs and memory that new sizes like these will need, so that their first run waits for neither.
    pub fn rehearse(&self, symbols: &[i64]) -> Result<()> {
        let (context, loaded) = (self.gpu.0.context, &self.loaded);
        self.on_a_lane(|lane| {
            if lane.repertoire.has_scout(loaded) {
                return Ok(());
            }
            let mut scout = Box::new(Instance::new(context, loaded, symbols, Purpose::Scout, 0)?);
            lane.make_room(&self.gpu, &scout);
            let arena = grow(&mut lane.arena, &self.gpu, ALIGNMENT)?;
            // Any address will do for the ports, which have no place yet.
            let buffers = buffer_addresses(&scout, arena);
            scout.bind(Addresses { buffers, fault: lane.tray.address(), workspace: arena });
            scout.capture(&self.gpu, &lane.link.stream)?;
            lane.link.stream.synchronize().map_err(failed)?;
            lane.repertoire.keep(scout);
            Ok(())
        })
    }

    fn on_a_lane<T>(&self, work: impl FnOnce(&mut Lane) -> Result<T>) -> Result<T> {
        let shared = &self.gpu.0;
        let _entered = shared.context.enter().map_err(failed)?;
        let idle = shared.idle_lanes.lock().pop();
        let mut lane = idle.map_or_else(|| Lane::new(shared.context), Ok).map_err(failed)?;
        let outcome = work(&mut lane);
        // After a device's error the lane's state is unknown.
        if !matches!(outcome, Err(Error::Device(_))) {
            shared.idle_lanes.lock().push(lane);
        }
        outcome
    }
}

impl Lane {
    fn new(context: &'static Context) -> driver::Result<Box<Self>> {
        let (link, tray, start) = (Link::new(context)?, PinnedMemory::new(context, TRAY_BYTES)?, Event::new(context)?);
        Ok(Box::new(Self { repertoire: Repertoire::default(), link, tray, arena: None, start, given: Vec::new() }))
    }

    /// Sets memory aside for sizes larger than a new scout's, since getting it takes longer than a small run does.
    fn make_room(&mut self, gpu: &Gpu, scout: &Instance) {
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
            mark("send");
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

    /// # Safety
    /// As for [`Self::queue`].
    unsafe fn send_inputs(&mut self, run: &Run, instance: &Instance) -> driver::Result<()> {
        let tray = self.tray.pointer();
        let mut large = Vec::new();
        for (role, route, address, bytes) in instance.indirect_ports() {
            let Role::Input(number) = *role else { break };
            // SAFETY: `bind` checked the sizes and made room, and nothing is queued that uses the tray.
            unsafe {
                match (run.inputs[number], route) {
                    (Input::Host(tensor), Route::Tray { tray: offset, .. }) => {
                        tray.add(offset).copy_from_nonoverlapping(tensor.bytes().as_ptr(), bytes);
                    }
                    (Input::Host(tensor), _) => large.push((address, &tensor.bytes()[..bytes])),
                    (Input::Device(tensor), _) => self.link.stream.copy(address, tensor.address(), bytes)?,
                    (Input::Unused, _) => {}
                }
            }
        }
        let Placement { packed: (from, to, bytes), arena, .. } = instance.placement;
        // SAFETY: as above.
        unsafe {
            if bytes > 0 {
                self.link.stream.upload(arena.unwrap_or(0) + to as u64, tray.add(from), bytes)?;
            }
            if large.is_empty() { Ok(()) } else { self.link.upload(&large) }
        }
    }

    /// # Safety
    /// As for [`Self::queue`].
    unsafe fn fetch_outputs(&mut self, run: &mut Run, instance: &Instance) -> Result<()> {
        let (stream, tray) = (&self.link.stream, self.tray.pointer());
        for (role, route, address, bytes) in instance.indirect_ports() {
            let Role::Output(number) = *role else { continue };
            // SAFETY: `bind` checked the sizes and made room, and `run` keeps the landing.
            let queued = unsafe {
                match (run.outputs[number], route) {
                    (Output::Host(..), Route::Tray { tray: offset, .. }) => {
                        stream.download(tray.add(offset), address, bytes)
                    }
                    (Output::Host(..), Route::Staged { .. }) => {
                        let mut landing = Landing::new(run.gpu.0.context, bytes)?;
                        let queued = landing.download(stream, address);
                        run.landings.push((number, landing));
                        queued
                    }
                    (Output::Device(tensor), _) => stream.copy(tensor.address(), address, bytes),
                    _ => Ok(()),
                }
            };
            queued.map_err(failed)?;
        }
        Ok(())
    }

    /// The results of a run whose stream is done.
    fn collect(&self, run: Run, instance: &Instance) -> Result<Vec<Tensor>> {
        let tray = self.tray.pointer();
        if let Some(stopwatch) = run.stopwatch {
            stopwatch.report(run.gpu.properties(), instance, &mut run.gpu.0.profile.lock()).map_err(failed)?;
        }
        // SAFETY: the tray starts with the fault word.
        if let Some(fault) = unsafe { tray.cast::<u32>().read_volatile() }.checked_sub(1) {
            let message = instance.loaded.program.faults.get(fault as usize).cloned();
            return Err(
                message.map_or_else(|| Error::Internal(format!("a kernel reported fault {fault}")), Error::Input)
            );
        }
        let (mut tensors, mut landings) = (Vec::new(), run.landings.into_iter().peekable());
        for (role, route, _, bytes) in instance.ports() {
            let Role::Output(number) = *role else { continue };
            let Output::Host(dtype, shape) = run.outputs[number] else { continue };
            let tensor = match (landings.next_if(|landing| landing.0 == number), route) {
                (Some((_, landing)), _) => landing.into_tensor(dtype, shape),
                (None, Route::Mapped { tray: offset } | Route::Tray { tray: offset, .. }) => {
                    // SAFETY: the placement is inside the tray, which the stream has filled.
                    let data = unsafe { std::slice::from_raw_parts(tray.add(offset), bytes) };
                    Tensor::from_storage(dtype, shape, data.to_vec())
                }
                (None, _) => Tensor::from_storage(dtype, shape, []),
            };
            tensors.push((number, tensor?));
        }
        tensors.sort_by_key(|&(number, _)| number);
        Ok(tensors.into_iter().map(|(_, tensor)| tensor).collect())
    }
}

impl Run<'_> {
    fn updates_in_place(&self) -> bool {
        self.inputs.iter().any(|input| {
            let Input::Device(input) = input else { return false };
            self.outputs.iter().any(|output| matches!(output, Output::Device(own) if own.address() == input.address()))
        })
    }

    /// What the caller gave for the port with this role, once it is known to hold `bytes`.
    fn given(&self, role: &Role, bytes: usize) -> Result<Given> {
        let on_device = |tensor: &DeviceTensor| {
            let here = self.gpu.properties().ordinal;
            ensure!(tensor.ordinal() == here, Input, "a tensor is {tensor:?}, but the session runs on GPU {here}");
            Ok((Given::Device(tensor.address()), tensor.bytes()))
        };
        let found = match *role {
            Role::Input(number) => self.inputs.get(number).map(|input| match input {
                Input::Host(tensor) => Ok((Given::Host, tensor.bytes().len())),
                Input::Device(tensor) => on_device(tensor),
                Input::Unused => Ok((Given::Nothing, 0)),
            }),
            Role::Output(number) => self.outputs.get(number).map(|output| match output {
                Output::Host(..) => Ok((Given::Host, bytes)),
                Output::Device(tensor) => on_device(tensor),
                Output::Unused => Ok((Given::Nothing, bytes)),
            }),
            Role::Weight(_) | Role::Scratch => None,
        };
        let Some((given, held)) = found.transpose()? else { bail!(Internal, "a run was not given {role:?}") };
        ensure!(held >= bytes, Internal, "{role:?} of a run takes {bytes} bytes, but was given {held}");
        Ok(given)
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
