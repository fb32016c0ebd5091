"""Assignments to slices, which PyTorch exports as a ScatterND over a grid of ranges."""

from typing import Any

import numpy as np
import onnx
import pytest

import sardonyx
from harness import F32, Backend, assert_close, kernels, model, normal

END = 2**63 - 1
SLICES = [
    np.s_[:, :, :],
    np.s_[1:, :-2],
    np.s_[:, :, 1::2],
    np.s_[-1:, 2:5, ::3],
    np.s_[::2,],
    np.s_[:, 3:3],
]


def exported(slices: tuple[slice, ...], reduction: str = "none") -> onnx.ModelProto:
    """`x[slices] = v`, with indices that are worked out from the sizes of `x`."""
    nodes, depth = ["sizes = Shape(x)", f"grid = Shape<end={len(slices)}>(v)"], len(slices)
    weights: dict[str, Any] = {"zero": np.int64(0), "one": np.int64(1), "last": np.array([-1]), "first": np.array([0])}
    for axis, part in enumerate(slices):
        bounds = {"start": part.start or 0, "stop": END if part.stop is None else part.stop, "step": part.step or 1}
        weights |= {f"{name}{axis}": np.array([bound]) for name, bound in bounds.items()}
        weights |= {f"axis{axis}": np.int64(axis), f"line{axis}": np.array([-1] + [1] * (depth - axis - 1))}
        nodes += [
            f"size{axis} = Gather(sizes, axis{axis})",
            f"all{axis} = Range(zero, size{axis}, one)",
            f"some{axis} = Slice(all{axis}, start{axis}, stop{axis}, first, step{axis})",
            f"along{axis} = Reshape(some{axis}, line{axis})",
            f"wide{axis} = Expand(along{axis}, grid)",
            f"column{axis} = Unsqueeze(wide{axis}, last)",
        ]
    nodes.append(f"places = Concat<axis=-1>({', '.join(f'column{axis}' for axis in range(depth))})")
    nodes.append(f'y = ScatterND<reduction="{reduction}">(x, places, v)')
    return model("(float[a,b,c] x, float[d,e,f] v) => (float[a,b,c] y)", *nodes, **weights)


def with_indices(indices: np.ndarray) -> onnx.ModelProto:
    sizes = ",".join(map(str, (*indices.shape[:-1], *(4, 5)[indices.shape[-1] :])))
    return model(f"(float[4,5] x, float[{sizes}] v) => (float[4,5] y)", "y = ScatterND(x, i, v)", i=indices)


def grid(*ranges: list[int]) -> np.ndarray:
    return np.stack(np.meshgrid(*ranges, indexing="ij"), -1)


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("slices", SLICES, ids=str)
def test_a_slice_of_any_size(
    backend: Backend, random: np.random.Generator, slices: tuple[slice, ...], reduction: str
) -> None:
    session = backend.open(exported(slices, reduction))
    for shape in [(5, 9, 8), (6, 7, 11), (2, 3, 2)]:
        x = normal(random, F32, *shape)
        v, want = normal(random, F32, *x[slices].shape), x.copy()
        want[slices] = v + x[slices] * (reduction == "add")
        assert_close(session.run(None, {"x": x, "v": v})[0], want)


# Whether each is a slice.
CONSTANT_INDICES = {
    "a block": (grid([1, 2], [0, 2, 4]), True),
    "a row": (grid([3], [1, 2, 3]), True),
    "whole rows": (grid([0, 3]), True),
    "uneven": (grid([0, 1, 3], [1, 2]), False),
    "falling": (grid([2, 1], [1, 2]), False),
    "transposed": (grid([0, 1], [1, 2, 3]).swapaxes(0, 1), False),
    "from the end": (grid([-1, 0], [1, 2]), False),
    "a diagonal": (np.array([[0, 0], [1, 1], [2, 2]]), False),
    "repeated": (grid([1, 1], [1, 2]), False),
    "the last differs": (np.array([[[0, 0], [0, 1]], [[1, 0], [1, 2]]]), False),
}


@pytest.mark.parametrize("name", CONSTANT_INDICES)
def test_constant_indices(backend: Backend, random: np.random.Generator, name: str) -> None:
    indices, is_slice = CONSTANT_INDICES[name]
    x, places = normal(random, F32, 4, 5), tuple(np.moveaxis(indices, -1, 0))
    v, want = normal(random, F32, *x[places].shape), x.copy()
    want[places] = v
    assert_close(backend.open(with_indices(indices)).run(None, {"x": x, "v": v})[0], want)
    assert any("scatter" in kernel for kernel in kernels(with_indices(indices))) != is_slice


def test_a_slice_past_the_end_is_an_error(backend: Backend) -> None:
    feeds = {"x": np.zeros((4, 5), F32), "v": np.zeros((2, 2), F32)}
    with pytest.raises(sardonyx.Error, match="out of range"):
        backend.open(with_indices(grid([3, 4], [1, 2]))).run(None, feeds)


@pytest.mark.on("cpu")
def test_an_exported_assignment_is_one_kernel() -> None:
    sizes = {"a": 5, "b": 9, "c": 8, "d": 4, "e": 3, "f": 4}
    assert len(kernels(exported(np.s_[1:, 2:5, ::2]), **sizes)) == 1
