//! Scans, compaction, sorts and scatters through each of their kernels, against the CPU.

mod reference;

use std::sync::Arc;

use fastrand::Rng;
use rayon::prelude::*;
use reference::{cast, on_cpu};
use sardonyx_compiler::Folder;
use sardonyx_cuda::{Gpu, GpuOptions, Input, Output, describe, lower};
use sardonyx_ir::DType::{self, BF16, Bool, F16, F32, F64, I4, I8, I32, I64, U8, U64};
use sardonyx_ir::{Binary, Builder, Dim, Error, Expr, Graph, Result, Sizes, Tensor};

fn tensor(dtype: DType, shape: &[usize], mut value: impl FnMut(&mut Rng) -> f64) -> Tensor {
    let rng = &mut Rng::with_seed(shape.iter().sum::<usize>() as u64);
    let values = Tensor::new(shape, (0..shape.iter().product()).map(|_: usize| value(rng)).collect()).unwrap();
    cast(values, dtype)
}

/// The graph that `build` makes of the inputs. Sizes are symbols, but for multiples of 4, which stay constants.
fn graph(inputs: &[Tensor], build: impl for<'g> FnOnce(&'g Builder, &[Expr<'g>]) -> Vec<Expr<'g>>) -> Graph {
    let sizes = Arc::new(Sizes::default());
    let dim = |&size: &usize| if size % 4 == 0 { size.into() } else { sizes.symbol(size as i64) };
    let builder = Builder::new(sizes.clone());
    let input =
        |(i, x): (usize, &Tensor)| builder.input(i, x.dtype(), &x.shape().iter().map(dim).collect::<Vec<Dim>>());
    let outputs = build(&builder, &inputs.iter().enumerate().map(input).collect::<Vec<_>>());
    builder.check().unwrap();
    builder.graph(&outputs)
}

/// Runs a graph whose plan must have a kernel called `kernel`.
fn on_gpu(graph: &Graph, inputs: &[Tensor], kernel: &str) -> Result<Vec<Tensor>> {
    let gpu = Gpu::open(GpuOptions::default())?;
    let program = lower(graph, gpu.target(false), &Folder::default())?;
    assert!(describe(&program, false).contains(kernel), "no {kernel} in\n{}", describe(&program, false));
    let shape = |&value| graph.sizes.hint_shape(&graph[value].shape).iter().map(|&size| size as usize).collect();
    let shapes: Vec<Vec<usize>> = graph.outputs.iter().map(shape).collect();
    let outputs: Vec<_> =
        graph.outputs.iter().zip(&shapes).map(|(&y, shape)| Output::Host(graph[y].dtype, shape)).collect();
    gpu.compile(program)?.run(&graph.sizes.hints(), &inputs.iter().map(Input::Host).collect::<Vec<_>>(), &outputs)
}

fn check(graph: &Graph, inputs: &[Tensor], kernel: &str) -> Vec<Tensor> {
    let results = on_gpu(graph, inputs, kernel).unwrap();
    for (ours, theirs) in results.iter().zip(on_cpu(graph, inputs)) {
        assert!(ours.floats() == theirs.floats(), "{kernel} differs for {inputs:?}: {ours:?} against {theirs:?}");
    }
    results
}

fn scans() {
    let shapes = [[300, 3], [70, 32], [9, 255], [3, 2048], [2, 8191], [3, 20_000], [1, 8193]];
    let kinds = [(F32, Binary::Add), (I64, Binary::Add), (I8, Binary::Add), (F64, Binary::Mul)];
    shapes.par_iter().flat_map(|shape| kinds.map(|kind| (shape, kind))).for_each(|(shape, (dtype, op))| {
        let inputs =
            [tensor(dtype, shape, |rng| [-1.0, 1.0, if op == Binary::Add { 7.0 } else { 1.0 }][rng.usize(..3)])];
        check(&graph(&inputs, |_, x| vec![x[0].scan(op, 1)]), &inputs, "scan");
    });
}

fn compaction() {
    let cases: [(&[usize], f64); 5] =
        [(&[5], 1.0), (&[131, 203], 0.1), (&[8, 16, 132], 1.0), (&[3, 1, 7, 2000], 0.0002), (&[70_001], 0.5)];
    cases.par_iter().for_each(|&(shape, density)| {
        let mask = [tensor(Bool, shape, |rng| f64::from(rng.f64() < density))];
        let counted = check(&graph(&mask, |_, x| x[0].count_true().to_vec()), &mask, "");
        let count = counted[2].floats()[0] as i64;
        let inputs = [counted[0].clone(), counted[1].clone(), mask[0].clone()];
        let compacted = graph(&inputs, |g, x| vec![g.compact(x[0], x[1], &x[2].shape(), g.sizes().symbol(count))]);
        check(&compacted, &inputs, "compact");
    });
}

fn sorts() {
    let special = [f64::NAN, -f64::NAN, 0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY];
    let cases = [
        (F32, [300, 3], "sort"),
        (F16, [37, 32], "sort"),
        (I8, [5, 129], "sort"),
        (U8, [2, 100], "sort"),
        (F64, [2, 2047], "sort"),
        (U64, [3, 2049], "merge"),
        (I64, [1, 6200], "merge"),
        (F32, [2, 10_001], "merge"),
    ];
    cases.par_iter().for_each(|&(dtype, shape, kernel)| {
        let value =
            |rng: &mut Rng| special.get(rng.usize(..60)).copied().unwrap_or_else(|| f64::from(rng.i32(-999..999)));
        let inputs = [tensor(dtype, &shape, value)];
        check(&graph(&inputs, |_, x| vec![x[0].argsort(1, false), x[0].argsort(1, true)]), &inputs, kernel);
    });
}

/// Data `[2, size, 3]`, indices that are the same along the last axis if `rows`, and updates.
fn scatter(
    dtype: DType,
    [size, count]: [usize; 2],
    rows: bool,
    reach: usize,
    op: Option<Binary>,
) -> (Graph, [Tensor; 3]) {
    let (small, reach) = (|rng: &mut Rng| f64::from(rng.i32(-2..=2)), reach as i32);
    let index = |rng: &mut Rng| f64::from(rng.i32(-reach..reach));
    let indices = if rows { tensor(I64, &[2, count, 1], index) } else { tensor(I32, &[2, count, 3], index) };
    let inputs = [tensor(dtype, &[2, size, 3], small), indices, tensor(dtype, &[2, count, 3], small)];
    let graph = graph(&inputs, |_, x| {
        let shape = [x[0].dim(0), x[1].dim(1), x[0].dim(2)];
        let indices = x[1].reshape(&[shape[0], shape[1], if rows { Dim::ONE } else { shape[2] }]);
        vec![x[0].scatter_elements(1, indices.broadcast_to(&shape), x[2].reshape(&shape), op)]
    });
    (graph, inputs)
}

fn scatters() {
    let cases = [
        (F32, [5, 9], None, "scatter"),
        (BF16, [5, 32], Some(Binary::Add), "scatter"),
        (Bool, [50, 7], None, "scatter"),
        (I4, [50, 7], None, "scatter"),
        (I8, [3001, 700], None, "scatter_by_claim"),
        (F64, [7, 33], None, "scatter_by_claim"),
        (F64, [3, 2500], Some(Binary::Add), "scatter_by_sort"),
        (F16, [1900, 600], Some(Binary::Mul), "scatter_by_sort"),
        (I64, [1, 512], Some(Binary::Min), "scatter_by_sort"),
        (F32, [3, 2500], Some(Binary::Add), "scatter_count_updates"),
        (F32, [3000, 2500], Some(Binary::Add), "scatter_count_updates"),
        (I64, [1, 512], Some(Binary::Add), "scatter_count_updates"),
        (I8, [90, 600], Some(Binary::Add), "scatter_count_updates"),
        (F16, [900, 600], Some(Binary::Max), "scatter_count_updates"),
        (I8, [900, 600], Some(Binary::Min), "scatter_count_updates"),
    ];
    let cases = cases.into_par_iter().flat_map(|case| [(case, false), (case, true)]);
    let last_wins = ((Bool, [900, 600], None, "scatter_count_updates"), false);
    cases.chain([last_wins]).for_each(|((dtype, sizes, op, kernel), rows)| {
        let (graph, inputs) = scatter(dtype, sizes, rows, sizes[0], op);
        check(&graph, &inputs, kernel);
    });
}

fn scatters_out_of_range() {
    for (sizes, op) in [([5, 9], None), ([7, 33], None), ([3, 2500], Some(Binary::Add))] {
        let (graph, inputs) = scatter(F32, sizes, true, 1000, op);
        assert!(matches!(on_gpu(&graph, &inputs, "scatter"), Err(Error::Input(text)) if text.contains("out of range")));
    }
}

macro_rules! on_both {
    ($($check:ident),*) => { $(
        mod $check {
            #[test]
            fn on_the_emulator() {
                sardonyx_emulator::install();
                super::$check();
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn on_a_gpu() {
                super::$check();
            }
        }
    )* };
}

on_both!(scans, compaction, sorts, scatters, scatters_out_of_range);
