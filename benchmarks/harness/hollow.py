"""Lets the real code run at a real model's shape, on tensors that have no values."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from harness.common import HEIGHT, WIDTH, make_dataset, question
from mmsp.attention import offloading
from mmsp.attention.kernels.base import Kernel
from mmsp.data import frames
from mmsp_models.families.text import Family
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer

MODELS = {
    "qwen2_5_vl": ("Qwen2.5-VL-7B", "7B"),
    "qwen3_vl": ("Qwen3-VL-8B", "8B"),
    "qwen3_5": ("Qwen3.5-9B", "9B"),
    "qwen3_5_moe": ("Qwen3.5-35B-A3B", "35B-A3B"),
    "qwen3_vl_moe": ("Qwen3-VL-30B-A3B", "30B-A3B"),
    "qwen4_moe": ("Qwen4-35B-A3B", "Qwen4"),
}
META = torch.device("meta")


class Hollow(Kernel):
    def forward(self, q, k, v, shapes, scale):
        return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)

    def backward(self, grad, q, k, v, out, lse, shapes, scale):
        _scratch = q.new_empty(q.shape, dtype=torch.float32), q.new_empty(2, len(k), *q.shape[1:])
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


class HollowSparse:
    def scores(self, queries, keys):
        return queries.new_empty(len(queries), len(keys), dtype=torch.float32)

    def forward(self, q, kv, selected, scale):
        return Hollow().forward(q, kv, kv, None, scale)

    def backward(self, grad, q, kv, out, lse, selected, scale):
        return q.new_empty(q.shape), kv.new_empty(kv.shape, dtype=torch.float32)


def hollow_delta_rule(q, k, v, g, beta, states, lengths):
    return v * (g * beta * (q * k).sum((1, 2))[:, None])[..., None].to(v.dtype), states * 1


def _outside(like: torch.Tensor) -> torch.Tensor:
    """Stands for host memory, and is not counted."""
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.empty_like(like)


def _no_pixels(frame_pairs, rules, *_) -> torch.Tensor:
    tokens = sum(len(chosen) * media.frame_pair_tokens for media, chosen in frame_pairs)
    return torch.empty(tokens * rules.merge_size**2, rules.patch_values, dtype=torch.uint8, device=META)


def stand_for_a_gpu() -> None:
    """Makes the device `meta` a GPU whose streams do nothing, and whose frames are never decoded."""
    torch.meta = torch.cpu
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.record_stream = lambda *_: None
    offloading._on_host = _outside
    frames._decode = _no_pixels


def real_model(folder: Path, model_type: str) -> dict[str, Any]:
    """Writes the model's config and no weights, and returns the keys that use it in bf16."""
    _, shape = MODELS[model_type]
    tokenizer = make_tokenizer()
    make_config(model_type, REAL_SHAPES[shape], tokenizer).save_pretrained(folder / model_type)
    tokenizer.save_pretrained(folder / model_type)
    keys = {"model_name_or_path": folder / model_type, "bf16": True, "finetuning_type": "full", "cutoff_len": 10**7}
    return keys | {"feature_cache_gb": 0, "engine": "replicated"}


def blank_video(folder: Path, frame_pairs: int, height: int = HEIGHT, width: int = WIDTH) -> dict[str, Any]:
    """Returns the keys of a dataset with one question on a video of that many frame pairs."""
    frame = folder / "frame.png"
    if not frame.exists():
        Image.fromarray(np.zeros((height, width, 3), np.uint8)).save(frame)
    return make_dataset(folder, f"pairs{frame_pairs}", [question([str(frame)] * 2 * frame_pairs)])


def hollow_out(family: Family) -> None:
    family.to(META)
    for parameter in family.parameters():
        parameter.data = parameter.data.bfloat16()
    for layer in family.decoder.layers:
        layer.table = None  # The n-gram table is in the model's files.
