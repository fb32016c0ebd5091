//! The discrete Fourier transform of any length, in float64 and in `n log n` time.

use std::f64::consts::TAU;
use std::ops::Mul;

use sardonyx_ir::{DType, Dim, Expr};

use super::axes::{flip, merge, regroup};

/// The longest transform that is one matrix product.
const LONGEST_DIRECT: i64 = 64;

/// Complex numbers as two float64 values of one shape.
#[derive(Clone, Copy)]
pub(super) struct Complex<'g> {
    pub real: Expr<'g>,
    pub imaginary: Expr<'g>,
}

impl<'g> Complex<'g> {
    /// The same rearrangement or scaling of both parts.
    pub fn map(self, function: &dyn Fn(Expr<'g>) -> Expr<'g>) -> Self {
        Self { real: function(self.real), imaginary: function(self.imaginary) }
    }

    pub fn conjugate(self) -> Self {
        Self { imaginary: -self.imaginary, ..self }
    }

    fn product(self, other: Self, times: fn(Expr<'g>, Expr<'g>) -> Expr<'g>) -> Self {
        if self.imaginary.as_scalar() == Some(0.0) {
            return other.map(&|part| times(self.real, part));
        }
        Self {
            real: times(self.real, other.real) - times(self.imaginary, other.imaginary),
            imaginary: times(self.real, other.imaginary) + times(self.imaginary, other.real),
        }
    }

    /// `exp(-2 pi i steps / period)` for int64 `steps`. Half turns are exactly real, so that the middle bin of a real
    /// signal is too, and its phase does not flip with rounding errors.
    fn turn(steps: Expr<'g>, period: i64) -> Self {
        let angle = (steps % Dim::from(period)).cast(DType::F64) * (-TAU / period as f64);
        let is_real = (steps * 2.0 % Dim::from(period)).equal(0.0);
        Self { real: angle.cos(), imaginary: (!is_real).select(angle.sin(), 0.0) }
    }

    /// The transform along the last axis, whose size is `length`.
    pub fn transform(self, length: i64) -> Self {
        let (last, builder) = (self.real.rank() - 1, self.real.builder);
        let turns =
            |rows: i64, columns: i64| Self::turn(builder.iota(rows).unsqueeze(1) * builder.iota(columns), length);
        if length <= LONGEST_DIRECT {
            let rows = self.map(&|x| merge(x, 0..last));
            return rows.product(turns(length, length), Expr::matmul).map(&|x| x.reshape(&self.real.shape()));
        }
        let Some(rows) = (2..=LONGEST_DIRECT).rfind(|rows| length % rows == 0) else {
            return self.chirp_transform(length);
        };
        let columns = length / rows;
        let down =
            self.map(&|x| regroup(x, last..last + 1, &[rows.into(), columns.into()]).transposed()).transform(rows);
        let across = down.product(turns(columns, rows), Expr::mul).map(&Expr::transposed).transform(columns);
        across.map(&|x| merge(x.transposed(), last..last + 2))
    }

    pub fn inverse_transform(self, length: i64) -> Self {
        self.conjugate().transform(length).conjugate().map(&|x| x / length as f64)
    }

    /// Bluestein's method, for a length with no small factor: a convolution whose length is a power of two.
    fn chirp_transform(self, length: i64) -> Self {
        let (last, steps) = (self.real.rank() - 1, self.real.builder.iota(length));
        let (chirp, room) = (Self::turn(steps * steps, 2 * length), (2 * length as u64).next_power_of_two() as i64);
        let signal = self.product(chirp, Expr::mul).map(&|x| x.pad(last, 0, room - length, 0.0));
        let mirrored = |x: Expr<'g>| {
            x.builder.concat(&[x.pad(0, 0, room - 2 * length + 1, 0.0), flip(x.slice(0, 1, length - 1), 0)], 0)
        };
        let spectrum = signal.transform(room).product(chirp.conjugate().map(&mirrored).transform(room), Expr::mul);
        spectrum.inverse_transform(room).map(&|x| x.slice(last, 0, length)).product(chirp, Expr::mul)
    }
}
