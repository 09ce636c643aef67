"""A small random copy of a checkpoint's architecture, with its head counts, vocabulary and rope."""

import copy
import math
from dataclasses import replace
from pathlib import Path

import torch

from mmsp_models.families.text import head_size, windowed_layers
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
    """With `real_heads`, heads keep their size too, so that a GPU takes the kernels of the model itself.

    It has few experts, which `ep_size` divides: among many, rounding would often decide which a token gets. Its
    widths suit `tp_size`, and it has a layer for each of the `stages`.
    """
    config, family = copy.deepcopy(source.config), source.family
    text = config.get_text_config()
    hidden = text.num_attention_heads * (head_size(text) if real_heads else family.least_head_size)
    # The weights are large enough that attention is far from uniform, so that a wrong position or mask shows.
    heads = text.num_attention_heads, text.num_key_value_heads
    shape = Shape(hidden, *heads, mlp=2 * hidden, layers=max(2, stages), initializer_range=hidden**-0.5)
    shape = replace(shape, delta_heads=(tp_size, 2 * tp_size))
    if real_heads and hasattr(text, "linear_num_key_heads"):  # Other numbers of heads would be tuned anew.
        shape = replace(shape, delta_heads=(text.linear_num_key_heads, text.linear_num_value_heads))
    if family.count_experts(text):
        shape = replace(shape, mlp=math.lcm(64, 8 * tp_size), experts=math.lcm(4, ep_size))
    if kinds := getattr(text, "layer_types", None):
        text.layer_types = [max(kinds)] * (shape.layers - 1) + [min(kinds)]  # Sliding first, where all queries count.
    if windowed_layers(text):
        text.sliding_window = min(text.sliding_window, shape.budget)
    text.update(family.text_keys(shape))
    if not real_heads and (rope := family.rope_keys(shape)):
        text.rope_parameters |= rope | {"rope_theta": 100.0}
    if issubclass(family, VisionLanguageFamily):
        vision = config.vision_config
        width = 2 * (getattr(vision, "embed_dim", vision.hidden_size) // vision.num_heads if real_heads else 16)
        # An MLP whose width is no multiple of 8 keeps that, since it is then padded.
        mlp = 2 * width + getattr(vision, "intermediate_size", 0) % 8
        vision.update(family.tower_keys(replace(shape, tower_hidden=width, tower_mlp=mlp, deepstack=1)))
        vision.depth, vision.num_heads, vision.initializer_range = shape.tower_blocks, 2, 0.1 * (32 / width) ** 0.5
    torch.manual_seed(seed)
    family.make_sensitive(model := family.auto_class.from_config(config, dtype=torch.float32))
    model.save_pretrained(folder)
    copy_model_files(source, folder)
    return folder
