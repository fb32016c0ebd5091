//! The threads that share an operation's work.
//!
//! Most operations take less time than waking a thread does, so a helper stays awake for a moment after each. The caller
//! works too, and waits only for parts that a helper has begun: a run is never held up by another.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sardonyx_ir::Result;

/// How long a thread waits before it sleeps.
const AWAKE: Duration = Duration::from_micros(500);
const SPINS_PER_YIELD: u32 = 256;

static PROCESSORS: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

thread_local! {
    static CHOSEN: Cell<usize> = const { Cell::new(0) };
}

/// Does `work`, whose plans divide their operations among `count` threads. 0 is one for each processor, and no more than
/// that ever run.
pub fn with_threads<T>(count: usize, work: impl FnOnce() -> T) -> T {
    let outer = CHOSEN.replace(count.min(1 << 10));
    let result = work();
    CHOSEN.set(outer);
    result
}

/// Among how many threads an operation is divided.
pub(crate) fn count() -> usize {
    if CHOSEN.get() == 0 { *PROCESSORS } else { CHOSEN.get() }
}

/// Does `work` on each of the `parts`. The error is that of the first part that fails.
pub(crate) fn share<T: Send>(
    mut parts: impl ExactSizeIterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    if parts.len() <= 1 || count() == 1 {
        return parts.try_for_each(work);
    }
    let parts: Vec<_> = parts.map(|part| Mutex::new((Some(part), Ok(Ok(()))))).collect();
    Job::run(parts.len(), &|number| {
        let (part, outcome) = &mut *parts[number].lock();
        *outcome = catch_unwind(AssertUnwindSafe(|| part.take().map_or(Ok(()), &work)));
    });
    parts.into_iter().try_for_each(|part| part.into_inner().1.unwrap_or_else(|panic| resume_unwind(panic)))
}

/// Does the part with a number, and never panics.
type Work<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    /// Valid until all parts are done.
    work: *const Work<'static>,
    parts: usize,
    taken: AtomicUsize,
    done: AtomicUsize,
    caller: Thread,
}

// SAFETY: `work` is `Sync`, and is only called.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn run(parts: usize, work: &Work) {
        // SAFETY: only the lifetime changes, and nothing below can return or unwind before all parts are done.
        let work = unsafe { std::mem::transmute::<*const Work, *const Work<'static>>(work) };
        let job = Arc::new(Self { work, parts, taken: 0.into(), done: 0.into(), caller: thread::current() });
        let (helpers, mut wanted) = (Helper::all(), parts.min(count()) - 1);
        // Helpers that were busy with another run are asked again before each part.
        let own = job.take_parts(|| wanted -= helpers.iter().filter(|helper| helper.offer(&job)).take(wanted).count());
        wait_until(|| job.done.load(Acquire) + own == parts);
    }

    /// Does parts until all are taken, and says how many. The caller must report them as done.
    fn take_parts(&self, mut before_each: impl FnMut()) -> usize {
        let numbers = std::iter::repeat_with(|| self.taken.fetch_add(1, Relaxed));
        numbers.take_while(|&number| number < self.parts).fold(0, |count, number| {
            before_each();
            // SAFETY: this part is not done yet, so `run` has not returned.
            unsafe { (*self.work)(number) };
            count + 1
        })
    }
}

/// Each has cache lines of its own to watch.
#[derive(Default)]
#[repr(align(128))]
struct Helper {
    /// Locked while it works.
    job: Mutex<Option<Arc<Job>>>,
    is_called: AtomicBool,
    /// From its first job on, if it could start.
    thread: OnceLock<Option<Thread>>,
}

impl Helper {
    /// Those of this process: a forked child inherits none of its parent's threads.
    fn all() -> &'static [Self] {
        static LATEST: Mutex<(u32, &[Helper])> = Mutex::new((0, &[]));
        let process = std::process::id();
        let mut latest = LATEST.lock();
        if latest.0 != process {
            *latest = (process, Vec::from_iter((1..*PROCESSORS).map(|_| Self::default())).leak());
        }
        latest.1
    }

    /// Gives it the job, unless it is at work or has that job already.
    fn offer(&'static self, job: &Arc<Job>) -> bool {
        let start = || thread::Builder::new().name("sardonyx-cpu".into()).spawn(|| self.serve()).ok();
        let Some(thread) = self.thread.get_or_init(|| Some(start()?.thread().clone())) else { return false };
        let earlier = self.job.try_lock().map(|mut place| place.replace(job.clone()));
        let is_new = earlier.is_some_and(|earlier| earlier.is_none_or(|earlier| !Arc::ptr_eq(&earlier, job)));
        if is_new {
            self.is_called.store(true, Release);
            thread.unpark();
        }
        is_new
    }

    fn serve(&self) {
        loop {
            wait_until(|| self.is_called.load(Relaxed) && self.is_called.swap(false, Acquire));
            let mut place = self.job.lock();
            let Some(job) = place.take() else { continue };
            let parts = job.take_parts(|| ());
            // It is free before the caller can go on to its next job.
            drop(place);
            job.done.fetch_add(parts, Release);
            job.caller.unpark();
        }
    }
}

/// Spins at first, though other threads may have the processor, and then sleeps until it is unparked.
fn wait_until(is_over: impl Fn() -> bool) {
    let (start, mut turns) = (Instant::now(), 0);
    while !is_over() {
        turns += 1;
        if turns % SPINS_PER_YIELD != 0 {
            std::hint::spin_loop();
        } else if start.elapsed() < AWAKE {
            thread::yield_now();
        } else {
            thread::park();
            turns = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use sardonyx_ir::{Error, ensure};

    use super::*;

    #[test]
    fn every_part_is_done_once_when_jobs_nest_and_meet() {
        let count_up = || {
            let mut values = [0; 100];
            for _ in 0..2000 {
                let add = |value: &mut i32| {
                    *value += 1;
                    Ok(())
                };
                share(values.chunks_mut(7), |part| share(part.iter_mut(), add)).unwrap();
            }
            assert_eq!(values, [2000; 100]);
        };
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(count_up))));
    }

    #[test]
    fn the_caller_gets_a_panic_or_the_first_error() {
        let panics = |part| if part % 2 == 1 { panic!("on purpose") } else { Ok(()) };
        assert!(catch_unwind(|| share(0..9, panics)).is_err());
        let fails = |part| {
            ensure!(part < 40, Input, "{part}");
            Ok(())
        };
        assert!(matches!(share(0..99, fails), Err(Error::Input(part)) if part == "40"));
    }
}
