//! The times of a session's runs and launches, and their form as a trace.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use sardonyx_cuda::{Gpu, LaunchProfile};
use serde_json::json;

/// What happened between [`start_profile`](crate::Session::start_profile) and its end.
#[derive(Debug)]
pub struct Profile {
    /// When each run began and how long it took, in seconds from the start of the profile.
    pub runs: Vec<(f64, f64)>,
    /// Every launch on the GPU, laid end to end.
    pub launches: Vec<LaunchProfile>,
}

impl Profile {
    /// The profile in Chrome's trace format, which Perfetto opens.
    pub fn trace(&self) -> String {
        let event = |category, lane, name: &str, start: f64, seconds: f64, details| {
            let (ts, dur) = (start * 1e6, seconds * 1e6);
            json!({"cat": category, "name": name, "ph": "X", "pid": 0, "tid": lane, "ts": ts, "dur": dur, "args": details})
        };
        let runs =
            self.runs.iter().map(|&(start, seconds)| event("Session", 0, "model_run", start, seconds, json!({})));
        let launches = self.launches.iter().map(|launch| {
            let nodes: Vec<&str> = launch.origins.iter().map(AsRef::as_ref).collect();
            let details = json!({"nodes": nodes, "bytes": launch.bytes, "flops": launch.flops});
            event("Kernel", 1, &launch.name, launch.start, launch.seconds, details)
        });
        runs.chain(launches).collect::<serde_json::Value>().to_string()
    }
}

/// A start and a length, in seconds.
type Span = (f64, f64);

#[derive(Default)]
pub(crate) struct Recorder {
    on: AtomicBool,
    start_and_runs: Mutex<Option<(Instant, Vec<Span>)>>,
}

impl Recorder {
    pub fn start(&self, gpu: Option<&Gpu>) {
        *self.start_and_runs.lock() = Some((Instant::now(), Vec::new()));
        self.on.store(true, Ordering::Relaxed);
        if let Some(gpu) = gpu {
            gpu.start_profile();
        }
    }

    pub fn time<T>(&self, run: impl FnOnce() -> T) -> T {
        let began = self.on.load(Ordering::Relaxed).then(Instant::now);
        let result = run();
        if let Some(began) = began
            && let Some((start, runs)) = &mut *self.start_and_runs.lock()
        {
            runs.push((began.duration_since(*start).as_secs_f64(), began.elapsed().as_secs_f64()));
        }
        result
    }

    pub fn finish(&self, gpu: Option<&Gpu>) -> Option<Profile> {
        self.on.store(false, Ordering::Relaxed);
        let (_, runs) = self.start_and_runs.lock().take()?;
        Some(Profile { runs, launches: gpu.map(Gpu::finish_profile).unwrap_or_default() })
    }
}
