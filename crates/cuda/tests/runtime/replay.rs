//! What a run costs in the steady state, and that graphs follow the caller's memory.

use sardonyx_cuda::program::Role;
use sardonyx_cuda::{DeviceTensor, Input, Output};
use sardonyx_emulator::{Counters, take_counters};
use sardonyx_ir::{Atom, DType, Dim};

use crate::programs::*;

#[test]
fn a_repeated_run_is_one_launch_and_one_wait() {
    let gpu = gpu();
    let [x, y] = [1.0, 0.0].map(|factor| DeviceTensor::upload(&gpu, &ramp(100, factor)).unwrap());
    for steps in [1, 5] {
        let executable = gpu.compile(doubling(steps)).unwrap();
        for _ in 0..3 {
            take_counters();
            run_on_device(&executable, &x, &y);
        }
        let expected = Counters { calls: 3, graph_launches: 1, synchronizations: 1, ..Counters::default() };
        assert_eq!(take_counters(), expected);
        assert_eq!(floats(&y), ramp(100, 2f32.powi(steps as i32)).floats());
    }
}

#[test]
fn rotating_buffers_patches_only_the_kernels_that_touch_them() {
    let gpu = gpu();
    for (program, factor, patches, library_calls) in [(doubling(5), 32.0, 2, 0), (products(), 4.0, 1, 1)] {
        let executable = gpu.compile(program).unwrap();
        let pairs = [1.0, 2.0, 3.0].map(|x| [x, 0.0].map(|x| DeviceTensor::upload(&gpu, &ramp(70, x)).unwrap()));
        for turn in 0..7 {
            let [x, y] = &pairs[turn % 3];
            x.write(&ramp(70, turn as f32)).unwrap();
            take_counters();
            run_on_device(&executable, x, y);
            let counters = take_counters();
            assert_eq!(floats(y), ramp(70, turn as f32 * factor).floats());
            if turn > 1 {
                assert_eq!((counters.graph_launches, counters.graphs_built, counters.kernel_launches), (1, 0, 0));
                assert_eq!((counters.patches, counters.library_calls), (patches, library_calls));
            }
        }
    }
}

#[test]
fn tensors_that_are_made_for_each_run_keep_their_addresses() {
    let gpu = gpu();
    let tensors = || [(); 3].map(|()| DeviceTensor::uninit(&gpu, DType::F32, &[70]).unwrap());
    drop([tensors(), tensors()]);
    let [first, second] = [(); 2].map(|()| tensors().each_ref().map(DeviceTensor::address));
    assert_eq!(first, second);
}

#[test]
fn graphs_follow_an_arena_that_moves() {
    let gpu = gpu();
    for (program, factor) in [(doubling(3), 8.0), (products(), 4.0)] {
        let executable = gpu.compile(program).unwrap();
        for count in [10, 10, 10, 300_000, 10, 10] {
            take_counters();
            assert_eq!(run_on_host(&executable, &ramp(count, 1.0)).unwrap(), ramp(count, factor).floats());
        }
        assert_eq!(take_counters().graph_launches, 1);
    }
}

#[test]
fn a_size_that_few_kernels_depend_on_is_patched_into_the_graph() {
    let (mut program, length) = (doubling(8), Dim::from(Atom::Symbol(1)));
    let [mask, doubled, tripled] =
        [Role::Input(1), Role::Scratch, Role::Output(1)].map(|role| buffer(&mut program, role, length));
    call_over(length, &mut program, "add", &[mask, mask, doubled]);
    program.launches.rotate_right(1);
    call_over(length, &mut program, "add", &[mask, doubled, tripled]);
    let (executable, x) = (gpu().compile(program).unwrap(), ramp(10, 1.0));
    take_counters();
    for length in (2..300).chain([70_000, 5]) {
        let mask = ramp(length, 1.0);
        let outputs = [&x, &mask].map(|like| Output::Host(DType::F32, like.shape()));
        let results = executable.run(&[10, length as i64], &[Input::Host(&x), Input::Host(&mask)], &outputs).unwrap();
        assert_eq!(results[0].floats(), ramp(10, 256.0).floats());
        assert_eq!(results[1].floats(), ramp(length, 3.0).floats());
    }
    let counters = take_counters();
    assert_eq!((counters.graphs_built, counters.graph_launches, counters.kernel_launches), (1, 299, 10));
    assert!(counters.patches < 3 * 299, "{counters:?}");
}

#[test]
fn new_sizes_build_no_graph_until_they_come_again() {
    let gpu = gpu();
    for (program, factor, library_calls) in [(doubling(30), 2f32.powi(30), 0), (products(), 4.0, 2)] {
        let executable = gpu.compile(program).unwrap();
        executable.rehearse(&[2000]).unwrap();
        let run = |count: usize| {
            take_counters();
            assert_eq!(run_on_host(&executable, &ramp(count, 1.0)).unwrap(), ramp(count, factor).floats());
            take_counters()
        };
        for count in (2..2000).step_by(74) {
            let counters = run(count);
            assert_eq!((counters.graphs_built, counters.allocations, counters.library_calls), (0, 0, library_calls));
            assert!(counters.kernel_launches <= 4, "{counters:?}");
        }
        assert_eq!((run(76).graphs_built, run(76).graph_launches, run(76).patches), (1, 1, 0));
    }
}

#[test]
fn memory_stays_flat_over_many_sizes_and_long_chains() {
    let gpu = gpu();
    let executable = gpu.compile(doubling(40)).unwrap();
    run_on_host(&executable, &ramp(50_000, 1.0)).unwrap();
    let peak = gpu.peak_bytes();
    assert!(peak < 40 * 50_000 * 4 / 3, "scratch buffers share memory, but {peak} bytes are held");
    for count in (2..400).flat_map(|count| [count, count]) {
        assert_eq!(run_on_host(&executable, &ramp(count, 1.0)).unwrap(), ramp(count, 2f32.powi(40)).floats());
    }
    assert_eq!(gpu.peak_bytes(), peak);
}

#[test]
fn threads_share_an_executable() {
    let executable = gpu().compile(products()).unwrap();
    std::thread::scope(|scope| {
        for thread in 1..=16 {
            let executable = &executable;
            scope.spawn(move || {
                for count in (0..30).map(|turn| 2 + 2 * ((turn * thread) % 5)) {
                    let result = run_on_host(executable, &ramp(count, thread as f32)).unwrap();
                    assert_eq!(result, ramp(count, 4.0 * thread as f32).floats());
                }
            });
        }
    });
}

#[test]
fn a_profile_lists_every_launch() {
    let gpu = gpu();
    let executable = gpu.compile(products()).unwrap();
    gpu.start_profile();
    assert_eq!(run_on_host(&executable, &ramp(8, 1.0)).unwrap(), ramp(8, 4.0).floats());
    let profile = gpu.finish_profile();
    let seen: Vec<_> = profile.iter().map(|launch| (&*launch.name, launch.bytes)).collect();
    assert_eq!(seen, [("add_kernel", 64), ("cuBLASLt", 80), ("add_kernel", 64), ("cuBLASLt", 80)]);
    assert_eq!(profile[1].start, profile[0].seconds);
}
