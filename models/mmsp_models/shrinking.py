"""Saves a small random copy of a checkpoint's architecture, with its head counts, vocabulary and rope."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mmsp_models.families.text import Family, head_size, windowed_layers
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.sizes import Shape
from mmsp_models.weights.saving import copy_model_files
from mmsp_models.weights.source import Source


def save_shrunk(
    source: Source,
    folder: Path,
    seed: int,
    real_heads: bool = False,
    ep_size: int = 1,
    tp_size: int = 1,
    stages: int = 1,
) -> Path:
    """Saves the small copy into `folder`, and returns that. It suits the given parallel sizes and pipeline `stages`.

    With `real_heads`, heads keep their size too, so that a GPU takes the kernels of the model itself.
    """
    family = source.family
    config = copy.deepcopy(source.config)
    text = config.get_text_config()
    shape = _small_shape(family, text, real_heads=real_heads, ep_size=ep_size, tp_size=tp_size, stages=stages)
    _shrink_text(family, text, shape, real_heads)
    if issubclass(family, VisionLanguageFamily):
        _shrink_tower(family, config.vision_config, shape, real_heads)

    torch.manual_seed(seed)
    model = family.auto_class.from_config(config, dtype=torch.float32)
    family.make_sensitive(model)
    model.save_pretrained(folder)
    copy_model_files(source, folder)
    return folder


def _small_shape(
    family: type[Family], text: Any, *, real_heads: bool, ep_size: int, tp_size: int, stages: int
) -> Shape:
    hidden = text.num_attention_heads * (head_size(text) if real_heads else family.least_head_size)
    delta_heads = tp_size, 2 * tp_size
    if real_heads and hasattr(text, "linear_num_key_heads"):  # Other numbers of heads would be tuned anew.
        delta_heads = text.linear_num_key_heads, text.linear_num_value_heads
    shape = Shape(
        hidden=hidden,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        mlp=2 * hidden,
        layers=max(2, stages),
        delta_heads=delta_heads,
        # The weights are large enough that attention is far from uniform, so that a wrong position or mask shows.
        initializer_range=hidden**-0.5,
    )
    if family.count_experts(text):
        # There are few experts, since among many, rounding would often decide which a token gets.
        return replace(shape, mlp=math.lcm(64, 8 * tp_size), experts=math.lcm(4, ep_size))
    return shape


def _shrink_text(family: type[Family], text: Any, shape: Shape, real_heads: bool) -> None:
    kinds = getattr(text, "layer_types", None)
    if kinds:
        # In alphabetical order sliding attention comes last. It goes into the first layers, where all queries count.
        text.layer_types = [max(kinds)] * (shape.layers - 1) + [min(kinds)]
    if windowed_layers(text):
        text.sliding_window = min(text.sliding_window, shape.budget)
    text.update(family.text_keys(shape))
    rope_keys = family.rope_keys(shape)
    if rope_keys and not real_heads:
        text.rope_parameters |= rope_keys | {"rope_theta": 100.0}


def _shrink_tower(family: type[VisionLanguageFamily], vision: Any, shape: Shape, real_heads: bool) -> None:
    heads = 2
    tower_head_size = getattr(vision, "embed_dim", vision.hidden_size) // vision.num_heads if real_heads else 16
    width = heads * tower_head_size
    # An MLP whose width is no multiple of 8 keeps that, since it is then padded.
    mlp = 2 * width + getattr(vision, "intermediate_size", 0) % 8
    vision.update(family.tower_keys(replace(shape, tower_hidden=width, tower_mlp=mlp, deepstack=1)))
    vision.depth = shape.tower_blocks
    vision.num_heads = heads
    vision.initializer_range = 0.1 * (32 / width) ** 0.5
