"""If, Loop, Scan, functions and optionals."""

from typing import Any

import numpy as np
import onnx
import pytest

import sardonyx
from harness import F32, Backend, assert_close, bind, model, normal, take_counters

NO, YES = np.array(False), np.array(True)


def counting(*shape: int) -> np.ndarray:
    return np.arange(np.prod(shape), dtype=F32).reshape(shape)


def assert_all(got: list[Any], *want: np.ndarray) -> None:
    assert len(got) == len(want)
    for one, expected in zip(got, want, strict=True):
        assert_close(one, expected)


def test_if_on_a_computed_condition_with_branches_of_different_ranks(backend: Backend) -> None:
    session = backend.open(
        model(
            "(float[n, 3] x) => (float[] y)",
            "doubled = Add(x, x)",
            "total = ReduceSum<keepdims=0>(x)",
            "positive = Greater(total, zero)",
            """chosen = If(positive) <
                then_branch = yes () => (float[] a) { a = Neg(doubled) },
                else_branch = no () => (float[] b) { b = Identity(total) }>""",
            "y = Abs(chosen)",
            zero=np.float32(0),
        )
    )
    for rows, sign in [(2, 1), (2, -1), (50, 1), (50, -1), (1, 1), (0, 1)]:
        x = sign * counting(rows, 3)
        assert_all(session.run(None, {"x": x}), np.abs(2 * x if x.sum() > 0 else np.asarray(x.sum())))


def test_a_branch_that_is_not_taken_need_not_suit_the_sizes(backend: Backend) -> None:
    session = backend.open(
        model(
            "(float[3] x, bool c) => (float[] y)",
            """y = If(c) <
                then_branch = yes () => (float[] a) { a = Reshape(x, square) },
                else_branch = no () => (float[] b) { b = Neg(x) }>""",
            square=np.array([2, 2]),
        )
    )
    assert_all(session.run(None, {"x": counting(3), "c": NO}), -counting(3))
    with pytest.raises(sardonyx.InvalidArgument, match="Reshape"):
        session.run(None, {"x": counting(3), "c": YES})


FIBONACCI = model(
    "(int64 n, float[k] a0, float[k] b0) => (float[k] a, float[k] b, float[?, k] history, int64[?] numbers)",
    """a, b, history, numbers = Loop(n, , a0, b0) <body = trip (int64 i, bool c, float[k] p, float[k] q)
        => (bool c, float[k] q, float[k] sum, float[k] p, int64 i) { sum = Add(p, q) }>""",
)


def test_loop_replaces_its_carried_values_all_at_once(backend: Backend) -> None:
    session = backend.open(FIBONACCI)
    for trips, width in [(1, 3), (2, 3), (9, 3), (5, 1), (4, 0), (39, 100)]:
        series = [counting(width), counting(width) + 1]
        for _ in range(trips):
            series.append(series[-2] + series[-1])
        got = session.run(None, {"n": np.array(trips), "a0": series[0], "b0": series[1]})
        assert_all(got, series[-2], series[-1], np.stack(series[:trips]), np.arange(trips))


GROWING = model(
    "(float limit, float[1] seed) => (float[?] y, int64 down)",
    """y, down = Loop(, yes, seed, zero) <body = trip (int64 i, bool c, float[?] list, int64 d)
        => (bool more, float[?] longer, int64 lower) {
            number = Cast<to=1>(i)
            last = Add(seed, number)
            longer = Concat<axis=0>(list, last)
            total = ReduceSum<keepdims=0>(longer)
            more = Less(total, limit)
            lower = Sub(d, one)
        }>""",
    yes=YES,
    zero=np.array(0),
    one=np.array(1),
)


def test_while_loop_whose_carried_value_grows(backend: Backend) -> None:
    session = backend.open(GROWING)
    for limit in [0, 5, 100]:
        want = [1.0, 1.0]
        while sum(want) < limit:
            want.append(len(want))
        got = session.run(None, {"limit": np.array(limit, F32), "seed": np.ones(1, F32)})
        assert_all(got, np.array(want, F32), np.array(1 - len(want)))


@pytest.mark.on("emulator")
def test_more_trips_compile_nothing(backend: Backend) -> None:
    session = backend.open(FIBONACCI)
    feed = {"a0": counting(3), "b0": counting(3)}
    session.run(["a"], {"n": np.array(37), **feed})
    take_counters()
    for trips in [16, 23, 70]:
        session.run(["a"], {"n": np.array(trips), **feed})
    assert take_counters("compilations") == {}


def test_each_trip_draws_other_numbers(backend: Backend) -> None:
    body = "trip (int64 i, bool c) => (bool c, double[2] r) { r = RandomUniform<shape=[2], dtype=11, seed=1.0>() }"
    session = backend.open(model("(int64 n) => (double[?, 2] y)", f"y = Loop(n, ) <body = {body}>"))
    assert len(np.unique(session.run(None, {"n": np.array(37)})[0])) == 74


def test_a_later_trip_needs_a_computed_value_on_the_host(backend: Backend) -> None:
    """The first trip's end is a constant, so the second starts in the same segment."""
    session = backend.open(
        model(
            "(int64 n, int64[k] x) => (int64[1] last, int64[?] totals)",
            """last, totals = Loop(n, , one) <body = trip (int64 i, bool c, int64[1] end)
                => (bool c, int64[1] next, int64 total) {
                    head = Slice(x, zero, end)
                    total = ReduceSum<keepdims=0>(head)
                    next = Gather(x, end)
                }>""",
            zero=np.array([0]),
            one=np.array([1]),
        )
    )
    x = np.arange(100) + 2
    got = session.run(None, {"n": np.array(5), "x": x})
    assert_all(got, np.array([11]), np.array([x[:end].sum() for end in range(1, 11, 2)]))


def test_a_condition_on_the_trip_number_stops_a_counted_loop(backend: Backend) -> None:
    session = backend.open(
        model(
            "(int64 n, float[k] x) => (float[?] y)",
            "last = Size(x)",
            """y = Loop(n, yes) <body = trip (int64 i, bool c) => (bool more, float item) {
                after = Add(i, one)
                more = Less(after, last)
                item = Gather(x, i)
            }>""",
            yes=YES,
            one=np.array(1),
        )
    )
    for limit, length in [(100, 7), (100, 19), (5, 19)]:
        assert_all(session.run(None, {"n": np.array(limit), "x": counting(length)}), counting(min(limit, length)))


def test_nested_loops_with_a_data_dependent_size_inside(backend: Backend) -> None:
    session = backend.open(
        model(
            "(int64 n, float[k] x) => (float[?, ?] y)",
            """y = Loop(n, ) <body = outer (int64 i, bool c) => (bool c, float[?] row) {
                row = Loop(n, ) <body = inner (int64 j, bool d) => (bool d, float total) {
                    sum = Add(i, j)
                    least = Cast<to=1>(sum)
                    large = Greater(x, least)
                    places = NonZero(large)
                    picked = Gather(x, places)
                    total = ReduceSum<keepdims=0>(picked)
                }>
            }>""",
        )
    )
    x = counting(5)
    want = np.array([[x[x > i + j].sum() for j in range(4)] for i in range(4)])
    assert_all(session.run(None, {"n": np.array(4), "x": x}), want)


def test_a_scan_output_that_changes_its_shape_is_refused(backend: Backend) -> None:
    body = "trip (int64 i, bool c) => (bool c, int64[?] r) { r = Range(zero, i, one) }"
    source = model("(int64 n) => (int64[?, ?] y)", f"y = Loop(n, ) <body = {body}>", zero=np.array(0), one=np.array(1))
    with pytest.raises(sardonyx.InvalidArgument, match="scan output"):
        backend.open(source).run(None, {"n": np.array(3)})


def test_scan_along_any_axis_in_either_direction(backend: Backend) -> None:
    session = backend.open(
        model(
            "(float[2] start, float[2, t] x) => (float[2] end, float[2, t] y)",
            """end, y = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
                scan_output_axes=[1], scan_output_directions=[1],
                body = step (float[2] s, float[2] e) => (float[2] sum, float[2] copy) {
                    sum = Add(s, e)
                    copy = Identity(sum)
                }>""",
        )
    )
    for steps in [6, 1, 0]:
        x = counting(2, steps)
        got = session.run(None, {"start": np.ones(2, F32), "x": x})
        assert_all(got, x.sum(1) + 1, x[:, ::-1].cumsum(1)[:, ::-1] + 1)


def test_state_is_updated_in_place_by_a_loop(backend: Backend) -> None:
    session = backend.open(FIBONACCI)
    a, b = backend.value(np.zeros(4, F32)), backend.value(np.ones(4, F32))
    binding = bind(session, {"n": backend.value(np.array(3)), "a0": a, "b0": b}, {"a": a, "b": b})
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert_all([a.numpy(), b.numpy()], np.full(4, 34, F32), np.full(4, 55, F32))


def test_an_optional_input_may_be_left_out(backend: Backend) -> None:
    session = backend.open(
        model(
            "(float[2] x, optional(float[2]) o) => (float[2] y)",
            "given = OptionalHasElement(o)",
            """y = If(given) <
                then_branch = yes () => (float[2] a) { e = OptionalGetElement(o) a = Add(x, e) },
                else_branch = no () => (float[2] b) { b = Identity(x) }>""",
        )
    )
    assert_all(session.run(None, {"x": counting(2)}), counting(2))
    assert_all(session.run(None, {"x": counting(2), "o": counting(2)}), 2 * counting(2))


def test_functions_take_attributes_defaults_and_missing_inputs(backend: Backend, random: np.random.Generator) -> None:
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "local": 1]>
        main (float[n] x, float top) => (float[n] y, float[n] z) {
            y = local.Outer<slope=0.5>(x)
            z = local.Outer(x, top)
        }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Outer <slope: float = 0.25> (x, most) => (y) { t = local.Inner<a: float = @slope>(x) y = Clip(t, , most) }
        <domain: "local", opset_import: ["": 18]>
        Inner <a> (x) => (t) { t = LeakyRelu<alpha: float = @a>(x) }
    """)
    x = normal(random, F32, 20)
    got = backend.open(source).run(None, {"x": x, "top": np.array(0.5, F32)})
    assert_all(got, np.maximum(x, x / 2), np.minimum(np.maximum(x, x / 4), 0.5))
