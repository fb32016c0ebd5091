//! Attention in many spellings and sizes: each must be planned as the named kernel, and agree with the CPU.

mod reference;

use std::sync::Arc;

use fastrand::Rng;
use reference::{cast, on_cpu};
use sardonyx_compiler::Folder;
use sardonyx_cuda::program::{Buffer, Program, Role, Target, Work};
use sardonyx_cuda::{Gpu, GpuOptions, Input, Output, describe, lower};
use sardonyx_ir::DType::{BF16, F16, F32};
use sardonyx_ir::{Attention, AttentionOperands, Builder, DType, Dim, Expr, Graph, NanGuard, Op, Sizes, Tensor};

#[derive(Debug, Clone, Copy)]
enum Form {
    /// A division after the product, and a padding mask with this value.
    Padded(f64),
    /// Both operands scaled, the key transposed through reshapes, a mask widened by a true condition, a NaN guard.
    Guarded(f64),
    /// The batch and heads merged, but apart where a bias for each score is added.
    Merged,
    /// A bias that is looked up by the distance from query to key, and replaced where a padding mask hides the key.
    Relative,
    /// Scores replaced by a mask, and a softmax in float32.
    Filled,
    /// The operation itself, with scores that grow along the keys, now gently and now in leaps.
    Peaked,
    /// The operation itself.
    Causal,
    /// The operation over a cache that is partly filled, and NaN beyond that.
    Cached,
}
use Form::*;

/// A type, `[batch, heads, key_heads, queries, keys, head_size, value_size]` and a form.
type Case = (DType, [i64; 7], Form);

/// The one length that is a constant of its graph, as in a vision model.
const FIXED: i64 = 250;

const SMALL: &[Case] = &[
    (F32, [3, 2, 2, 19, 19, 32, 32], Padded(f32::MIN as f64)),
    (F32, [3, 2, 2, 5, 140, 16, 24], Padded(f64::NEG_INFINITY)),
    (F32, [3, 12, 12, 130, 70, 8, 8], Guarded(f64::NEG_INFINITY)),
    (F16, [3, 2, 2, 20, 270, 64, 64], Guarded(-65504.0)),
    (F16, [1, 4, 2, 33, 33, 40, 40], Padded(-10000.0)),
    (BF16, [3, 2, 1, 17, 9, 80, 96], Guarded(-3.38e38)),
    (F16, [2, 3, 3, 18, 35, 16, 16], Merged),
    (F32, [2, 2, 2, 7, 11, 6, 10], Merged),
    (F32, [3, 2, 2, 37, 75, 16, 16], Relative),
    (F16, [3, 4, 2, 1, 45, 32, 32], Relative),
    (F16, [3, 2, 2, 9, 21, 32, 32], Filled),
    (F32, [3, 2, 2, 9, 21, 32, 32], Filled),
    (F32, [2, 1, 1, 9, FIXED, 16, 16], Peaked),
    (F16, [2, 24, 6, 150, 170, 16, 16], Causal),
    (F32, [1, 2, 1, 40, 23, 256, 256], Causal),
    (F16, [3, 4, 2, 5, 150, 64, 64], Cached),
    (F16, [3, 6, 2, 1, 1100, 32, 32], Cached),
    (F32, [1, 2, 2, 3, 2500, 20, 20], Merged),
];

/// Each with the kernel that an H100 runs.
const LARGE: &[(Case, &str)] = &[
    ((F32, [33, 12, 12, 200, 200, 32, 32], Padded(f32::MIN as f64)), "attention_wgmma"),
    ((F32, [3, 8, 8, 300, 300, 128, 128], Causal), "attention_wgmma"),
    ((F32, [3, 8, 8, 300, 300, 128, 64], Causal), "attention"),
    ((F32, [33, 12, 12, 200, 200, 32, 16], Padded(f32::MIN as f64)), "attention"),
    ((F32, [3, 4, 4, 150, 333, 20, 20], Guarded(f64::NEG_INFINITY)), "attention_wgmma"),
    ((F32, [3, 8, 2, 500, 77, 40, 40], Padded(f64::NEG_INFINITY)), "attention_wgmma"),
    ((F32, [2, 8, 8, 400, 333, 80, 80], Merged), "attention_wgmma"),
    ((F32, [3, 16, 4, 200, 500, 64, 64], Cached), "attention_wgmma"),
    ((F32, [9, 8, 8, 300, 300, 32, 32], Relative), "attention_wgmma"),
    ((F32, [24, 8, 8, FIXED, FIXED, 64, 64], Filled), "attention_wgmma"),
    ((F16, [3, 32, 8, 200, 700, 64, 64], Cached), "attention_wgmma"),
    ((F16, [3, 8, 2, 70, 300, 256, 256], Cached), "attention_wgmma"),
    ((F16, [3, 32, 8, 200, 700, 64, 32], Cached), "attention"),
    ((F16, [9, 12, 12, 384, 384, 64, 64], Guarded(-65504.0)), "attention_wgmma"),
    ((F16, [9, 12, 12, 197, 197, 64, 64], Guarded(f64::NEG_INFINITY)), "attention_wgmma"),
    ((F16, [3, 4, 4, 197, 400, 64, 64], Peaked), "attention_wgmma"),
    ((F16, [9, 12, 12, 300, 700, 64, 64], Peaked), "attention_wgmma"),
    ((F16, [24, 12, 12, FIXED, FIXED, 64, 64], Peaked), "attention_wgmma"),
    ((BF16, [3, 8, 8, 900, 77, 40, 40], Padded(f64::NEG_INFINITY)), "attention_wgmma"),
    ((F16, [9, 12, 12, 300, 300, 64, 64], Relative), "attention_wgmma"),
    ((F32, [9, 8, 8, 300, 300, 64, 64], Relative), "attention_wgmma"),
    ((F16, [2, 16, 16, 500, 333, 80, 80], Merged), "attention_wgmma"),
    ((BF16, [2, 16, 4, 600, 650, 128, 128], Causal), "attention_wgmma"),
    ((F16, [2, 16, 2, 600, 400, 256, 256], Causal), "attention_wgmma"),
];

/// The graph of a case. Its inputs are noise, which the masks are made from too.
fn graph((dtype, sizes, form): Case) -> Graph {
    let symbols = Arc::new(Sizes::default());
    let builder = Builder::new(symbols.clone());
    let [_, heads, key_heads, _, _, size, value_size] = sizes.map(Dim::from);
    let [batch, queries, keys] = [0, 3, 4].map(|axis| match sizes[axis] {
        FIXED => FIXED.into(),
        size => symbols.symbol(size),
    });
    let query = builder.input(0, dtype, &[batch, queries, heads, size]).swap_axes(1, 2);
    let packed = builder.input(1, dtype, &[batch, keys, key_heads * (size + value_size)]);
    let part =
        |start: Dim, size: Dim| packed.slice(2, start, key_heads * size).reshape(&[batch, keys, key_heads, size]);
    let (key, value) = (part(Dim::ZERO, size).swap_axes(1, 2), part(key_heads * size, value_size).swap_axes(1, 2));
    let [all_keys, all_values] = [key, value].map(|x| {
        let repeated = x.unsqueeze(2).broadcast_to(&[batch, key_heads, heads.div_floor(key_heads), keys, x.dim(3)]);
        repeated.reshape(&[batch, heads, keys, x.dim(3)])
    });
    // The third batch entry sees no key at all.
    let row = builder.coordinate(&[batch, Dim::ONE, Dim::ONE, Dim::ONE], 0);
    let seen = builder.input(2, F32, &[batch, Dim::ONE, Dim::ONE, keys]).less(1.0) & !row.equal(2.0);
    let (zero, scale) = (builder.scalar(dtype, 0.0), (sizes[5] as f64).sqrt().recip());
    let merged = |x| Expr::reshape(x, &[batch * heads, x.dim(2), x.dim(3)]);
    let operands = AttentionOperands::new(query, key, value);

    let result = match form {
        Padded(fill) => {
            let scores = seen.select(zero, fill) + query.matmul(all_keys.transposed()) / scale.recip();
            scores.softmax(3).matmul(all_values).swap_axes(1, 2)
        }
        Guarded(fill) => {
            let key = merged(all_keys).transposed().reshape(&[batch, heads, size, keys]);
            let always = builder.iota(queries).unsqueeze(1).at_least(0.0);
            let weights = ((query * 0.5).matmul(key * 0.25) + (always & seen).select(zero, fill)).softmax(3);
            weights.is_nan().select(zero, weights).matmul(all_values).swap_axes(1, 2)
        }
        Merged => {
            let scores = (merged(query) * scale).matmul(merged(all_keys).transposed());
            let bias = builder.input(3, dtype, &[queries, keys, heads]).transpose(&[2, 0, 1]);
            let scores = scores.reshape(&[batch, heads, queries, keys]) + bias;
            merged(scores)
                .softmax(2)
                .matmul(merged(all_values))
                .reshape(&[batch, heads, queries, value_size])
                .swap_axes(1, 2)
        }
        Relative => {
            let table = builder.constant(cast(noise(&mut Rng::with_seed(2), &[64, sizes[1]]), F16)).cast(dtype);
            let distances = (builder.iota(keys) - builder.iota(queries).unsqueeze(1)).max(-32.0).min(31.0);
            let lowest = if dtype == F16 { -65504.0 } else { f32::MIN.into() };
            let bias = seen.select(table.take(0, distances).transpose(&[2, 0, 1]), lowest);
            (query.matmul(all_keys.transposed()) * scale + bias).softmax(3).matmul(all_values).swap_axes(1, 2)
        }
        Filled => {
            let fill = builder.scalar(dtype, if dtype == F16 { -65504.0 } else { -1e9 });
            let scores = (!seen).select(fill, query.matmul(all_keys.transposed()) * scale);
            scores.widen().softmax(3).cast(dtype).matmul(all_values).swap_axes(1, 2)
        }
        Peaked => {
            let place = builder.iota(keys).cast(F32);
            let bias = (place / 16.0 + (place / 300.0).floor() * 20.0).cast(dtype);
            Attention::new(scale, None, NanGuard::Never).apply(AttentionOperands { bias: Some(bias), ..operands })
        }
        Causal => Attention::new(scale, Some(keys - queries), NanGuard::Masked).apply(operands),
        Cached => {
            let ends = row * keys.div_floor(2);
            let present = builder.iota(keys).unsqueeze(1).less(ends);
            let [key, value] = [key, value].map(|x| present.select(x, f64::NAN));
            let spans = builder.concat(&[ends, ends - queries], 1).cast(DType::I32).reshape(&[batch, 2.into()]);
            let attention = Attention::new(scale, (queries != Dim::ONE).then_some(Dim::ZERO), NanGuard::Masked);
            attention.apply(AttentionOperands { key, value, spans: Some(spans), ..operands })
        }
    };
    builder.check().unwrap();
    builder.graph(&[result])
}

fn noise(rng: &mut Rng, shape: &[i64]) -> Tensor {
    let shape: Vec<usize> = shape.iter().map(|&size| size as usize).collect();
    let values: Vec<f32> = (0..shape.iter().product()).map(|_: usize| rng.f32() * 4.0 - 2.0).collect();
    Tensor::new(&shape, values).unwrap()
}

/// The names of the kernels. No product may be left to the library.
fn kernels(program: &Program) -> Vec<&str> {
    let names = program.launches.iter().map(|launch| match &launch.work {
        Work::Kernel(kernel) => kernel.name.as_str(),
        Work::Blas(_) => panic!("a product is unfused:\n{}", describe(program, false)),
    });
    names.collect()
}

/// The case in float32. Among millions of results, the roundings of an unfused half graph would hide the kernel's.
fn widened((_, sizes, form): Case) -> Case {
    (F32, sizes, if let Guarded(-65504.0) = form { Guarded(f32::MIN.into()) } else { form })
}

/// The first wrong element of a case, by what the CPU makes of `reference`.
fn fault(gpu: &Gpu, case: Case, reference: Case, use_tf32: bool) -> Option<String> {
    let (graph, unfused) = (graph(case), graph(reference));
    let program = lower(&graph, gpu.target(use_tf32), &Folder::default()).unwrap();
    assert!(kernels(&program).iter().any(|name| name.starts_with("attention")), "{case:?}");
    let (mut rng, mut inputs, symbols) = (Rng::with_seed(1), vec![Tensor::scalar(0); 4], graph.sizes.hints());
    for node in &graph.nodes {
        if let Op::Input(number) = node.op {
            inputs[number] = cast(noise(&mut rng, &graph.sizes.hint_shape(&node.shape)), node.dtype);
        }
    }
    let for_reference = |input: &Tensor| cast(input.clone(), if input.dtype() == case.0 { reference.0 } else { F32 });
    let reference_inputs: Vec<Tensor> = inputs.iter().map(for_reference).collect();
    let expected = on_cpu(&unfused, &reference_inputs).remove(0);
    let (inputs, output) = (inputs.iter().map(Input::Host).collect::<Vec<_>>(), Output::Host(case.0, expected.shape()));
    let actual = gpu.compile(program).unwrap().run(&symbols, &inputs, &[output]).unwrap().remove(0);
    // Values are below 2, and the unfused graph rounds scores of up to 8 to the type.
    let epsilon = match case.0 {
        BF16 => 2f64.powi(-8),
        F32 if !use_tf32 => 2f64.powi(-21),
        _ => 2f64.powi(-11),
    };
    let agree = |(a, b): (f64, f64)| (a - b).abs() <= 8.0 * epsilon || a.is_nan() && b.is_nan();
    let mut pairs = expected.floats().into_iter().zip(actual.floats()).enumerate();
    let (at, (expected, actual)) = pairs.find(|&(_, pair)| !agree(pair))?;
    Some(format!("{case:?}, TF32 {use_tf32}: element {at} is {actual}, not {expected}"))
}

fn check_all(cases: impl Iterator<Item = (Case, Case)>) {
    let gpu = Gpu::open(GpuOptions::default()).unwrap();
    let mut faults = Vec::new();
    for (case, reference) in cases {
        faults.extend(fault(&gpu, case, reference, false));
        if case.0 == F32 {
            faults.extend(fault(&gpu, case, reference, true));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn fused_attention_agrees_with_the_cpu_on_the_emulator() {
    sardonyx_emulator::install();
    check_all(SMALL.iter().map(|&case| (case, case)).chain([(SMALL[3], widened(SMALL[3]))]));
}

#[test]
#[ignore = "needs a GPU"]
fn small_attention_agrees_with_the_cpu_on_a_gpu() {
    check_all(SMALL.iter().map(|&case| (case, case)));
}

#[test]
#[ignore = "needs a GPU"]
fn large_attention_agrees_with_the_cpu_on_a_gpu() {
    check_all(LARGE.iter().map(|&(case, _)| (case, widened(case))));
}

#[test]
fn large_problems_get_their_kernels_on_an_h100() {
    for &(case, kernel) in LARGE {
        let program = lower(&graph(case), Target::H100, &Folder::default()).unwrap();
        assert_eq!(kernels(&program).last(), Some(&kernel), "{case:?}");
    }
}

#[test]
fn operands_are_read_in_place_and_padding_masks_stay_narrow() {
    for form in [Padded(-65504.0), Guarded(-65504.0), Filled] {
        let graph = graph((F16, [4, 12, 3, 100, 120, 64, 64], form));
        let program = lower(&graph, Target::H100, &Folder::default()).unwrap();
        let plan = describe(&program, true);
        assert!(kernels(&program).len() == 2 && plan.contains("key_bias = 1, tiled_bias = 0"), "{plan}");
        let bytes = |buffer: &Buffer| graph.sizes.hint(buffer.bytes);
        let scratch = program.buffers.iter().filter(|buffer| buffer.role == Role::Scratch);
        assert!(scratch.map(bytes).sum::<i64>() <= 4 * 120 * 4, "{plan}");
    }
}

#[test]
fn a_padding_mask_does_not_widen_a_relative_bias() {
    let graph = graph((F32, [16, 4, 4, 128, 128, 64, 64], Relative));
    let program = lower(&graph, Target::H100, &Folder::default()).unwrap();
    let scratch = program.buffers.iter().filter(|buffer| buffer.role == Role::Scratch);
    assert!(scratch.map(|buffer| graph.sizes.hint(buffer.bytes)).max() == Some(4 * 128 * 128 * 4));
}

#[test]
fn few_kernels_serve_all_lengths() {
    let mut sources = std::collections::BTreeSet::new();
    for (batch, length) in [2, 3, 8, 50].into_iter().flat_map(|batch| (2..600).step_by(37).map(move |n| (batch, n))) {
        let graph = graph((F16, [batch, 12, 12, length, length, 64, 64], Guarded(-65504.0)));
        let mut program = lower(&graph, Target::H100, &Folder::default()).unwrap();
        let Work::Kernel(kernel) = program.launches.pop().unwrap().work else { panic!("attention is unfused") };
        sources.insert(kernel.source);
    }
    assert!(sources.len() <= 3, "{sources:#?}");
}
