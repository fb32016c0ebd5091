//! Sardonyx as a plugin execution provider for ONNX Runtime 1.24 or later.
//!
//! Nearly everything here is called by ONNX Runtime or calls it. So every `unsafe fn` has the same contract: its
//! pointers are those that ONNX Runtime gave to the callback in progress, and live at least until that returns.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn, reason = "the whole crate talks to a C caller, under one contract")]

mod abi;
mod api;
mod blocks;
mod factory;
mod graph;
mod memcpy;
mod memory;
mod partition;
mod provider;

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ort_sys::{OrtApiBase, OrtErrorCode, OrtLogger, OrtStatusPtr};

use crate::factory::Factory;

/// The name under which ONNX Runtime lists the provider.
pub const NAME: &CStr = c"SardonyxExecutionProvider";

/// The entry point that ONNX Runtime looks for.
#[unsafe(no_mangle)]
unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: *const OrtApiBase,
    logger: *const OrtLogger,
    factories: *mut *mut Factory,
    room: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    if !api::connect(base) {
        // The first version of the interface is enough to say so.
        let message = c"Sardonyx needs ONNX Runtime 1.24 or later";
        return ((*((*base).GetApi)(1)).CreateStatus)(OrtErrorCode::ORT_FAIL, message.as_ptr());
    }
    api::guard(|| {
        add_pip_folders();
        *count = room.min(1);
        if room > 0 {
            *factories = Box::into_raw(Box::new(Factory::new(logger)?));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ReleaseEpFactory(factory: *mut Factory) -> OrtStatusPtr {
    api::release(factory);
    OrtStatusPtr::default()
}

/// In the wheel this library is in `site-packages/sardonyx`, next door to NVIDIA's packages.
unsafe fn add_pip_folders() {
    let mut own: libc::Dl_info = std::mem::zeroed();
    if libc::dladdr(NAME.as_ptr().cast(), &mut own) != 0 {
        let file = Path::new(OsStr::from_bytes(CStr::from_ptr(own.dli_fname).to_bytes()));
        sardonyx::add_pip_folders(&file.with_file_name("../nvidia"));
    }
}
