//! The CPU kernels at sizes that span several blocks, tiles and threads, against plain loops.

use std::sync::Arc;

use sardonyx_cpu::{Plan, with_threads};
use sardonyx_ir::{Binary, Builder, DType, Dim, Error, Expr, Result, Tensor};

fn run(build: impl for<'g> Fn(&'g Builder) -> Expr<'g>) -> Result<Tensor> {
    let builder = Builder::new(Arc::default());
    let result = build(&builder);
    builder.check()?;
    Ok(Plan::new(&builder.graph(&[result]))?.run(&[], &[])?.remove(0))
}

fn integers(build: impl for<'g> Fn(&'g Builder) -> Expr<'g>) -> Vec<i64> {
    run(build).unwrap().integers().unwrap()
}

/// A stored tensor that counts up from 0.
fn counting<'g>(builder: &'g Builder, dtype: DType, shape: &[usize]) -> Expr<'g> {
    let values = Vec::from_iter(0..shape.iter().product::<usize>() as i64);
    builder.constant(Tensor::from_integers(dtype, shape, &values).unwrap())
}

#[test]
fn a_large_transposition_moves_every_element() {
    for dtype in [DType::U2, DType::U4, DType::U8, DType::U16, DType::U32, DType::I64] {
        let (rows, columns, mask) = (301, 203, u64::MAX >> (64 - dtype.bits()));
        let moved = integers(|builder| counting(builder, dtype, &[2, rows, columns]).transposed());
        let source = |i: usize| i / (rows * columns) * rows * columns + i % rows * columns + i / rows % columns;
        assert!(moved.iter().enumerate().all(|(i, &value)| value as u64 == source(i) as u64 & mask), "{dtype}");
    }
}

#[test]
fn packed_rows_of_odd_length_are_joined() {
    let joined = integers(|builder| {
        let x = counting(builder, DType::I4, &[3, 3]);
        builder.concat(&[x.slice_by(1, 2, 3, -1), x.slice(1, 0, 2)], 1)
    });
    assert_eq!(joined, [2, 1, 0, 0, 1, 5, 4, 3, 3, 4, -8, 7, 6, 6, 7]);
}

#[test]
fn sums_of_millions_of_elements_stay_accurate() {
    let count = Dim::from(5_000_003);
    let sum = run(|builder| builder.full(DType::F32, &[count], 0.1).sum(&[0])).unwrap();
    let product = run(|builder| {
        let tenths = builder.full(DType::F32, &[count], 0.1);
        tenths.matmul(tenths)
    });
    assert!((sum.floats()[0] / 500_000.3 - 1.0).abs() < 1e-6);
    assert!((product.unwrap().floats()[0] / 50_000.03 - 1.0).abs() < 1e-6);
}

#[test]
fn integer_products_are_exact_at_any_magnitude() {
    for start in [1i64, 1 << 20, 1 << 40] {
        let product = integers(|builder| {
            let x = counting(builder, DType::I64, &[3, 50]) + Dim::from(start);
            x.matmul(x.transposed())
        });
        let term = |i: i64, k: i64| (start + i / 3 * 50 + k).wrapping_mul(start + i % 3 * 50 + k);
        assert_eq!(product, Vec::from_iter((0..9).map(|i| (0..50).fold(0i64, |sum, k| sum.wrapping_add(term(i, k))))));
    }
}

#[test]
fn a_cast_to_float16_rounds_once() {
    let just_above_a_tie = 1.0 + 2f64.powi(-11) + 2f64.powi(-40);
    let rounded = run(|builder| builder.scalar(DType::F64, just_above_a_tie).cast(DType::F16)).unwrap();
    assert_eq!(rounded.floats(), [1.0 + 2f64.powi(-10)]);
}

#[test]
fn uint64_is_ordered_and_divided_as_unsigned() {
    let values = || Tensor::new(&[3], vec![u64::MAX, 2, 1 << 63]).unwrap();
    assert_eq!(integers(|builder| builder.constant(values()).argsort(0, false)), [1, 2, 0]);
    assert_eq!(integers(|builder| builder.constant(values()).reduce(Binary::Min, &[0])), [2]);
    assert_eq!(integers(|builder| builder.constant(values()) / 2.0), [i64::MAX, 1, 1 << 62]);
}

#[test]
fn a_long_chain_does_not_overflow_the_stack() {
    let chain = integers(|builder| (0..5000).fold(counting(builder, DType::I16, &[2]), |x, _| x + 1.0));
    assert_eq!(chain, [5000, 5001]);
}

#[test]
fn an_index_out_of_range_is_an_error() {
    let result = run(|builder| counting(builder, DType::U8, &[99]).take(0, builder.iota(100)));
    assert!(matches!(result, Err(Error::Input(message)) if message.contains("index 99 is out of range")));
}

#[test]
fn products_are_whole_however_many_threads_share_them() {
    for (threads, [m, k, n]) in [(7, [1, 2000, 1003]), (16, [49, 300, 517]), (16, [333, 700, 65]), (3, [1001, 37, 29])]
    {
        let product = with_threads(threads, || {
            integers(|builder| {
                let small = |shape: &[usize]| counting(builder, DType::I64, shape).cast(DType::I4).cast(DType::F32);
                small(&[m, k]).matmul(small(&[n, k]).transposed()).cast(DType::I64)
            })
        });
        let small = |i: usize| (i as i64 + 8) % 16 - 8;
        let sum = |at: usize| (0..k).map(|term| small(at / n * k + term) * small(at % n * k + term)).sum::<i64>();
        assert!(product == Vec::from_iter((0..m * n).map(sum)), "{m} by {k} by {n}");
    }
}
