//! `sardonyx doctor`: what Sardonyx finds of the GPU and its libraries, and whether a kernel runs.

use sardonyx_cuda::driver::{self, Context, KernelCache, Library};
use sardonyx_ir::ensure;

use super::say;
use crate::{Device, Gpu, Options, Result, Session, Tensor};

/// The ONNX file of `y = Neg(x)`, for a float32 `x` of any shape.
const NEGATION: [&[u8]; 5] = [
    b"\x08\x08\x42\x02\x10\x11",                  // IR version 8, opset 17
    b"\x3a\x23",                                  // a graph, with:
    b"\x0a\x0b\x0a\x01x\x12\x01y\x22\x03Neg",     // the node
    b"\x5a\x09\x0a\x01x\x12\x04\x0a\x02\x08\x01", // the input
    b"\x62\x09\x0a\x01y\x12\x04\x0a\x02\x08\x01", // the output
];

pub(super) fn main(text: &mut String) -> Result<()> {
    let mut report = |subject: &str, finding: driver::Result<String>| {
        say!(text, "{subject:<13} {}", finding.clone().unwrap_or_else(|error| format!("MISSING: {error}")));
        finding.is_ok()
    };
    report("Sardonyx", Ok(env!("CARGO_PKG_VERSION").to_owned()));
    let mut whole =
        report("driver", driver::driver_version().map(|(major, minor)| format!("for CUDA {major}.{minor}")));
    if whole {
        // With no GPU to show, opening the first one gives the reason.
        for ordinal in 0..Gpu::count().max(1) {
            whole &= report(&format!("GPU {ordinal}"), Context::open(ordinal).map(describe)) || ordinal > 0;
        }
    }
    for (name, library) in [("NVRTC", Library::Nvrtc), ("cuBLASLt", Library::CublasLt)] {
        whole &= report(name, library.path().map(|path| path.display().to_string()));
    }
    let cache = KernelCache::from_environment().folder().map(|folder| folder.display().to_string());
    report("kernel cache", Ok(cache.unwrap_or("none; set SARDONYX_CACHE_DIR to keep compiled kernels".to_owned())));
    ensure!(whole, Device, "until the missing pieces are there, models can only be relied on to run on the CPU");

    let session = Session::from_bytes(NEGATION.concat(), &Options { device: Device::Cuda(0), ..Options::default() })?;
    let values: Vec<_> = (0..1000u16).map(f32::from).collect();
    let outputs = session.run([("x", Tensor::new(&[values.len()], values.clone())?)])?;
    let right = outputs[0].values::<f32>()?.iter().map(|y| -y).eq(values);
    ensure!(right, Device, "a kernel ran on GPU 0, but gave a wrong answer");
    say!(text, "A kernel ran on GPU 0 and gave the right answer.");
    Ok(())
}

fn describe(context: &Context) -> String {
    let driver::Properties { name, capability, memory_bytes, .. } = &context.properties;
    format!("{name}, compute capability {}.{}, {:.0} GB", capability / 10, capability % 10, *memory_bytes as f64 / 1e9)
}
