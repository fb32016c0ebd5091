//! Loops that use vectors, and the float32 functions that models spend their time in, written without branches for them.
//!
//! Each function works in float64 to a relative error below 3e-9 and rounds once. None uses a fused multiply-add,
//! so every processor gives the same bits.

use std::f64::consts::{LN_2, LOG2_E};
use std::mem::MaybeUninit;

use sardonyx_ir::Unary;

/// Adding this rounds to an integer, which then stands in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// `(exp(r) - 1) / r`, from the highest power down.
const TAYLOR: [f64; 8] = [1. / 40320., 1. / 5040., 1. / 720., 1. / 120., 1. / 24., 1. / 6., 0.5, 1.0];

/// A rational fit of `erf(x) / x` in `x * x` up to 4, where the error function rounds to 1.
const ERF_ABOVE: [f64; 7] = [
    -1.3202553934147e-8,
    4.6848437113847e-6,
    3.7961107437985e-4,
    3.8496069727573e-3,
    0.054316929717635,
    0.18520292981364,
    1.1283791693801,
];
const ERF_BELOW: [f64; 6] =
    [6.3111203677852e-5, 1.3075718987407e-3, 0.015462088433766, 0.1139583459987, 0.49746523695761, 1.0];

/// Runs `work` compiled for the widest vectors that this processor has. What it calls must be inlined.
#[inline(always)]
pub(crate) fn with_vectors(work: impl FnOnce()) {
    pulp::Arch::new().dispatch(work);
}

/// Replaces each value by a `function` of it.
pub(crate) fn each<T: Copy>(values: &mut [T], function: impl Fn(T) -> T) {
    with_vectors(
        #[inline(always)]
        || {
            for x in values {
                *x = function(*x);
            }
        },
    );
}

/// Replaces each of `targets` by a `function` of it and the value at the same place.
pub(crate) fn each_pair<A: Copy, B: Copy>(targets: &mut [A], values: &[B], function: impl Fn(A, B) -> A) {
    with_vectors(
        #[inline(always)]
        || {
            for (target, &value) in targets.iter_mut().zip(values) {
                *target = function(*target, value);
            }
        },
    );
}

/// A `function` of each value. Collecting would not be inlined, and clearing the memory first takes as long again.
#[allow(unsafe_code)]
pub(crate) fn map<A: Copy, B: Copy>(values: &[A], function: impl Fn(A) -> B) -> Vec<B> {
    let mut results = Vec::with_capacity(values.len());
    each_pair(results.spare_capacity_mut(), values, |_, value| MaybeUninit::new(function(value)));
    // SAFETY: so many were just written.
    unsafe { results.set_len(values.len()) };
    results
}

/// `x as i32`, for which processors have no vector instruction.
#[inline(always)]
pub(crate) fn to_i32(x: f64) -> i32 {
    let whole = if x.is_nan() { 0.0 } else { x.trunc().clamp(i32::MIN.into(), i32::MAX.into()) };
    (whole + ROUNDER).to_bits() as i32
}

/// Applies `op` if it is one of these functions, and says whether it was.
pub(crate) fn apply(op: Unary, values: &mut [f32]) -> bool {
    match op {
        Unary::Exp => in_doubles(values, exp),
        Unary::Expm1 => in_doubles(values, expm1),
        Unary::Sigmoid => in_doubles(values, sigmoid),
        Unary::Tanh => in_doubles(values, tanh),
        Unary::Erf => in_doubles(values, erf),
        _ => return false,
    }
    true
}

fn in_doubles(values: &mut [f32], function: impl Fn(f64) -> f64) {
    each(
        values,
        #[inline(always)]
        |x| function(f64::from(x)) as f32,
    );
}

#[inline(always)]
fn polynomial<const N: usize>(coefficients: [f64; N], x: f64) -> f64 {
    coefficients[1..].iter().fold(coefficients[0], |sum, coefficient| sum * x + coefficient)
}

/// A power of two and a small rest with `exp(x) = power + rest`. Beyond 200 every float32 result is at its limit.
#[inline(always)]
fn exp_parts(x: f64) -> (f64, f64) {
    let x = x.clamp(-200.0, 200.0);
    let rounded = x * LOG2_E + ROUNDER;
    let (power, r) = (f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52), x - (rounded - ROUNDER) * LN_2);
    (power, power * r * polynomial(TAYLOR, r))
}

#[inline(always)]
fn exp(x: f64) -> f64 {
    let (power, rest) = exp_parts(x);
    power + rest
}

#[inline(always)]
fn expm1(x: f64) -> f64 {
    let (power, rest) = exp_parts(x);
    (power - 1.0 + rest).copysign(x)
}

#[inline(always)]
fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
fn tanh(x: f64) -> f64 {
    let grown = expm1(2.0 * x);
    grown / (grown + 2.0)
}

#[inline(always)]
fn erf(x: f64) -> f64 {
    let x = x.clamp(-4.0, 4.0);
    x * polynomial(ERF_ABOVE, x * x) / polynomial(ERF_BELOW, x * x)
}

#[test]
fn each_function_is_at_most_a_step_from_the_rounded_exact_value() {
    let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.72, 88.73, -103.9, -104.0];
    let inputs: Vec<f32> = (0..u32::MAX).step_by(9973).map(f32::from_bits).chain(special).collect();
    let exact = |op: Unary, x: f64| match op {
        Unary::Exp => x.exp(),
        Unary::Expm1 => x.exp_m1(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Tanh => x.tanh(),
        _ => libm::erf(x),
    };
    for op in [Unary::Exp, Unary::Expm1, Unary::Sigmoid, Unary::Tanh, Unary::Erf] {
        let mut results = inputs.clone();
        assert!(apply(op, &mut results));
        for (&x, y) in inputs.iter().zip(results) {
            let exact = exact(op, x.into()) as f32;
            let steps = u32::from(x != 0.0 && x.abs() < 100.0);
            let is_near = y.to_bits().abs_diff(exact.to_bits()) <= steps || y.is_nan() && exact.is_nan();
            assert!(is_near, "{op:?}({x}) is {y}, not {exact}");
        }
    }
}

#[test]
fn the_conversion_to_int32_is_that_of_the_language() {
    let ends = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 2147483647.5, 2147483648.0, -2147483648.9, -0.9];
    for x in (0..u32::MAX).step_by(9973).map(|bits| f32::from_bits(bits).into()).chain(ends) {
        assert_eq!(to_i32(x), x as i32, "{x}");
    }
}
