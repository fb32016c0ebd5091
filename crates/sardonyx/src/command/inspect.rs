//! `sardonyx inspect`: a model's inputs and outputs, and its plan for the GPU.

use std::path::PathBuf;

use sardonyx_compiler::{Folder, optimize, unfused_attention};
use sardonyx_cuda::program::{Program, Target};
use sardonyx_cuda::{HEADERS, distinct_sources, driver};
use sardonyx_onnx::{End, Model};

use super::inputs;
use super::made_up::FilesOrMadeUp;
use super::say;
use crate::{Error, Port, Result, Size, engine};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The ONNX file.
    model: PathBuf,
    #[command(flatten)]
    inputs: FilesOrMadeUp,
    /// Plans with float32 matrix products that may round their operands to TF32.
    #[arg(long)]
    tf32: bool,
    /// The compute capability to plan for: 80 for an A100, 90 for an H100.
    #[arg(long, default_value_t = 90, value_parser = clap::value_parser!(u32).range(80..1000))]
    capability: u32,
    /// Also prints the optimized graph, and the facts about sizes that its plan relies on.
    #[arg(long)]
    graph: bool,
    /// Also prints the source of each kernel.
    #[arg(long)]
    source: bool,
    /// Compiles each kernel with NVRTC, and shows those that spill registers.
    #[arg(long)]
    compile: bool,
}

pub(super) fn main(arguments: &Arguments, text: &mut String) -> Result<()> {
    let model = Model::open(&arguments.model)?;
    for (title, ports) in [("inputs", &model.inputs), ("outputs", &model.outputs)] {
        say!(text, "{title}");
        for port in ports {
            say!(text, "  {}", describe(port));
        }
    }
    engine::refuse_if_unable(&model)?;

    let inputs = arguments.inputs.get(&model.inputs)?;
    say!(text, "planned for compute capability {} and", arguments.capability);
    for (name, tensor) in inputs::given(&model.inputs, &inputs) {
        say!(text, "  {}", super::title(name, tensor));
    }
    // The sizes of an A100 and an H100, or else the least that later cards have.
    let shared_kibibytes = match arguments.capability {
        80 => 163,
        90 => 227,
        _ => 99,
    };
    let (capability, use_tf32) = (arguments.capability, arguments.tf32);
    let target = Target { capability, use_tf32, shared_bytes: shared_kibibytes * 1024, ..Target::H100 };
    let (folder, mut programs, mut cuts) = (Folder::default(), Vec::new(), Vec::new());
    for segment in engine::outline(&model, &inputs::values(&inputs)) {
        let segment = match segment {
            Err(error) if !cuts.is_empty() => {
                say!(text, "the rest depends on values that only a run gives; guessing them led to: {error}");
                break;
            }
            segment => segment?,
        };
        if arguments.graph {
            say!(text, "graph\n{}", optimize(&segment.graph, &folder, target.is_hopper())?);
        }
        let program = sardonyx_cuda::lower(&segment.graph, target, &folder)?;
        if arguments.graph {
            say!(text, "holds while {:?}", segment.graph.sizes.guards());
        }
        say!(text, "launches: {}", program.launches.len());
        text.push_str(&sardonyx_cuda::describe(&program, arguments.source));
        for reason in unfused_attention(&segment.graph, &folder)? {
            say!(text, "attention is not fused in {reason}");
        }
        programs.push(program);
        if let End::Next(next) = segment.end {
            say!(text, "the host takes over: {}", next.reason);
            cuts.push(next.reason);
        }
    }
    match &cuts[..] {
        [] => say!(text, "The plan replays as one CUDA graph."),
        [first, ..] => say!(text, "The plan is no single CUDA graph, but one for each part. The first cut: {first}"),
    }
    if arguments.compile { compile(&programs, capability, text) } else { Ok(()) }
}

fn compile(programs: &[Program], capability: u32, text: &mut String) -> Result<()> {
    let sources = distinct_sources(programs, &[]);
    for batch in driver::batches(&sources, 1) {
        let compiled =
            driver::compile(&batch, HEADERS, capability).map_err(|error| Error::Device(error.to_string()))?;
        compiled.spills().for_each(|(name, bytes)| say!(text, "spills {bytes} bytes a thread: {name}"));
    }
    say!(text, "kernels compiled: {}", sources.len());
    Ok(())
}

fn describe(port: &Port) -> String {
    let sizes = |shape: &Vec<Size>| format!("[{}]", shape.iter().map(Size::to_string).collect::<Vec<_>>().join(", "));
    let (dtype, shape) = (port.dtype.map_or("?", |dtype| dtype.name()), port.shape.as_ref().map(sizes));
    let optional = if port.optional { "optional " } else { "" };
    let sequence = if port.sequence { "sequence of " } else { "" };
    let default = if port.default.is_some() { ", with a default" } else { "" };
    format!("{}: {optional}{sequence}{dtype}{}{default}", port.name.escape_debug(), shape.unwrap_or_default())
}
