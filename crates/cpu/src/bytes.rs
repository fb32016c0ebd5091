//! Products of unsigned by signed bytes, summed in int32.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use sardonyx_ir::{Conv, DType, Dim, Node, Result};

use crate::buffer::Buffer;
use crate::source::Source;

/// The weights `[columns, terms]` of a product of bytes have whole panels of columns and whole quads of terms. They are
/// read without a copy if they lie in the order `[panel, quad, column, term]`.
pub const PANEL: usize = 64;
/// See [`PANEL`].
pub const QUAD: usize = 4;

/// How many rows are multiplied by a panel at a time.
const ROWS: usize = 6;

type Quad = [u8; QUAD];
type Rows<'a> = [&'a [Quad]; ROWS];
type Panel = [[Quad; PANEL]];
type Tile = [[i32; PANEL]; ROWS];

/// Whether a convolution is such a product.
pub(crate) fn suits(conv: &Conv, [x, weights]: [&Node; 2]) -> bool {
    let is_whole = |axis: usize, part: usize| {
        weights.shape[axis].as_constant().is_some_and(|size| size > 0 && size % part as i64 == 0)
    };
    let is_product = conv.slides.is_empty() && conv.groups == Dim::ONE;
    is_product && (x.dtype, weights.dtype) == (DType::U8, DType::I8) && is_whole(0, PANEL) && is_whole(1, QUAD)
}

/// `x` of `[rows, terms]` times the transpose of `weights`.
pub(crate) fn product(x: Source, weights: Source, terms: usize) -> Result<Source> {
    let (rows, panels, quads) = (x.count / terms, weights.count / terms / PANEL, terms / QUAD);
    let (weights, strides) = weights.into_strided(&[panels, PANEL, quads, QUAD])?;
    let packed = [0, 2, 1, 3].map(|axis| strides[axis]);
    let weights = Source::view(&weights.data, weights.layout.offset, &[panels, quads, PANEL, QUAD], &packed);
    let (x, weights) = (x.to_tensor()?, weights.to_tensor()?);
    let (x, weights): (&[Quad], &Panel) = (cast_slice(x.bytes()), cast_slice(weights.bytes()));

    let (bands, tile) = (rows.div_ceil(ROWS), ROWS * PANEL);
    let sums = Buffer::filled(DType::I32, panels * bands * tile, tile, terms.div_ceil(128), &|start, _, bytes| {
        let (panel, band) = (start / tile / bands, start / tile % bands);
        let rows = std::array::from_fn(|row| &x[(band * ROWS + row).min(rows - 1) * quads..][..quads]);
        multiply(rows, &weights[panel * quads..][..quads], bytemuck::from_bytes_mut(bytes));
        Ok(())
    })?;
    Ok(Source::view(&sums.finish()?, 0, &[rows, panels, PANEL], &[PANEL, bands * tile, 1].map(|step| step as isize)))
}

fn multiply(rows: Rows, panel: &Panel, tile: &mut Tile) {
    // SAFETY: the processor has the instructions.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        if is_x86_feature_detected!("avx512vnni") {
            return x86::with_vnni(rows, panel, tile);
        } else if is_x86_feature_detected!("avx2") {
            return x86::with_avx2(rows, panel, tile);
        }
    }
    portably(rows, panel, tile);
}

fn portably(rows: Rows, panel: &Panel, tile: &mut Tile) {
    in_vectors::<[i32; 4], 4>(rows, panel, tile, |sums, x, weights| {
        let weights: [[i8; QUAD]; 4] = cast(weights);
        let dot = |lane: usize| (0..QUAD).map(|term| i32::from(x[term]) * i32::from(weights[lane][term])).sum();
        std::array::from_fn(|lane| sums[lane].wrapping_add(dot(lane)))
    });
}

/// Keeps `WIDTH` vectors of each row in registers. `add` gives each lane's sum, plus a quad of `x` times the lane's quad.
#[inline(always)]
fn in_vectors<V: Pod, const WIDTH: usize>(rows: Rows, panel: &Panel, tile: &mut Tile, add: impl Fn(V, Quad, V) -> V) {
    let (lanes, rows) = (size_of::<V>() / QUAD, rows.map(|row| &row[..panel.len()]));
    for first in (0..PANEL).step_by(WIDTH * lanes) {
        let mut sums = [[V::zeroed(); WIDTH]; ROWS];
        for (quad, weights) in panel.iter().enumerate() {
            let weights: [V; WIDTH] = bytemuck::pod_read_unaligned(weights[first..][..WIDTH * lanes].as_flattened());
            for row in 0..ROWS {
                for vector in 0..WIDTH {
                    sums[row][vector] = add(sums[row][vector], rows[row][quad], weights[vector]);
                }
            }
        }
        for (row, sums) in tile.iter_mut().zip(sums) {
            cast_slice_mut(&mut row[first..][..WIDTH * lanes]).copy_from_slice(bytemuck::bytes_of(&sums));
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Panel, Rows, Tile, cast, in_vectors};

    #[target_feature(enable = "avx512vnni")]
    pub(super) fn with_vnni(rows: Rows, panel: &Panel, tile: &mut Tile) {
        in_vectors::<__m512i, 4>(rows, panel, tile, |sums, x, weights| {
            _mm512_dpbusd_epi32(sums, _mm512_set1_epi32(cast(x)), weights)
        });
    }

    /// The even and the odd bytes are widened apart, since AVX2's product of bytes saturates.
    #[target_feature(enable = "avx2")]
    pub(super) fn with_avx2(rows: Rows, panel: &Panel, tile: &mut Tile) {
        in_vectors::<__m256i, 2>(rows, panel, tile, |sums, x, weights| {
            let (x, low_weights) = (_mm256_set1_epi32(cast(x)), _mm256_slli_epi16::<8>(weights));
            let even =
                _mm256_madd_epi16(_mm256_and_si256(x, _mm256_set1_epi16(255)), _mm256_srai_epi16::<8>(low_weights));
            let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(x), _mm256_srai_epi16::<8>(weights));
            _mm256_add_epi32(sums, _mm256_add_epi32(even, odd))
        });
    }
}

#[test]
fn every_processor_gets_the_same_sums() {
    let bytes = Vec::from_iter((0..1 << 12).map(|i: u32| (i.wrapping_mul(2_654_435_761) >> 24) as u8));
    let (x, panel): (&[Quad], &Panel) = (cast_slice(&bytes), cast_slice(&bytes));
    let rows = std::array::from_fn(|row| &x[row * 99..][..panel.len()]);
    let [mut plain, mut fastest] = [[[0; PANEL]; ROWS]; 2];
    portably(rows, panel, &mut plain);
    multiply(rows, panel, &mut fastest);
    assert_eq!(plain, fastest);
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the instructions.
        unsafe { x86::with_avx2(rows, panel, &mut fastest) };
        assert_eq!(plain, fastest);
    }
}
