//! How inputs, outputs and weights reach the kernels.
#![allow(unsafe_code, reason = "makes tensors over parts of another")]

use std::sync::Arc;

use sardonyx_cuda::program::{Program, Role};
use sardonyx_cuda::{DeviceTensor, Gpu, Input, Output, Transfer};
use sardonyx_emulator::take_counters;
use sardonyx_ir::{Constant, DType, Error};

use crate::programs::*;

fn part(gpu: &Gpu, whole: &DeviceTensor, start: u64, count: usize) -> DeviceTensor {
    // SAFETY: the tests stay inside `whole`, which the part keeps.
    unsafe { DeviceTensor::from_raw(gpu, whole.address() + 4 * start, DType::F32, &[count], Arc::new(whole.clone())) }
        .unwrap()
}

fn reversed_fours(values: &[f64]) -> Vec<f64> {
    values.chunks(4).rev().flatten().copied().collect()
}

#[test]
fn host_tensors_of_every_size_travel_without_allocating() {
    let executable = gpu().compile(unary("reverse_fours", &[])).unwrap();
    for (count, copies) in [(4, Some(1)), (4096, Some(2)), (40_000, Some(2)), (2_500_000, None)] {
        for factor in [1.0, 2.0] {
            let input = ramp(count, factor);
            take_counters();
            assert!(run_on_host(&executable, &input).unwrap() == reversed_fours(&input.floats()));
        }
        let counters = take_counters();
        assert_eq!((counters.allocations, counters.synchronizations), (0, 1));
        assert!(copies.is_none_or(|copies| copies == counters.copies));
    }
}

#[test]
fn results_that_are_kept_stay_as_they_were() {
    let gpu = gpu();
    let tensors = (0..3).map(|i| DeviceTensor::upload(&gpu, &ramp(20_000, i as f32)).unwrap().download().unwrap());
    for (i, tensor) in tensors.collect::<Vec<_>>().iter().enumerate() {
        assert!(tensor.bytes() == ramp(20_000, i as f32).bytes());
    }
}

#[test]
fn misaligned_and_overlapping_tensors_are_staged() {
    let gpu = gpu();
    let executable = gpu.compile(unary("reverse_fours", &[])).unwrap();
    for (from, to) in [(0, 600), (1, 600), (0, 603), (0, 0), (0, 8), (8, 0), (3, 3)] {
        let whole = DeviceTensor::upload(&gpu, &ramp(1200, 1.0)).unwrap();
        let mut expected = floats(&whole);
        let result = reversed_fours(&expected[from..][..520]);
        expected[to..][..520].copy_from_slice(&result);
        run_on_device(&executable, &part(&gpu, &whole, from as u64, 520), &part(&gpu, &whole, to as u64, 520));
        assert_eq!(floats(&whole), expected, "from {from} to {to}");
    }
}

#[test]
fn a_pair_that_may_share_memory_is_updated_in_place() {
    let gpu = gpu();
    let (executable, state) = (gpu.compile(doubling(1)).unwrap(), DeviceTensor::upload(&gpu, &ramp(9, 1.0)).unwrap());
    take_counters();
    (0..3).for_each(|_| run_on_device(&executable, &state, &state));
    assert_eq!(take_counters().copies, 0);
    assert_eq!(floats(&state), ramp(9, 8.0).floats());
}

#[test]
fn outputs_come_in_order_and_may_not_overlap() {
    let (gpu, mut program) = (gpu(), Program::default());
    let [second, x, first] =
        [Role::Output(1), Role::Input(0), Role::Output(0)].map(|r| buffer(&mut program, r, count()));
    call(&mut program, "add", &[x, x, first]);
    call(&mut program, "add", &[x, first, second]);
    let (executable, input) = (gpu.compile(program).unwrap(), ramp(5, 1.0));
    let run = |outputs: &[Output]| executable.run(&[5], &[Input::Host(&input)], outputs);

    let host = Output::Host(DType::F32, &[5]);
    let both: Vec<_> = run(&[host, host]).unwrap().iter().map(|tensor| tensor.floats()).collect();
    assert_eq!(both, [ramp(5, 2.0).floats(), ramp(5, 3.0).floats()]);
    let shared = DeviceTensor::uninit(&gpu, DType::F32, &[5]).unwrap();
    assert!(matches!(run(&[Output::Device(&shared); 2]), Err(Error::Input(text)) if text.contains("overlapping")));
}

#[test]
fn programs_share_their_weights() {
    let (gpu, weight) = (gpu(), Constant(ramp(1 << 20, 1.0)));
    let executables = [(); 2].map(|()| {
        let mut program = Program::default();
        let [x, y] = [Role::Input(0), Role::Output(0)].map(|role| buffer(&mut program, role, count()));
        let w = buffer(&mut program, Role::Weight(weight.clone()), weight.count().into());
        call(&mut program, "add", &[x, w, y]);
        gpu.compile(program).unwrap()
    });
    assert_eq!(gpu.peak_bytes(), weight.bytes().len());
    for executable in executables {
        assert_eq!(run_on_host(&executable, &ramp(7, 2.0)).unwrap(), ramp(7, 3.0).floats());
    }
}

#[test]
fn a_batch_of_transfers_keeps_its_order_and_waits_once() {
    let gpu = gpu();
    for count in [0, 5, 100_000, 2_500_001] {
        let data = ramp(count, 1.0);
        let [a, b] = [(); 2].map(|()| DeviceTensor::uninit(&gpu, DType::F32, &[count]).unwrap());
        let mut back = vec![0; a.bytes()];
        let transfers = vec![
            Transfer::Upload { to: a.address(), from: data.bytes() },
            Transfer::OnDevice { to: b.address(), from: a.address(), bytes: a.bytes() },
            Transfer::Download { to: &mut back, from: b.address() },
        ];
        take_counters();
        // SAFETY: the ranges are whole tensors of our own.
        unsafe { gpu.transfer(transfers) }.unwrap();
        assert_eq!(take_counters().synchronizations, 1);
        assert!(back == data.bytes());
    }
}
