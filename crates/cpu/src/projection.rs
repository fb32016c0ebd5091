//! Products by weights that are quantized in blocks. A thread expands a few of their rows at a time, into its cache.

use sardonyx_ir::{DType, Result, bail};

use crate::buffer::Buffer;
use crate::gemm::{Matrix, multiply};
use crate::memory::zeros;
use crate::source::Source;
use crate::vectorized::with_vectors;

/// About how many weights are expanded at a time: for one row of input, and for more.
const PANEL: [usize; 2] = [1 << 13, 1 << 16];

/// Expands whole rows of weights, given a scale and a zero point for each block.
type Expand = fn(&[u8], [&[f32]; 2], &mut [f32]);

/// The input `[rows, depth]` times the transpose of `(values - zero) * scale`, in float32. A block is a power of two
/// from 16.
pub(crate) fn project([input, values, scales, zero_points]: [Source; 4], [rows, depth]: [usize; 2]) -> Result<Source> {
    let (columns, block) = (values.count / depth, values.count / scales.count);
    let (expand, run, per_byte): (Expand, usize, usize) = match (values.dtype, block) {
        (DType::U4, 16) => (expand::<8, 2>, 8, 2),
        (DType::U4, _) => (expand::<16, 2>, 16, 2),
        (DType::U8, _) => (expand::<16, 1>, 16, 1),
        (other, _) => bail!(Internal, "the CPU can't expand weights of {other}"),
    };
    // The input is transposed, with its terms in the order in which the weights come out.
    let (input, values, length) = (input.cast(DType::F32)?.to_tensor()?, values.to_tensor()?, run * per_byte);
    let strides = [length, 1, per_byte, depth].map(|stride| stride as isize);
    let mut input = Source::view(&input, 0, &[depth / length, per_byte, run, rows], &strides).to_buffer()?;
    let right = Matrix::dense(input.elements::<f32>(), [depth, rows]);

    let (scales, zero_points) = (scales.cast(DType::F32)?, zero_points.cast(DType::F32)?);
    let panel = PANEL[usize::from(rows > 1)].div_ceil(depth) * rows;
    let transposed = Buffer::filled(DType::F32, columns * rows, panel, depth.div_ceil(16), &|start, count, bytes| {
        let (first, count) = (start / rows * depth, count / rows * depth);
        let [scales, zero_points] = [&scales, &zero_points].map(|each| each.read(first / block, count / block));
        let mut weights = zeros::<f32>(count)?;
        let packed = &values.bytes()[first / per_byte..][..count / per_byte];
        expand(packed, [scales?.values(), zero_points?.values()], &mut weights);
        multiply(Matrix::dense(&weights, [count / depth, depth]), right, bytemuck::cast_slice_mut(bytes), 1)
    })?;
    Ok(Source::view(&transposed.finish()?, 0, &[rows, columns], &[1, rows as isize]))
}

/// A run of bytes with two weights each gives those in the low halves first, so that no vector is shuffled.
fn expand<const RUN: usize, const PER_BYTE: usize>(packed: &[u8], [scales, zeros]: [&[f32]; 2], weights: &mut [f32]) {
    let block_shift = (packed.len() / RUN / scales.len()).ilog2();
    let targets = weights.as_chunks_mut::<RUN>().0.as_chunks_mut::<PER_BYTE>().0;
    with_vectors(
        #[inline(always)]
        || {
            for (number, (&run, parts)) in packed.as_chunks::<RUN>().0.iter().zip(targets).enumerate() {
                let (scale, zero) = (scales[number >> block_shift], zeros[number >> block_shift]);
                parts[0] = dequantized(run, |byte| if PER_BYTE == 1 { byte } else { byte & 15 }, zero, scale);
                if let Some(high) = parts.get_mut(1) {
                    *high = dequantized(run, |byte| byte >> 4, zero, scale);
                }
            }
        },
    );
}

#[inline(always)]
fn dequantized<const RUN: usize>(run: [u8; RUN], code: impl Fn(u8) -> u8, zero: f32, scale: f32) -> [f32; RUN] {
    let mut weights = [0.0; RUN];
    for lane in 0..RUN {
        weights[lane] = (f32::from(code(run[lane])) - zero) * scale;
    }
    weights
}
