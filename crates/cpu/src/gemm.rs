//! A checked call of the `gemm` crate.

use sardonyx_ir::{Result, ensure};

use crate::array::Layout;

/// A matrix among some `values`.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    pub values: &'a [T],
    pub offset: isize,
    pub shape: [usize; 2],
    pub strides: [isize; 2],
}

impl<T> Matrix<'_, T> {
    fn is_inside(&self) -> bool {
        let (lowest, span) = Layout::new(self.offset, &self.shape, &self.strides).span();
        !self.shape.contains(&0) && lowest >= 0 && lowest as usize + span <= self.values.len()
    }
}

/// Writes `a` times `b` to the row-major `result`. `T` is `f32` or `f64`.
pub(crate) fn multiply<T: From<f32> + 'static>(
    a: Matrix<T>,
    b: Matrix<T>,
    result: &mut [T],
    threads: bool,
) -> Result<()> {
    let ([m, k], n) = (a.shape, b.shape[1]);
    let fits = a.is_inside() && b.is_inside() && b.shape[0] == k && result.len() == m * n;
    ensure!(fits, Internal, "the operands of a matrix product lie outside their data");
    let parallelism = if threads { gemm::Parallelism::Rayon(0) } else { gemm::Parallelism::None };
    // SAFETY: every element of both operands was just found to lie inside its slice, and `result` is exactly the
    // m by n row-major matrix that is written.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            result.as_mut_ptr(),
            1,
            n as isize,
            false,
            a.values.as_ptr().offset(a.offset),
            a.strides[1],
            a.strides[0],
            b.values.as_ptr().offset(b.offset),
            b.strides[1],
            b.strides[0],
            T::from(0.0),
            T::from(1.0),
            false,
            false,
            false,
            parallelism,
        );
    }
    Ok(())
}
