//! Takes any bytes as a model file, as far as the source of its kernels. Only a refusal with a cause may stop it.
#![no_main]

mod mutate;

use fastrand::Rng;
use prost::Message;
use sardonyx_compiler::Folder;
use sardonyx_cuda::program::Target;
use sardonyx_ir::{DType, Error, Formulas, Graph, Result, Tensor};
use sardonyx_onnx::proto::ModelProto;
use sardonyx_onnx::{Item, Model};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error @ Error::Internal(_)) = compile(bytes) {
        panic!("{error}");
    }
    assert_eq!(Formulas::stored(), 0, "formulas have outlived their graphs");
});

libfuzzer_sys::fuzz_mutator!(|bytes: &mut [u8], size: usize, room: usize, seed: u32| {
    let mut rng = Rng::with_seed(seed.into());
    let changed = ModelProto::decode(&bytes[..size]).ok().filter(|_| rng.u8(..3) > 0).and_then(|mut model| {
        mutate::change(&mut rng, &mut model)?;
        encode(&model, &mut bytes[..room])
    });
    changed.unwrap_or_else(|| libfuzzer_sys::fuzzer_mutate(bytes, size, room))
});

libfuzzer_sys::fuzz_crossover!(|first: &[u8], second: &[u8], bytes: &mut [u8], seed: u32| {
    let chained = ModelProto::decode(first).ok().and_then(|mut model| {
        mutate::chain(&mut Rng::with_seed(seed.into()), &mut model, ModelProto::decode(second).ok()?)?;
        encode(&model, bytes)
    });
    chained.unwrap_or(0)
});

/// The size of the encoding, if it fits.
fn encode(model: &ModelProto, mut room: &mut [u8]) -> Option<usize> {
    model.encode(&mut room).ok().map(|()| model.encoded_len())
}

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
