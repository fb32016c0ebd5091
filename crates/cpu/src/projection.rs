//! Products by weights that are quantized in blocks. A thread expands a few of their rows at a time, into its cache.

use sardonyx_ir::{DType, Result, bail};

use crate::buffer::Buffer;
use crate::gemm::{Matrix, multiply};
use crate::memory::zeros;
use crate::source::Source;
use crate::vectorized::with_vectors;

/// About how many weights are expanded at a time.
const PANEL: usize = 1 << 16;

/// Whole rows of packed weights, with a scale and a zero point for each block.
#[derive(Clone, Copy)]
struct Panel<'a> {
    packed: &'a [u8],
    scales: &'a [f32],
    zero_points: &'a [f32],
    /// From the number of a run to that of its block.
    block_shift: u32,
}

/// Writes the product of a panel with the transposed input.
type Multiply = fn(Panel, Matrix<f32>, &mut [f32]) -> Result<()>;

/// The input `[rows, depth]` times the transpose of `(values - zero) * scale`, in float32. A block is a power of two
/// from 16.
pub(crate) fn project([input, values, scales, zero_points]: [Source; 4], [rows, depth]: [usize; 2]) -> Result<Source> {
    let (columns, block) = (values.count / depth, values.count / scales.count);
    let (multiply, run, per_byte): (Multiply, usize, usize) = match (values.dtype, block) {
        (DType::U4, 16) => (product::<8, 2>, 8, 2),
        (DType::U4, _) => (product::<16, 2>, 16, 2),
        (DType::U8, _) => (product::<16, 1>, 16, 1),
        (other, _) => bail!(Internal, "the CPU can't expand weights of {other}"),
    };
    // The input is transposed, with its terms in the order in which the weights come out.
    let (input, values, length) = (input.cast(DType::F32)?.to_tensor()?, values.to_tensor()?, run * per_byte);
    let strides = [length, 1, per_byte, depth].map(|stride| stride as isize);
    let mut input = Source::view(&input, 0, &[depth / length, per_byte, run, rows], &strides).to_buffer()?;
    let right = Matrix::dense(input.elements::<f32>(), [depth, rows]);

    let (scales, zero_points) = (scales.cast(DType::F32)?, zero_points.cast(DType::F32)?);
    let panel = PANEL.div_ceil(depth) * rows;
    let transposed = Buffer::filled(DType::F32, columns * rows, panel, depth.div_ceil(16), &|start, count, bytes| {
        let (first, count) = (start / rows * depth, count / rows * depth);
        let (scales, zero_points) =
            (scales.read(first / block, count / block)?, zero_points.read(first / block, count / block)?);
        let (packed, block_shift) = (&values.bytes()[first / per_byte..][..count / per_byte], (block / length).ilog2());
        let panel = Panel { packed, scales: scales.values(), zero_points: zero_points.values(), block_shift };
        multiply(panel, right, bytemuck::cast_slice_mut(bytes))
    })?;
    Ok(Source::view(&transposed.finish()?, 0, &[rows, columns], &[1, rows as isize]))
}

/// The weights are taken `RUN` bytes at a time.
fn product<const RUN: usize, const PER_BYTE: usize>(
    panel: Panel,
    input: Matrix<f32>,
    result: &mut [f32],
) -> Result<()> {
    let [depth, rows] = input.shape;
    if rows == 1 {
        with_vectors(
            #[inline(always)]
            || panel.times_row::<RUN, PER_BYTE>(input.values, result),
        );
        return Ok(());
    }
    let mut weights = zeros::<f32>(panel.packed.len() * PER_BYTE)?;
    with_vectors(
        #[inline(always)]
        || {
            for (number, run) in weights.as_chunks_mut().0.as_chunks_mut().0.iter_mut().enumerate() {
                *run = panel.run::<RUN, PER_BYTE>(number);
            }
        },
    );
    multiply(Matrix::dense(&weights, [result.len() / rows, depth]), input, result, 1)
}

impl Panel<'_> {
    /// A weight that is used once is not worth storing.
    #[inline(always)]
    fn times_row<const RUN: usize, const PER_BYTE: usize>(self, input: &[f32], results: &mut [f32]) {
        let input = input.as_chunks::<RUN>().0.as_chunks::<PER_BYTE>().0;
        for (row, result) in results.iter_mut().enumerate() {
            let mut sums = [[0.0; RUN]; PER_BYTE];
            for (number, terms) in (row * input.len()..).zip(input) {
                let weights = self.run::<RUN, PER_BYTE>(number);
                for part in 0..PER_BYTE {
                    for lane in 0..RUN {
                        sums[part][lane] += weights[part][lane] * terms[part][lane];
                    }
                }
            }
            *result = sums.as_flattened().iter().sum();
        }
    }

    /// The weights of one run. Where a byte has two, those in the low halves come first, so that no vector is shuffled.
    #[inline(always)]
    fn run<const RUN: usize, const PER_BYTE: usize>(self, number: usize) -> [[f32; RUN]; PER_BYTE] {
        let (bytes, block) = (self.packed.as_chunks::<RUN>().0[number], number >> self.block_shift);
        let (scale, zero, mut parts) = (self.scales[block], self.zero_points[block], [[0.0; RUN]; PER_BYTE]);
        for (part, weights) in parts.iter_mut().enumerate() {
            for lane in 0..RUN {
                let code = if PER_BYTE == 1 { bytes[lane] } else { bytes[lane] >> (4 * part) & 15 };
                weights[lane] = (f32::from(code) - zero) * scale;
            }
        }
        parts
    }
}
