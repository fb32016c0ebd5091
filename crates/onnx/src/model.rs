//! A model that has been read and checked, ready to be traced.
#![warn(missing_docs)]

use std::path::Path;

use prost::bytes::Bytes;
use sardonyx_ir::Result;

use crate::code::Code;
use crate::file::{self, ExternalFiles};
use crate::port::Port;
use crate::proto::{ModelProto, text};
use crate::tensors::Decoder;

/// An ONNX model. It may hold operators that Sardonyx lacks: [`Self::refusals`] lists them.
pub struct Model {
    /// The graph's inputs, those with a default included.
    pub inputs: Vec<Port>,
    /// The graph's outputs.
    pub outputs: Vec<Port>,
    /// What the model says about itself.
    pub metadata: Metadata,
    /// The operators and types that are known to be missing without tracing.
    pub(crate) unsupported: Vec<String>,
    pub(crate) code: Code,
}

/// What a model says about itself.
#[derive(Debug, Clone, Default)]
pub struct Metadata {
    /// The tool that wrote the file.
    pub producer: String,
    /// That tool's version.
    pub producer_version: String,
    /// The name of the main graph.
    pub graph_name: String,
    /// The main graph's `doc_string`.
    pub graph_description: String,
    /// The model's namespace, such as `com.example`.
    pub domain: String,
    /// The model's `doc_string`.
    pub description: String,
    /// The model's own version.
    pub version: i64,
    /// The version of ONNX's file format.
    pub ir_version: i64,
    /// Each imported domain with its version.
    pub opsets: Vec<(String, i64)>,
    /// The keys and values of `metadata_props`.
    pub properties: Vec<(String, String)>,
}

impl Model {
    /// Whether any of the model's random operators has a seed.
    pub fn is_seeded(&self) -> bool {
        let has_seed = |call: &crate::code::Call| call.attributes.iter().any(|attribute| attribute.0 == "seed");
        self.code.instructions.iter().any(|one| matches!(&one.step, crate::code::Step::Call(call) if has_seed(call)))
    }

    /// Reads a model and its external data. Files of 16 MiB or more are mapped into memory, and must not be changed
    /// while the model or anything made from it lives.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::load(file::read(path)?, ExternalFiles::beside(path)).map_err(|error| error.at(path.display()))
    }

    /// Reads a serialized model, whose external data, if it has any, is in `folder`.
    pub fn from_bytes(bytes: Vec<u8>, folder: Option<&Path>) -> Result<Self> {
        Self::load(bytes.into(), folder.map(ExternalFiles::inside).unwrap_or_default())
    }

    /// Takes a model that was put together in memory, and has no external data.
    pub fn from_proto(proto: &ModelProto) -> Result<Self> {
        Self::new(proto, ExternalFiles::default())
    }

    fn load(bytes: Bytes, files: ExternalFiles) -> Result<Self> {
        Self::new(&file::decode(bytes)?, files)
    }

    fn new(proto: &ModelProto, files: ExternalFiles) -> Result<Self> {
        crate::flatten::flatten(proto, Decoder::new(files), Metadata::new(proto))
    }
}

impl Metadata {
    fn new(proto: &ModelProto) -> Self {
        let graph = proto.graph.as_ref();
        Self {
            producer: text(&proto.producer_name),
            producer_version: text(&proto.producer_version),
            graph_name: graph.map(|graph| text(&graph.name)).unwrap_or_default(),
            graph_description: graph.map(|graph| text(&graph.doc_string)).unwrap_or_default(),
            domain: text(&proto.domain),
            description: text(&proto.doc_string),
            version: proto.model_version,
            ir_version: proto.ir_version,
            opsets: proto.opset_import.iter().map(|opset| (opset.domain.clone(), opset.version)).collect(),
            properties: proto.metadata_props.iter().map(|entry| (text(&entry.key), text(&entry.value))).collect(),
        }
    }
}
