//! A session's device memory: counts it against the limit, and keeps freed blocks since the driver's calls are slow.

use std::sync::Arc;

use parking_lot::Mutex;
use sardonyx_driver::{self as driver, Context, DeviceMemory};
use sardonyx_ir::{Error, Result};

use super::failed;

pub(super) struct Pool {
    context: &'static Context,
    limit: Option<usize>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By size and then by address. A run that is repeated so gets the same blocks, and its graphs need no patches.
    spare: Vec<DeviceMemory>,
    /// All that the driver has given us, spare blocks included.
    held: usize,
    peak: usize,
    /// The bytes of reusable blocks that are out, now and at most.
    lent: usize,
    most_lent: usize,
    closed: bool,
}

/// How a block is sized and freed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lifetime {
    /// Rounded up, and kept for the next request.
    Short,
    /// Exact, and given back to the driver.
    Long,
}

/// Device memory that returns to its pool.
pub(super) struct Block {
    pool: Arc<Pool>,
    memory: Option<DeviceMemory>,
    lifetime: Lifetime,
}

impl Block {
    pub fn address(&self) -> u64 {
        self.memory.as_ref().map_or(0, DeviceMemory::address)
    }

    pub fn bytes(&self) -> usize {
        self.memory.as_ref().map_or(0, DeviceMemory::bytes)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Some(memory) = self.memory.take() else { return };
        let mut state = self.pool.state.lock();
        if self.lifetime == Lifetime::Short && !state.closed {
            state.lent -= memory.bytes();
            let rank = |memory: &DeviceMemory| (memory.bytes(), memory.address());
            let position = state.spare.partition_point(|spare| rank(spare) < rank(&memory));
            state.spare.insert(position, memory);
        } else {
            state.held -= memory.bytes();
        }
    }
}

impl Pool {
    pub fn new(context: &'static Context, limit: Option<usize>) -> Arc<Self> {
        Arc::new(Self { context, limit, state: Mutex::default() })
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize, lifetime: Lifetime) -> Result<Block> {
        let memory = match lifetime {
            Lifetime::Short => self.lend(bytes)?,
            Lifetime::Long => self.ask_driver(bytes)?,
        };
        Ok(Block { pool: self.clone(), memory: Some(memory), lifetime })
    }

    fn lend(&self, bytes: usize) -> Result<DeviceMemory> {
        // Eight sizes for each doubling.
        let rounded = bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(256));
        let mut state = self.state.lock();
        let position = state.spare.partition_point(|spare| spare.bytes() < bytes);
        let memory = if state.spare.get(position).is_some_and(|spare| spare.bytes() <= 2 * rounded) {
            state.spare.remove(position)
        } else {
            // A miss with this much to spare means that the sizes in use have moved on.
            let spare: usize = state.spare.iter().map(DeviceMemory::bytes).sum();
            let stale = spare > 2 * state.most_lent + (16 << 20);
            drop(state);
            if stale {
                self.release_spare();
            }
            let memory = self.ask_driver(rounded).or_else(|_| self.ask_driver(bytes))?;
            state = self.state.lock();
            memory
        };
        state.lent += memory.bytes();
        state.most_lent = state.most_lent.max(state.lent);
        Ok(memory)
    }

    fn ask_driver(&self, bytes: usize) -> Result<DeviceMemory> {
        let _entered = self.context.enter().map_err(failed)?;
        let mut state = self.state.lock();
        let (needed, held) = (mebibytes(bytes), mebibytes(state.held));
        if let Some(limit) = self.limit.filter(|&limit| state.held.saturating_add(bytes) > limit) {
            let limit = mebibytes(limit);
            let text = format!("{needed} of GPU memory are needed on top of {held}, but gpu_mem_limit is {limit}");
            return Err(Error::Memory(text));
        }
        let memory = DeviceMemory::new(self.context, bytes).map_err(|error| match error {
            driver::Error::OutOfMemory { .. } => {
                let free = mebibytes(self.context.free_bytes().unwrap_or(0));
                let total = mebibytes(self.context.properties.memory_bytes);
                Error::Memory(format!(
                    "out of GPU memory: {needed} are needed on top of this session's {held}, but {free} of {total} \
                     are free"
                ))
            }
            error => failed(error),
        })?;
        state.held += bytes;
        state.peak = state.peak.max(state.held);
        Ok(memory)
    }

    pub fn release_spare(&self) {
        let mut state = self.state.lock();
        state.held -= state.spare.drain(..).map(|memory| memory.bytes()).sum::<usize>();
    }

    /// Keeps no more spare blocks: tensors may outlive their session.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.release_spare();
    }

    pub fn peak_bytes(&self) -> usize {
        self.state.lock().peak
    }
}

fn mebibytes(bytes: usize) -> String {
    if bytes < 1 << 20 { format!("{bytes} bytes") } else { format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)) }
}
