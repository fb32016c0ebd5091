"""Plans are reused only where they are right, also when values steer operators and cut a model into segments."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sardonyx
from harness import F32, Backend, assert_close, bind, inspect, model, normal, take_counters


def test_sizes_with_one_name_may_differ(backend: Backend, random: np.random.Generator) -> None:
    session = backend.open(model("(float[n] a, float[n] b) => (float[?] y)", "y = Concat<axis=0>(a, b)"))
    for sizes in [(3, 3), (3, 5), (4, 4), (1, 0), (5, 3)]:
        a, b = (normal(random, F32, size) for size in sizes)
        assert_close(session.run(None, {"a": a, "b": b})[0], np.concatenate([a, b]))


def test_an_input_steers_an_operator_anew_in_each_run(backend: Backend) -> None:
    session = backend.open(
        model("(float[n] x, int64[1] start, int64[1] end) => (float[?] y)", "y = Slice(x, start, end)")
    )
    x, start, end = np.arange(12, dtype=F32), backend.value(np.array([0])), backend.value(np.array([0]))
    binding = bind(session, {"x": backend.value(x), "start": start, "end": end}, {})
    binding.bind_output("y", backend.device)
    for first, last in [(2, 9), (3, 7), (7, 3), (-5, -1), (2, 2**63 - 1), (-(2**63), 4), (2, 2**62), (2, 9)]:
        start.update_inplace(np.array([first]))
        end.update_inplace(np.array([last]))
        session.run_with_iobinding(binding)
        assert_close(binding.get_outputs()[0].numpy(), x[first:last])


def test_a_plan_keeps_its_own_copy_of_a_steering_value(backend: Backend) -> None:
    session = backend.open(model("(float a, float b, float step) => (float[?] y)", "y = Range(a, b, step)"))
    feed = {"a": np.array(0, F32), "b": np.array(3, F32), "step": np.array(1, F32)}
    for limit in [3, 5, 3, 2]:
        feed["b"][...] = limit
        assert_close(session.run(None, feed)[0], np.arange(limit, dtype=F32))


HALF = model(
    "(float[n] x) => (float[?] y)",
    "size = Shape(x)",
    "real = Cast<to=1>(size)",
    "half = Mul(real, factor)",
    "end = Cast<to=7>(half)",
    "y = Slice(x, zero, end)",
    factor=np.float32(0.5),
    zero=np.array([0]),
)


def test_a_size_computed_through_floats(backend: Backend) -> None:
    session = backend.open(HALF)
    for size in [9, 20, 3, 1, 0, 9]:
        x = np.arange(size, dtype=F32)
        assert_close(session.run(None, {"x": x})[0], x[: size // 2])


@pytest.mark.on("emulator")
def test_a_size_computed_through_floats_needs_no_trip_to_the_gpu(backend: Backend) -> None:
    session = backend.open(HALF)
    session.run(None, {"x": np.ones(16, F32)})
    take_counters()
    session.run(None, {"x": np.ones(16, F32)})
    assert take_counters("synchronizations") == {"synchronizations": 1}


def test_a_size_past_the_limit_is_refused_by_a_plan_made_for_small_ones(backend: Backend) -> None:
    nodes = ["ones = Expand(x, shape)", "y = ReduceSum<keepdims=0>(ones)"]
    session = backend.open(model("(float x, int64[2] shape) => (float y)", *nodes))
    assert session.run(None, {"x": np.array(1, F32), "shape": np.array([4, 4])})[0] == 16
    with pytest.raises(sardonyx.InvalidArgument, match="limit"):
        session.run(None, {"x": np.array(1, F32), "shape": np.array([2**32, 2**32])})


SELECT = model(
    "(float[n] x, float[n] state) => (float[n] next, float[?] picked)",
    "next = Add(state, x)",
    "weights = Neg(w)",
    "positive = Greater(x, zero)",
    "places = NonZero(positive)",
    "flat = Squeeze(places, first)",
    "old = Gather(state, flat)",
    "picked = Mul(old, weights)",
    zero=np.float32(0),
    first=np.array([0]),
    w=np.array([-2], F32),
)


def test_state_in_place_keeps_its_old_values_for_a_later_segment(backend: Backend, random: np.random.Generator) -> None:
    session, want = backend.open(SELECT), normal(random, F32, 100)
    x, state = backend.value(want), backend.value(want)
    binding = bind(session, {"x": x, "state": state}, {"next": state})
    binding.bind_output("picked", backend.device)
    for _ in range(4):
        step = normal(random, F32, 100)
        x.update_inplace(step)
        session.run_with_iobinding(binding)
        assert_close(binding.get_outputs()[1].numpy(), 2 * want[step > 0])
        want = want + step
        assert_close(state.numpy(), want)


def test_threads_with_mixed_sizes_share_a_session(backend: Backend, random: np.random.Generator) -> None:
    session = backend.open(SELECT)
    inputs = [normal(random, F32, size) for size in [0, 1, 2, 7, 64, 100] * 8]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda x: session.run(["picked"], {"x": x, "state": x})[0], inputs)
    for x, picked in zip(inputs, results, strict=True):
        assert_close(picked, 2 * x[x > 0])


def test_a_length_summed_from_a_mask(backend: Backend) -> None:
    nodes = ["length = ReduceSum(mask)", "squares = Mul(x, x)", "y = Slice(squares, zero, length)"]
    session = backend.open(model("(float[n] x, int64[n] mask) => (float[?] y)", *nodes, zero=np.array([0])))
    x = np.arange(80, dtype=F32)
    for length in [30, 31, 1, 0, 80]:
        assert_close(session.run(None, {"x": x, "mask": (x < length).astype(np.int64)})[0], x[:length] ** 2)


@pytest.mark.on("cpu")
def test_answers_stay_right_when_plans_are_evicted(backend: Backend) -> None:
    session = backend.open(model("(float[n] x, int64[1] start) => (float[?] y)", "y = Slice(x, start, end)", end=[999]))
    x = np.arange(200, dtype=F32)
    for start in [*range(-150, 0)] * 2:
        assert_close(session.run(None, {"x": x, "start": np.array([start])})[0], x[start:])


@pytest.mark.on("cpu")
def test_an_operator_that_reads_a_count_can_be_planned_without_data() -> None:
    signature = "(float[1, 500, 4] boxes, float[1, 1, 500] scores) => (int64[?, 3] y)"
    graph = model(signature, "y = NonMaxSuppression(boxes, scores, most)", most=[9])
    assert "a size that depends on data" in inspect(graph)


@pytest.mark.on("emulator")
def test_a_steering_input_is_fetched_once_for_all_plans(backend: Backend, pooled_buffers: None) -> None:
    nodes = "a, b = Split<num_outputs = 2>(bounds) some = Slice(x, a, b) y = Tile(some, b)"
    session, x = backend.open(model("(float[9] x, int64[2] bounds) => (float[?] y)", nodes)), np.arange(9, dtype=F32)
    for first, last in [(0, 4), (1, 4), (2, 5), (-8, 3)] * 3:
        binding = bind(session, {"x": backend.value(x), "bounds": backend.value(np.array([first, last]))}, {})
        binding.bind_output("y", "cuda")
        take_counters()
        session.run_with_iobinding(binding)
        waits = take_counters("synchronizations")
        assert_close(binding.copy_outputs_to_cpu()[0], np.tile(x[first:last], last))
    assert waits == {"synchronizations": 2}
