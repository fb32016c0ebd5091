//! The formulas of sizes, which a process stores in one place, go with their plans. The count is the process's, so
//! this is the only test in its program.

use std::path::Path;

use sardonyx::{Device, Options, Port, Session, Tensor};
use sardonyx_ir::Formulas;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn open(path: impl AsRef<Path>, device: Device) -> Session {
    Session::open(path, &Options { device, ..Options::default() }).unwrap()
}

/// Whether a run on zeros succeeds, with this value for every size that the model leaves open.
fn runs(session: &Session, size: usize) -> bool {
    let zeros = |port: &Port| {
        let (dtype, shape) = (port.dtype?, port.guess_shape(size)?);
        Tensor::from_storage(dtype, &shape, vec![0; dtype.bytes(shape.iter().product())]).ok()
    };
    session.run(session.inputs().iter().filter_map(|port| Some((port.name.as_str(), zeros(port)?)))).is_ok()
}

#[test]
fn formulas_go_with_their_sessions() {
    sardonyx_emulator::install();
    let digits = format!("{ROOT}/examples/digits/model.onnx");
    let lasting = open(&digits, Device::Cpu);
    assert!(runs(&lasting, 2));
    let kept = Formulas::stored();
    assert!(kept > 0);

    for device in [Device::Cpu, Device::Cuda(0)] {
        let session = &open(&digits, device);
        std::thread::scope(|scope| {
            for size in [1, 3, 70] {
                scope.spawn(move || assert!(runs(session, size) && runs(session, size + 2)));
            }
        });
        session.start_profile();
        assert!(runs(session, 3) && session.finish_profile().is_some());
    }
    assert_eq!(Formulas::stored(), kept);

    // Zeros don't suit every model, and a run that fails must leave nothing behind either.
    let cases = std::fs::read_dir(format!("{ROOT}/tests/cases/valid")).unwrap();
    let sessions = cases.map(|case| open(case.unwrap().path().join("model.onnx"), Device::Cpu));
    assert!(sessions.filter(|session| runs(session, 4)).count() > 40);
    assert_eq!(Formulas::stored(), kept);
    assert!(std::thread::spawn(move || runs(&lasting, 5)).join().unwrap());
    assert_eq!(Formulas::stored(), 0);
}
