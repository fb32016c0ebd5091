//! The CPU, as the reference and as a maker of inputs.

use std::sync::Arc;

use sardonyx_ir::{Builder, DType, Graph, Tensor};

/// The outputs for the sizes that the graph was built with.
pub fn on_cpu(graph: &Graph, inputs: &[Tensor]) -> Vec<Tensor> {
    sardonyx_cpu::Plan::new(graph).unwrap().run(&graph.sizes.hints(), inputs).unwrap()
}

pub fn cast(tensor: Tensor, dtype: DType) -> Tensor {
    let builder = Builder::new(Arc::default());
    on_cpu(&builder.graph(&[builder.constant(tensor).cast(dtype)]), &[]).remove(0)
}
