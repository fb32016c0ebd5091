//! NumPy's `.npy` format.

use std::io::{self, BufWriter, Write};

use npyz::{Endianness, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};
use sardonyx_ir::{bail, ensure};

use crate::{DType, Error, Result, Tensor};

/// NumPy's letter for a type, unless only `ml_dtypes` has it.
fn letter(dtype: DType) -> Option<char> {
    match dtype.name() {
        "float16" | "float32" | "float64" => Some('f'),
        "bool" => Some('b'),
        _ if dtype.is_float() || dtype.is_coded() || dtype.bits() < 8 => None,
        _ => Some(if dtype.is_signed() { 'i' } else { 'u' }),
    }
}

/// NumPy saves the types of `ml_dtypes` as nameless bytes, which are read as the type that the model expects.
pub(super) fn read(mut bytes: Vec<u8>, expected: Option<DType>) -> Result<Tensor> {
    let mut data = &bytes[..];
    let header =
        NpyHeader::from_reader(&mut data).map_err(|error| Error::Input(format!("not a valid .npy file: {error}")))?;
    let header_length = bytes.len() - data.len();
    let npyz::DType::Plain(stored) = header.dtype() else { bail!(Input, "the array holds records, not numbers") };
    let width = stored.size_field() as usize;
    let fits = |dtype: &DType| dtype.bytes(1) == width;
    let dtype = if stored.type_char() == TypeChar::RawData {
        expected.filter(|dtype| letter(*dtype).is_none() && fits(dtype))
    } else {
        let stored_letter = stored.type_char().to_str().chars().next();
        DType::ALL.iter().copied().find(|dtype| letter(*dtype) == stored_letter && fits(dtype))
    };
    let Some(dtype) = dtype else {
        bail!(Input, "the array's type is '{stored}', which holds no numbers of the model")
    };

    let shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    bytes.drain(..header_length);
    let (needed, given) = (Tensor::checked_count(&shape)? * width, bytes.len());
    ensure!(
        given == needed,
        Input,
        "a {dtype} array of shape {shape:?} takes {needed} bytes, but the file has {given}"
    );
    if stored.endianness() == Endianness::Big {
        bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran {
        bytes = to_row_major(&bytes, &shape, width);
    }
    crate::unpacked::pack(dtype, &shape, bytes)
}

fn to_row_major(bytes: &[u8], shape: &[usize], width: usize) -> Vec<u8> {
    let mut reordered = Vec::with_capacity(bytes.len());
    for mut rest in 0..bytes.len() / width {
        let mut source = 0;
        for &size in shape.iter().rev() {
            source = source * size + rest % size;
            rest /= size;
        }
        reordered.extend_from_slice(&bytes[source * width..][..width]);
    }
    reordered
}

/// A type that NumPy lacks is widened without loss, to float32 or int8.
pub(super) fn write(file: &mut impl Write, tensor: &Tensor) -> io::Result<()> {
    let dtype = tensor.dtype();
    let Some(letter) = letter(dtype) else {
        let values = tensor.floats().into_iter();
        let wide = if dtype.is_integer() {
            Tensor::new(tensor.shape(), values.map(|x| x as i8).collect())
        } else {
            Tensor::new(tensor.shape(), values.map(|x| x as f32).collect())
        };
        return write(file, &wide.map_err(io::Error::other)?);
    };
    let stored = format!("<{letter}{}", dtype.bytes(1)).parse().map_err(io::Error::other)?;
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as u64).collect();
    let options = WriteOptions::new_header_only().dtype(npyz::DType::new_scalar(stored)).shape(&shape);
    let mut writer = options.writer(BufWriter::new(file)).write_header_only()?;
    writer.write_all(tensor.bytes())?;
    writer.flush()
}
