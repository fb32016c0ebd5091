//! The driver's functions that we use, and its initialization.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use cudarc::driver::sys::*;

use crate::library::{self, call, functions};
use crate::{Error, Result};

functions!(Api {
    cuInit(u32);
    cuDriverGetVersion(*mut i32);
    cuGetErrorString(i32, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut CUdevice, i32);
    cuDeviceGetName(*mut c_char, i32, CUdevice);
    cuDeviceGetAttribute(*mut i32, CUdevice_attribute, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxSetCurrent(CUcontext);
    cuCtxSynchronize();
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, u32);
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, u32);
    cuMemFreeHost(*mut c_void);
    cuMemHostRegister_v2(*mut c_void, usize, u32);
    cuMemHostUnregister(*mut c_void);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuStreamCreate(*mut CUstream, u32);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, u32);
    cuLaunchHostFunc(CUstream, extern "C" fn(usize), usize);
    cuEventCreate(*mut CUevent, u32);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncGetAttribute(*mut i32, CUfunction_attribute, CUfunction);
    cuFuncGetParamInfo(CUfunction, usize, *mut usize, *mut usize);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, i32);
    cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    cuTensorMapEncodeIm2col(
        *mut c_void, CUtensorMapDataType, u32, CUdeviceptr, *const u64, *const u64, *const i32, *const i32, u32, u32,
        *const u32, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill
    );
    cuTensorMapEncodeTiled(
        *mut c_void, CUtensorMapDataType, u32, CUdeviceptr, *const u64, *const u64, *const u32, *const u32,
        CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill
    );
    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamGetCaptureInfo_v3(
        CUstream, *mut u32, *mut u64, *mut CUgraph, *mut *const CUgraphNode, *mut *const CUgraphEdgeData, *mut usize
    );
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphDestroy(CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphExecKernelNodeSetParams_v2(CUgraphExec, CUgraphNode, *const CUDA_KERNEL_NODE_PARAMS);
    cuGraphUpload(CUgraphExec, CUstream);
    cuGraphLaunch(CUgraphExec, CUstream);
});

static FORKED: AtomicBool = AtomicBool::new(false);
/// How many children this process has forked since it initialized the driver.
pub(crate) static FORKS: AtomicUsize = AtomicUsize::new(0);

/// A forked child inherits its parent's handles, but none of the driver's threads or mappings.
pub(crate) fn refuse_after_fork() -> Result<()> {
    if FORKED.load(Ordering::Relaxed) {
        return Err(Error::Unusable(
            "CUDA can't be used in a process forked from one that had already used it. Start workers with `spawn`, \
             or fork before creating a session"
                .into(),
        ));
    }
    Ok(())
}

impl Api {
    /// The driver, loaded but perhaps not initialized.
    pub fn loaded() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        let load = || {
            let path = library::driver_path();
            let library = library::open(&path).map_err(|error| {
                let text = format!("no NVIDIA driver: {error}. Install one, or start the container with `--gpus all`");
                if std::path::Path::new("/dev/nvidiactl").exists() { Error::Unusable(text) } else { Error::NoGpu(text) }
            })?;
            Self::bind(library, &path)
        };
        API.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    pub fn initialized() -> Result<&'static Self> {
        static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
        refuse_after_fork()?;
        let api = Self::loaded()?;
        OUTCOME.get_or_init(|| api.initialize()).clone().map(|()| api)
    }

    fn initialize(&self) -> Result<()> {
        extern "C" fn in_parent() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        extern "C" fn in_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        // SAFETY: takes no pointers.
        match unsafe { (self.cuInit)(0) } {
            0 => {
                // SAFETY: the handlers only touch atomics.
                unsafe { libc::pthread_atfork(None, Some(in_parent), Some(in_child)) };
                Ok(())
            }
            status if status == CUresult::CUDA_ERROR_NO_DEVICE as i32 => {
                Err(Error::NoGpu("the NVIDIA driver shows no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES".into()))
            }
            status if status == CUresult::CUDA_ERROR_STUB_LIBRARY as i32 => {
                Err(Error::NoGpu("libcuda.so.1 is the toolkit's stub; install an NVIDIA driver".into()))
            }
            status => Err(Error::Unusable(format!(
                "the NVIDIA driver did not start ({}); check that `nvidia-smi` works",
                self.failure("cuInit", status)
            ))),
        }
    }

    #[cold]
    pub fn failure(&self, call: &'static str, status: i32) -> Error {
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32 {
            return Error::OutOfMemory { call };
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver sets `text` to a static string, or leaves it null.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Error::Call { call, reason: format!("{} (CUDA error {status})", text.to_string_lossy()) }
    }

    pub fn version(&self) -> Result<(u32, u32)> {
        let mut version = 0;
        // SAFETY: writes one integer, and needs no initialization.
        unsafe { call!(self, cuDriverGetVersion(&mut version)) }?;
        Ok((version as u32 / 1000, version as u32 % 1000 / 10))
    }
}
