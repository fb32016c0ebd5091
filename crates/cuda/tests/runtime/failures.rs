//! Errors end one run and leave the session usable.

use sardonyx_cuda::DeviceTensor;
use sardonyx_cuda::program::Work;
use sardonyx_ir::{DType, Error};

use crate::programs::*;

#[test]
fn a_fault_fails_only_its_run() {
    let executable = gpu().compile(unary("refuse_negatives", &["a value is negative"])).unwrap();
    for _ in 0..3 {
        assert_eq!(run_on_host(&executable, &ramp(9, -1.0)), Err(Error::Input("a value is negative".into())));
        assert_eq!(run_on_host(&executable, &ramp(9, 1.0)).unwrap(), ramp(9, 1.0).floats());
    }
}

#[test]
fn the_limit_drops_what_can_be_made_again_and_then_names_the_sizes() {
    let gpu = gpu_with_limit(Some(3 << 20));
    let executable = gpu.compile(doubling(3)).unwrap();
    let small = || assert_eq!(run_on_host(&executable, &ramp(9, 1.0)).unwrap(), ramp(9, 8.0).floats());
    small();
    drop(DeviceTensor::uninit(&gpu, DType::U8, &[3 << 20]).unwrap());
    small();
    let Err(Error::Memory(text)) = run_on_host(&executable, &ramp(1 << 20, 1.0)) else {
        panic!("the limit was ignored")
    };
    assert!(text.contains("16.0 MiB") && text.contains("gpu_mem_limit is 3.0 MiB"), "{text}");
    small();
    assert!(gpu.peak_bytes() <= 3 << 20);
}

#[test]
fn a_full_device_is_an_error() {
    let Err(Error::Memory(text)) = DeviceTensor::uninit(&gpu(), DType::U8, &[1 << 39]) else { panic!("it fitted") };
    assert!(text.contains("524288.0 MiB are needed"), "{text}");
}

#[test]
fn a_kernel_that_does_not_compile_is_named_among_those_of_its_batch() {
    // More kernels than threads, so that none is compiled alone.
    let mut program = doubling(40);
    for (number, launch) in program.launches.iter_mut().enumerate() {
        let Work::Kernel(kernel) = &mut launch.work else { unreachable!() };
        let last_line = if number == 7 { "int value = undeclared;".into() } else { format!("// Kernel {number}.") };
        kernel.source = format!("{}\n{last_line}\n", kernel.source).into();
    }
    let Err(Error::Internal(text)) = gpu().compile(program) else { panic!("it compiled") };
    assert!(text.contains("the kernel add_kernel:") && text.contains("undeclared"), "{text}");
}
