//! What concerns the whole process, and so has a test program to itself.
#![allow(unsafe_code, reason = "forks")]

#[allow(dead_code, reason = "shared with the runtime's tests")]
#[path = "runtime/programs.rs"]
mod programs;

use programs::*;
use sardonyx_cuda::{DeviceTensor, Gpu, GpuOptions};
use sardonyx_emulator::{allocated_bytes, fail_call};
use sardonyx_ir::{Error, Result};

/// One test, since its parts can't share the process with anything that runs at the same time.
#[test]
fn in_turn() {
    a_failure_anywhere_leaks_nothing_and_can_be_retried();
    a_forked_child_is_refused_and_a_dropped_session_returns_its_memory();
}

fn a_failure_anywhere_leaks_nothing_and_can_be_retried() {
    // Large enough for several threads to share its upload.
    let (large, mut errors) = (ramp(1 << 20, 1.0), 0);
    for nth in 1.. {
        let gpu = gpu();
        let work = || -> Result<()> {
            let executable = gpu.compile(products())?;
            assert!(DeviceTensor::upload(&gpu, &large)?.download()?.bytes() == large.bytes());
            for count in [6, 6, 6, 20_000, 6, 6] {
                assert!(run_on_host(&executable, &ramp(count, 1.0))? == ramp(count, 4.0).floats());
            }
            Ok(())
        };
        fail_call(nth);
        if let Err(error) = work() {
            assert!(matches!(error, Error::Device(_) | Error::Memory(_)), "{error}");
            errors += 1;
            work().unwrap();
        }
        drop(gpu);
        assert_eq!(allocated_bytes(), 0, "after call {nth} failed");
        if fail_call(0) {
            break;
        }
    }
    assert!(errors > 25, "only {errors} failures were reported");
}

fn a_forked_child_is_refused_and_a_dropped_session_returns_its_memory() {
    let gpu = gpu();
    let executable = gpu.compile(products()).unwrap();
    let check = || assert!(run_on_host(&executable, &ramp(40_000, 1.0)).unwrap() == ramp(40_000, 4.0).floats());
    (0..3).for_each(|_| check());
    let kept = DeviceTensor::upload(&gpu, &ramp(1 << 15, 1.0)).unwrap();
    let on_host = kept.download().unwrap();

    // SAFETY: no other test runs, so no other thread holds a lock; and the child leaves without unwinding.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let errors = [
                run_on_host(&executable, &ramp(4, 1.0)).err(),
                kept.download().err(),
                Gpu::open(GpuOptions::default()).err(),
            ];
            let refused = errors.iter().all(|error| error.as_ref().is_some_and(|e| e.to_string().contains("forked")));
            drop((executable, gpu, kept));
            libc::_exit(i32::from(!refused || on_host.bytes() != ramp(1 << 15, 1.0).bytes()));
        }
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);
    check();

    drop((executable, gpu));
    assert_eq!(allocated_bytes(), kept.bytes());
    assert!(kept.download().unwrap().bytes() == on_host.bytes());
    drop(kept);
    assert_eq!(allocated_bytes(), 0);
}
