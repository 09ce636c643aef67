"""A small random copy of a checkpoint's architecture, with its head counts, vocabulary and rope."""

import copy
from pathlib import Path

import torch

from mmsp_models.families.text import adapter_class
from mmsp_models.weights.saving import copy_companions
from mmsp_models.weights.source import Source

_HEAD_SIZE = 8
_LAYERS = 2


def save_shrunk(source: Source, folder: Path, seed: int, real_heads: bool = False) -> Path:
    """With `real_heads`, heads keep their size too, so that a GPU takes the kernels of the model itself."""
    config = copy.deepcopy(source.config)
    text = config.get_text_config()
    own_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    head_size = own_size if real_heads else _HEAD_SIZE
    text.hidden_size = text.num_attention_heads * head_size
    text.intermediate_size, text.num_hidden_layers = 2 * text.hidden_size, _LAYERS
    # Large enough that attention is far from uniform, so that a wrong position or mask shows.
    text.initializer_range = text.hidden_size**-0.5
    if hasattr(text, "head_dim"):
        text.head_dim = head_size
    if getattr(text, "layer_types", None):
        text.layer_types = ["full_attention"] * _LAYERS
    if vision := getattr(config, "vision_config", None):
        if not real_heads:
            text.rope_parameters |= {"mrope_section": [2, 1, 1], "rope_theta": 100.0}
        width = 2 * (getattr(vision, "embed_dim", vision.hidden_size) // vision.num_heads if real_heads else 16)
        vision.depth, vision.num_heads, vision.initializer_range = _LAYERS, 2, 0.1 * (32 / width) ** 0.5
        if config.model_type == "qwen2_vl":
            vision.embed_dim, vision.hidden_size = width, text.hidden_size
        else:
            # An MLP whose width is no multiple of 8 keeps that, since it is then padded.
            vision.intermediate_size = 2 * width + vision.intermediate_size % 8
            vision.hidden_size, vision.out_hidden_size = width, text.hidden_size
            setattr(
                vision, "deepstack_visual_indexes" if config.model_type == "qwen3_vl" else "fullatt_block_indexes", [1]
            )
    torch.manual_seed(seed)
    adapter_class(config).auto_class.from_config(config, dtype=torch.float32).save_pretrained(folder)
    copy_companions(source, folder)
    return folder
