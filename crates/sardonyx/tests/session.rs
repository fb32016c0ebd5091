//! The public interface, on the CPU and on the emulated GPU.

use std::sync::Arc;

use sardonyx::{DType, Data, Destination, Device, DeviceTensor, Error, Item, Options, Session, Supplier, Tensor};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const DEVICES: [Device; 2] = [Device::Cpu, Device::Cuda(0)];

fn open(path: &str, device: Device) -> sardonyx::Result<Session> {
    sardonyx_emulator::install();
    Session::open(format!("{ROOT}/{path}"), &Options { device, ..Options::default() })
}

fn digits(device: Device) -> Session {
    open("examples/digits/model.onnx", device).unwrap()
}

/// Pictures of the digit 1.
fn ones(count: usize) -> Tensor {
    let stroke = (0..count * 63).map(|at| f32::from(at % 7 == 3 && (7..56).contains(&(at % 63))));
    Tensor::new(&[count, 9, 7], stroke.collect()).unwrap()
}

#[test]
fn threads_share_a_session() {
    for device in DEVICES {
        let session = Arc::new(digits(device));
        assert_eq!(session.gpu().is_some(), device != Device::Cpu);
        let threads = [2, 3, 2, 5].map(|count| {
            let session = session.clone();
            (count, std::thread::spawn(move || session.run([("pixels", ones(count))]).unwrap()))
        });
        for (count, thread) in threads {
            assert_eq!(*thread.join().unwrap()[0].values::<i64>().unwrap(), vec![1; count]);
        }
    }
}

#[test]
fn outputs_go_where_the_binding_says() {
    let session = digits(Device::Cuda(0));
    let gpu = session.gpu().unwrap();
    let mut binding = session.binding();
    binding.inputs[0] = Item::Tensor(Data::Device(DeviceTensor::upload(gpu, &ones(3)).unwrap()));
    let cleared = || DeviceTensor::upload(gpu, &Tensor::new(&[3], vec![0i64; 3]).unwrap()).unwrap();
    let (bound, supplied) = (cleared(), cleared());
    let address = supplied.address();
    let supplier = Supplier(Arc::new(move |position, dtype, shape| {
        assert_eq!((position, dtype, shape), (0, DType::I64, &[3][..]));
        Ok(Destination::Into(supplied.clone()))
    }));
    for destination in
        [Destination::Host, Destination::Device, Destination::Into(bound.clone()), Destination::Supplied(supplier)]
    {
        binding.outputs[0] = destination.clone();
        let [Item::Tensor(digit), Item::None] = &session.run_bound(&binding).unwrap()[..] else { panic!("one output") };
        match (destination, digit) {
            (Destination::Host, Data::Host(_)) | (Destination::Device, Data::Device(_)) => {}
            (Destination::Into(_), Data::Device(digit)) => assert_eq!(digit.address(), bound.address()),
            (Destination::Supplied(_), Data::Device(digit)) => assert_eq!(digit.address(), address),
            other => panic!("{other:?}"),
        }
        assert_eq!(*digit.to_host().unwrap().values::<i64>().unwrap(), [1; 3]);
    }
}

#[test]
fn errors_have_their_kinds() {
    let broken = |case| open(&format!("tests/cases/broken/{case}/model.onnx"), Device::Cpu).err().unwrap();
    assert!(matches!(broken("absent"), Error::Io(_)));
    assert!(matches!(broken("git_lfs_pointer"), Error::Model(_)));
    assert!(matches!(broken("operator_nobody_has"), Error::Unsupported(_)));
    assert!(matches!(open("examples/digits/model.onnx", Device::Cuda(9)), Err(Error::Device(_))));
    for session in DEVICES.map(digits) {
        assert!(matches!(session.run([("pictures", ones(1))]), Err(Error::Input(_))));
        assert!(matches!(session.run([("pixels", Tensor::scalar(1f32))]), Err(Error::Input(_))));
        assert!(matches!(session.run_until(&session.binding(), &|| true), Err(Error::Cancelled(_))));
    }
}

#[test]
fn each_broken_case_is_refused_with_its_cause() {
    let folders = std::fs::read_dir(format!("{ROOT}/tests/cases/broken")).unwrap().map(|entry| entry.unwrap().path());
    let cases: Vec<_> = folders.filter(|path| path.is_dir()).collect();
    assert!(!cases.is_empty());
    for case in cases {
        let expected: serde_json::Value =
            serde_json::from_slice(&std::fs::read(case.join("expect.json")).unwrap()).unwrap();
        let error =
            Session::open(case.join("model.onnx"), &Options { device: Device::Cpu, ..Options::default() }).err();
        let message = error.unwrap().to_string().replace(case.to_str().unwrap(), "").to_lowercase();
        let mut words = expected["mentions_any"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
        assert!(words.any(|word| message.contains(word)), "{case:?}: {message}");
    }
}

#[test]
fn a_fallback_says_why() {
    assert!(digits(Device::Auto).gpu().is_some());
    let session = digits(Device::CudaOrCpu(9));
    assert!(session.gpu().is_none() && session.warning().unwrap().contains("GPU 9"));
}

#[test]
fn a_panic_fails_only_its_own_run() {
    let session = digits(Device::Cuda(0));
    let mut binding = session.binding();
    binding.inputs[0] = Item::Tensor(Data::Host(ones(2)));
    binding.outputs[0] = Destination::Supplied(Supplier(Arc::new(|_, _, _| panic!("no buffer today"))));
    assert_eq!(session.run_bound(&binding).unwrap_err(), Error::Internal("no buffer today".into()));
    assert_eq!(*session.run([("pixels", ones(2))]).unwrap()[0].values::<i64>().unwrap(), [1; 2]);
}
