//! Changes to a decoded model. Most changes to its bytes only break the encoding, and never reach the compiler.

use fastrand::Rng;
use sardonyx_onnx::proto::{Dimension, GraphProto, ModelProto, TensorProto, ValueInfoProto};

const INTEGERS: &[i64] =
    &[0, 1, 2, 3, 4, 7, 8, 16, 64, 65, 128, 1000, 4096, 1 << 20, 1 << 31, 1 << 41, -1, -2, -9, i64::MAX, i64::MIN];
const FLOATS: &[f32] = &[0.0, -1.0, 0.3, 2.0, 1e30, f32::INFINITY, f32::NAN];

/// The numbers of ONNX's element types, and some beyond.
const TYPES: std::ops::Range<i32> = 0..30;

fn pick<'a, T>(rng: &mut Rng, items: &'a mut [T]) -> Option<&'a mut T> {
    rng.choice(items)
}

/// Shortens or lengthens a list, or replaces one of its items.
fn change_list<T>(rng: &mut Rng, list: &mut Vec<T>, item: T) -> Option<()> {
    match rng.u8(..5) {
        0 => list.pop().map(drop)?,
        1 => list.push(item),
        _ => *pick(rng, list)? = item,
    }
    Some(())
}

/// Makes one change, unless the model lacks the kind of thing that was drawn.
pub fn change(rng: &mut Rng, model: &mut ModelProto) -> Option<()> {
    if rng.u8(..20) == 0 {
        pick(rng, &mut model.opset_import)?.version = rng.i64(6..30);
        return Some(());
    }
    change_graph(rng, model.graph.as_mut()?)
}

fn change_graph(rng: &mut Rng, graph: &mut GraphProto) -> Option<()> {
    let (integer, float) = (*rng.choice(INTEGERS)?, *rng.choice(FLOATS)?);
    match rng.u8(..10) {
        0..3 => {
            let node = pick(rng, &mut graph.node)?;
            let attribute = pick(rng, &mut node.attribute)?;
            (attribute.i, attribute.f) = (integer, float);
            match &mut attribute.g {
                Some(inner) => change_graph(rng, inner)?,
                None => change_list(rng, &mut attribute.ints, integer)?,
            }
        }
        3 => {
            let name = rng.choice(&graph.node).and_then(|node| rng.choice(&node.input)).cloned().unwrap_or_default();
            let node = pick(rng, &mut graph.node)?;
            change_list(rng, &mut node.input, name)?;
        }
        4 | 5 => {
            let shape = pick(rng, &mut graph.input)?.r#type.tensor_type.as_mut()?.shape.as_mut()?;
            change_list(rng, &mut shape.dim, Dimension { dim_value: Some(integer), ..Dimension::default() })?;
        }
        6 => {
            let new = (rng.u8(..4) > 0).then_some(integer);
            let old = sizes(&mut graph.input).nth(rng.usize(..6))?.dim_value;
            sizes(&mut graph.input).filter(|size| size.dim_value == old).for_each(|size| size.dim_value = new);
        }
        7 => {
            let (old, new) = (rng.choice(&graph.input)?.r#type.tensor_type.as_ref()?.elem_type, rng.i32(TYPES));
            let types = graph.input.iter_mut().filter_map(|port| port.r#type.tensor_type.as_mut());
            types.filter(|tensor| tensor.elem_type == old).for_each(|tensor| tensor.elem_type = new);
        }
        _ => {
            let tensor = pick(rng, &mut graph.initializer)?;
            change_element(rng, tensor, integer, float)?;
        }
    }
    Some(())
}

fn sizes(ports: &mut [ValueInfoProto]) -> impl Iterator<Item = &mut Dimension> {
    ports
        .iter_mut()
        .filter_map(|port| port.r#type.tensor_type.as_mut()?.shape.as_mut())
        .flat_map(|shape| &mut shape.dim)
}

fn change_element(rng: &mut Rng, tensor: &mut TensorProto, integer: i64, float: f32) -> Option<()> {
    let element = if tensor.data_type == 1 { &float.to_le_bytes()[..] } else { &integer.to_le_bytes() };
    let mut bytes = tensor.raw_data.to_vec();
    rng.choice(bytes.chunks_exact_mut(element.len()))?.copy_from_slice(element);
    tensor.raw_data = bytes.into();
    Some(())
}

/// Feeds the first output of `model` to the first input of `next`, so that their operators meet in one kernel.
pub fn chain(rng: &mut Rng, model: &mut ModelProto, next: ModelProto) -> Option<()> {
    let (graph, mut tail) = (model.graph.as_mut()?, next.graph?);
    let (from, to) = (graph.output.first()?.name.clone(), tail.input.first()?.name.clone());
    tail.input.remove(0);
    let suffix = rng.alphanumeric();
    let ports = tail.input.iter_mut().chain(&mut tail.output).map(|port| &mut port.name);
    let wires = tail.node.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output));
    let weights = tail.initializer.iter_mut().map(|tensor| &mut tensor.name);
    for name in ports.chain(wires).chain(weights).filter(|name| !name.is_empty()) {
        *name = if *name == to { from.clone() } else { format!("{name}{suffix}") };
    }
    graph.input.extend(tail.input);
    graph.initializer.extend(tail.initializer);
    graph.node.extend(tail.node);
    graph.output.splice(..1, tail.output);
    let is_new = |domain: &str| model.opset_import.iter().all(|opset| opset.domain != domain);
    let opsets: Vec<_> = next.opset_import.into_iter().filter(|opset| is_new(&opset.domain)).collect();
    model.opset_import.extend(opsets);
    Some(())
}
