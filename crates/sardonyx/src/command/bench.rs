//! `sardonyx bench`: start-up time, latency, throughput and peak memory.

use std::time::{Duration, Instant};

use serde_json::json;

use super::inputs;
use super::made_up::FilesOrMadeUp;
use super::{SessionArguments, device_name, say};
use crate::{Binding, Device, Result, Session};

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    session: SessionArguments,
    #[command(flatten)]
    inputs: FilesOrMadeUp,
    /// How many runs to time. By default, as many as fit in a second.
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// Copies the inputs and outputs between the host and the GPU in every run.
    #[arg(long)]
    host: bool,
    /// Prints the figures as JSON.
    #[arg(long)]
    json: bool,
}

pub(super) fn main(arguments: &Arguments, text: &mut String) -> Result<()> {
    let start = Instant::now();
    let session = arguments.session.open(Device::Auto)?;
    let load = start.elapsed().as_secs_f64();
    let inputs = arguments.inputs.get(session.inputs())?;
    let start = Instant::now();
    let mut binding = inputs::on_host(&session, &inputs);
    super::first_run(&session, &binding)?;
    let first_run = start.elapsed().as_secs_f64();
    if !arguments.host {
        binding = inputs::on_device(&session, &inputs)?;
    }
    // The first round raises the GPU's clocks and builds the graph.
    time_runs(&session, &binding, None, Duration::from_millis(250))?;
    let mut times = time_runs(&session, &binding, arguments.runs, Duration::from_secs(1))?;
    times.sort_by(f64::total_cmp);

    let (device, runs) = (device_name(&session), times.len());
    let [p50, p90, p99] = [50, 90, 99].map(|percent| times[(runs * percent).div_ceil(100) - 1] * 1e3);
    let rate = runs as f64 / times.iter().sum::<f64>();
    let (host_peak, device_peak) = (peak_resident_bytes(), session.gpu().map(|gpu| gpu.peak_bytes()));
    let given = inputs::given(session.inputs(), &inputs);
    if arguments.json {
        let shapes: serde_json::Map<_, _> = given.map(|(name, tensor)| (name.clone(), json!(tensor.shape()))).collect();
        let figures = json!({
            "device": device, "inputs": shapes, "load_s": load, "first_run_s": first_run, "runs": runs,
            "latency_ms": {"p50": p50, "p90": p90, "p99": p99}, "runs_per_s": rate,
            "peak_host_bytes": host_peak, "peak_device_bytes": device_peak,
        });
        say!(text, "{figures:#}");
        return Ok(());
    }
    say!(text, "device       {device}");
    for (name, tensor) in given {
        say!(text, "input        {}", super::title(name, tensor));
    }
    say!(text, "start-up     {:.3} s ({load:.3} to load, {first_run:.3} for the first run)", load + first_run);
    say!(text, "latency      {p50:.4} ms (90%: {p90:.4}, 99%: {p99:.4}; {runs} runs)");
    say!(text, "throughput   {rate:.1} runs/s");
    for (place, bytes) in [("host", host_peak), ("GPU", device_peak)] {
        if let Some(bytes) = bytes {
            say!(text, "peak memory  {:.1} MB on the {place}", bytes as f64 / 1e6);
        }
    }
    Ok(())
}

/// The seconds that each run took: of `count` runs, or else of at least three that together fill `span`.
fn time_runs(session: &Session, binding: &Binding, count: Option<u32>, span: Duration) -> Result<Vec<f64>> {
    let (mut times, end) = (Vec::new(), Instant::now() + span);
    while count.map_or(times.len() < 3 || Instant::now() < end, |count| times.len() < count as usize) {
        let start = Instant::now();
        session.run_bound(binding)?;
        times.push(start.elapsed().as_secs_f64());
    }
    Ok(times)
}

fn peak_resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<usize>().ok()? * 1024)
}
