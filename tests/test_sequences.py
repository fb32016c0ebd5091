"""Sequences, alone and in loops."""

import numpy as np
import onnx
import pytest

import sardonyx
from harness import F32, Backend, assert_all, assert_close, model, normal


def counting(*shape: int) -> np.ndarray:
    return np.arange(np.prod(shape), dtype=F32).reshape(shape)


def test_a_loop_builds_a_sequence(backend: Backend) -> None:
    session = backend.open(
        model(
            "(int64 n, float[k] x) => (seq(float[k]) list, float[?] joined)",
            "none = SequenceEmpty()",
            """list = Loop(n, , none) <body = trip (int64 i, bool c, seq(float[k]) s) => (bool c, seq(float[k]) t) {
                factor = Cast<to=1>(i)
                scaled = Mul(x, factor)
                t = SequenceInsert(s, scaled, front)
            }>""",
            "joined = ConcatFromSequence<axis=0>(list)",
            front=np.array(0),
        )
    )
    want = [counting(3) * factor for factor in (3, 2, 1, 0)]
    tensors, joined = session.run(None, {"n": np.array(4), "x": counting(3)})
    assert_all([*tensors, joined], *want, np.concatenate(want))


def appending(more: str = "") -> onnx.ModelProto:
    """Each trip appends two tensors, of which the first has another length each time, and gives a scan output."""
    return model(
        "(int64 n, float[k] x, seq(float[]) given) => (seq(float[]) list, int64[?] numbers)",
        f"""list, numbers = Loop(n, , given) <body = trip (int64 i, bool c, seq(float[]) s)
            => (bool c, seq(float[]) v, int64 number) {{
                wrapped = Mod(i, three)
                end = Unsqueeze(wrapped, zero)
                start = Slice(x, zero, end)
                t = SequenceInsert(s, start)
                factor = Cast<to=1>(i)
                u = SequenceInsert(t, factor)
                v = Identity(u)
                {more or "number = Identity(i)"}
            }}>""",
        zero=np.array([0]),
        three=np.array(3),
    )


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("trips", [0, 1, 2, 30])
def test_a_loop_appends_to_a_sequence(backend: Backend, trips: int, reads: bool) -> None:
    session, given = backend.open(appending("number = SequenceLength(t)" * reads)), counting(2, 2)
    tensors, numbers = session.run(None, {"n": np.array(trips), "x": counting(4) + 1, "given": [given]})
    added = [x for trip in range(trips) for x in (counting(trip % 3) + 1, np.array(trip, F32))]
    assert_all(tensors, given, *added)
    assert_close(numbers, 2 * np.arange(trips) + 2 if reads else np.arange(trips))


@pytest.mark.on("cpu")
def test_ten_thousand_appends(backend: Backend) -> None:
    tensors, _ = backend.open(appending()).run(None, {"n": np.array(10_000), "x": counting(4), "given": []})
    assert_close(np.array(tensors[1::2]), counting(10_000))


@pytest.mark.parametrize("position", [2, -3])
def test_a_position_outside_a_sequence_is_refused(backend: Backend, position: int) -> None:
    session = backend.open(model("(seq(float[?]) s, int64 i) => (float[?] y)", "y = SequenceAt(s, i)"))
    tensors = [counting(2), counting(3)]
    assert_all(session.run(None, {"s": tensors, "i": np.array(-1)}), counting(3))
    with pytest.raises(sardonyx.InvalidArgument, match="out of range"):
        session.run(None, {"s": tensors, "i": np.array(position)})


def mixed(random: np.random.Generator, count: int) -> list[np.ndarray]:
    """Tensors of up to two axes, some of them empty and some too large to stay on the host."""
    shapes = [(), (3,), (0,), (2, 5), (1, 7), (2000,)]
    return [normal(random, F32, *shapes[number]) for number in random.integers(len(shapes), size=count)]


MAP = model(
    "(seq(float[]) a, seq(float[]) b, float factor) => (seq(float[]) sums, seq(int64[]) shapes)",
    """sums, shapes = SequenceMap(a, b, factor) <body = each (float[] x, float[] y, float f)
        => (float[] sum, int64[?] shape) {
            scaled = Mul(y, f)
            sum = Add(x, scaled)
            shape = Shape(x)
        }>""",
)


def test_a_map_over_sequences_of_mixed_shapes(backend: Backend, random: np.random.Generator) -> None:
    session = backend.open(MAP)
    for count in (0, 1, 5, 70, 41):
        a = mixed(random, count)
        sums, shapes = session.run(None, {"a": a, "b": [-x for x in a], "factor": np.array(2, F32)})
        assert_all(sums, *(np.asarray(-x) for x in a))
        assert_all(shapes, *(np.array(x.shape, np.int64) for x in a))


EDITS = model(
    "(seq(float[]) given, int64[n] from, int64[n] to, bool[n] keeps) => (seq(float[]) list, int64[n] lengths)",
    "n = Size(from)",
    """list, lengths = Loop(n, , given) <body = trip (int64 i, bool c, seq(float[]) s)
        => (bool c, seq(float[]) v, int64 length) {
            source = Gather(from, i)
            target = Gather(to, i)
            keep = Gather(keeps, i)
            v = If(keep) <
                then_branch = copy () => (seq(float[]) t) {
                    x = SequenceAt(s, source)
                    y = Neg(x)
                    t = SequenceInsert(s, y, target)
                },
                else_branch = erase () => (seq(float[]) u) { u = SequenceErase(s, source) }>
            length = SequenceLength(s)
        }>""",
)


@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_loop_reads_inserts_and_erases_anywhere(backend: Backend, random: np.random.Generator, count: int) -> None:
    session, given = backend.open(EDITS), mixed(random, count)
    want, lengths = list(given), []
    trips: list[tuple[int, int, bool]] = []
    while want and len(trips) < 60:
        lengths.append(len(want))
        source, target = (int(random.integers(-len(want), len(want) + past)) for past in (0, 1))
        keeps = len(trips) < 2 or random.random() < 0.45
        trips.append((source, target, keeps))
        if keeps:
            want.insert(target, np.asarray(-want[source]))
        else:
            del want[source]
    feeds = dict(zip(["from", "to", "keeps"], map(np.array, zip(*trips, strict=True)), strict=True))
    for _ in range(2):
        tensors, counted = session.run(None, {"given": given, **feeds})
        assert_all([*tensors, counted], *want, np.array(lengths))
        with pytest.raises(sardonyx.InvalidArgument, match="the position 99 is out of range"):
            session.run(None, {"given": given, **feeds, "from": np.where(np.arange(len(trips)) == 2, 99, 0)})


NESTED = model(
    "(int64 n, float[k, 2] x) => (seq(float[]) list, seq(float[]) again, float[?] totals, seq(float[]) rest)",
    "rows = SplitToSequence<keepdims=0>(x)",
    "count = SequenceLength(rows)",
    "none = SequenceEmpty()",
    """list, totals = Loop(n, , none) <body = outer (int64 i, bool c, seq(float[]) s)
        => (bool c, seq(float[]) t, float total) {
            t = Loop(count, , s) <body = inner (int64 j, bool d, seq(float[]) u) => (bool d, seq(float[]) v) {
                row = SequenceAt(rows, j)
                found = NonZero(row)
                places = Cast<to=1>(found)
                flat = Reshape(places, all)
                w = SequenceInsert(u, flat)
                v = SequenceInsert(w, row, j)
            }>
            joined = ConcatFromSequence<axis=0>(t)
            total = ReduceSum<keepdims=0>(joined)
        }>""",
    "again = Identity(list)",
    """rest = Loop("", yes, rows) <body = drain (int64 e, bool f, seq(float[]) p) => (bool more, seq(float[]) q) {
        q = SequenceErase(p)
        left = SequenceLength(q)
        more = Cast<to=9>(left)
    }>""",
    all=np.array([-1]),
    yes=np.array(True),
)


def test_nested_loops_fill_join_and_drain_sequences(backend: Backend, random: np.random.Generator) -> None:
    session = backend.open(NESTED)
    for trips, rows in [(2, 3), (1, 1), (3, 35)]:
        x, want, totals = random.integers(0, 3, (rows, 2)).astype(F32), [], []
        for _ in range(trips):
            for place, row in enumerate(x):
                want.append(row.nonzero()[0].astype(F32))
                want.insert(place, row)
            totals.append(np.concatenate(want).sum())
        tensors, again, summed, rest = session.run(None, {"n": np.array(trips), "x": x})
        assert_all([*tensors, *again, summed, *rest], *want, *want, np.array(totals))


RUNNING_SUM = model(
    "(int64 n, float[k] x) => (float[?, k] y)",
    "first = SequenceConstruct(x)",
    """list = Loop(n, , first) <body = trip (int64 i, bool c, seq(float[k]) s) => (bool c, seq(float[k]) t) {
        last = SequenceAt(s, i)
        next = Add(last, x)
        t = SequenceInsert(s, next)
    }>""",
    "y = ConcatFromSequence<axis=0, new_axis=1>(list)",
)


def test_a_loop_reads_what_it_has_appended(backend: Backend) -> None:
    session = backend.open(RUNNING_SUM)
    for trips, width in [(0, 3), (3, 3), (50, 3), (20, 5000)]:
        y = session.run(None, {"n": np.array(trips), "x": counting(width)})[0]
        assert_close(y, np.outer(counting(trips + 1) + 1, counting(width)))


@pytest.mark.on("cpu")
def test_ten_thousand_trips_that_read_a_sequence(backend: Backend) -> None:
    """A plan for each trip, each with the whole sequence, would take tens of gigabytes."""
    y = backend.open(RUNNING_SUM).run(None, {"n": np.array(9999), "x": counting(2)})[0]
    assert_close(y, np.outer(counting(10_000) + 1, counting(2)))
    sums, _ = backend.open(MAP).run(None, {"a": list(y), "b": list(y), "factor": np.array(2, F32)})
    assert_close(np.array(sums), 3 * y)
