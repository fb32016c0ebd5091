//! Runs [`Program`](crate::program::Program)s on a GPU.
//!
//! A [`Gpu`] compiles a program into an [`Executable`]. Each run borrows a *lane*: a stream, an arena, and the
//! *instances* of programs that it has worked out for concrete sizes. A run or copy is over when its call returns, so
//! memory can be reused or freed at any other time.
#![allow(unsafe_code, reason = "queues work that holds raw addresses")]

mod executable;
mod gpu;
mod host_tensors;
mod instance;
mod kernels;
mod lane;
mod layout;
mod link;
mod placement;
mod pool;
mod ports;
mod profile;
mod recipes;
mod repertoire;
mod replay;
mod run;
mod step;
mod symbols;
mod tensor;
mod transfer;

pub use executable::{Executable, Foresee};
pub use gpu::{Gpu, GpuOptions};
pub use kernels::distinct_sources;
pub use profile::LaunchProfile;
pub use run::{Input, Output};
pub use tensor::DeviceTensor;
pub use transfer::Transfer;

use sardonyx_driver as driver;
use sardonyx_ir::Error;

/// What a call of the driver's failed with, in the terms of our own errors.
fn failed(error: driver::Error) -> Error {
    match error {
        driver::Error::OutOfMemory { .. } => Error::Memory(error.to_string()),
        driver::Error::Compile { .. } => Error::Internal(error.to_string()),
        _ => Error::Device(error.to_string()),
    }
}

/// Runs `here` on this thread while another runs `beside`.
pub fn join<A, B: Send>(here: impl FnOnce() -> A, beside: impl Fn() -> B + Sync) -> (A, B) {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, &beside);
        let first = here();
        // A thread that can't start leaves its share to this one.
        let second = thread.map_or_else(|_| Ok(beside()), |thread| thread.join());
        (first, second.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Maps `items` on at most `threads` threads of their own. Rayon's would run other tasks while they wait, which
/// deadlocks when a user's parallel loop runs the same session under a lock.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], threads: usize, map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    with_stacks(STACK_BYTES, items, threads, map)
}

/// Like [`in_parallel`], with stacks of this size.
fn with_stacks<T: Sync, R: Send>(
    stack_bytes: usize,
    items: &[T],
    threads: usize,
    map: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let next = std::sync::atomic::AtomicUsize::new(0);
    let results = parking_lot::Mutex::new(Vec::with_capacity(items.len()));
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        for (index, item) in indices.map_while(|index| Some((index, items.get(index)?))) {
            let result = map(item);
            results.lock().push((index, result));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            // A thread that can't start leaves its share to the others.
            let _ = std::thread::Builder::new().stack_size(stack_bytes).spawn_scoped(scope, work);
        }
        work();
    });
    let mut results = results.into_inner();
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// As much as a main thread has, which is what NVRTC is made for. The C library does not reuse much larger stacks.
const STACK_BYTES: usize = 8 << 20;
