//! Short runs of elements in the three types that arithmetic is done in, and their conversion from and to every type.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use sardonyx_ir::DType;

use crate::vectorized::{each, each_pair, map, to_i32};

/// Some elements of a tensor. Floats of 16 and 32 bits are `Single`. Bool and every integer type are `Integer`, by
/// value, except that a uint64 is held by its bits, as the floats of 8 and 4 bits are.
#[derive(Clone)]
pub(crate) enum Block {
    Single(Vec<f32>),
    Double(Vec<f64>),
    Integer(Vec<i64>),
}

/// Evaluates one generic expression on whichever vector a block holds.
macro_rules! with_values {
    ($block:expr, $values:ident => $body:expr) => {
        match $block {
            $crate::block::Block::Single($values) => $body,
            $crate::block::Block::Double($values) => $body,
            $crate::block::Block::Integer($values) => $body,
        }
    };
}
pub(crate) use with_values;

/// The type whose elements are laid out as a block of `dtype` holds them.
pub(crate) fn working_type(dtype: DType) -> DType {
    if dtype.is_float() || dtype == DType::U64 { dtype.widened() } else { DType::I64 }
}

fn read<const N: usize, T: Copy>(bytes: &[u8], convert: impl Fn([u8; N]) -> T) -> Vec<T> {
    map(bytes.as_chunks().0, convert)
}

fn write<const N: usize, T: Copy>(values: &[T], bytes: &mut [u8], convert: impl Fn(T) -> [u8; N]) {
    each_pair(bytes.as_chunks_mut().0, values, |_, value| convert(value));
}

impl Block {
    /// The elements in `bytes`. Those narrower than a byte are given one to a byte.
    pub fn decode(dtype: DType, bytes: &[u8]) -> Self {
        match dtype {
            DType::F32 => Self::Single(read(bytes, f32::from_le_bytes)),
            DType::F64 => Self::Double(read(bytes, f64::from_le_bytes)),
            DType::F16 => Self::Single(read(bytes, f16::from_le_bytes).to_f32_vec()),
            DType::BF16 => Self::Single(read(bytes, |x| f32::from_bits(u32::from(u16::from_le_bytes(x)) << 16))),
            DType::Bool => Self::Integer(map(bytes, |x| i64::from(x != 0))),
            _ => Self::Integer(match dtype.bits() {
                64 => read(bytes, i64::from_le_bytes),
                32 => read(bytes, |x| u32::from_le_bytes(x).into()),
                16 => read(bytes, |x| u16::from_le_bytes(x).into()),
                _ => map(bytes, i64::from),
            })
            .wrapped(dtype),
        }
    }

    /// Writes the elements as they lie in a tensor of `dtype`.
    pub fn encode(&self, dtype: DType, bytes: &mut [u8]) {
        match (self, dtype.bits()) {
            (Self::Single(values), 32) => write(values, bytes, f32::to_le_bytes),
            (Self::Single(values), _) if dtype == DType::F16 => write(&to_halves(values), bytes, f16::to_le_bytes),
            (Self::Single(values), _) => write(values, bytes, |x| bf16::from_f32(x).to_le_bytes()),
            (Self::Double(values), _) => write(values, bytes, f64::to_le_bytes),
            (Self::Integer(values), 64) => write(values, bytes, i64::to_le_bytes),
            (Self::Integer(values), 32) => write(values, bytes, |x| (x as u32).to_le_bytes()),
            (Self::Integer(values), 16) => write(values, bytes, |x| (x as u16).to_le_bytes()),
            (Self::Integer(values), 8) => write(values, bytes, |x| [x as u8]),
            (Self::Integer(values), bits) => {
                for (byte, group) in bytes.iter_mut().zip(values.chunks(8 / bits)) {
                    *byte = group.iter().rfold(0, |packed, &x| packed << bits | x as u8 & ((1 << bits) - 1));
                }
            }
        }
    }

    /// Integers wrapped around into the range of `dtype`.
    pub fn wrapped(mut self, dtype: DType) -> Self {
        if let Self::Integer(values) = &mut self {
            let bits = if dtype == DType::Bool { 1 } else { dtype.bits() };
            if bits < 64 {
                let (mask, sign) = ((1i64 << bits) - 1, i64::from(dtype.is_signed()) << (bits - 1));
                each(values, move |x| ((x & mask) ^ sign).wrapping_sub(sign));
            }
        }
        self
    }

    /// The values of a block that is known to hold `T`s.
    pub fn values<T: bytemuck::Pod>(&self) -> &[T] {
        with_values!(self, values => bytemuck::cast_slice(values))
    }

    /// The values of a block of integers or bools, or of the 0s and 1s that comparing floats gives.
    pub fn into_integers(self) -> Vec<i64> {
        match self {
            Self::Integer(values) => values,
            Self::Single(truths) => map(&truths, |x| i64::from(x != 0.0)),
            Self::Double(truths) => map(&truths, |x| i64::from(x != 0.0)),
        }
    }

    /// The nearest `f64` to each element of a block of `dtype`.
    pub fn into_doubles(self, dtype: DType) -> Vec<f64> {
        match self {
            Self::Single(values) => map(&values, f64::from),
            Self::Double(values) => values,
            Self::Integer(values) if dtype == DType::U64 => map(&values, |x| x as u64 as f64),
            Self::Integer(values) => map(&values, |x| x as f64),
        }
    }

    /// What [`sardonyx_ir::Op::Cast`] makes of the elements.
    pub fn cast(self, from: DType, to: DType) -> Self {
        match (self, to) {
            (Self::Integer(values), DType::Bool) => Self::Integer(map(&values, |x| i64::from(x != 0))),
            (block @ Self::Integer(_), _) if !to.is_float() => block.wrapped(to),
            (Self::Integer(values), DType::F32) if from == DType::U64 => {
                Self::Single(map(&values, |x| x as u64 as f32))
            }
            (Self::Integer(values), DType::F32) => Self::Single(map(&values, |x| x as f32)),
            (block @ Self::Integer(_), DType::F16 | DType::BF16) if from.bits() <= 16 => {
                block.cast(from, DType::F32).cast(DType::F32, to)
            }
            (block @ Self::Single(_), DType::F32) => block,
            (Self::Single(values), DType::F16) => Self::Single(to_halves(&values).to_f32_vec()),
            (Self::Single(values), DType::BF16) => Self::Single(map(&values, |x| bf16::from_f32(x).to_f32())),
            (block, _) => {
                let values = block.into_doubles(from);
                match to {
                    DType::F64 => Self::Double(values),
                    DType::F32 => Self::Single(map(&values, |x| x as f32)),
                    DType::F16 | DType::BF16 => Self::Single(map(&values, round_to_odd)).cast(DType::F32, to),
                    DType::Bool => Self::Integer(map(&values, |x| i64::from(x != 0.0))),
                    DType::I64 => Self::Integer(map(&values, |x| x as i64)),
                    DType::U64 => Self::Integer(map(&values, |x| x as u64 as i64)),
                    DType::U32 => Self::Integer(map(&values, |x| (x as u32).into())),
                    _ => Self::Integer(map(&values, |x| to_i32(x).into())).wrapped(to),
                }
            }
        }
    }
}

fn to_halves(values: &[f32]) -> Vec<f16> {
    let mut halves = vec![f16::ZERO; values.len()];
    halves.convert_from_f32_slice(values);
    halves
}

/// An `f32` that rounds to the same narrower float as `value`: its last bit records whether anything was cut off.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs())) | 1)
}
