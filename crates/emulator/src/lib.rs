//! A stand-in for the CUDA driver, NVRTC and cuBLASLt that lets tests run the unchanged product without a GPU.
//!
//! `library/` is the stand-in itself. It compiles each kernel with g++, against the built-in names in `device/` and
//! with `twins/` in place of the headers that hold PTX. Queued work only runs when something waits for it, new memory
//! holds garbage, and a misaligned or stray access fails the wait and is described on standard error.
//!
//! It reports compute capability 8.0, and proves nothing about races or Hopper's instructions.
#![allow(unsafe_code, reason = "calls the stand-in's controls")]

use std::sync::LazyLock;

use libloading::Library;

/// The folder that holds the stand-in under the names of NVIDIA's libraries.
pub const FOLDER: &str = env!("OUT_DIR");

/// Makes this process use the stand-in. Call it before anything touches CUDA.
pub fn install() {
    LazyLock::force(&LIBRARY);
}

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    sardonyx_driver::prefer_library_folder(FOLDER);
    // SAFETY: the library's initializers only construct its own statics.
    unsafe { Library::new(format!("{FOLDER}/libcuda.so.1")) }.expect("the build script made the library")
});

/// What the calling thread has asked of the stand-in, so that tests in one process don't count each other's work.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counters {
    /// Of any function of the driver or cuBLASLt.
    pub calls: u64,
    /// Outside graphs.
    pub kernel_launches: u64,
    /// Products by cuBLASLt, outside graphs.
    pub library_calls: u64,
    pub graph_launches: u64,
    pub graphs_built: u64,
    /// Changes to a graph's node.
    pub patches: u64,
    /// Of device or pinned memory.
    pub allocations: u64,
    pub copies: u64,
    /// Waits for a stream.
    pub synchronizations: u64,
    pub compilations: u64,
}

/// The calling thread's counters since it last asked.
pub fn take_counters() -> Counters {
    // SAFETY: the type is that of the function in library/device.cpp.
    unsafe { control::<extern "C" fn() -> Counters>("emulator_take_counters")() }
}

/// Makes the process's `nth` next call that can fail on a real GPU do so, counting from 1: an allocation, copy, launch,
/// or the making of a stream, module or graph. With 0, none will. Returns whether an earlier one was still due.
pub fn fail_call(nth: u64) -> bool {
    // SAFETY: the type is that of the function in library/device.cpp.
    unsafe { control::<extern "C" fn(u64) -> bool>("emulator_fail_call")(nth) }
}

/// The device memory that the whole process holds.
pub fn allocated_bytes() -> usize {
    // SAFETY: the type is that of the function in library/memory.cpp.
    unsafe { control::<extern "C" fn() -> usize>("emulator_allocated_bytes")() }
}

/// # Safety
/// `F` must be the function's type.
unsafe fn control<F: Copy>(name: &str) -> F {
    // SAFETY: the caller's promise, and the library stays loaded.
    *unsafe { LIBRARY.get(name) }.expect("the library exports its controls")
}
