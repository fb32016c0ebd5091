//! Turns nodes of ONNX Runtime's graphs into models of ours.

use std::collections::BTreeMap;
use std::ptr::{null, null_mut};

use ort_sys::OrtOpAttrType::*;
use ort_sys::*;
use sardonyx::{DType, Error, Result};
use sardonyx_onnx::Model;
use sardonyx_onnx::proto::*;

use crate::api::{self, Owned, call, extent, get, list, ort, slice, text};

/// A value of a graph, or a null for an optional one that is left out.
pub type Value = *const OrtValueInfo;

/// Whether a model has its own copy of the weights. One that has not must be dropped before the callback returns.
#[derive(Clone, Copy, PartialEq)]
pub enum Weights {
    Borrowed,
    Copied,
}

/// The model that computes `outputs` from `inputs` and from constants with `nodes`, which belong to `graph`.
pub unsafe fn model(
    graph: *const OrtGraph,
    nodes: &[*const OrtNode],
    inputs: &[Value],
    outputs: &[Value],
    weights: Weights,
) -> Result<Model> {
    let mut constants = BTreeMap::new();
    for &node in nodes {
        for value in reads(node)? {
            if is_constant(value)? {
                constants.insert(name(value)?, value);
            }
        }
    }
    let constants: Vec<_> = constants.into_values().collect();
    inputs.iter().chain(outputs).try_for_each(|&value| tensor_type(value).map(drop))?;
    let body = graph_proto(nodes, inputs, outputs, &constants, weights)?;
    let count = get!(ort.Graph_GetNumOperatorSets(graph))?;
    let (mut domains, mut versions) = (vec![null(); count], vec![0; count]);
    call!(ort.Graph_GetOperatorSets(graph, domains.as_mut_ptr(), versions.as_mut_ptr(), count))?;
    let opsets =
        domains.into_iter().zip(versions).map(|(domain, version)| OperatorSetIdProto { domain: text(domain), version });
    let ir_version = get!(ort.Graph_GetOnnxIRVersion(graph))?;
    Model::from_proto(&ModelProto {
        ir_version,
        graph: Some(body),
        opset_import: opsets.collect(),
        ..Default::default()
    })
}

/// The values that a node or its subgraphs read.
pub unsafe fn reads(node: *const OrtNode) -> Result<Vec<Value>> {
    let mut values = list!(node, Node_GetNumInputs, Node_GetInputs)?;
    values.extend(list!(node, Node_GetNumImplicitInputs, Node_GetImplicitInputs)?);
    values.retain(|value| !value.is_null());
    Ok(values)
}

pub unsafe fn writes(node: *const OrtNode) -> Result<Vec<Value>> {
    Ok(list!(node, Node_GetNumOutputs, Node_GetOutputs)?.into_iter().filter(|value| !value.is_null()).collect())
}

pub unsafe fn is_constant(value: Value) -> Result<bool> {
    get!(ort.ValueInfo_IsConstantInitializer(value))
}

unsafe fn name(value: Value) -> Result<String> {
    if value.is_null() { Ok(String::new()) } else { Ok(text(get!(ort.GetValueInfoName(value))?)) }
}

pub unsafe fn names(values: &[Value]) -> Result<Vec<String>> {
    values.iter().map(|&value| name(value)).collect()
}

/// Fails for a value that can't pass between ONNX Runtime and us: anything but a tensor of one of our types.
unsafe fn tensor_type(value: Value) -> Result<TensorType> {
    let described = get!(ort.GetValueInfoTypeInfo(value))?;
    let is_tensor = !described.is_null()
        && get!(ort.GetOnnxTypeFromTypeInfo(described) as i32)? == ONNXType::ONNX_TYPE_TENSOR as i32;
    let info = if is_tensor { get!(ort.CastTypeInfoToTensorInfo(described))? } else { null() };
    let elem_type = if is_tensor { api::element_type(info)? } else { 0 };
    if DType::from_onnx_code(elem_type).is_none() {
        return Err(Error::Unsupported(format!("{:?} is no tensor of a type that Sardonyx has", name(value)?)));
    }
    let sizes = list!(info, GetDimensionsCount, GetDimensions)?.into_iter();
    let dimensions = sizes.zip(list!(info, GetDimensionsCount, GetSymbolicDimensions)?);
    let dim =
        dimensions.map(|(size, name)| Dimension { dim_value: (size >= 0).then_some(size), dim_param: text(name) });
    let shape = (ort().TensorTypeAndShape_HasShape)(info).then(|| TensorShapeProto { dim: dim.collect() });
    Ok(TensorType { elem_type, shape })
}

unsafe fn graph_proto(
    nodes: &[*const OrtNode],
    inputs: &[Value],
    outputs: &[Value],
    initializers: &[Value],
    weights: Weights,
) -> Result<GraphProto> {
    // Inside a subgraph, sequences do without a declared type.
    let port = |&value: &Value| {
        Ok(ValueInfoProto {
            name: name(value)?,
            r#type: TypeProto { tensor_type: tensor_type(value).ok(), ..Default::default() },
        })
    };
    let initializer = |&value: &Value| {
        Ok(TensorProto {
            name: name(value)?,
            ..tensor_proto(get!(ort.ValueInfo_GetInitializerValue(value))?, weights)?
        })
    };
    Ok(GraphProto {
        node: nodes.iter().map(|&node| node_proto(node, weights)).collect::<Result<_>>()?,
        initializer: initializers.iter().map(initializer).collect::<Result<_>>()?,
        input: inputs.iter().map(port).collect::<Result<_>>()?,
        output: outputs.iter().map(port).collect::<Result<_>>()?,
        ..Default::default()
    })
}

unsafe fn node_proto(node: *const OrtNode, weights: Weights) -> Result<NodeProto> {
    let mut attribute = Vec::new();
    for given in list!(node, Node_GetNumAttributes, Node_GetAttributes)? {
        attribute.extend(attribute_proto(given)?);
    }
    let count = get!(ort.Node_GetNumSubgraphs(node))?;
    let (mut subgraphs, mut labels) = (vec![null(); count], vec![null(); count]);
    if count > 0 {
        call!(ort.Node_GetSubgraphs(node, subgraphs.as_mut_ptr(), count, labels.as_mut_ptr()))?;
    }
    for (graph, label) in subgraphs.into_iter().zip(labels) {
        let body = graph_proto(
            &list!(graph, Graph_GetNumNodes, Graph_GetNodes)?,
            &list!(graph, Graph_GetNumInputs, Graph_GetInputs)?,
            &list!(graph, Graph_GetNumOutputs, Graph_GetOutputs)?,
            &list!(graph, Graph_GetNumInitializers, Graph_GetInitializers)?,
            weights,
        )?;
        attribute.push(AttributeProto { name: text(label), r#type: 5, g: Some(Box::new(body)), ..Default::default() });
    }
    Ok(NodeProto {
        input: names(&list!(node, Node_GetNumInputs, Node_GetInputs)?)?,
        output: names(&list!(node, Node_GetNumOutputs, Node_GetOutputs)?)?,
        name: text(get!(ort.Node_GetName(node))?),
        op_type: text(get!(ort.Node_GetOperatorType(node))?),
        domain: text(get!(ort.Node_GetDomain(node))?),
        attribute,
        ..Default::default()
    })
}

/// Any attribute but a graph. The types' numbers are those of `AttributeProto.AttributeType`.
unsafe fn attribute_proto(given: *const OrtOpAttr) -> Result<Option<AttributeProto>> {
    let code = get!(ort.OpAttr_GetType(given) as i32)?;
    let is = |kind: OrtOpAttrType| code == kind as i32;
    let mut proto = AttributeProto { name: text(get!(ort.OpAttr_GetName(given))?), ..Default::default() };
    if is(ORT_OP_ATTR_GRAPH) {
        return Ok(None);
    } else if is(ORT_OP_ATTR_FLOAT) {
        (proto.r#type, proto.f) = (1, read(given, ORT_OP_ATTR_FLOAT)?[0]);
    } else if is(ORT_OP_ATTR_INT) {
        (proto.r#type, proto.i) = (2, read(given, ORT_OP_ATTR_INT)?[0]);
    } else if is(ORT_OP_ATTR_STRING) {
        (proto.r#type, proto.s) = (3, read::<u8>(given, ORT_OP_ATTR_STRING)?.into());
    } else if is(ORT_OP_ATTR_TENSOR) {
        let value = Owned(get!(ort.OpAttr_GetTensorAttributeAsOrtValue(given))?, |value| (ort().ReleaseValue)(value));
        (proto.r#type, proto.t) = (4, Some(Box::new(tensor_proto(value.0, Weights::Copied)?)));
    } else if is(ORT_OP_ATTR_FLOATS) {
        (proto.r#type, proto.floats) = (6, read(given, ORT_OP_ATTR_FLOATS)?);
    } else if is(ORT_OP_ATTR_INTS) {
        (proto.r#type, proto.ints) = (7, read(given, ORT_OP_ATTR_INTS)?);
    } else if is(ORT_OP_ATTR_STRINGS) {
        let bytes = read::<u8>(given, ORT_OP_ATTR_STRINGS)?;
        let strings = bytes.split_inclusive(|&byte| byte == 0).map(|ended| ended[..ended.len() - 1].to_vec().into());
        (proto.r#type, proto.strings) = (8, strings.collect());
    } else {
        return Err(Error::Unsupported(format!("the attribute {:?} has a type that is not supported", proto.name)));
    }
    Ok(Some(proto))
}

unsafe fn read<T: Clone + Default>(given: *const OrtOpAttr, kind: OrtOpAttrType) -> Result<Vec<T>> {
    // Without room the call fails, and tells how much it needs.
    let mut bytes = 0;
    let _ = call!(ort.ReadOpAttr(given, kind, null_mut(), 0, &mut bytes));
    let mut items = vec![T::default(); bytes / size_of::<T>()];
    call!(ort.ReadOpAttr(given, kind, items.as_mut_ptr().cast(), bytes, &mut bytes))?;
    Ok(items)
}

unsafe fn tensor_proto(value: *const OrtValue, weights: Weights) -> Result<TensorProto> {
    let (data_type, dims) = api::layout(value)?;
    let mut proto = TensorProto { data_type, dims, ..Default::default() };
    // The loader refuses other types, which may have no plain bytes.
    if DType::from_onnx_code(data_type).is_some() {
        let (start, length) = extent(value)?;
        let bytes: &'static [u8] = slice(start, length);
        proto.raw_data = if weights == Weights::Copied { bytes.to_vec().into() } else { bytes.into() };
    }
    Ok(proto)
}
