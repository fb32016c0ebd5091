//! Matrix products through each of our kernels, against the same product in float64 on the CPU.

mod reference;

use std::sync::Arc;

use fastrand::Rng;
use rayon::prelude::*;
use reference::{cast, on_cpu};
use sardonyx_compiler::Folder;
use sardonyx_cuda::program::{Program, Target};
use sardonyx_cuda::{Gpu, GpuOptions, Input, Output, describe, lower};
use sardonyx_ir::DType::{self, BF16, F16, F32, F64};
use sardonyx_ir::{Builder, Graph, Sizes, Tensor};

/// Where the right-hand matrix comes from.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Right {
    Weight,
    /// An input, `[n, k]`.
    Rows,
    /// An input, `[k, n]`.
    Columns,
}

/// `gelu(a * b + bias) + residual`, where `a` is a slice of a wider input with any number of rows.
#[derive(Debug, Clone, Copy)]
struct Case {
    dtype: DType,
    tf32: bool,
    right: Right,
    m: usize,
    n: usize,
    k: usize,
    /// Whether the number of rows is a constant.
    is_fixed: bool,
}

/// The elements before each row of `a`.
const MARGIN: usize = 8;

const LIBRARY: &str = "cuBLASLt";

fn cases(right: Right, sizes: &[[usize; 3]]) -> Vec<Case> {
    let types = [(F16, false), (BF16, false), (F32, true), (F32, false)];
    sizes
        .iter()
        .flat_map(|&[m, n, k]| types.map(|(dtype, tf32)| Case { dtype, tf32, right, m, n, k, is_fixed: false }))
        .collect()
}

fn random(rng: &mut Rng, dtype: DType, shape: &[usize], scale: f32) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product()).map(|_: usize| (rng.f32() * 2.0 - 1.0) * scale).collect();
    cast(Tensor::new(shape, values).unwrap(), dtype)
}

fn run(gpu: &Gpu, program: Program, graph: &Graph, inputs: &[Tensor], shape: &[usize]) -> Vec<f64> {
    let inputs: Vec<Input> = inputs.iter().map(Input::Host).collect();
    let outputs = [Output::Host(graph[graph.outputs[0]].dtype, shape)];
    gpu.compile(program).unwrap().run(&graph.sizes.hints(), &inputs, &outputs).unwrap()[0].floats()
}

impl Case {
    /// The graph that computes in `computed`, and its inputs.
    fn build(self, computed: DType) -> (Graph, Vec<Tensor>) {
        let Self { dtype, right, m, n, k, .. } = self;
        let (sizes, rng) = (Arc::new(Sizes::default()), &mut Rng::with_seed((m * n + k) as u64));
        let (rows, builder) = (if self.is_fixed { m.into() } else { sizes.symbol(m as i64) }, Builder::new(sizes));
        let mut inputs = vec![random(rng, dtype, &[m, MARGIN + k], 1.0), random(rng, dtype, &[m, n], 0.25)];
        let matrix = random(rng, dtype, &if right == Right::Rows { [n, k] } else { [k, n] }, 3.0 / (k as f32).sqrt());
        let a = builder.input(0, dtype, &[rows, (MARGIN + k).into()]).slice(1, MARGIN, k);
        let residual = builder.input(1, dtype, &[rows, n.into()]);
        let b = match right {
            Right::Weight => builder.constant(matrix.clone()),
            Right::Rows => builder.input(2, dtype, &[n.into(), k.into()]).transposed(),
            Right::Columns => builder.input(2, dtype, &[k.into(), n.into()]),
        };
        inputs.extend((right != Right::Weight).then_some(matrix));
        let bias = builder.constant(random(rng, dtype, &[n], 1.0));
        let x = a.cast(computed).matmul(b.cast(computed)) + bias.cast(computed);
        let y = x * 0.5 * ((x * 0.75).erf() + 1.0) + residual.cast(computed);
        (builder.graph(&[y]), inputs)
    }

    /// The program, which must be one kernel of this family, or cuBLASLt and one kernel.
    fn lower(self, graph: &Graph, target: Target, family: &str) -> Program {
        let program = lower(graph, target, &Folder::default()).unwrap();
        let plan = describe(&program, false);
        assert!(
            program.launches.len() == 1 + usize::from(family == LIBRARY) && plan.contains(family),
            "{self:?} runs as\n{plan}"
        );
        program
    }

    fn check(self, gpu: &Gpu, family: &str) {
        let (graph, inputs) = self.build(self.dtype);
        let program = self.lower(&graph, gpu.target(self.tf32), family);
        let actual = run(gpu, program, &graph, &inputs, &[self.m, self.n]);
        let expected = on_cpu(&self.build(F64).0, &inputs)[0].floats();
        let rounding = match self.dtype {
            BF16 => 1.0 / 256.0,
            F16 => 1.0 / 2048.0,
            _ => 0.0,
        };
        // The sums are about 1, and this is for the worst of millions.
        let precision = rounding + if self.tf32 { 3e-3 } else { 5e-6 };
        for (at, (expected, actual)) in expected.into_iter().zip(actual).enumerate() {
            let is_close = (expected - actual).abs() <= precision * expected.abs().max(1.0);
            assert!(is_close, "{self:?}: element {at} is {actual}, not {expected}");
        }
    }
}

fn check_all(cases: &[Case], family: &str) {
    let gpu = Gpu::open(GpuOptions::default()).unwrap();
    cases.par_iter().for_each(|case| case.check(&gpu, family));
}

fn one_row() -> Vec<Case> {
    let sizes = [[1, 40, 24], [1, 37, 301], [1, 8, 20_000]];
    // One row times half-type weights is a projection, which has kernels of its own.
    let weights = cases(Right::Weight, &sizes[..1]).into_iter().filter(|case| case.dtype == F32).collect();
    [weights, cases(Right::Rows, &sizes), cases(Right::Columns, &sizes)].concat()
}

fn few_rows() -> Vec<Case> {
    [cases(Right::Weight, &[[2, 7, 8], [70, 96, 1000], [130, 1202, 72]]), cases(Right::Rows, &[[33, 48, 264]])].concat()
}

/// Small products that no tiled kernel reads go to cuBLASLt only if their sizes are fixed.
fn check_odd_layouts() {
    let varying = [cases(Right::Rows, &[[9, 7, 13]]), cases(Right::Columns, &[[70, 72, 40]])].concat();
    check_all(&varying, "product_small");
    check_all(&varying.into_iter().map(|case| Case { is_fixed: true, ..case }).collect::<Vec<_>>(), LIBRARY);
}

fn many_rows() -> Vec<Case> {
    cases(
        Right::Weight,
        &[
            [128, 768, 3072],
            [300, 1152, 384],
            [1500, 528, 520],
            [2049, 400, 72],
            [9000, 1056, 520],
            [9000, 768, 768],
            [512, 512, 2048],
            [197, 768, 3072],
        ],
    )
}

/// Infinities, NaN and the largest values pass through a true float32 product as through plain arithmetic.
fn check_extremes(m: usize) {
    let (n, k) = (16, 64);
    let mut a = vec![1.0f32; m * k];
    for (row, value) in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, -1.234_567_8e38].into_iter().enumerate()
    {
        a[row * k + 5] = value;
    }
    let mut b: Vec<f32> = (0..k * n).map(|at| [1.0, -1.0, 0.0, 0.333_333_34, 4.0][at % n % 5]).collect();
    (b[7 * n + 12], b[9 * n + 10]) = (f32::MAX, f32::INFINITY);
    let builder = Builder::new(Arc::default());
    let product =
        builder.input(0, F32, &[m.into(), k.into()]).matmul(builder.constant(Tensor::new(&[k, n], b).unwrap()));
    let (graph, inputs) = (builder.graph(&[product]), [Tensor::new(&[m, k], a).unwrap()]);
    let gpu = Gpu::open(GpuOptions::default()).unwrap();
    let program = lower(&graph, gpu.target(false), &Folder::default()).unwrap();
    assert!(describe(&program, false).contains("product_"));
    for (expected, actual) in
        on_cpu(&graph, &inputs)[0].floats().into_iter().zip(run(&gpu, program, &graph, &inputs, &[m, n]))
    {
        let agree = match expected.is_finite() {
            true => (expected - actual).abs() <= 1e-6 * expected.abs(),
            false => expected == actual || expected.is_nan() && actual.is_nan(),
        };
        assert!(agree, "{actual}, not {expected}");
    }
}

#[test]
fn one_row_on_the_emulator() {
    sardonyx_emulator::install();
    check_all(&one_row(), "gemv");
}

#[test]
fn few_rows_on_the_emulator() {
    sardonyx_emulator::install();
    check_all(&few_rows(), "product_mma");
}

#[test]
fn odd_layouts_on_the_emulator() {
    sardonyx_emulator::install();
    check_odd_layouts();
}

#[test]
fn extremes_on_the_emulator() {
    sardonyx_emulator::install();
    check_extremes(6);
}

#[test]
fn hopper_fuses_the_epilogue_at_every_size() {
    for case in many_rows() {
        case.lower(&case.build(case.dtype).0, Target { use_tf32: case.tf32, ..Target::H100 }, "product_hopper");
    }
}

#[test]
fn deep_plain_products_go_to_the_library_unless_they_are_true_float32_or_wide() {
    let (ours, narrow, wide) = ("product_hopper", [20_000, 800], [4096, 4096]);
    for (dtype, use_tf32, [m, n], family) in [
        (F16, false, narrow, LIBRARY),
        (F32, true, narrow, LIBRARY),
        (F32, false, narrow, ours),
        (F16, false, wide, ours),
        (F32, true, wide, ours),
    ] {
        let builder = Builder::new(Arc::default());
        let [a, b] = [0, 1].map(|number| builder.input(number, dtype, &[m.into(), 4800.into()]));
        let graph = builder.graph(&[a.matmul(b.slice(0, 0, n).transposed()) + builder.input(2, dtype, &[n.into()])]);
        let program = lower(&graph, Target { use_tf32, ..Target::H100 }, &Folder::default()).unwrap();
        assert!(program.launches.len() == 1 && describe(&program, false).contains(family), "{dtype} {n}");
    }
}

#[test]
fn odd_sizes_of_weights_reach_hoppers_kernel() {
    for case in cases(Right::Weight, &[[600, 64, 13], [600, 2051, 264]]) {
        let target = Target { use_tf32: case.tf32, ..Target::H100 };
        let plan = describe(&lower(&case.build(case.dtype).0, target, &Folder::default()).unwrap(), false);
        assert!(plan.contains("product_hopper"), "{case:?} runs as\n{plan}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn products_on_a_gpu() {
    check_all(&one_row(), "gemv");
    check_all(&few_rows(), "product_");
    check_odd_layouts();
    check_extremes(6);
    check_extremes(100);
    if Gpu::open(GpuOptions::default()).unwrap().target(false).is_hopper() {
        check_all(&many_rows(), "product_hopper");
    }
}
