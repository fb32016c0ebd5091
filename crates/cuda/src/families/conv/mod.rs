//! Convolutions: as products whose rows are windows, or term by term where a group has few channels.

mod direct;
pub(super) mod moments;
mod windows;

use sardonyx_compiler::{Group, Opaque, Strided, is_direct};
use sardonyx_ir::{Conv, Dim, Graph, Value, index};
pub(super) use windows::Windows;

use super::product;
use crate::codegen::Writer;
use crate::lower::Lowering;

/// A convolution's operands, where its kernel reads them.
struct Operands {
    is_direct: bool,
    windows: Windows,
    weights: Strided,
}

impl Operands {
    fn of(graph: &Graph, value: Value, conv: &Conv) -> Self {
        let (node, weights) = (&graph[value], graph[value].inputs[1]);
        let shape = &graph[weights].shape;
        let is_direct = is_direct(conv, graph[weights].dtype, shape);
        let mut view = Strided::of(graph, weights);
        let usable = lies_as(&view, shape, &index::strides(shape)) || is_direct && has_filters_last(&view, shape);
        if !usable {
            view = Strided::dense(graph, weights);
        }
        let reads_singly = is_direct && conv.groups == Dim::ONE;
        Self { is_direct, windows: Windows::of(graph, node, conv, reads_singly), weights: view }
    }
}

fn lies_as(view: &Strided, shape: &[Dim], strides: &[Dim]) -> bool {
    let agrees = |axis: usize| shape[axis] == Dim::ONE || view.strides[axis] == strides[axis];
    view.offset == Dim::ZERO && (0..shape.len()).all(agrees)
}

fn has_filters_last(view: &Strided, shape: &[Dim]) -> bool {
    let mut strides = index::strides(&[&shape[1..], &shape[..1]].concat());
    strides.rotate_right(1);
    lies_as(view, shape, &strides)
}

pub(super) fn opaque(graph: &Graph, value: Value, conv: &Conv) -> Opaque {
    let Operands { windows, weights, .. } = Operands::of(graph, value, conv);
    Opaque { reads: vec![windows.view.base, weights.base], takes_epilogue: true, ..Opaque::default() }
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, conv: &Conv) {
    let Operands { is_direct, windows, weights } = Operands::of(lowering.graph, anchor, conv);
    if is_direct {
        direct::launch(Writer::new(lowering, group), anchor, &windows, &weights);
    } else {
        product::lower_windows(lowering, group, anchor, windows, weights);
    }
}
