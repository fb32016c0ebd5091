//! Loaded cubins.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule};

use crate::library::call;
use crate::{Context, Result};

/// A cubin in a context, which stays while any of its kernels does.
pub struct Module {
    pub(crate) context: &'static Context,
    raw: CUmodule,
}

// SAFETY: the driver's modules may be used from any number of threads.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// # Safety
    /// `cubin` must be a whole image as NVRTC wrote it: the driver is not told its length.
    pub unsafe fn load(context: &'static Context, cubin: &[u8]) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        // SAFETY: the caller's promise.
        unsafe { call!(context.api, cuModuleLoadData(&mut raw, cubin.as_ptr().cast())) }?;
        Ok(Arc::new(Self { context, raw }))
    }

    pub(crate) fn function(&self, symbol: &str) -> Result<CUfunction> {
        let (mut function, symbol) = (null_mut(), CString::new(symbol).unwrap_or_default());
        // SAFETY: the module is live, and the name ends in a zero.
        unsafe { call!(self.context.api, cuModuleGetFunction(&mut function, self.raw, symbol.as_ptr())) }?;
        Ok(function)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: we own the module, and launches promise to be over.
        self.context.release(|api| unsafe { (api.cuModuleUnload)(self.raw) });
    }
}
