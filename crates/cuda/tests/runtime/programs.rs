//! Programs written by hand over float32 vectors of `count()` elements.

use sardonyx_cuda::program::{Argument, Blas, Buffer, Kernel, Launch, Matrix, Pointer, Program, Role, Work};
use sardonyx_cuda::{DeviceTensor, Executable, Gpu, GpuOptions, Input, Output};
use sardonyx_ir::{Atom, Constant, DType, Dim, Result, Tensor};

pub fn gpu_with_limit(memory_limit: Option<usize>) -> Gpu {
    sardonyx_emulator::install();
    Gpu::open(GpuOptions { memory_limit, ..GpuOptions::default() }).unwrap()
}

pub fn gpu() -> Gpu {
    gpu_with_limit(None)
}

pub fn count() -> Dim {
    Atom::Symbol(0).into()
}

pub fn buffer(program: &mut Program, role: Role, elements: Dim) -> Pointer {
    program.buffers.push(Buffer { role, bytes: elements * 4 });
    Pointer { buffer: program.buffers.len() - 1, offset: Dim::ZERO }
}

fn launch(program: &mut Program, work: Work) {
    program.launches.push(Launch { work, origins: vec!["a node".into()], flops: Dim::ZERO, operands: None });
}

/// Calls a function of kernels.cuh with the pointers, the count, and the fault word if the program has faults.
pub fn call(program: &mut Program, function: &str, pointers: &[Pointer]) {
    call_over(count(), program, function, pointers);
}

pub fn call_over(count: Dim, program: &mut Program, function: &str, pointers: &[Pointer]) {
    let mut arguments: Vec<_> = pointers.iter().map(|&pointer| Argument::Pointer(pointer)).collect();
    arguments.push(Argument::I32(count));
    arguments.extend(program.faults.first().map(|_| Argument::Fault));
    let type_of = |argument: &Argument| match argument {
        Argument::Pointer(_) => "f32*",
        Argument::Fault => "u32*",
        _ => "int",
    };
    let parameters: Vec<_> = arguments.iter().enumerate().map(|(i, a)| format!("{} a{i}", type_of(a))).collect();
    let names: Vec<_> = (0..arguments.len()).map(|i| format!("a{i}")).collect();
    let (base, parameters, names) = (include_str!("kernels.cuh"), parameters.join(", "), names.join(", "));
    let name = format!("{function}_kernel");
    let source = format!("{base}extern \"C\" __global__ void {name}({parameters}) {{ {function}({names}); }}").into();
    let grid = [count.div_ceil(64), Dim::ONE, Dim::ONE];
    launch(
        program,
        Work::Kernel(Kernel {
            name,
            source,
            grid,
            threads: 64,
            shared_bytes: 0,
            cluster: 1,
            is_cooperative: false,
            arguments,
        }),
    );
}

/// One kernel from input 0 to output 0.
pub fn unary(function: &str, faults: &[&str]) -> Program {
    let mut program = Program { faults: faults.iter().map(|&text| text.into()).collect(), ..Program::default() };
    let pointers = [Role::Input(0), Role::Output(0)].map(|role| buffer(&mut program, role, count()));
    call(&mut program, function, &pointers);
    program
}

/// Doubles its input `steps` times, with a kernel for each.
pub fn doubling(steps: usize) -> Program {
    let mut program = Program::default();
    program.in_place.last_reads.insert(0, 0);
    program.in_place.first_writes.insert(0, 1);
    let mut from = buffer(&mut program, Role::Input(0), count());
    for step in 1..=steps {
        let to = buffer(&mut program, if step == steps { Role::Output(0) } else { Role::Scratch }, count());
        call(&mut program, "add", &[from, from, to]);
        from = to;
    }
    program
}

/// Swaps neighbouring elements and doubles them, twice over: a kernel, a product, a kernel and a product.
pub fn products() -> Program {
    let mut program = Program::default();
    let swap = Constant(Tensor::new(&[2, 2], vec![0f32, 1.0, 1.0, 0.0]).unwrap());
    let swap = buffer(&mut program, Role::Weight(swap), 4.into());
    let mut from = buffer(&mut program, Role::Input(0), count());
    for role in [Role::Scratch, Role::Output(0)] {
        let [doubled, d] = [Role::Scratch, role].map(|role| buffer(&mut program, role, count()));
        call(&mut program, "add", &[from, from, doubled]);
        let [a, b] = [doubled, swap].map(|pointer| Matrix {
            pointer,
            row_major: true,
            leading: 2.into(),
            batch_stride: Dim::ZERO,
        });
        let (dtype, batch, m, n, k) = (DType::F32, Dim::ONE, count().div_floor(2), 2.into(), 2.into());
        let blas = Blas {
            dtype,
            widens: false,
            tf32: false,
            batch,
            m,
            n,
            k,
            a,
            b,
            c: None,
            d,
            alpha: 1.0,
            bias: None,
            relu: false,
        };
        launch(&mut program, Work::Blas(Box::new(blas)));
        from = d;
    }
    program
}

/// `count` distinct values times `factor`.
pub fn ramp(count: usize, factor: f32) -> Tensor {
    Tensor::new(&[count], (1..=count).map(|i| i as f32 * factor).collect()).unwrap()
}

pub fn run_on_host(executable: &Executable, input: &Tensor) -> Result<Vec<f64>> {
    let outputs = [Output::Host(DType::F32, input.shape())];
    Ok(executable.run(&[input.count() as i64], &[Input::Host(input)], &outputs)?[0].floats())
}

pub fn run_on_device(executable: &Executable, input: &DeviceTensor, output: &DeviceTensor) {
    executable.run(&[input.shape()[0] as i64], &[Input::Device(input)], &[Output::Device(output)]).unwrap();
}

pub fn floats(tensor: &DeviceTensor) -> Vec<f64> {
    tensor.download().unwrap().floats()
}
