//! Loaded kernels, their arguments, and launching them.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUfunction_attribute::*, CUlaunchAttributeID::*};

use crate::library::call;
use crate::{Context, Error, Result, Stream};

/// A cubin with one entry point.
pub struct Kernel {
    context: &'static Context,
    module: sys::CUmodule,
    pub(crate) function: sys::CUfunction,
    large_shared_memory: AtomicBool,
}

// SAFETY: the driver's modules may be used from any number of threads.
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
    /// # Safety
    /// `cubin` must be a whole image as NVRTC wrote it: the driver is not told its length.
    pub unsafe fn load(context: &'static Context, cubin: &[u8], entry: &str) -> Result<Self> {
        let (api, mut module) = (context.api, null_mut());
        // SAFETY: the caller's promise.
        unsafe { call!(api, cuModuleLoadData(&mut module, cubin.as_ptr().cast())) }?;
        let mut kernel = Self { context, module, function: null_mut(), large_shared_memory: AtomicBool::new(false) };
        let entry = CString::new(entry).unwrap_or_default();
        // SAFETY: the module is live, and the name ends in a zero.
        unsafe { call!(api, cuModuleGetFunction(&mut kernel.function, module, entry.as_ptr())) }?;
        Ok(kernel)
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

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: we own the module, and launches promise to be over.
        self.context.release(|api| unsafe { (api.cuModuleUnload)(self.module) });
    }
}

/// The tensor copy engine's description of a tensor.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

type Axes<T> = smallvec::SmallVec<[T; 6]>;

/// How the tensor copy engine cuts a tensor into tiles. Every list starts with the innermost axis.
#[derive(Clone, Debug, Default)]
pub struct Tiling {
    pub element_bytes: usize,
    /// Whether the elements are float32, to be rounded to TF32 as they are read.
    pub tf32: bool,
    pub sizes: Axes<u64>,
    /// In bytes, of every axis but the innermost.
    pub strides: Axes<u64>,
    pub tile: Axes<u32>,
    /// 0, 32, 64 or 128.
    pub swizzle_bytes: u32,
    /// To gather a convolution's windows, in tiles `[channels, windows]`: the lower corner, the upper corner and the
    /// stride on each spatial axis.
    pub windows: Axes<(i32, i32, u32)>,
}

impl TensorMap {
    /// Reads past the tensor's edges give zeros, and writes there are dropped.
    pub fn new(context: &Context, address: u64, tiling: &Tiling) -> Result<Self> {
        use sys::{CUtensorMapDataType::*, CUtensorMapSwizzle::*};
        let invalid = || Error::Call { call: "cuTensorMapEncodeTiled", reason: format!("{tiling:?} is invalid") };
        let element = match tiling.element_bytes {
            1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 if tiling.tf32 => CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
            4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
            8 => CU_TENSOR_MAP_DATA_TYPE_UINT64,
            _ => return Err(invalid()),
        };
        let swizzle = match tiling.swizzle_bytes {
            0 => CU_TENSOR_MAP_SWIZZLE_NONE,
            32 => CU_TENSOR_MAP_SWIZZLE_32B,
            64 => CU_TENSOR_MAP_SWIZZLE_64B,
            128 => CU_TENSOR_MAP_SWIZZLE_128B,
            _ => return Err(invalid()),
        };
        let rank = tiling.sizes.len();
        let gathers = !tiling.windows.is_empty();
        let is_whole = if gathers {
            tiling.tile.len() == 2 && tiling.windows.len() + 2 == rank
        } else {
            tiling.tile.len() == rank
        };
        if rank > 5 || tiling.strides.len() + 1 != rank || !is_whole {
            return Err(invalid());
        }
        let (mut map, mut steps, mut lower, mut upper) = (Self([0; 16]), [1; 5], [0; 3], [0; 3]);
        for (axis, &window) in tiling.windows.iter().enumerate() {
            (lower[axis], upper[axis], steps[axis + 1]) = window;
        }
        let (to, rank, sizes, strides) =
            ((&raw mut map).cast(), rank as u32, tiling.sizes.as_ptr(), tiling.strides.as_ptr());
        let (tile, steps, lower, upper) = (&tiling.tile, steps.as_ptr(), lower.as_ptr(), upper.as_ptr());
        let plain = sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
        let promotion = sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
        let zeros = sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
        // SAFETY: the lists are as long as the rank requires, and the address is only recorded.
        unsafe {
            if gathers {
                call!(
                    context.api,
                    cuTensorMapEncodeIm2col(
                        to, element, rank, address, sizes, strides, lower, upper, tile[0], tile[1], steps, plain,
                        swizzle, promotion, zeros
                    )
                )
            } else {
                call!(
                    context.api,
                    cuTensorMapEncodeTiled(
                        to,
                        element,
                        rank,
                        address,
                        sizes,
                        strides,
                        tile.as_ptr(),
                        steps,
                        plain,
                        swizzle,
                        promotion,
                        zeros
                    )
                )
            }
        }
        .map_err(|_| invalid())?;
        Ok(map)
    }
}

/// A kernel's arguments, laid out once and changed in place. A word serves any parameter of up to eight bytes.
pub struct Arguments {
    words: Vec<u64>,
    maps: Vec<TensorMap>,
    /// Into the two lists above, which never move. A final null lets the emulator count the arguments.
    pointers: Vec<*mut c_void>,
}

// SAFETY: the pointers lead only into the value's own lists.
unsafe impl Send for Arguments {}

impl Arguments {
    /// Zeroed arguments; `is_map` tells for each whether it is a tensor map or a word.
    pub fn new(is_map: &[bool]) -> Self {
        let mut words = vec![0; is_map.len()];
        let mut maps = vec![TensorMap([0; 16]); is_map.iter().filter(|&&is_map| is_map).count()];
        let mut next_maps = (0..).map(|index| maps.as_mut_ptr().wrapping_add(index).cast());
        let pointer = |(index, &is_map): (usize, &bool)| {
            if is_map { next_maps.next() } else { Some(words.as_mut_ptr().wrapping_add(index).cast()) }
        };
        let pointers = is_map.iter().enumerate().filter_map(pointer).chain([null_mut()]).collect();
        Self { words, maps, pointers }
    }

    pub fn set_word(&mut self, index: usize, word: u64) {
        assert!(self.words.as_ptr_range().contains(&self.pointers[index].cast_const().cast()));
        // SAFETY: checked above.
        unsafe { self.pointers[index].cast::<u64>().write(word) };
    }

    pub fn set_map(&mut self, index: usize, map: TensorMap) {
        assert!(self.maps.as_ptr_range().contains(&self.pointers[index].cast_const().cast()));
        // SAFETY: checked above.
        unsafe { self.pointers[index].cast::<TensorMap>().write(map) };
    }

    pub(crate) fn count(&self) -> usize {
        self.words.len()
    }

    /// The arguments in order, each tensor map as its sixteen words.
    pub(crate) fn words(&self) -> impl Iterator<Item = u64> {
        self.pointers[..self.count()].iter().flat_map(|&pointer| {
            let length = if self.words.as_ptr_range().contains(&pointer.cast_const().cast()) { 1 } else { 16 };
            // SAFETY: the pointer leads to a word or a map of our own.
            unsafe { std::slice::from_raw_parts(pointer.cast::<u64>(), length) }.iter().copied()
        })
    }

    /// The driver only reads through these, whatever its prototypes say.
    pub(crate) fn pointers(&self) -> *mut *mut c_void {
        self.pointers.as_ptr().cast_mut()
    }
}
