//! A session's share of a GPU: its memory, its lanes, and the kernels and weights that its programs have in common.
#![warn(missing_docs)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use sardonyx_driver::{self as driver, Context, Kernel, Properties, Stream};
use sardonyx_ir::{Constant, Error, Result};

use super::lane::Lane;
use super::pool::{Block, Lifetime, Pool};
use super::{LaunchProfile, failed};
use crate::program::Target;

/// Which GPU to use, and how much of it.
#[derive(Debug, Clone, Copy, Default)]
pub struct GpuOptions {
    /// CUDA's number for the GPU.
    pub ordinal: usize,
    /// The most device memory for weights, arenas and tensors, in bytes.
    pub memory_limit: Option<usize>,
}

/// One session's use of a GPU. Clones share it.
#[derive(Clone)]
pub struct Gpu(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub context: &'static Context,
    pool: Arc<Pool>,
    /// The last is the one that ran most recently.
    #[allow(clippy::vec_box, reason = "every run moves a lane out and back")]
    pub idle_lanes: Mutex<Vec<Box<Lane>>>,
    pub kernels: Mutex<FxHashMap<Arc<str>, Weak<Kernel>>>,
    /// The block that holds each weight, and its address.
    pub weights: Mutex<FxHashMap<Constant, (Weak<Block>, u64)>>,
    pub amend: OnceLock<Arc<Kernel>>,
    pub followed: OnceLock<Stream>,
    pub profiling: AtomicBool,
    pub profile: Mutex<Vec<LaunchProfile>>,
    /// Whether every buffer gets an allocation of its own, so that a memory checker sees its bounds.
    pub isolated: bool,
    pub has_memory_limit: bool,
    saves_memory: AtomicBool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.pool.close();
    }
}

impl Gpu {
    /// Why the machine has no NVIDIA GPU at all, if so. One that is there may still fail to open.
    pub fn absence() -> Option<String> {
        match driver::device_count() {
            Ok(0) => Some("the NVIDIA driver shows no GPU".into()),
            Err(driver::Error::NoGpu(reason)) => Some(reason),
            _ => None,
        }
    }

    /// How many GPUs the driver shows, usable or not.
    pub fn count() -> usize {
        driver::device_count().unwrap_or(0)
    }

    /// What [`Self::open`] would find, without the time and device memory that opening takes.
    pub fn probe(ordinal: usize) -> Result<Properties> {
        let properties = Properties::of(ordinal).map_err(failed)?;
        driver::Library::Nvrtc.path().map(|_| properties).map_err(failed)
    }

    /// Fails with what is missing and how to install it.
    pub fn open(options: GpuOptions) -> Result<Self> {
        let context = Context::open(options.ordinal).map_err(failed)?;
        driver::Library::Nvrtc.path().map_err(failed)?;
        Ok(Self(Arc::new(Shared {
            context,
            pool: Pool::new(context, options.memory_limit),
            has_memory_limit: options.memory_limit.is_some(),
            saves_memory: AtomicBool::new(false),
            idle_lanes: Mutex::default(),
            kernels: Mutex::default(),
            weights: Mutex::default(),
            amend: OnceLock::new(),
            followed: OnceLock::new(),
            profiling: AtomicBool::new(false),
            profile: Mutex::default(),
            isolated: std::env::var_os("SARDONYX_ISOLATE_BUFFERS").is_some_and(|value| value == "1"),
        })))
    }

    /// The card's name, sizes and limits.
    pub fn properties(&self) -> &Properties {
        &self.0.context.properties
    }

    /// What kernels for this card are planned for.
    pub fn target(&self, use_tf32: bool) -> Target {
        let &Properties { capability, multiprocessors, shared_bytes, .. } = self.properties();
        Target { capability, multiprocessors, shared_bytes, use_tf32 }
    }

    /// The most device memory that weights, arenas and tensors have taken at once.
    pub fn peak_bytes(&self) -> usize {
        self.0.pool.peak_bytes()
    }

    /// From now on, sets no memory aside for sizes that have not come yet.
    pub fn save_memory(&self) {
        self.0.saves_memory.store(true, Ordering::Relaxed);
    }

    pub(super) fn saves_memory(&self) -> bool {
        self.0.saves_memory.load(Ordering::Relaxed)
    }

    /// Makes every run start after the work that is already queued on a caller's stream.
    ///
    /// # Safety
    /// `stream` must be 0, 1 or 2 (the default streams), or a `CUstream` of this device that outlives the session.
    pub unsafe fn follow_stream(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let stream = unsafe { Stream::borrowed(self.0.context, stream) };
        self.0.followed.set(stream).map_err(|_| Error::Input("the session already follows a stream".into()))
    }

    /// Waits for the work that is queued on a caller's stream.
    ///
    /// # Safety
    /// `stream` must be 0, 1 or 2 (the default streams), or a live `CUstream` of this device.
    pub unsafe fn wait_for_stream(&self, stream: usize) -> Result<()> {
        let _entered = self.0.context.enter().map_err(failed)?;
        // SAFETY: the caller's promise.
        unsafe { Stream::borrowed(self.0.context, stream) }.synchronize().map_err(failed)
    }

    /// Waits for all work on the device, other libraries' too.
    pub fn synchronize(&self) -> Result<()> {
        self.0.context.synchronize().map_err(failed)
    }

    /// Times every launch from now on, one at a time and outside graphs.
    pub fn start_profile(&self) {
        self.0.profile.lock().clear();
        self.0.profiling.store(true, Ordering::Relaxed);
    }

    /// The launches since [`Self::start_profile`], in order.
    pub fn finish_profile(&self) -> Vec<LaunchProfile> {
        self.0.profiling.store(false, Ordering::Relaxed);
        std::mem::take(&mut self.0.profile.lock())
    }

    /// Memory that is to be had without giving any up.
    pub(super) fn allocate_if_free(&self, bytes: usize) -> Option<Block> {
        self.0.pool.allocate(bytes, Lifetime::Long).ok()
    }

    /// If memory is short, drops what can be made again (spare blocks, and idle lanes' arenas and graphs) and retries.
    pub(super) fn allocate(&self, bytes: usize, lifetime: Lifetime) -> Result<Block> {
        let lifetime = if self.0.isolated { Lifetime::Long } else { lifetime };
        match self.0.pool.allocate(bytes, lifetime) {
            Err(Error::Memory(_)) => {
                let lanes = std::mem::take(&mut *self.0.idle_lanes.lock());
                drop(lanes);
                self.0.pool.release_spare();
                self.0.pool.allocate(bytes, lifetime)
            }
            outcome => outcome,
        }
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU {} ({})", self.properties().ordinal, self.properties().name)
    }
}
