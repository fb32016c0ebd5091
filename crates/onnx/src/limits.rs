//! How large and how deep a model may be.

use prost::encoding::{WireType, decode_key, decode_varint};
use sardonyx_ir::{Result, ensure};

/// The most nodes in a model, with its functions inlined.
pub const MAX_NODES: usize = 1_000_000;

/// How deep subgraphs and function calls may nest.
pub const MAX_NESTING: usize = 30;

/// The most nodes, attributes, tensors, names and sizes that a file may list.
pub const MAX_FIELDS: usize = 10_000_000;

/// The most bytes that the sparse tensors of a model may take once they are dense.
pub const MAX_SPARSE_BYTES: usize = 1 << 31;

pub(crate) fn check_nodes(count: usize) -> Result<()> {
    ensure!(count <= MAX_NODES, Unsupported, "the model is past the limit of {MAX_NODES} nodes");
    Ok(())
}

pub(crate) fn check_nesting(depth: usize) -> Result<()> {
    ensure!(depth <= MAX_NESTING, Unsupported, "subgraphs and functions nest past the limit of {MAX_NESTING} levels");
    Ok(())
}

/// The messages that hold lists.
#[derive(Clone, Copy)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
    ValueInfo,
    Type,
    Container,
    TensorType,
    Shape,
}

impl Message {
    fn field(self, number: u32) -> Option<Self> {
        Some(match (self, number) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Model, 25) => Self::Function,
            (Self::Function, 7) | (Self::Graph, 1) => Self::Node,
            (Self::Function, 11) | (Self::Node, 5) => Self::Attribute,
            (Self::Graph, 15) | (Self::Attribute, 22) => Self::Sparse,
            (Self::Graph | Self::Attribute, 5) | (Self::Sparse, 1 | 2) => Self::Tensor,
            (Self::Graph, 11 | 12) => Self::ValueInfo,
            (Self::ValueInfo, 2) | (Self::Container, 1) => Self::Type,
            (Self::Type, 4 | 9) => Self::Container,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            _ => return None,
        })
    }
}

/// Applies the limits before decoding, in which two bytes of a file can become hundreds in memory. Damage is left for
/// the decoder to report.
pub(crate) fn check_encoding(bytes: &[u8]) -> Result<()> {
    let (mut nodes, mut fields) = (0, 0);
    let mut open = vec![(Message::Model, bytes, 0)];
    while let Some((message, mut rest, depth)) = open.pop() {
        let Some((number, contents)) = next_field(&mut rest) else { continue };
        open.push((message, rest, depth));
        let Some(contents) = contents else { continue };
        fields += 1;
        ensure!(fields <= MAX_FIELDS, Unsupported, "the file is past the limit of {MAX_FIELDS} fields");
        let Some(inner) = message.field(number) else { continue };
        let nests = matches!((message, inner), (Message::Attribute, Message::Graph) | (_, Message::Container));
        nodes += usize::from(matches!(inner, Message::Node));
        check_nodes(nodes).and(check_nesting(depth + usize::from(nests)))?;
        open.push((inner, contents, depth + usize::from(nests)));
    }
    Ok(())
}

/// Takes a field off `rest`: its number, and its contents if it has a length.
fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u32, Option<&'a [u8]>)> {
    let (number, wire_type) = (!rest.is_empty()).then(|| decode_key(rest).ok())??;
    let length = match wire_type {
        WireType::Varint => decode_varint(rest).map(|_| 0).ok()?,
        WireType::LengthDelimited => decode_varint(rest).ok()? as usize,
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        WireType::StartGroup | WireType::EndGroup => 0,
    };
    let contents = rest.split_off(..length)?;
    Some((number, (wire_type == WireType::LengthDelimited).then_some(contents)))
}
