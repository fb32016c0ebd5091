"""Exports the untuned architectures as their users would, and stores the graphs without their weights.

    export.py NAME...      # needs torch, transformers, diffusers and onnxscript

The configurations are those of the published models, and the names of inputs and axes are Optimum's.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import graphs
from workloads import TABLE_ROWS

Axes = dict[int, str]
Example = tuple[Tensor, Axes]
BATCH = {0: "batch_size"}
TOKENS = BATCH | {1: "sequence_length"}
IMAGE = BATCH | {2: "height", 3: "width"}
PARTS = ("key", "value")


@dataclass
class Export:
    """`call` takes the model and the inputs, and gives the outputs. `dynamo` picks the newer exporter."""

    model: nn.Module
    call: Callable[..., Any]
    inputs: dict[str, Example]
    outputs: dict[str, Axes]
    dynamo: bool = False


class Called(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.model, *inputs)


def ids(length: int, axes: Axes = TOKENS) -> Example:
    return torch.randint(3, 90, (2, length)), axes


def mask(length: int, axes: Axes = TOKENS) -> Example:
    ones = torch.ones(2, length, dtype=torch.long)
    ones[1, -1] = 0
    return ones, axes


def cache_of(tensors: tuple[Tensor, ...], step: int, first: int = 0) -> Any:
    cache = transformers.DynamicCache()
    for layer, at in enumerate(range(first, len(tensors), step)):
        cache.update(tensors[at][:, :, :0], tensors[at + 1][:, :, :0], layer)
        cache.layers[layer].keys, cache.layers[layer].values = tensors[at : at + 2]
    return cache


def tensors_of(cache: Any) -> list[Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def gpt2() -> Export:
    def call(model: nn.Module, tokens: Tensor, seen: Tensor, positions: Tensor, *past: Tensor) -> Any:
        result = model(tokens, attention_mask=seen, position_ids=positions, past_key_values=cache_of(past, 2))
        return result.logits, *tensors_of(result.past_key_values)

    names = [f"{layer}.{part}" for layer in range(12) for part in PARTS]
    inputs = {"input_ids": ids(3), "attention_mask": mask(8, BATCH | {1: "total_length"}), "position_ids": ids(3)}
    for name in names:
        inputs[f"past_key_values.{name}"] = torch.randn(2, 12, 5, 64), BATCH | {2: "past_sequence_length"}
    outputs = {"logits": TOKENS} | {f"present.{name}": BATCH | {2: "total_length"} for name in names}
    return Export(transformers.GPT2LMHeadModel(transformers.GPT2Config()), call, inputs, outputs, dynamo=True)


def t5_encoder() -> Export:
    model = transformers.T5EncoderModel(transformers.T5Config())
    inputs = {"input_ids": ids(5), "attention_mask": mask(5)}
    return Export(model, lambda m, *x: m(*x).last_hidden_state, inputs, {"last_hidden_state": TOKENS})


def t5_decoder() -> Export:
    def call(model: nn.Module, tokens: Tensor, seen: Tensor, *past: Tensor) -> Any:
        cache = transformers.EncoderDecoderCache(cache_of(past, 4), cache_of(past, 4, 2))
        encoded = past[2].transpose(1, 2).flatten(2)  # Only its shape is used once its keys and values are cached.
        result = model(decoder_input_ids=tokens, attention_mask=seen, encoder_outputs=(encoded,), past_key_values=cache)
        return result.logits, *tensors_of(cache.self_attention_cache)

    inputs = {"input_ids": ids(1, BATCH), "encoder_attention_mask": mask(7, BATCH | {1: "encoder_sequence_length"})}
    outputs = {"logits": BATCH}
    for layer in range(6):
        for side, length, axis in (("decoder", 5, "past_sequence_length"), ("encoder", 7, "encoder_sequence_length")):
            for part in PARTS:
                inputs[f"past_key_values.{layer}.{side}.{part}"] = torch.randn(2, 8, length, 64), BATCH | {2: axis}
        outputs |= {f"present.{layer}.decoder.{part}": BATCH | {2: "total_length"} for part in PARTS}
    return Export(transformers.T5ForConditionalGeneration(transformers.T5Config()), call, inputs, outputs)


def detr() -> Export:
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91)
    inputs = {
        "pixel_values": (torch.randn(2, 3, 96, 64), IMAGE),
        "pixel_mask": (torch.ones(2, 96, 64, dtype=torch.long).tril(), BATCH | {1: "height", 2: "width"}),
    }
    outputs = {"logits": BATCH, "pred_boxes": BATCH}
    return Export(transformers.DetrForObjectDetection(config), lambda m, *x: m(*x)[:2], inputs, outputs)


def dinov2() -> Export:
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=518))
    inputs = {"pixel_values": (torch.randn(2, 3, 28, 42), IMAGE)}
    return Export(model, lambda m, x: m(x).last_hidden_state, inputs, {"last_hidden_state": TOKENS})


def clip() -> Export:
    def call(model: nn.Module, tokens: Tensor, pixels: Tensor, seen: Tensor) -> Any:
        result = model(tokens, pixels, seen)
        return result.logits_per_image, result.text_embeds, result.image_embeds

    pixels = torch.randn(3, 3, 224, 224), {0: "image_batch_size"}
    inputs = {"input_ids": ids(5), "pixel_values": pixels, "attention_mask": mask(5)}
    outputs = {"logits_per_image": pixels[1] | {1: "batch_size"}, "text_embeds": BATCH, "image_embeds": pixels[1]}
    return Export(transformers.CLIPModel(transformers.CLIPConfig()), call, inputs, outputs, dynamo=True)


def sd_unet() -> Export:
    from diffusers import UNet2DConditionModel

    inputs = {
        "sample": (torch.randn(2, 4, 8, 8), IMAGE),
        "timestep": (torch.tensor(500.0), {}),
        "encoder_hidden_states": (torch.randn(2, 5, 768), TOKENS),
    }
    model = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return Export(model, lambda m, *x: m(*x).sample, inputs, {"out_sample": IMAGE})


def sd_vae() -> Export:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model = AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512, **blocks)
    inputs = {"latent_sample": (torch.randn(1, 4, 2, 2), IMAGE)}
    outputs = {"sample": BATCH | {2: "image_height", 3: "image_width"}}
    return Export(model, lambda m, x: m.decode(x).sample, inputs, outputs)


def tagger() -> Export:
    lstm = nn.LSTM(300, 256, num_layers=2, bidirectional=True, batch_first=True)
    model = nn.ModuleList([nn.Embedding(30000, 300), lstm, nn.Linear(512, 17)])
    return Export(model, lambda m, x: m[2](m[1](m[0](x))[0]).log_softmax(-1), {"input_ids": ids(5)}, {"tags": TOKENS})


def recommender() -> Export:
    """DLRM: embeddings and an MLP of the dense features, the products of all their pairs, and another MLP."""

    def mlp(*widths: int) -> nn.Sequential:
        return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))

    def call(model: nn.ModuleList, dense: Tensor, sparse: Tensor) -> Tensor:
        bottom, tables, top = model
        dense = bottom(dense)
        features = torch.stack([dense, *(table(sparse[:, n]) for n, table in enumerate(tables))], 1)
        return top(torch.cat([dense, (features @ features.mT)[:, rows, columns]], 1)).sigmoid()

    rows, columns = torch.tril_indices(len(TABLE_ROWS) + 1, len(TABLE_ROWS) + 1, -1)
    tables = nn.ModuleList(nn.Embedding(count, 64) for count in TABLE_ROWS)
    model = nn.ModuleList([mlp(13, 512, 256, 64), tables, mlp(64 + len(rows), 512, 512, 256, 1)[:-1]])
    inputs = {"dense": (torch.randn(2, 13), BATCH), "sparse": (ids(len(TABLE_ROWS))[0], BATCH)}
    return Export(model, call, inputs, {"click": BATCH}, dynamo=True)


EXPORTS = {
    "gpt2-f16": gpt2,
    "t5-small-encoder-f32": t5_encoder,
    "t5-small-decoder-f32": t5_decoder,
    "detr-resnet50-f32": detr,
    "dinov2-base-f16": dinov2,
    "clip-b32-f16": clip,
    "sd15-unet-f16": sd_unet,
    "sd15-vae-decoder-f16": sd_vae,
    "lstm-tagger-f32": tagger,
    "dlrm-f32": recommender,
}


def as_if_trained(model: nn.Module) -> None:
    """An exporter drops or merges biases and scales that are all 0 or all 1, and untrained convolutions grow."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor += 0.02 * torch.randn_like(tensor)
        elif tensor.is_floating_point() and tensor.ndim == 4:
            tensor *= tensor[0].numel() ** -0.5 / tensor.std()


@torch.no_grad()
def export(name: str) -> None:
    torch.manual_seed(0)
    job, dtype = EXPORTS[name](), torch.float16 if name.endswith("f16") else torch.float32
    as_if_trained(job.model)
    examples = tuple(x.to(dtype) if x.is_floating_point() else x for x, _ in job.inputs.values())
    axes = {key: axes for key, (_, axes) in job.inputs.items()}
    options: dict[str, Any] = {"dynamic_axes": axes | job.outputs, "opset_version": 18}
    if job.dynamo:
        options = {"dynamic_shapes": (tuple(axes.values()),)}
    with tempfile.TemporaryDirectory() as folder:
        path, model = Path(folder) / "model.onnx", Called(job.model, job.call).to(dtype).eval()
        names = {"input_names": list(job.inputs), "output_names": list(job.outputs)}
        torch.onnx.export(model, examples, path, dynamo=job.dynamo, **names, **options)
        graphs.strip(path, graphs.find(name))


if __name__ == "__main__":
    for chosen in sys.argv[1:] or sys.exit(__doc__):
        export(chosen)
