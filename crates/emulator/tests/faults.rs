//! The emulator notices what a kernel does wrong.
#![allow(unsafe_code, reason = "launches through the bare driver")]

use sardonyx_driver::{Arguments, Context, DeviceMemory, Geometry, Kernel, Module, Result, Source, Stream, compile};

fn run(mode: u64, threads: u32, shared_bytes: u32, arguments: usize) -> Result<[i32; 2]> {
    sardonyx_emulator::install();
    let context = Context::open(0)?;
    let (_entered, stream, memory) = (context.enter()?, Stream::new(context)?, DeviceMemory::new(context, 8)?);
    let cubin = compile(&[Source { entry: "faults", text: include_str!("faults.cu") }], &[], 80)?.cubin;
    let (mut arguments, mut sums) = (Arguments::new(std::iter::repeat_n(1, arguments)), [0; 2]);
    arguments.set(0, &[memory.address(), mode]);
    let geometry = Geometry { grid: [1; 3], threads, shared_bytes, cluster: 1, is_cooperative: false };
    // SAFETY: the emulator confines the kernel's faults, and we wait before anything is dropped.
    unsafe {
        let kernel = Kernel::new(&Module::load(context, &cubin)?, "faults")?;
        kernel.launch(&stream, &geometry, &arguments, false)?;
        stream.synchronize()?;
        stream.download(sums.as_mut_ptr().cast(), memory.address(), 8)?;
    }
    stream.synchronize().map(|()| sums)
}

#[test]
fn faults_show_and_leave_the_emulator_usable() {
    let right = [(32..64).sum(), (0..32).sum()];
    for (mode, fault) in [(1, "unset shared memory"), (2, "a missing barrier")] {
        assert_ne!(run(mode, 64, 0, 2).unwrap(), right, "{fault}");
    }
    for (mode, fault) in [(3, "a write past the end"), (4, "a read past the end"), (5, "misalignment"), (6, "deadlock")]
    {
        assert!(run(mode, 64, 0, 2).is_err(), "{fault}");
    }
    assert!(run(0, 1025, 0, 2).is_err() && run(0, 64, 48 << 10, 2).is_err() && run(0, 64, 0, 3).is_err());
    assert_eq!(run(0, 64, 0, 2).unwrap(), right);
}
