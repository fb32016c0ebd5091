"""Trains the example model, which reads a digit from a 9 by 7 picture, and writes `model.onnx` beside this file.

The training pictures are a 7 by 5 font, shifted and with noise added.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FONT = """
.###. ..#.. .###. ####. ...#. ##### ..##. ##### .###. .###.
#...# .##.. #...# ....# ..##. #.... .#... ....# #...# #...#
#...# ..#.. ....# ....# .#.#. ####. #.... ...#. #...# #...#
#...# ..#.. ...#. .###. #..#. ....# ####. ..#.. .###. .####
#...# ..#.. ..#.. ....# ##### ....# #...# .#... #...# ....#
#...# ..#.. .#... ....# ...#. #...# #...# .#... #...# ...#.
.###. .###. ##### ####. ...#. .###. .###. .#... .###. .##..
"""
HEIGHT, WIDTH, HIDDEN = 9, 7, 48
LEAK = 0.1
RANDOM = np.random.default_rng(0)
ROWS = [line.split() for line in FONT.strip().splitlines()]
GLYPHS = np.array([[[dot == "#" for dot in row[digit]] for row in ROWS] for digit in range(10)])


def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Flattened noisy pictures, and the digit in each."""
    digits = RANDOM.integers(0, 10, count)
    pictures = np.zeros((count, HEIGHT, WIDTH))
    for picture, digit, (top, left) in zip(pictures, digits, RANDOM.integers(0, 3, (count, 2)), strict=True):
        picture[top : top + 7, left : left + 5] = GLYPHS[digit]
    flipped = RANDOM.random(pictures.shape) < 0.03
    return (np.abs(pictures - flipped) + RANDOM.normal(0, 0.1, pictures.shape)).reshape(count, -1), digits


def train() -> dict[str, np.ndarray]:
    """Gradient descent on the cross entropy of a network with one hidden layer."""
    w1, b1 = RANDOM.normal(0, 0.15, (HEIGHT * WIDTH, HIDDEN)), np.zeros(HIDDEN)
    w2, b2 = RANDOM.normal(0, 0.15, (HIDDEN, 10)), np.zeros(10)
    for _ in range(4000):
        pictures, digits = draw(64)
        sums = pictures @ w1 + b1
        slope = np.where(sums > 0, 1, LEAK)
        hidden = sums * slope
        odds = np.exp(hidden @ w2 + b2)
        error = (odds / odds.sum(1, keepdims=True) - np.eye(10)[digits]) / len(digits)
        hidden_error = error @ w2.T * slope
        gradients = (pictures.T @ hidden_error, hidden_error.sum(0), hidden.T @ error, error.sum(0))
        for weight, gradient in zip((w1, b1, w2, b2), gradients, strict=True):
            weight -= 0.2 * gradient
    return {"w1": w1, "b1": b1, "w2": w2, "b2": b2}


def export(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    nodes = [
        helper.make_node("Flatten", ["pixels"], ["flat"], "flatten"),
        helper.make_node("Gemm", ["flat", "w1", "b1"], ["sums"], "hidden"),
        helper.make_node("LeakyRelu", ["sums"], ["features"], "activation", alpha=LEAK),
        helper.make_node("Gemm", ["features", "w2", "b2"], ["logits"], "classifier"),
        helper.make_node("Softmax", ["logits"], ["probabilities"], "softmax"),
        helper.make_node("ArgMax", ["logits"], ["digit"], "best", axis=1, keepdims=0),
        helper.make_node("ReduceMax", ["probabilities"], ["confidence"], "confidence", axes=[1], keepdims=0),
    ]
    inputs = [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", HEIGHT, WIDTH])]
    outputs = [
        helper.make_tensor_value_info("digit", TensorProto.INT64, ["batch"]),
        helper.make_tensor_value_info("confidence", TensorProto.FLOAT, ["batch"]),
    ]
    initializers = [numpy_helper.from_array(weight.astype(np.float32), name) for name, weight in weights.items()]
    graph = helper.make_graph(nodes, "digits", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8, producer_name="sardonyx")


if __name__ == "__main__":
    onnx.save(export(train()), Path(__file__).parent / "model.onnx")
