//! Chooses the threads of a run. A forked child inherits rayon's pool without its threads, and would wait for ever.

use std::sync::OnceLock;

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use sardonyx_ir::{Error, Result};

/// Does `work`, which may share parts of itself out.
pub(crate) fn run<T: Send>(is_large: bool, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    static FIRST_PROCESS: OnceLock<u32> = OnceLock::new();
    let process = std::process::id();
    if process != *FIRST_PROCESS.get_or_init(|| process) {
        pool_of_child(process)?.install(work)
    } else if is_large {
        // From inside the pool, sharing a node's work out costs no sleep and no waking.
        rayon::scope(|_| work())
    } else {
        work()
    }
}

/// An inherited pool can't be dropped, since that too would wait for its threads' locks.
fn pool_of_child(process: u32) -> Result<&'static ThreadPool> {
    static LATEST: Mutex<Option<(u32, &ThreadPool)>> = Mutex::new(None);
    let mut latest = LATEST.lock();
    if let Some((_, pool)) = latest.filter(|&(owner, _)| owner == process) {
        return Ok(pool);
    }
    let pool = ThreadPoolBuilder::new().build().map_err(|error| Error::Memory(format!("no thread can start: {error}")));
    Ok(latest.insert((process, Box::leak(Box::new(pool?)))).1)
}
