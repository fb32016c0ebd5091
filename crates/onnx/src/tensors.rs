//! Turns the tensors and attributes of a file into values: raw, typed, external or sparse.

use std::cell::Cell;

use prost::Message;
use prost::bytes::Bytes;
use sardonyx_ir::{DType, Error, Result, Tensor, bail, ensure};

use crate::attribute::{Attribute, element_type};
use crate::file::ExternalFiles;
use crate::limits::MAX_SPARSE_BYTES;
use crate::proto::{AttributeProto, SparseTensorProto, TensorProto, text};

/// The name and value of a serialized `TensorProto`, as the `.pb` files of ONNX's tests hold.
pub fn read_tensor(bytes: Vec<u8>) -> Result<(String, Tensor)> {
    let proto = TensorProto::decode(Bytes::from(bytes));
    let proto = proto.map_err(|error| Error::Input(format!("this is not an ONNX tensor: {error}")))?;
    let tensor = Decoder::default().dense(&proto)?;
    Ok((proto.name, tensor))
}

/// Decodes the values of one model.
#[derive(Default)]
pub(crate) struct Decoder {
    files: ExternalFiles,
    sparse_bytes: Cell<usize>,
}

impl Decoder {
    pub fn new(files: ExternalFiles) -> Self {
        Self { files, ..Self::default() }
    }

    pub fn attribute(&self, proto: &AttributeProto) -> Result<Attribute> {
        // The numbers are those of `AttributeProto.AttributeType`.
        Ok(match (proto.r#type, &proto.t, &proto.sparse_tensor) {
            (1, ..) => Attribute::Float(proto.f),
            (2, ..) => Attribute::Int(proto.i),
            (3, ..) => Attribute::Text(text(&proto.s)),
            (4, Some(tensor), _) => Attribute::Tensor(self.dense(tensor)?),
            (6, ..) => Attribute::Floats(proto.floats.clone()),
            (7, ..) => Attribute::Ints(proto.ints.clone()),
            (8, ..) => Attribute::Texts(proto.strings.iter().map(|bytes| text(bytes)).collect()),
            (11, _, Some(tensor)) => Attribute::Tensor(self.sparse(tensor)?),
            _ => Attribute::Other,
        })
    }

    pub fn dense(&self, proto: &TensorProto) -> Result<Tensor> {
        let (dtype, shape) = (element_type(proto.data_type.into())?, shape(&proto.dims)?);
        let raw = if proto.data_location == 1 { self.external(proto, dtype, &shape)? } else { proto.raw_data.clone() };
        let tensor = match dtype {
            // Kernels count on a bool being 0 or 1.
            DType::Bool if !raw.is_empty() => Tensor::new(&shape, raw.iter().map(|&byte| byte != 0).collect()),
            _ if !raw.is_empty() => Tensor::from_storage(dtype, &shape, raw),
            DType::F32 => Tensor::new(&shape, proto.float_data.clone()),
            DType::F64 => Tensor::new(&shape, proto.double_data.clone()),
            DType::I64 => Tensor::new(&shape, proto.int64_data.clone()),
            DType::U64 => Tensor::new(&shape, proto.uint64_data.clone()),
            DType::U32 => Tensor::new(&shape, proto.uint64_data.iter().map(|&value| value as u32).collect()),
            DType::I32 => Tensor::new(&shape, proto.int32_data.clone()),
            DType::Bool => Tensor::new(&shape, proto.int32_data.iter().map(|&value| value != 0).collect()),
            _ => {
                // Each entry holds the bits of one element, or one byte of packed elements.
                let width = dtype.bytes(1);
                let bytes = proto.int32_data.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width));
                Tensor::from_storage(dtype, &shape, bytes.collect::<Vec<u8>>())
            }
        };
        tensor.map_err(blame_model)
    }

    fn external(&self, proto: &TensorProto, dtype: DType, shape: &[usize]) -> Result<Bytes> {
        let entry =
            |key: &str| proto.external_data.iter().find(|entry| entry.key == key).map(|entry| text(&entry.value));
        let number = |key: &str, default: usize| match entry(key) {
            Some(value) => {
                value.parse().map_err(|_| Error::Model(format!("its external data has the {key} {value:?}")))
            }
            None => Ok(default),
        };
        let Some(location) = entry("location") else { bail!(Model, "its external data has no location") };
        let file = self.files.read(&location)?;
        let (offset, length) = (number("offset", 0)?, number("length", dtype.bytes(shape.iter().product()))?);
        ensure!(
            offset.checked_add(length).is_some_and(|end| end <= file.len()),
            Model,
            "the external data {location:?} is truncated: it has {} bytes, but {length} are wanted from offset {offset}",
            file.len()
        );
        Ok(file.slice(offset..offset + length))
    }

    pub fn sparse(&self, proto: &SparseTensorProto) -> Result<Tensor> {
        let (values, indices, shape) = (self.dense(&proto.values)?, self.dense(&proto.indices)?, shape(&proto.dims)?);
        let (dtype, count) = (values.dtype(), shape.iter().product::<usize>());
        ensure!(dtype.bits() >= 8, Unsupported, "sparse {dtype} tensors are not supported");
        self.sparse_bytes.set(self.sparse_bytes.get().saturating_add(dtype.bytes(count)));
        ensure!(self.sparse_bytes.get() <= MAX_SPARSE_BYTES, Unsupported, "sparse tensors are past the limit of 2 GiB");

        let extents = if indices.shape().len() == 2 { shape.clone() } else { vec![count] };
        let coordinates = indices.integers().unwrap_or_default();
        let one_each = !extents.is_empty() && coordinates.len() == values.count() * extents.len();
        ensure!(one_each, Model, "its indices are {indices:?}, which doesn't suit {} values", values.count());
        let (width, mut dense) = (dtype.bytes(1), vec![0u8; dtype.bytes(count)]);
        for (value, index) in values.bytes().chunks(width).zip(coordinates.chunks(extents.len())) {
            let mut position = 0;
            for (&coordinate, &extent) in index.iter().zip(&extents) {
                ensure!((0..extent as i64).contains(&coordinate), Model, "the index {index:?} is outside {shape:?}");
                position = position * extent + coordinate as usize;
            }
            dense[position * width..][..width].copy_from_slice(value);
        }
        Tensor::from_storage(dtype, &shape, dense)
    }
}

fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    let shape: Vec<usize> = dims.iter().filter_map(|&size| size.try_into().ok()).collect();
    ensure!(shape.len() == dims.len(), Model, "its shape has a negative size");
    Tensor::checked_count(&shape).map_err(blame_model)?;
    Ok(shape)
}

fn blame_model(error: Error) -> Error {
    Error::Model(error.to_string())
}
