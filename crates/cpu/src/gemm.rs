//! A checked call of the `gemm` crate.

use std::sync::atomic::{AtomicPtr, Ordering};

use sardonyx_ir::{Result, ensure};

use crate::array::Layout;
use crate::threads::share;

/// The rows and columns that the library computes at a time with the widest vectors.
const STEP: [usize; 2] = [6, 64];

/// The least number of multiplications that is worth handing to another thread.
const LEAST_SHARE: usize = 1 << 18;

/// A matrix among some `values`.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    pub values: &'a [T],
    pub offset: isize,
    pub shape: [usize; 2],
    pub strides: [isize; 2],
}

impl<'a, T> Matrix<'a, T> {
    /// All of `values`, row-major.
    pub fn dense(values: &'a [T], shape: [usize; 2]) -> Self {
        Self { values, offset: 0, shape, strides: [shape[1] as isize, 1] }
    }

    fn is_inside(&self) -> bool {
        let (lowest, span) = Layout::new(self.offset, &self.shape, &self.strides).span();
        !self.shape.contains(&0) && lowest >= 0 && lowest as usize + span <= self.values.len()
    }
}

/// Writes `a` times `b` to the row-major `result`. `T` is `f32` or `f64`. Each of up to `threads` takes one tile of the
/// result, since the library's own threads would meet after every few hundred terms.
pub(crate) fn multiply<T: From<f32> + Sync + 'static>(
    a: Matrix<T>,
    b: Matrix<T>,
    result: &mut [T],
    threads: usize,
) -> Result<()> {
    let ([m, k], n) = (a.shape, b.shape[1]);
    let fits = a.is_inside() && b.is_inside() && b.shape[0] == k && result.len() == m * n;
    ensure!(fits, Internal, "the operands of a matrix product lie outside their data");
    let threads = threads.min((m * n).saturating_mul(k) / LEAST_SHARE).max(1);
    let width = n.div_ceil(threads).next_multiple_of(STEP[1]);
    let across = n.div_ceil(width);
    let height = m.div_ceil(threads / across).next_multiple_of(STEP[0]);
    let result = AtomicPtr::new(result.as_mut_ptr());
    share(0..across * m.div_ceil(height), |tile| {
        let (row, column) = (tile / across * height, tile % across * width);
        // SAFETY: every element of both operands was just found to lie inside its slice, `result` is exactly the
        // m by n row-major matrix that is written, and each tile is a part of it that no other tile touches.
        unsafe {
            gemm::gemm(
                height.min(m - row),
                width.min(n - column),
                k,
                result.load(Ordering::Relaxed).add(row * n + column),
                1,
                n as isize,
                false,
                a.values.as_ptr().offset(a.offset + row as isize * a.strides[0]),
                a.strides[1],
                a.strides[0],
                b.values.as_ptr().offset(b.offset + column as isize * b.strides[1]),
                b.strides[1],
                b.strides[0],
                T::from(0.0),
                T::from(1.0),
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
        Ok(())
    })
}
