//! Loaded kernels, and launching them.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUfunction_attribute::*, CUlaunchAttributeID::*};

use crate::library::call;
use crate::{Arguments, Context, Module, Result, Stream};

/// An entry point of a module.
pub struct Kernel {
    context: &'static Context,
    _module: Arc<Module>,
    pub(crate) function: sys::CUfunction,
    large_shared_memory: AtomicBool,
}

// SAFETY: the driver's functions may be used from any number of threads.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

#[derive(Clone, Copy, Debug, Default)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// The blocks of a cluster, along the grid's first axis; 1 for none.
    pub cluster: u32,
    /// Whether all blocks must run at once, since they wait for each other. Such a kernel never starts early.
    pub is_cooperative: bool,
}

impl Kernel {
    pub fn new(module: &Arc<Module>, symbol: &str) -> Result<Self> {
        let (context, function) = (module.context, module.function(symbol)?);
        Ok(Self { context, _module: module.clone(), function, large_shared_memory: AtomicBool::new(false) })
    }

    /// Lifts the default limit of 48 KiB of shared memory to all that the device has.
    pub fn allow_large_shared_memory(&self) -> Result<()> {
        if self.large_shared_memory.load(Ordering::Acquire) {
            return Ok(());
        }
        let (api, mut fixed) = (self.context.api, 0);
        // SAFETY: the function is live.
        unsafe {
            call!(api, cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.function))?;
            let rest = self.context.properties.shared_bytes as i32 - fixed;
            call!(api, cuFuncSetAttribute(self.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, rest))?;
        }
        self.large_shared_memory.store(true, Ordering::Release);
        Ok(())
    }

    /// Queues the kernel. If `early`, and the device can, it may start while the kernel before it still runs.
    ///
    /// # Safety
    /// The arguments must match the kernel's parameters, and keep its accesses inside memory that stays valid, as
    /// the kernel itself must, until it has run.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        geometry: &Geometry,
        arguments: &Arguments,
        early: bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(stream, geometry, arguments, early, false) }.map(drop)
    }

    /// The offset and size of each of the first `count` parameters.
    pub(crate) fn parameters(&self, count: usize) -> Result<Vec<(usize, usize)>> {
        let place = |index| {
            let (mut offset, mut bytes) = (0, 0);
            // SAFETY: the function is live, and two sizes are written.
            unsafe { call!(self.context.api, cuFuncGetParamInfo(self.function, index, &mut offset, &mut bytes)) }?;
            Ok((offset, bytes))
        };
        (0..count).map(place).collect()
    }

    /// If `is_amendable`, gives the handle by which the device can change the captured launch.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    pub(crate) unsafe fn launch_with(
        &self,
        stream: &Stream,
        geometry: &Geometry,
        arguments: &Arguments,
        early: bool,
        is_amendable: bool,
    ) -> Result<u64> {
        let Geometry { grid, threads, shared_bytes, cluster, is_cooperative } = *geometry;
        let is_early = early && !is_cooperative && self.context.properties.capability >= 90;
        // Each value starts with an int, or with a cluster's three sizes.
        let wanted = [
            (is_amendable, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, [1, 0, 0]),
            (is_cooperative, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, [1, 0, 0]),
            (is_early, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0]),
            (cluster > 1, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [cluster, 1, 1]),
        ];
        let value = sys::CUlaunchAttributeValue { pad: [0; 64] };
        let mut attributes = [sys::CUlaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_IGNORE, pad: [0; 4], value }; 4];
        let mut count = 0;
        for (_, id, [x, y, z]) in wanted.into_iter().filter(|&(is_wanted, ..)| is_wanted) {
            attributes[count].id = id;
            attributes[count].value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x, y, z };
            count += 1;
        }
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes,
            hStream: stream.raw,
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        };
        // SAFETY: the caller's promise. The driver copies the arguments before it returns, and writes the handle.
        unsafe {
            call!(self.context.api, cuLaunchKernelEx(&config, self.function, arguments.pointers(), null_mut()))?;
            Ok(attributes[0].value.deviceUpdatableKernelNode.devNode as u64)
        }
    }
}
