//! Symbolic arithmetic against plain integers.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sardonyx_ir::{Dim, Sizes, index};

const SYMBOLS: [i64; 3] = [6, 35, 128];

/// A formula in canonical form, and its value worked out step by step.
fn formula() -> impl Strategy<Value = (Dim, i64)> {
    let sizes = Sizes::default();
    let symbols: Vec<(Dim, i64)> = SYMBOLS.iter().map(|&value| (sizes.symbol(value), value)).collect();
    let leaf = prop_oneof![prop::sample::select(symbols), (-9i64..10).prop_map(|value| (value.into(), value))];
    leaf.prop_recursive(3, 16, 2, |inner| {
        (inner.clone(), inner, 0..5).prop_map(|((a, x), (b, y), op)| match op {
            0 => (a - b, x - y),
            1 => (a * b, x * y),
            2 if y > 0 => (a.div_floor(b), x.div_euclid(y)),
            3 if y > 0 => (a.mod_floor(b), x.rem_euclid(y)),
            _ => (a + b, x + y),
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn simplifying_keeps_the_value((dim, value) in formula()) {
        prop_assert_eq!(dim.eval(&SYMBOLS), value);
        prop_assert!(dim.lower_bound().is_none_or(|least| least <= value));
    }
}

#[test]
fn coordinates_join_back_into_their_position() {
    let sizes = Sizes::default();
    let shape = [sizes.symbol(4), 12.into(), sizes.symbol(9), 32.into()];
    let position = Dim::index(0, Dim::product(&shape));
    assert_eq!(index::flatten(&index::unflatten(position, &shape, Dim::div_floor), &shape), position);
}

#[test]
fn only_answers_that_could_change_leave_guards() {
    let sizes = Sizes::default();
    let length = sizes.symbol(128);
    assert!(sizes.less(0, length) && sizes.divisible(length * 384, 8));
    assert_eq!(sizes.min(length, 512), length);
    let holds = |length: i64| sizes.guards().iter().all(|guard| guard.holds(&[length]));
    assert_eq!([1, 2, 511, 512, 513].map(holds), [false, true, true, true, false]);
}

#[test]
fn a_remainder_is_known_to_lie_below_its_divisor() {
    let length = Sizes::default().symbol(9);
    let remainder = Dim::index(0, 1000.into()).mod_floor(length);
    let proved = [remainder, length - 1 - remainder, remainder - 1, length - 2 - remainder].map(Dim::is_nonnegative);
    assert_eq!(proved, [true, true, false, false]);
}
