//! Seeded random graphs, each run fused on the GPU and plainly on the CPU at several sizes.
//!
//! Every value is a small whole number, which all types hold exactly and all orders of summing agree on, so the results
//! must be equal. Only a last smooth step, such as a softmax, is compared with a tolerance.

mod reference;

use std::sync::Arc;

use fastrand::Rng;
use rayon::prelude::*;
use reference::cast;
use sardonyx_compiler::Folder;
use sardonyx_cuda::{Gpu, GpuOptions, Input, Output, describe, lower};
use sardonyx_ir::index::Affine;
use sardonyx_ir::{Binary, Builder, Conv, DType, Dim, Expr, Graph, Op, Sizes, Slide, Tensor};

const TYPES: [DType; 8] =
    [DType::F32, DType::F32, DType::F16, DType::BF16, DType::F64, DType::I32, DType::I64, DType::I8];
const SIZES: [i64; 15] = [1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 33, 64, 136, 1000, 2500];

/// Values lie in `-BOUND..=BOUND`.
const BOUND: f64 = 5.0;

struct Generator<'g> {
    builder: &'g Builder,
    rng: Rng,
    dims: Vec<Dim>,
    values: Vec<Expr<'g>>,
    inputs: usize,
    most_elements: i64,
}

fn random_tensor(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let values: Vec<i64> = (0..shape.iter().product()).map(|_: usize| rng.i64(-5..=5)).collect();
    cast(Tensor::new(shape, values).unwrap(), dtype)
}

impl<'g> Generator<'g> {
    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.rng.usize(..from.len())]
    }

    fn dim(&mut self) -> Dim {
        self.dims[self.rng.usize(..self.dims.len())]
    }

    fn hint(&self, dim: Dim) -> i64 {
        self.builder.sizes().hint(dim)
    }

    fn fresh(&mut self, dtype: DType, shape: &[Dim]) -> Expr<'g> {
        let fixed: Option<Vec<usize>> = shape.iter().map(|size| Some(size.as_constant()? as usize)).collect();
        match fixed
            .filter(|_| self.inputs > 0 && self.hint(Dim::product(shape)) <= self.most_elements && self.rng.bool())
        {
            Some(shape) => self.builder.constant(random_tensor(&mut self.rng, dtype, &shape)),
            None => {
                self.inputs += 1;
                self.builder.input(self.inputs - 1, dtype, shape)
            }
        }
    }

    /// An earlier value of `x`'s shape, or a new one that broadcasts to it.
    fn partner(&mut self, x: Expr<'g>) -> Expr<'g> {
        let alike: Vec<Expr> = self.values.iter().copied().filter(|other| other.shape() == x.shape()).collect();
        if !alike.is_empty() && self.rng.bool() {
            return self.pick(&alike).cast(x.dtype());
        }
        let shape: Vec<Dim> =
            x.shape().into_iter().map(|size| if self.rng.u8(..3) == 0 { Dim::ONE } else { size }).collect();
        self.fresh(x.dtype(), &shape)
    }

    /// `x` times a matrix, or one for each of its own, which may be stored transposed.
    fn product(&mut self, x: Expr<'g>) -> Expr<'g> {
        let mut shape = if self.rng.u8(..3) == 0 { x.shape()[..x.rank() - 2].to_vec() } else { Vec::new() };
        let (inner, columns, is_transposed) = (x.dim(x.rank() - 1), self.dim(), self.rng.bool());
        shape.extend(if is_transposed { [columns, inner] } else { [inner, columns] });
        let other = self.fresh(x.dtype(), &shape);
        x.matmul(if is_transposed { other.transposed() } else { other })
    }

    /// A plain or depthwise convolution, in either layout. Its padding always leaves room for a window.
    fn convolution(&mut self, x: Expr<'g>) -> Expr<'g> {
        let is_first = self.rng.bool();
        let x = if is_first { x.channels_last() } else { x };
        let slide = |_| {
            let (stride, dilation) = (self.pick(&[1, 1, 2]), self.pick(&[1, 1, 1, 2]));
            let slide = Slide { stride, dilation, ..Slide::plain(self.rng.i64(1..=3).into()) };
            slide.padded_by(slide.span() - 1, self.rng.bool())
        };
        let slides: Vec<Slide> = (2..x.rank()).map(slide).collect();
        let channels = Dim::from(self.builder.sizes().fix(x.dim(x.rank() - 1)));
        let (filters, depth, groups) = if self.rng.u8(..4) == 0 {
            (channels, Dim::ONE, channels)
        } else {
            (self.pick(&SIZES[..13]).into(), channels, Dim::ONE)
        };
        let shape: Vec<Dim> =
            [filters].into_iter().chain(slides.iter().map(|slide| slide.taps)).chain([depth]).collect();
        let y = Conv { slides, groups }.apply(x, self.fresh(x.dtype(), &shape));
        if is_first { y.channels_first() } else { y }
    }

    /// Adds a bias and makes large sums small again. A half type goes through a cast, which always sees it rounded.
    fn after_sums(&mut self, sums: Expr<'g>) -> Expr<'g> {
        let exact = if sums.dtype().bits() == 16 { sums.cast(DType::I32) } else { sums };
        ((exact + self.partner(exact)) % (BOUND + 1.0)).cast(sums.dtype())
    }

    fn step(&mut self, x: Expr<'g>) -> Expr<'g> {
        let (rank, dtype) = (x.rank(), x.dtype());
        let (axis, other_axis) = (self.rng.usize(..rank), self.rng.usize(..rank));
        let (axis, size) = if self.rng.bool() { (rank - 1, x.dim(rank - 1)) } else { (axis, x.dim(axis)) };
        let small = |wide: Expr<'g>| (wide % (BOUND + 1.0)).cast(dtype);
        let mut shape = x.shape();
        match self.rng.u8(..24) {
            0..=2 => {
                let op = self.pick(&[Binary::Add, Binary::Sub, Binary::Mul, Binary::Min, Binary::Max]);
                x.binary(op, self.partner(x)).min(BOUND).max(-BOUND)
            }
            3 => x.less(self.partner(x)).select(-x, self.partner(x).abs()),
            4 => x.cast(self.pick(&TYPES)),
            5 => x.swap_axes(axis, other_axis),
            6 => match self.rng.u8(..3) {
                0 => x.slice_by(axis, size - 1, size, -1),
                1 => x.slice_by(axis, 0, size.div_ceil(2), 2),
                _ => x.slice(axis, size.div_floor(3), size - size.div_floor(3)),
            },
            7 => x.pad(axis, self.rng.i64(0..4), self.rng.i64(0..4), 2.0),
            8 => {
                shape[axis] = self.dim();
                let other = self.fresh(dtype, &shape);
                self.builder.concat(&[other, x, other][self.rng.usize(..2)..], axis)
            }
            9 => {
                self.rng.shuffle(&mut shape);
                let cut = self.rng.usize(..=rank);
                let merged = [Dim::product(&shape[..cut]), Dim::product(&shape[cut..])];
                x.reshape(if self.rng.bool() { &shape } else { &merged })
            }
            10..=12 => {
                let op = self.pick(&[Binary::Add, Binary::Min, Binary::Max]);
                let axes = if axis == other_axis || self.rng.bool() { vec![axis] } else { vec![axis, other_axis] };
                let reduced = small(x.cast(DType::I32).reduce(op, &axes));
                if self.rng.bool() { reduced } else { (x - reduced).min(BOUND).max(-BOUND) }
            }
            13 if size != Dim::ZERO => {
                let count = self.dim();
                x.take(axis, self.fresh(DType::I64, &[count]) % size)
            }
            14 | 17 | 18 if rank > 1 && (dtype.is_float() || dtype == DType::I32) => {
                let product = self.product(x);
                self.after_sums(product)
            }
            19 | 20 if rank > 2 && dtype.is_float() && !x.node().is_empty() => {
                let result = self.convolution(x);
                self.after_sums(result)
            }
            21 if size != Dim::ZERO => {
                shape[axis] = self.dim();
                let (indices, updates) = (self.fresh(DType::I64, &shape) % size, self.fresh(DType::I32, &shape));
                let combine = self.pick(&[None, Some(Binary::Add), Some(Binary::Max)]);
                small(x.cast(DType::I32).scatter_elements(axis, indices, updates, combine))
            }
            22 => small(x.argsort(axis, self.rng.bool())),
            15 if self.builder.sizes().less(2, size) => {
                let mut map: Vec<Affine> = (0..rank).map(|axis| Affine::along(axis, rank + 1)).collect();
                map[axis].steps[rank] = 1;
                shape[axis] = size - 2;
                shape.push(3.into());
                x.reindex(&shape, map).reduce(Binary::Max, &[rank]).squeeze(rank)
            }
            16 => small(x.cast(DType::I32).scan(Binary::Add, axis)),
            _ => x.cast(DType::I32).cast(DType::I4).cast(dtype),
        }
    }

    fn last_step(&mut self, x: Expr<'g>) -> Expr<'g> {
        match self.rng.u8(..8) {
            0 if x.dtype().is_float() => x.softmax(self.rng.usize(..x.rank())),
            1 if x.dtype().is_float() => (x.widen().sigmoid() + (x.widen() / 3.0).erf() + 1.0).cast(x.dtype()),
            2 => x.cast(DType::I32).cast(DType::I4),
            3 => x.less(0.0),
            _ => x,
        }
    }
}

fn random_graph(seed: u64, most_elements: i64) -> Graph {
    let (sizes, mut rng) = (Arc::new(Sizes::default()), Rng::with_seed(seed));
    let dim = |_| {
        let size = if rng.u8(..60) == 0 { 0 } else { SIZES[rng.usize(..SIZES.len())] };
        if rng.bool() { sizes.symbol(size) } else { size.into() }
    };
    let dims = (0..5).map(dim).collect();
    let builder = &Builder::new(sizes.clone());
    let mut generator = Generator { builder, rng, dims, values: Vec::new(), inputs: 0, most_elements };
    let mut shape: Vec<Dim> = (0..generator.rng.usize(1..=4)).map(|_| generator.dim()).collect();
    while generator.hint(Dim::product(&shape)) > most_elements {
        shape.pop();
    }
    let dtype = generator.pick(&TYPES);
    let first = generator.fresh(dtype, &shape);
    generator.values.push(first);
    for _ in 0..generator.rng.usize(1..12) {
        let recent = generator.values.len().saturating_sub(2);
        let x = generator.values[generator.rng.usize(recent..generator.values.len())];
        let next = generator.step(x);
        let operands = builder.graph(&[next]);
        if operands.nodes.iter().all(|node| generator.hint(node.count()) <= most_elements) {
            generator.values.push(next);
        }
    }
    let (other, last) = (generator.pick(&generator.values.clone()), generator.values[generator.values.len() - 1]);
    let outputs = [generator.last_step(last), other];
    builder.check().unwrap();
    builder.graph(&outputs[..generator.rng.usize(1..=2)])
}

fn check(gpu: &Gpu, seed: u64, most_elements: i64) -> Result<(), String> {
    let graph = random_graph(seed, most_elements);
    let reference = sardonyx_cpu::Plan::new(&graph).unwrap();
    let program =
        lower(&graph, gpu.target(seed % 2 == 1), &Folder::default()).map_err(|error| format!("{error}\n{graph}"))?;
    let plan = format!("{graph}\n{}", describe(&program, true));
    let executable = gpu.compile(program).map_err(|error| format!("{error}\n{plan}"))?;

    let (mut rng, guards, hints) = (Rng::with_seed(seed), graph.sizes.guards(), graph.sizes.hints());
    let nearby = |_| hints.iter().map(|hint| hint + [0, 0, 1, -1, 3, 8, -8][rng.usize(..7)]).collect::<Vec<_>>();
    let allowed = |symbols: &Vec<i64>| *symbols != hints && guards.iter().all(|guard| guard.holds(symbols));
    let others: Vec<Vec<i64>> = (0..40).map(nearby).filter(allowed).take(2).collect();
    for symbols in [&hints].into_iter().chain(&others) {
        let shape = |dims: &[Dim]| dims.iter().map(|dim| dim.eval(symbols) as usize).collect::<Vec<_>>();
        let mut inputs = Vec::new();
        for node in &graph.nodes {
            if let Op::Input(number) = node.op {
                inputs.resize(inputs.len().max(number + 1), Tensor::scalar(0));
                inputs[number] = random_tensor(&mut rng, node.dtype, &shape(&node.shape));
            }
        }
        let expected = reference.run(symbols, &inputs).unwrap();
        let outputs: Vec<Output> = expected.iter().map(|tensor| Output::Host(tensor.dtype(), tensor.shape())).collect();
        let actual = executable.run(symbols, &inputs.iter().map(Input::Host).collect::<Vec<_>>(), &outputs);
        let actual = actual.map_err(|error| format!("{error} at sizes {symbols:?}\n{plan}"))?;
        for (expected, actual) in expected.iter().zip(&actual) {
            let tolerance = match expected.dtype() {
                DType::BF16 => 1.0 / 128.0,
                DType::F16 => 1.0 / 1024.0,
                _ => 1e-5,
            };
            let agree = |&(_, (a, b)): &(usize, (f64, f64))| (a - b).abs() <= tolerance * a.abs() + 1e-6;
            if let Some(wrong) =
                expected.floats().into_iter().zip(actual.floats()).enumerate().find(|pair| !agree(pair))
            {
                return Err(format!("(element, (expected, actual)) is {wrong:?} at sizes {symbols:?}\n{plan}"));
            }
        }
    }
    Ok(())
}

/// `RANDOM_GRAPHS=start..end` replaces the test's own seeds.
fn check_all(seeds: std::ops::Range<u64>, most_elements: i64) {
    let chosen = std::env::var("RANDOM_GRAPHS").ok();
    let chosen = chosen.as_ref().and_then(|range| range.split_once(".."));
    let seeds = chosen.map_or(seeds, |(start, end)| start.parse().unwrap()..end.parse().unwrap());
    let gpu = Gpu::open(GpuOptions::default()).unwrap();
    let run = |seed| check(&gpu, seed, most_elements).err().map(|error| (seed, error));
    let failures: Vec<(u64, String)> = seeds.into_par_iter().filter_map(run).collect();
    if let Some((seed, error)) = failures.iter().min_by_key(|(_, error)| error.len()) {
        panic!("seeds {:?} fail. Seed {seed}: {error}", failures.iter().map(|failure| failure.0).collect::<Vec<_>>());
    }
}

#[test]
fn fused_kernels_agree_with_the_cpu_on_the_emulator() {
    sardonyx_emulator::install();
    check_all(0..200, 20_000);
    check_all(200..260, 300_000);
}

#[test]
#[ignore = "needs a GPU"]
fn fused_kernels_agree_with_the_cpu_on_a_gpu() {
    check_all(1000..3000, 6_000_000);
}
