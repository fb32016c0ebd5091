"""Embeds a Parquet file of texts on every GPU of a Ray cluster, with one session for each.

    pip install 'ray[data]' huggingface_hub 'tokenizers>=1'
    python examples/embed_with_ray.py texts.parquet embeddings/ [--cpu-workers 2]

The file needs a column `text`. The output has the same rows, with a column `embedding` added.
"""

import argparse
from pathlib import Path

import numpy as np
import ray
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import sardonyx

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embedder:
    """Ray shows each actor its own GPU as GPU 0."""

    def __init__(self, model: bytes, tokenizer: str, provider: str) -> None:
        self.session = sardonyx.InferenceSession(model, providers=[provider])
        # The model's tokenizer pads or cuts every text to 128 tokens.
        self.tokenizer = Tokenizer.from_str(tokenizer).compile()

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        ids = np.array([self.tokenizer.encode(text).ids for text in batch["text"]], np.int64)
        ids = ids[:, ids.any(axis=0)]
        mask = (ids != 0).astype(np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = self.session.run(None, feeds)
        sums = states.sum(axis=1, where=mask[..., None] == 1)
        return batch | {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts")
    parser.add_argument("output")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--cpu-workers", type=int, help="use this many actors on the CPU, and no GPU")
    args = parser.parse_args()

    ray.init()
    workers = args.cpu_workers or int(ray.cluster_resources().get("GPU", 0))
    if not workers:
        parser.error("the cluster has no GPU; try --cpu-workers 2")
    # Sent as their contents, so that the other machines need no copy of the files.
    model = Path(hf_hub_download(MODEL, "onnx/model.onnx")).read_bytes()
    tokenizer = Path(hf_hub_download(MODEL, "tokenizer.json")).read_text(encoding="utf-8")
    provider = "CPUExecutionProvider" if args.cpu_workers else "CUDAExecutionProvider"
    embedded = ray.data.read_parquet(args.texts, override_num_blocks=4 * workers).map_batches(
        Embedder,
        fn_constructor_args=(model, tokenizer, provider),
        batch_size=args.batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=0,
        num_gpus=0 if args.cpu_workers else 1,
    )
    embedded.write_parquet(args.output)


if __name__ == "__main__":
    main()
