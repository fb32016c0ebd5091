"""Damages a valid model and its inputs a little, in ways that a file can express."""

from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, ModelProto

Feed = dict[str, Any]
INTEGERS = [0, 1, 2, 3, 7, -1, -2, -9, 65, 2**41, -(2**41), 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.3, 1e30, -1e30, float("inf"), float("nan")]
TYPES = [np.bool_, np.int8, np.uint8, np.int32, np.int64, np.uint64, np.float16, np.float32, np.float64]


def all_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    inner = (node for outer in graph.node for attribute in outer.attribute for node in all_nodes(attribute.g))
    return [*graph.node, *inner]


def change_list(random: Random, values: Any, choices: list) -> None:
    if values and random.random() < 0.3:
        del values[random.randrange(len(values)) :]
    elif values and random.random() < 0.8:
        values[random.randrange(len(values))] = random.choice(choices)
    else:
        values.append(random.choice(choices))


def change_attribute(random: Random, model: ModelProto, feed: Feed) -> None:
    node = random.choice(all_nodes(model.graph))
    if not node.attribute:
        return change_input(random, model, feed)
    attribute = random.choice(node.attribute)
    match attribute.type if random.random() < 0.9 else None:
        case AttributeProto.INT:
            attribute.i = random.choice(INTEGERS)
        case AttributeProto.FLOAT:
            attribute.f = random.choice(FLOATS)
        case AttributeProto.INTS:
            change_list(random, attribute.ints, INTEGERS)
        case AttributeProto.FLOATS:
            change_list(random, attribute.floats, FLOATS)
        case _:
            node.attribute.remove(attribute)


def change_wiring(random: Random, model: ModelProto, feed: Feed) -> None:
    node = random.choice(all_nodes(model.graph))
    if random.random() < 0.8:
        change_list(random, node.input, ["", *feed, *node.input])
    else:
        change_list(random, node.output, ["", "extra"])


def change_opset(random: Random, model: ModelProto, feed: Feed) -> None:
    model.opset_import[0].version = random.randint(7, 28)


def change_input(random: Random, model: ModelProto, feed: Feed) -> None:
    names = [name for name, value in feed.items() if isinstance(value, np.ndarray)]
    if not names:
        return
    name = random.choice(names)
    value, shape = feed[name].copy(), list(feed[name].shape)
    match random.randrange(5):
        case 0:
            value = value.astype(random.choice(TYPES))
        case 1 | 2 if value.size:
            elements = np.array(random.choice(INTEGERS if value.dtype.kind in "iub" else FLOATS))
            value.flat[random.randrange(value.size)] = elements.astype(value.dtype)
        case _:
            change_list(random, shape, [0, 1, 2, 5])
            value = np.resize(value, shape)
    feed[name] = value
    for port in model.graph.input:
        if port.name == name:
            element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            port.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, random.choice([None, value.shape])))


CHANGES: list[Callable[[Random, ModelProto, Feed], None]] = [
    *[change_input] * 4,
    *[change_attribute] * 3,
    change_wiring,
    change_opset,
]


def mutate(seed: str, model: ModelProto, feed: Feed) -> tuple[ModelProto, Feed]:
    """A copy with one to three changes."""
    random, model, feed = Random(seed), ModelProto.FromString(model.SerializeToString()), dict(feed)
    with np.errstate(all="ignore"):
        for change in random.choices(CHANGES, k=random.randint(1, 3)):
            change(random, model, feed)
    for port in model.graph.output:
        port.ClearField("type")
    return model, feed
