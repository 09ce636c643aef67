"""Small random checkpoints of the real classes, for the demo, tests and benchmarks. Nothing is downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from mmsp_models.families.text import adapter_class

_SPECIAL = ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad", "box_start", "box_end")
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    hidden: int = 64
    heads: int = 4
    kv_heads: int = 2
    mlp: int = 96
    layers: int = 2
    vocabulary: int = 0  # At least the tokenizer's.
    tied: bool = False
    tower_hidden: int = 32
    tower_heads: int = 2
    tower_mlp: int = 48
    tower_blocks: int = 2
    initializer_range: float = 0.02


_TOWER: dict[str, Any] = {"tower_hidden": 1280, "tower_heads": 16, "tower_mlp": 3420, "tower_blocks": 32}
# Qwen2.5-VL's, and for 8B Qwen3's.
REAL_SHAPES = {
    "72B": Shape(8192, 64, 8, 29568, 80, 152064, **_TOWER),
    "8B": Shape(4096, 32, 8, 12288, 36, 151936, **_TOWER),
    "7B": Shape(3584, 28, 4, 18944, 28, 152064, **_TOWER),
    "3B": Shape(2048, 16, 2, 11008, 36, 151936, tied=True, **_TOWER),
}


def make_tokenizer(texts: Sequence[str] = ()) -> Any:
    """A token for each byte and for each word of `texts`, and Qwen's control tokens."""
    tokenizer = transformers.Qwen2Tokenizer(vocab={c: n for n, c in enumerate(sorted(ByteLevel.alphabet()))}, merges=[])
    if texts:
        tokenizer = tokenizer.train_new_from_iterator([texts], vocab_size=4096, show_progress=False)
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in _SPECIAL]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", _CHAT_TEMPLATE
    return tokenizer


def make_config(model_type: str, shape: Shape, tokenizer: Any) -> Any:
    head_size = shape.hidden // shape.heads
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 1e6}
    text = {
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.mlp,
        "num_hidden_layers": shape.layers,
        "vocab_size": max(shape.vocabulary, len(tokenizer)),
        "initializer_range": shape.initializer_range,
        "rope_parameters": rope,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if not model_type.endswith("_vl"):
        return transformers.AutoConfig.for_model(model_type, **text, head_dim=head_size, tie_word_embeddings=shape.tied)
    rope["mrope_section"] = [head_size // 2 - 2 * (3 * head_size // 16), *[3 * head_size // 16] * 2]
    vision: dict[str, Any] = {
        "depth": shape.tower_blocks,
        "num_heads": shape.tower_heads,
        "initializer_range": shape.initializer_range,
    }
    if model_type == "qwen2_vl":
        vision |= {"embed_dim": shape.tower_hidden, "hidden_size": shape.hidden, "mlp_ratio": 2}
    elif model_type == "qwen3_vl":
        text["head_dim"], rope["mrope_interleaved"] = head_size, True
        vision |= {
            "hidden_size": shape.tower_hidden,
            "out_hidden_size": shape.hidden,
            "intermediate_size": shape.tower_mlp,
        }
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
    else:
        vision |= {"hidden_size": shape.tower_hidden, "out_hidden_size": shape.hidden, "tokens_per_second": 2}
        vision |= {
            "intermediate_size": shape.tower_mlp,
            "fullatt_block_indexes": list(range(shape.tower_blocks - 1, -1, -8))[::-1],
        }
    tokens = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for role, name in tokens.items()}
    return transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, tie_word_embeddings=shape.tied, **ids
    )


def make_checkpoint(
    folder: Path,
    model_type: str,
    shape: Shape,
    texts: Sequence[str] = (),
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Path:
    tokenizer = make_tokenizer(texts)
    config = make_config(model_type, shape, tokenizer)
    torch.manual_seed(seed)
    adapter_class(config).auto_class.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if model_type == "qwen3_vl":
        images = transformers.Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        parts = images, tokenizer, transformers.Qwen3VLVideoProcessor()
        transformers.Qwen3VLProcessor(*parts, chat_template=_CHAT_TEMPLATE).save_pretrained(folder)
    elif model_type.endswith("_vl"):
        processor = transformers.Qwen2VLProcessor if model_type == "qwen2_vl" else transformers.Qwen2_5_VLProcessor
        parts = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
        processor(*parts, chat_template=_CHAT_TEMPLATE).save_pretrained(folder)
    return folder
