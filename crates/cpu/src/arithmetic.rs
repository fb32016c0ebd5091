//! The elementwise functions and row reductions, on slices of the types in a [`crate::block::Block`].

use sardonyx_ir::{Binary, DType, Unary};

use crate::vectorized::{self, each, each_pair};

/// A type that arithmetic is done in. The builder has checked that each operation is defined on `dtype`.
pub(crate) trait Number: bytemuck::Pod {
    fn unary(op: Unary, dtype: DType, values: &mut [Self]);

    /// Leaves the results in `a`. A comparison gives 0 or 1, and integers are not yet wrapped around.
    fn binary(op: Binary, dtype: DType, a: &mut [Self], b: &[Self]);
}

/// Replaces `values` by the combination of each row of `columns` of them. Halves of a row are combined pairwise, which
/// keeps the error of a sum logarithmic in its length.
pub(crate) fn reduce_rows<T: Number>(op: Binary, dtype: DType, values: &mut Vec<T>, columns: usize) {
    let rows = values.len() / columns;
    for row in 0..rows {
        let mut rest = &mut values[row * columns..][..columns];
        while rest.len() > 1 {
            let (kept, folded) = rest.split_at_mut(rest.len().div_ceil(2));
            T::binary(op, dtype, kept, folded);
            rest = kept;
        }
        values[row] = values[row * columns];
    }
    values.truncate(rows);
}

macro_rules! float {
    ($float:ty) => {
        impl Number for $float {
            fn unary(op: Unary, _: DType, values: &mut [Self]) {
                if size_of::<Self>() == 4 && vectorized::apply(op, bytemuck::cast_slice_mut(values)) {
                    return;
                }
                let function: fn(Self) -> Self = match op {
                    Unary::Neg => return each(values, |x| -x),
                    Unary::Abs => return each(values, Self::abs),
                    Unary::Sqrt => return each(values, Self::sqrt),
                    Unary::Floor => return each(values, Self::floor),
                    Unary::Ceil => return each(values, Self::ceil),
                    Unary::Round => return each(values, Self::round_ties_even),
                    Unary::Not | Unary::CountOnes => return,
                    Unary::Exp => Self::exp,
                    Unary::Expm1 => Self::exp_m1,
                    Unary::Log => Self::ln,
                    Unary::Log1p => Self::ln_1p,
                    Unary::Sigmoid => |x| {
                        let small = (-x.abs()).exp();
                        (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
                    },
                    Unary::Erf => libm::Libm::<Self>::erf,
                    Unary::Sin => Self::sin,
                    Unary::Cos => Self::cos,
                    Unary::Tan => Self::tan,
                    Unary::Asin => Self::asin,
                    Unary::Acos => Self::acos,
                    Unary::Atan => Self::atan,
                    Unary::Sinh => Self::sinh,
                    Unary::Cosh => Self::cosh,
                    Unary::Tanh => Self::tanh,
                    Unary::Asinh => libm::Libm::<Self>::asinh,
                    Unary::Acosh => |x| if x < 1.0 { Self::NAN } else { libm::Libm::<Self>::acosh(x) },
                    Unary::Atanh => libm::Libm::<Self>::atanh,
                };
                each(values, function);
            }

            fn binary(op: Binary, _: DType, a: &mut [Self], b: &[Self]) {
                match op {
                    Binary::Add => each_pair(a, b, |a, b| a + b),
                    Binary::Sub => each_pair(a, b, |a, b| a - b),
                    Binary::Mul => each_pair(a, b, |a, b| a * b),
                    Binary::Div => each_pair(a, b, |a, b| a / b),
                    Binary::Rem => each_pair(a, b, |a, b| a % b),
                    Binary::Pow => each_pair(a, b, Self::powf),
                    Binary::Min => each_pair(a, b, |a, b| if (a <= b) | a.is_nan() { a } else { b }),
                    Binary::Max => each_pair(a, b, |a, b| if (a >= b) | a.is_nan() { a } else { b }),
                    Binary::Equal => each_pair(a, b, |a, b| (a == b).into()),
                    Binary::Less => each_pair(a, b, |a, b| (a < b).into()),
                    Binary::LessOrEqual => each_pair(a, b, |a, b| (a <= b).into()),
                    Binary::And | Binary::Or | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight => {}
                }
            }
        }
    };
}

float!(f32);
float!(f64);

impl Number for i64 {
    fn unary(op: Unary, dtype: DType, values: &mut [Self]) {
        match op {
            Unary::Neg => each(values, Self::wrapping_neg),
            Unary::Abs if dtype.is_signed() => each(values, Self::wrapping_abs),
            Unary::Not => each(values, |x| !x),
            Unary::CountOnes => each(values, |x| x.count_ones().into()),
            _ => {}
        }
    }

    fn binary(op: Binary, dtype: DType, a: &mut [Self], b: &[Self]) {
        let signed = dtype.is_signed();
        let flip = order_flip(dtype);
        let count = |b: i64| (b as u64).min(64) as u32;
        match op {
            Binary::Add => each_pair(a, b, Self::wrapping_add),
            Binary::Sub => each_pair(a, b, Self::wrapping_sub),
            Binary::Mul => each_pair(a, b, Self::wrapping_mul),
            Binary::Div if signed => each_pair(a, b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
            Binary::Div => each_pair(a, b, |a, b| (a as u64).checked_div(b as u64).unwrap_or(0) as i64),
            Binary::Rem if signed => each_pair(a, b, |a, b| a.checked_rem(b).unwrap_or(0)),
            Binary::Rem => each_pair(a, b, |a, b| (a as u64).checked_rem(b as u64).unwrap_or(0) as i64),
            Binary::Pow => each_pair(a, b, |a, b| if signed && b < 0 && a != 1 && a != -1 { 0 } else { power(a, b) }),
            Binary::Min => each_pair(a, b, |a, b| (a ^ flip).min(b ^ flip) ^ flip),
            Binary::Max => each_pair(a, b, |a, b| (a ^ flip).max(b ^ flip) ^ flip),
            Binary::And => each_pair(a, b, |a, b| a & b),
            Binary::Or => each_pair(a, b, |a, b| a | b),
            Binary::Xor => each_pair(a, b, |a, b| a ^ b),
            Binary::ShiftLeft => each_pair(a, b, |a, b| a.unbounded_shl(count(b))),
            Binary::ShiftRight if signed => each_pair(a, b, |a, b| a.unbounded_shr(count(b))),
            Binary::ShiftRight => each_pair(a, b, |a, b| (a as u64).unbounded_shr(count(b)) as i64),
            Binary::Equal => each_pair(a, b, |a, b| (a == b).into()),
            Binary::Less => each_pair(a, b, |a, b| (a ^ flip < b ^ flip).into()),
            Binary::LessOrEqual => each_pair(a, b, |a, b| (a ^ flip <= b ^ flip).into()),
        }
    }
}

/// The bits to invert so that the `i64`s of a block compare as its type does.
pub(crate) fn order_flip(dtype: DType) -> i64 {
    if dtype == DType::U64 { i64::MIN } else { 0 }
}

/// The wrapped power, with the exponent's bits read as unsigned.
fn power(base: i64, exponent: i64) -> i64 {
    (0..64 - exponent.leading_zeros()).rfold(1i64, |power, bit| {
        power.wrapping_mul(power).wrapping_mul(if exponent >> bit & 1 == 1 { base } else { 1 })
    })
}
