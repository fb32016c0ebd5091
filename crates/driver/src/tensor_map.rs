//! Describes tensors to Hopper's copy engine.

use cudarc::driver::sys;

use crate::library::call;
use crate::{Context, Error, Result};

/// The tensor copy engine's description of a tensor.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct TensorMap(pub [u64; Self::WORDS]);

type Axes<T> = smallvec::SmallVec<[T; 5]>;

/// How the tensor copy engine cuts a tensor into tiles. Every list starts with the innermost axis, and a `T` stands
/// for a number.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tiling<T> {
    pub element_bytes: usize,
    /// Whether the elements are float32, to be rounded to TF32 as they are read.
    pub tf32: bool,
    pub sizes: Axes<T>,
    /// In bytes, of every axis but the innermost.
    pub strides: Axes<T>,
    pub tile: Axes<u32>,
    /// 0, 32, 64 or 128.
    pub swizzle_bytes: u32,
    /// To gather a convolution's windows, in tiles `[channels, windows]`: where they lie on each spatial axis.
    pub windows: Axes<Window<T>>,
}

/// The corners of the box in which windows start, and the distance between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window<T> {
    pub lower: T,
    pub upper: T,
    pub stride: u32,
}

impl TensorMap {
    pub const WORDS: usize = 16;

    /// Reads past the tensor's edges give zeros, and writes there are dropped.
    pub fn new<T: Copy>(context: &Context, address: u64, tiling: &Tiling<T>, value: impl Fn(T) -> i64) -> Result<Self> {
        use sys::{CUtensorMapDataType::*, CUtensorMapSwizzle::*};
        let invalid = || {
            let [sizes, strides] =
                [&tiling.sizes, &tiling.strides].map(|list| Vec::from_iter(list.iter().map(|&it| value(it))));
            let reason = format!("sizes {sizes:?} and strides {strides:?} can't be cut into tiles {:?}", tiling.tile);
            Error::Call { call: "cuTensorMapEncodeTiled", reason }
        };
        let element = match tiling.element_bytes {
            1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 if tiling.tf32 => CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
            4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
            8 => CU_TENSOR_MAP_DATA_TYPE_UINT64,
            _ => return Err(invalid()),
        };
        let swizzle = match tiling.swizzle_bytes {
            0 => CU_TENSOR_MAP_SWIZZLE_NONE,
            32 => CU_TENSOR_MAP_SWIZZLE_32B,
            64 => CU_TENSOR_MAP_SWIZZLE_64B,
            128 => CU_TENSOR_MAP_SWIZZLE_128B,
            _ => return Err(invalid()),
        };
        let rank = tiling.sizes.len();
        let gathers = !tiling.windows.is_empty();
        let is_whole = if gathers {
            tiling.tile.len() == 2 && tiling.windows.len() + 2 == rank
        } else {
            tiling.tile.len() == rank
        };
        if rank > 5 || tiling.strides.len() + 1 != rank || !is_whole {
            return Err(invalid());
        }
        let (mut map, mut steps, mut lower, mut upper) = (Self([0; Self::WORDS]), [1; 5], [0; 3], [0; 3]);
        for (axis, window) in tiling.windows.iter().enumerate() {
            (lower[axis], upper[axis], steps[axis + 1]) =
                (value(window.lower) as i32, value(window.upper) as i32, window.stride);
        }
        let [sizes, strides]: [[u64; 5]; 2] = [&tiling.sizes[..], &tiling.strides[..]]
            .map(|list| std::array::from_fn(|axis| list.get(axis).map_or(0, |&it| value(it) as u64)));
        let (to, rank, sizes, strides) = ((&raw mut map).cast(), rank as u32, sizes.as_ptr(), strides.as_ptr());
        let (tile, steps, lower, upper) = (&tiling.tile, steps.as_ptr(), lower.as_ptr(), upper.as_ptr());
        let plain = sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
        let promotion = sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
        let zeros = sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
        // SAFETY: the lists are as long as the rank requires, and the address is only recorded.
        unsafe {
            if gathers {
                call!(
                    context.api,
                    cuTensorMapEncodeIm2col(
                        to, element, rank, address, sizes, strides, lower, upper, tile[0], tile[1], steps, plain,
                        swizzle, promotion, zeros
                    )
                )
            } else {
                call!(
                    context.api,
                    cuTensorMapEncodeTiled(
                        to,
                        element,
                        rank,
                        address,
                        sizes,
                        strides,
                        tile.as_ptr(),
                        steps,
                        plain,
                        swizzle,
                        promotion,
                        zeros
                    )
                )
            }
        }
        .map_err(|_| invalid())?;
        Ok(map)
    }
}
