//! Devices and their primary contexts, which we share with every other CUDA user in the process.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute::*};
use parking_lot::Mutex;

use crate::api::{Api, refuse_after_fork};
use crate::blas::Blas;
use crate::library::call;
use crate::{Error, Result};

/// The newest CUDA version that the driver supports, as major and minor.
pub fn driver_version() -> Result<(u32, u32)> {
    Api::loaded()?.version()
}

pub fn device_count() -> Result<usize> {
    let (api, mut count) = (Api::initialized()?, 0);
    // SAFETY: writes one integer.
    unsafe { call!(api, cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

/// What a GPU is, and its limits.
#[derive(Clone, Debug)]
pub struct Properties {
    /// CUDA's number for it.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// Ten times the major version plus the minor one: 90 for an H100.
    pub capability: u32,
    /// How many streaming multiprocessors it has.
    pub multiprocessors: u32,
    /// The most shared memory that one block may have.
    pub shared_bytes: u32,
    /// The size of its second-level cache.
    pub l2_bytes: usize,
    /// The size of its memory.
    pub memory_bytes: usize,
    /// The memory's nominal peak.
    pub bytes_per_second: f64,
    /// The multiprocessors' peak clock.
    pub clock_hertz: f64,
}

impl Properties {
    /// Those of a GPU that is new enough. No context is made, which would take time and device memory.
    pub fn of(ordinal: usize) -> Result<Self> {
        Ok(find(Api::initialized()?, ordinal)?.1)
    }

    /// The tensor cores' nominal peak for dense operands of this many bits. Only for the A100's and H100's
    /// generations: cards of the others share a compute capability but not a rate.
    pub fn peak_flops(&self, bits: u32) -> Option<f64> {
        let per_cycle = match (self.capability, bits) {
            (80, 8 | 16 | 32) => 2048 * 16 / bits,
            (90, 8 | 16 | 32) => 4096 * 16 / bits,
            _ => return None,
        };
        Some(f64::from(per_cycle * self.multiprocessors) * self.clock_hertz)
    }
}

/// A device's primary context. It stays for the life of the process.
pub struct Context {
    pub(crate) api: &'static Api,
    pub(crate) blas: OnceLock<Blas>,
    raw: CUcontext,
    pub properties: Properties,
}

// SAFETY: the driver's contexts may be used from any number of threads.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Context>> = Mutex::new(Vec::new());
        let (api, mut open) = (Api::initialized()?, OPEN.lock());
        if let Some(context) = open.iter().find(|context| context.properties.ordinal == ordinal) {
            return Ok(context);
        }
        let ((device, properties), mut raw) = (find(api, ordinal)?, null_mut());
        let name = &properties.name;
        // SAFETY: writes one handle.
        unsafe { call!(api, cuDevicePrimaryCtxRetain(&mut raw, device)) }
            .map_err(|error| Error::Unusable(format!("{name} could not be opened: {error}")))?;
        let context = Box::leak(Box::new(Self { api, blas: OnceLock::new(), raw, properties }));
        open.push(context);
        Ok(context)
    }

    /// Makes this the calling thread's context until the result is dropped.
    pub fn enter(&'static self) -> Result<Entered> {
        refuse_after_fork()?;
        let mut earlier = null_mut();
        // SAFETY: both calls take valid handles.
        unsafe {
            call!(self.api, cuCtxGetCurrent(&mut earlier))?;
            if earlier != self.raw {
                call!(self.api, cuCtxSetCurrent(self.raw))?;
            }
        }
        Ok(Entered { context: self, earlier })
    }

    /// Runs `destroy` in this context. In a forked child, where the handles mean nothing, it does not.
    pub(crate) fn release(&'static self, destroy: impl FnOnce(&Api) -> i32) {
        if let Ok(_entered) = self.enter() {
            destroy(self.api);
        }
    }

    /// Waits for the work of every stream, other libraries' too.
    pub fn synchronize(&'static self) -> Result<()> {
        let _entered = self.enter()?;
        // The driver refuses the wait while a stream is being captured, and spoils the capture.
        let _no_captures = crate::graph::CAPTURING.write();
        // SAFETY: takes nothing.
        unsafe { call!(self.api, cuCtxSynchronize()) }
    }

    pub fn free_bytes(&'static self) -> Result<usize> {
        let (_entered, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: writes two sizes.
        unsafe { call!(self.api, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }
}

/// Gives the thread its earlier context back, since that is how other libraries remember their current device.
#[must_use]
pub struct Entered {
    context: &'static Context,
    earlier: CUcontext,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if !self.earlier.is_null() && self.earlier != self.context.raw {
            // SAFETY: the handle was this thread's context.
            unsafe { (self.context.api.cuCtxSetCurrent)(self.earlier) };
        }
    }
}

fn find(api: &Api, ordinal: usize) -> Result<(CUdevice, Properties)> {
    let (count, mut device) = (device_count()?, 0);
    if ordinal >= count {
        let text = format!("there is no GPU {ordinal}: the driver shows {count}, numbered from 0");
        return Err(if count == 0 { Error::NoGpu(text) } else { Error::Unusable(text) });
    }
    // SAFETY: writes one integer.
    unsafe { call!(api, cuDeviceGet(&mut device, ordinal as i32)) }?;
    let properties = properties(api, ordinal, device)?;
    let Properties { name, capability, .. } = &properties;
    if *capability < 80 {
        let (major, minor) = (capability / 10, capability % 10);
        let text = format!("{name} has compute capability {major}.{minor}, and 8.0 (Ampere) or later is needed");
        return Err(Error::Unusable(text));
    }
    Ok((device, properties))
}

fn properties(api: &Api, ordinal: usize, device: CUdevice) -> Result<Properties> {
    let ask = |attribute| {
        let mut value = 0;
        // SAFETY: writes one integer.
        unsafe { call!(api, cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
    };
    let (mut name, mut memory_bytes) = ([0u8; 256], 0);
    // SAFETY: the name's buffer is longer than we say.
    unsafe {
        call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        call!(api, cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    let memory_hertz = f64::from(ask(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?) * 1e3;
    Ok(Properties {
        ordinal,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
        capability: 10 * ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        multiprocessors: ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        l2_bytes: ask(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
        memory_bytes,
        // Two transfers a cycle, over a bus measured in bits.
        bytes_per_second: 2.0 * memory_hertz * f64::from(ask(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) / 8.0,
        clock_hertz: f64::from(ask(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?) * 1e3,
    })
}
