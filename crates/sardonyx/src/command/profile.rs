//! `sardonyx profile`: each kernel's time beside the bytes and the arithmetic that it needs.

use std::path::PathBuf;

use sardonyx_ir::bail;

use super::inputs;
use super::made_up::FilesOrMadeUp;
use super::{SessionArguments, device_name, files, say};
use crate::{Device, Error, Result};

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    session: SessionArguments,
    #[command(flatten)]
    inputs: FilesOrMadeUp,
    /// How many runs to time. Each kernel's median is shown.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Writes every launch to a trace that Perfetto opens.
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,
}

pub(super) fn main(arguments: &Arguments, text: &mut String) -> Result<()> {
    let session = arguments.session.open(Device::Cuda(0))?;
    let Some(gpu) = session.gpu() else { bail!(Input, "only the GPU has kernels to profile; `bench` times the CPU") };
    let binding = inputs::on_device(&session, &arguments.inputs.get(session.inputs())?)?;
    session.run_bound(&binding)?;
    session.start_profile();
    (0..arguments.runs).try_for_each(|_| session.run_bound(&binding).map(drop))?;
    let profile = session.finish_profile().ok_or_else(|| Error::Internal("the profile is gone".to_owned()))?;
    if let Some(path) = &arguments.trace {
        files::write_text(path, &profile.trace())?;
    }

    let (launches, runs) = (&profile.launches, arguments.runs as usize);
    // Runs differ only where random numbers steer them. Each launch then gets a line of its own.
    let each = if launches.len().is_multiple_of(runs) { launches.len() / runs } else { launches.len() };
    let median = |index: usize| {
        let mut times: Vec<_> = launches[index..].iter().step_by(each).map(|launch| launch.seconds).collect();
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    let times: Vec<_> = (0..each).map(median).collect();
    let (total, bandwidth) = (times.iter().sum::<f64>(), gpu.properties().bytes_per_second);
    say!(text, "       us  share        MB  memory     GFLOP  TFLOP/s  tensor  kernel: nodes");
    for (launch, seconds) in launches.iter().zip(times) {
        let (bytes, flops, name) = (launch.bytes as f64, launch.flops as f64, &launch.name);
        let (micros, share, memory) = (seconds * 1e6, 100.0 * seconds / total, 100.0 * bytes / seconds / bandwidth);
        let (megabytes, gigaflops, rate) = (bytes / 1e6, flops / 1e9, flops / seconds / 1e12);
        let figures = format!("{micros:9.1} {share:5.1}% {megabytes:9.2} {memory:6.0}% {gigaflops:9.3} {rate:8.1}");
        let tensor = launch.peak_flops.filter(|_| flops > 0.0).map(|peak| 100.0 * flops / seconds / peak);
        let tensor = tensor.map_or(String::new(), |share| format!("{share:.0}%"));
        say!(text, "{figures} {tensor:>7}  {name}: {}", launch.origins.join(", "));
    }
    say!(text, "{:9.1} us in {each} launches on {}", total * 1e6, device_name(&session));
    let terabytes = bandwidth / 1e12;
    say!(text, "memory: the share of the card's {terabytes:.2} TB/s. tensor: the share of its tensor cores' peak.");
    say!(text, "Launches overlap when not profiled.");
    Ok(())
}
