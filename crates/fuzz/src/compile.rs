//! Takes any bytes as a model file, as far as the source of its kernels. Only a refusal with a cause may stop it.
#![no_main]

use sardonyx_compiler::Folder;
use sardonyx_cuda::program::Target;
use sardonyx_ir::{DType, Error, Graph, Result, Tensor};
use sardonyx_onnx::{Item, Model};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error @ Error::Internal(_)) = compile(bytes) {
        panic!("{error}");
    }
});

fn evaluate(graph: &Graph) -> Result<Tensor> {
    Ok(sardonyx_cpu::Plan::new(graph)?.run(&graph.sizes.hints(), &[])?.remove(0))
}

fn compile(bytes: &[u8]) -> Result<()> {
    let model = Model::from_bytes(bytes.to_vec(), None)?;
    if let Some(refusal) = model.refusals(&evaluate).pop() {
        return Err(refusal);
    }
    let shapes: Vec<_> = model.inputs.iter().map(|port| port.guess_shape(5).unwrap_or_default()).collect();
    let layouts = model.inputs.iter().zip(&shapes).map(|(port, shape)| (port.dtype.unwrap_or(DType::F32), &shape[..]));
    let folder = Folder::default();
    for segment in model.outline(&layouts.map(Item::Tensor).collect::<Vec<_>>(), &evaluate) {
        sardonyx_cuda::lower(&segment?.graph, Target::H100, &folder)?;
    }
    Ok(())
}
