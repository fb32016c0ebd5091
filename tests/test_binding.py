"""`IOBinding`, `OrtValue` and DLPack."""

import gc
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import sardonyx
from harness import BF16, CUDA, DIGITS, F32, Backend, assert_close, bind, model
from sardonyx import OrtValue

PAIR = model("(float[n, 3] x) => (float[n, 3] twice, float[n, 3] minus)", "twice = Add(x, x)", "minus = Neg(x)")
X = np.arange(12, dtype=F32).reshape(4, 3)


def test_value_describes_itself(backend: Backend) -> None:
    value = backend.value(X)
    assert (value.device_name(), value.shape(), value.data_type()) == (backend.device, [4, 3], "tensor(float)")
    assert (value.element_type(), value.tensor_size_in_bytes()) == (onnx.TensorProto.FLOAT, 48)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    address = value.data_ptr()
    value.update_inplace(-X)
    assert value.data_ptr() == address
    assert_close(np.asarray(value), -X)
    with pytest.raises(sardonyx.InvalidArgument, match=r"float32\[4, 3\].*float32\[3, 4\]"):
        value.update_inplace(X.T)


def test_value_from_shape_and_type(backend: Backend) -> None:
    value = OrtValue.ortvalue_from_shape_and_type([2, 0, 5], onnx.TensorProto.BFLOAT16, backend.device)
    assert_close(value.numpy(), np.zeros((2, 0, 5), BF16))
    bits = OrtValue.ortvalue_from_numpy_with_onnx_type(X.astype(BF16).view(np.uint16), onnx.TensorProto.BFLOAT16)
    assert_close(bits.numpy(), X.astype(BF16))


def test_outputs_that_runs_allocate_outlive_later_runs(backend: Backend) -> None:
    session = backend.open(PAIR)
    binding = session.io_binding()
    binding.bind_output("minus", backend.device)
    binding.bind_output("twice")
    kept: list[tuple] = []
    for rows in (4, 4, 4, 2):
        binding.bind_cpu_input("x", X[:rows] + len(kept))
        session.run_with_iobinding(binding)
        kept.append((X[:rows] + len(kept), *binding.get_outputs()))
    assert_close(binding.copy_outputs_to_cpu()[0], -kept[-1][0])
    del session, binding
    gc.collect()
    for x, minus, twice in kept:
        assert (minus.device_name(), twice.device_name()) == (backend.device, "cpu")
        assert_close(minus.numpy(), -x)
        assert_close(twice.numpy(), 2 * x)


def test_an_output_on_the_device_never_shares_an_input(backend: Backend) -> None:
    session = backend.open(model("(float[4, 3] x) => (float[4, 3] y)", "y = Identity(x)"))
    x = backend.value(X)
    (y,) = session.run_with_ort_values(None, {"x": x})
    x.update_inplace(-X)
    assert y.device_name() == backend.device
    assert_close(y.numpy(), X)


def test_host_addresses(backend: Backend) -> None:
    session, x, y = backend.open(PAIR), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("minus", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    for _ in range(3):
        x += 1
        session.run_with_iobinding(binding)
        assert_close(y, -x)


def test_a_bound_array_is_read_at_each_run_in_any_layout(backend: Backend) -> None:
    session = backend.open(model("(int4[3, 2] x) => (int8[3, 2] y)", "y = Cast<to = 3>(x)"))
    x, binding = np.zeros((2, 3), ml_dtypes.int4).T, session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    for value in (3, -5):
        x[0, 1] = value
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu()[0], x.astype(np.int8))


def test_synchronizing(backend: Backend) -> None:
    session, y = backend.open(PAIR), backend.value(np.zeros_like(X))
    binding = bind(session, {"x": backend.value(X)}, {"twice": y})
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert_close(y.numpy(), 2 * X)


@pytest.mark.parametrize("wrong", [np.zeros((3, 3), F32), np.zeros((3, 4), F32), np.zeros((4, 3), np.int32)])
def test_a_buffer_that_does_not_fit_is_refused_and_untouched(backend: Backend, wrong: np.ndarray) -> None:
    session, buffer = backend.open(PAIR), backend.value(wrong)
    with pytest.raises(sardonyx.InvalidArgument, match="minus"):
        session.run_with_iobinding(bind(session, {"x": backend.value(X)}, {"minus": buffer}))
    assert_close(buffer.numpy(), wrong)


def test_misuse_is_explained(backend: Backend) -> None:
    session = backend.open(PAIR)
    binding = bind(session, {"x": backend.value(X)}, {})
    with pytest.raises(sardonyx.InvalidArgument, match="no output"):
        session.run_with_iobinding(binding)
    with pytest.raises(sardonyx.InvalidArgument, match='"twice"'):
        binding.bind_output("thrice")
    binding.bind_output("twice")
    with pytest.raises(sardonyx.InvalidArgument, match="not run"):
        binding.get_outputs()
    with pytest.raises(sardonyx.InvalidArgument, match="another session"):
        backend.open(PAIR).run_with_iobinding(binding)
    binding.clear_binding_inputs()
    with pytest.raises(sardonyx.InvalidArgument, match='"x"'):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("dtype", [F32, BF16, np.dtype(bool), np.dtype(np.uint16), np.dtype(np.int64)], ids=str)
@pytest.mark.on("emulator", "gpu")
def test_dlpack_shares_device_memory(backend: Backend, dtype: np.dtype) -> None:
    first = backend.value(X.astype(dtype))
    second, address = OrtValue.from_dlpack(first), first.data_ptr()
    del first
    gc.collect()
    assert (second.data_ptr(), second.__dlpack_device__()) == (address, (2, 0))
    assert_close(second.numpy(), X.astype(dtype))


def test_dlpack_shares_host_memory() -> None:
    assert np.from_dlpack(OrtValue.from_dlpack(X)).ctypes.data == X.ctypes.data


@pytest.mark.on("gpu")
def test_pytorch_tensors_on_a_side_stream(backend: Backend) -> None:
    torch = pytest.importorskip("torch", reason="PyTorch is no dependency of the tests")
    session, x = backend.open(PAIR), torch.zeros(4, 3, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, 5):
            torch.cuda._sleep(50_000_000)
            x += 1
            twice, _ = session.run_with_ort_values(None, {"x": x})
            shared = torch.from_dlpack(twice)
            assert shared.data_ptr() == twice.data_ptr()
            assert (shared == 2 * step).all()
    with pytest.raises(sardonyx.InvalidArgument, match="contiguous"):
        session.run(None, {"x": torch.zeros(3, 4, device="cuda").T})


@pytest.mark.on("gpu")
def test_cupy_arrays(backend: Backend) -> None:
    cupy = pytest.importorskip("cupy", reason="CuPy is no dependency of the tests")
    session, x, y = backend.open(PAIR), cupy.asarray(X), cupy.zeros(X.shape, F32)
    (minus,) = session.run_with_ort_values(["minus"], {"x": x})
    assert cupy.from_dlpack(minus).data.ptr == minus.data_ptr()
    session.run_with_iobinding(bind(session, {"x": minus}, {"twice": y}))
    assert_close(y.get(), -2 * X)


@pytest.mark.on("gpu")
@pytest.mark.parametrize("order", [1, -1], ids=["first", "second"])
def test_beside_pytorch(order: int) -> None:
    pytest.importorskip("torch", reason="PyTorch is no dependency of the tests")
    ours = (
        f"import json, sardonyx; session = sardonyx.InferenceSession('model.onnx', providers=['{CUDA}'])\n"
        "assert session.run(None, {'pixels': 4096 * json.load(open('42.json'))})[0].tolist() == 4096 * [4, 2]\n"
    )
    theirs = "import torch; x = torch.ones(64, 64, device='cuda'); assert (x @ x == 64).all()\n"
    subprocess.run([sys.executable, "-c", 2 * "".join([ours, theirs][::order])], cwd=DIGITS, check=True)


@pytest.mark.on("gpu")
def test_user_compute_stream() -> None:
    torch = pytest.importorskip("torch", reason="PyTorch is no dependency of the tests")
    stream = torch.cuda.Stream()
    providers = [(CUDA, {"user_compute_stream": str(stream.cuda_stream)})]
    session = sardonyx.InferenceSession(PAIR.SerializeToString(), providers=providers)
    with torch.cuda.stream(stream):
        x, y, total = (torch.zeros(4, 3, device="cuda") for _ in range(3))
        binding = session.io_binding()
        binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
        binding.bind_output("twice", "cuda", 0, np.float32, y.shape, y.data_ptr())
        for _ in range(5):
            torch.cuda._sleep(10_000_000)
            x += 1
            session.run_with_iobinding(binding)
            total += y
        assert (total == 30).all()
