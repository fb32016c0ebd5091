//! The `sardonyx` command: its arguments, and how it reports. Each subcommand adds to a text that is printed at its end.

mod bench;
mod doctor;
mod files;
#[cfg(feature = "generate")]
mod generate;
mod inputs;
mod inspect;
mod made_up;
mod profile;
mod progress;
mod run;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;

pub use self::progress::with_progress;
use crate::{Binding, Device, Error, Options, Result, Session, Tensor, Value};

/// An environment variable for the command's process, unless the user has set it. Its streams hardly overlap, and
/// making and ending the driver's eight queues would be over half of a short run.
pub const DRIVER_SETTING: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "1");

/// Runs ONNX models on NVIDIA GPUs as a few fused kernels.
#[derive(Parser)]
#[command(name = "sardonyx", version)]
enum Command {
    /// Runs a model once, and prints or writes its outputs.
    Run(run::Arguments),
    /// Shows a model's inputs and outputs, and the kernels planned for it. Needs no GPU.
    Inspect(inspect::Arguments),
    /// Generates text with a language model.
    #[cfg(feature = "generate")]
    Generate(generate::Arguments),
    /// Measures start-up time, latency, throughput and peak memory.
    Bench(bench::Arguments),
    /// Times each kernel on the GPU.
    Profile(profile::Arguments),
    /// Shows the GPU, the driver, the libraries and the kernel cache, and runs one kernel.
    Doctor,
}

/// Runs the command with these arguments, of which the first is its own name, and returns its exit status.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let command = match Command::try_parse_from(arguments) {
        Ok(command) => command,
        Err(usage) => {
            // There is nowhere to report that the message could not be printed.
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let mut text = String::new();
    let outcome = match command {
        Command::Run(arguments) => run::main(&arguments, &mut text),
        Command::Inspect(arguments) => inspect::main(&arguments, &mut text),
        #[cfg(feature = "generate")]
        Command::Generate(arguments) => generate::main(arguments),
        Command::Bench(arguments) => bench::main(&arguments, &mut text),
        Command::Profile(arguments) => profile::main(&arguments, &mut text),
        Command::Doctor => doctor::main(&mut text),
    };
    let printed = match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Error::Io(format!("cannot print: {error}"))),
        _ => Ok(()),
    };
    outcome.and(printed).inspect_err(|error| remark(format_args!("error: {error}"))).is_err().into()
}

/// Unlike `eprintln!`, this does not panic when the reader has gone.
fn remark(text: std::fmt::Arguments) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// A session's first run, which takes longest.
fn first_run(session: &Session, binding: &Binding) -> Result<Vec<Value>> {
    with_progress("compiling and running", Duration::ZERO, || session.run_bound(binding))
}

/// Adds a line to a subcommand's text.
macro_rules! say {
    ($text:expr, $($line:tt)*) => {{
        $text.push_str(format!($($line)*).trim_end_matches(' '));
        $text.push('\n');
    }};
}
use say;

/// The arguments that make a session.
#[derive(clap::Args)]
struct SessionArguments {
    /// The ONNX file.
    model: PathBuf,
    /// cpu, cuda or cuda:N. By default the GPU is used if there is one.
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
    /// Lets float32 matrix products round their operands to TF32.
    #[arg(long)]
    tf32: bool,
}

impl SessionArguments {
    fn open(&self, default: Device) -> Result<Session> {
        let options = Options { device: self.device.unwrap_or(default), use_tf32: self.tf32, ..Options::default() };
        let session = with_progress("loading the model", Duration::ZERO, || Session::open(&self.model, &options))?;
        if let Some(warning) = session.warning() {
            remark(format_args!("warning: {warning}"));
        }
        Ok(session)
    }
}

fn parse_device(text: &str) -> Result<Device, &'static str> {
    match text {
        "cpu" => Ok(Device::Cpu),
        "cuda" => Ok(Device::Cuda(0)),
        _ => text.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(Device::Cuda).ok_or("use cpu, cuda or cuda:N"),
    }
}

fn title(name: &str, tensor: &Tensor) -> String {
    format!("{}: {}{:?}", name.escape_debug(), tensor.dtype(), tensor.shape())
}

fn device_name(session: &Session) -> String {
    let named = |gpu: &crate::Gpu| format!("cuda:{} ({})", gpu.properties().ordinal, gpu.properties().name);
    session.gpu().map_or("cpu".to_owned(), named)
}
