//! Tensors from and to layouts that give every element whole bytes, as NumPy does for the types narrower than one.

use half::{bf16, f16};

use crate::{DType, Error, Result, Tensor};

/// A tensor of elements that take whole bytes each. A narrower element is the low bits of its byte.
pub fn pack(dtype: DType, shape: &[usize], bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Tensor> {
    let bits = dtype.bits();
    // NumPy takes any byte but 0 as true, while kernels count on 1.
    if dtype == DType::Bool && bytes.as_ref().iter().fold(0, |all, byte| all | byte) > 1 {
        return Tensor::new(shape, bytes.as_ref().iter().map(|&byte| byte != 0).collect());
    }
    if bits >= 8 {
        return Tensor::from_storage(dtype, shape, bytes);
    }
    let merge = |group: &[u8]| group.iter().rev().fold(0, |byte, element| byte << bits | element & ((1 << bits) - 1));
    Tensor::from_storage(dtype, shape, bytes.as_ref().chunks(8 / bits).map(merge).collect::<Vec<u8>>())
}

/// The elements of a tensor whose type is narrower than a byte, each in the low bits of its own.
pub fn unpack(tensor: &Tensor) -> Vec<u8> {
    let (bits, bytes) = (tensor.dtype().bits().min(8), tensor.bytes());
    (0..tensor.count()).map(|index| bytes[index * bits / 8] >> (index * bits % 8) & (u8::MAX >> (8 - bits))).collect()
}

/// A float tensor of the nearest values.
pub fn from_floats(dtype: DType, shape: &[usize], values: &[f64]) -> Result<Tensor> {
    let values = values.iter().copied();
    match dtype {
        DType::F16 => Tensor::new(shape, values.map(f16::from_f64).collect()),
        DType::BF16 => Tensor::new(shape, values.map(bf16::from_f64).collect()),
        DType::F32 => Tensor::new(shape, values.map(|x| x as f32).collect()),
        DType::F64 => Tensor::new(shape, values.collect()),
        _ => Err(Error::Unsupported(format!("{dtype} values cannot be made from plain numbers"))),
    }
}
