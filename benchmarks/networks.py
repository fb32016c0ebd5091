"""Convolutional networks with random weights that no kernel was tuned for. They take images of any size."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Network:
    """Builds a graph on the input `pixels`, and remembers each value's number of channels."""

    def __init__(self, dtype: type) -> None:
        self.dtype, self.random = dtype, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.channels = {"pixels": 3}

    def constant(self, values: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, deviation: float, *shape: int, mean: float = 0) -> str:
        return self.constant(self.random.normal(mean, deviation, shape).astype(self.dtype))

    def add(self, operator: str, *inputs: str, channels: int = 0, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        self.channels[name] = channels or self.channels[inputs[0]]
        return name

    def conv(self, x: str, filters: int, taps: int = 1, stride: int = 1, group: int = 1) -> str:
        depth = self.channels[x] // group
        weights = self.normal((depth * taps * taps) ** -0.5, filters, depth, taps, taps), self.normal(0.3, filters)
        return self.add("Conv", x, *weights, channels=filters, strides=[stride] * 2, pads=[taps // 2] * 4, group=group)

    def silu(self, x: str) -> str:
        return self.add("Mul", x, self.add("Sigmoid", x))

    def join(self, *parts: str) -> str:
        return self.add("Concat", *parts, channels=sum(self.channels[part] for part in parts), axis=1)

    def model(self, *results: str) -> onnx.ModelProto:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        pixels = helper.make_tensor_value_info("pixels", element, ["batch", 3, "height", "width"])
        outputs = [helper.make_tensor_value_info(name, element, [None] * 4) for name in results]
        graph = helper.make_graph(self.nodes, "network", [pixels], outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def unet(dtype: type) -> onnx.ModelProto:
    """With instance norms and transposed convolutions."""
    net, x, skips = Network(dtype), "pixels", []

    def block(x: str, width: int) -> str:
        for _ in range(2):
            scale, bias = net.normal(0.1, width, mean=1), net.normal(0.1, width)
            x = net.add("LeakyRelu", net.add("InstanceNormalization", net.conv(x, width, 3), scale, bias))
        return x

    for width in 32, 64, 128, 256:
        skips.append(block(x, width))
        x = net.add("MaxPool", skips[-1], kernel_shape=[2, 2], strides=[2, 2])
    x = block(x, 512)
    for skip in reversed(skips):
        width = net.channels[skip]
        weights = net.normal((2 * width) ** -0.5, 2 * width, width, 2, 2)
        x = block(net.join(net.add("ConvTranspose", x, weights, channels=width, strides=[2, 2]), skip), width)
    return net.model(net.conv(x, 2))


def detector(dtype: type) -> onnx.ModelProto:
    """A backbone of partial stages and a pyramid of pools, and a neck that goes up and down three scales."""
    net = Network(dtype)

    def unit(x: str, width: int, taps: int = 1, stride: int = 1) -> str:
        return net.silu(net.conv(x, width, taps, stride))

    def stage(x: str, width: int, depth: int = 1) -> str:
        x, half = unit(x, width), width // 2
        ranges = [[net.constant(np.array([bound])) for bound in (start, start + half, 1)] for start in (0, half)]
        parts = [net.add("Slice", x, *bounds, channels=half) for bounds in ranges]
        for _ in range(depth):
            parts.append(net.add("Add", parts[-1], unit(unit(parts[-1], half, 3), half, 3)))
        return unit(net.join(*parts), width)

    def doubled(x: str) -> str:
        return net.add("Resize", x, "", net.constant(np.array([1, 1, 2, 2], np.float32)))

    fine = stage(unit(stage(unit(unit("pixels", 32, 3, 2), 64, 3, 2), 64), 128, 3, 2), 128, 2)
    middle = stage(unit(fine, 256, 3, 2), 256, 2)
    pools = [unit(stage(unit(middle, 512, 3, 2), 512), 256)]
    for _ in range(3):
        pools.append(net.add("MaxPool", pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
    coarse = unit(net.join(*pools), 512)
    middle = stage(net.join(doubled(coarse), middle), 256)
    fine = stage(net.join(doubled(middle), fine), 128)
    middle = stage(net.join(unit(fine, 128, 3, 2), middle), 256)
    return net.model(fine, middle, stage(net.join(unit(middle, 256, 3, 2), coarse), 512))


def efficientnet(dtype: type) -> onnx.ModelProto:
    """The B0 size."""
    net = Network(dtype)
    x = net.silu(net.conv("pixels", 32, 3, 2))
    stages = [
        (16, 3, 1, 1),
        (24, 3, 2, 2),
        (40, 5, 2, 2),
        (80, 3, 2, 3),
        (112, 5, 1, 3),
        (192, 5, 2, 4),
        (320, 3, 1, 1),
    ]
    for width, taps, stride, depth in stages:
        for number in range(depth):
            y = x if width == 16 else net.silu(net.conv(x, 6 * net.channels[x]))
            y = net.silu(net.conv(y, net.channels[y], taps, 1 if number else stride, net.channels[y]))
            squeezed = net.silu(net.conv(net.add("GlobalAveragePool", y), net.channels[x] // 4))
            y = net.conv(net.add("Mul", y, net.add("Sigmoid", net.conv(squeezed, net.channels[y]))), width)
            x = net.add("Add", x, y) if number else y
    return net.model(net.conv(net.add("GlobalAveragePool", net.silu(net.conv(x, 1280))), 1000))


def resnext(dtype: type) -> onnx.ModelProto:
    """50 layers, with 32 groups of 4 to 32 channels."""
    net = Network(dtype)
    x = net.add("Relu", net.conv("pixels", 64, 7, 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, stride, depth in (128, 1, 3), (256, 2, 4), (512, 2, 6), (1024, 2, 3):
        for number in range(depth):
            y = net.conv(net.add("Relu", net.conv(x, width)), width, 3, 1 if number else stride, 32)
            shortcut = x if number else net.conv(x, 2 * width, 1, stride)
            x = net.add("Relu", net.add("Add", net.conv(net.add("Relu", y), 2 * width), shortcut))
    return net.model(net.conv(net.add("GlobalAveragePool", x), 1000))
