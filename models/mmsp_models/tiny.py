"""Small random checkpoints of the real classes, for the demo, tests and benchmarks. Nothing is downloaded."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from mmsp_models.families import FAMILIES
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.sizes import Shape

_SPECIAL = ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad", "box_start", "box_end")
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER: dict[str, Any] = {"tower_hidden": 1280, "tower_heads": 16, "tower_mlp": 3420, "tower_blocks": 32}
# Qwen2.5-VL's, and for 8B Qwen3's.
REAL_SHAPES = {
    "72B": Shape(8192, 64, 8, 29568, 80, 152064, **_TOWER),
    "8B": Shape(4096, 32, 8, 12288, 36, 151936, **_TOWER),
    "7B": Shape(3584, 28, 4, 18944, 28, 152064, **_TOWER),
    "3B": Shape(2048, 16, 2, 11008, 36, 151936, tied=True, **_TOWER),
}
_NEWER: dict[str, Any] = {"tower_hidden": 1152, "tower_heads": 16, "tower_mlp": 4304, "tower_blocks": 27}
_NEWER |= {"vocabulary": 248320, "stated_head_size": 256}
# Qwen3.5's.
REAL_SHAPES["9B"] = Shape(4096, 16, 4, 12288, 32, delta_heads=(16, 32), **_NEWER)
REAL_SHAPES["27B"] = Shape(5120, 24, 4, 17408, 64, delta_heads=(16, 48), **_NEWER)
# Qwen3.5-35B-A3B's and Qwen3-VL-30B-A3B's.
REAL_SHAPES["35B-A3B"] = Shape(2048, 16, 2, 512, 40, delta_heads=(16, 32), experts=256, top_k=8, **_NEWER)
# Qwen4-35B-A3B's, where no published config confirms the heads and the experts' width.
REAL_SHAPES["Qwen4"] = replace(REAL_SHAPES["35B-A3B"], budget=2048, ngram_rows=20_000_000)
_NEWER |= {"vocabulary": 151936, "stated_head_size": 128}
REAL_SHAPES["30B-A3B"] = Shape(2048, 32, 4, 768, 48, deepstack=3, experts=128, top_k=8, **_NEWER)
REAL_SHAPES["235B"] = replace(REAL_SHAPES["30B-A3B"], hidden=4096, heads=64, mlp=1536, layers=94)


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
    family = FAMILIES[model_type]
    rope = {"rope_type": "default", "rope_theta": 1e6} | family.rope_keys(shape)
    text = family.text_keys(shape) | {"vocab_size": max(shape.vocabulary, len(tokenizer)), "rope_parameters": rope}
    text |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    if not issubclass(family, VisionLanguageFamily):
        return transformers.AutoConfig.for_model(model_type, **text, tie_word_embeddings=shape.tied)
    vision = {"depth": shape.tower_blocks, "num_heads": shape.tower_heads, "initializer_range": shape.initializer_range}
    vision |= family.published_tower_keys | family.tower_keys(shape)
    tokens = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for role, name in tokens.items()}
    parts = {"text_config": text, "vision_config": vision}
    return transformers.AutoConfig.for_model(model_type, **parts, **ids, tie_word_embeddings=shape.tied)


def make_checkpoint(
    folder: Path,
    model_type: str,
    shape: Shape,
    texts: Sequence[str] = (),
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Path:
    tokenizer, family = make_tokenizer(texts), FAMILIES[model_type]
    config = make_config(model_type, shape, tokenizer)
    torch.manual_seed(seed)
    family.make_sensitive(model := family.auto_class.from_config(config, dtype=dtype))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if issubclass(family, VisionLanguageFamily):
        scale = {f"image_{key}": value for key, value in family.media_rules(config).items() if key in ("mean", "std")}
        images = transformers.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size, **scale)
        parts = images, tokenizer, getattr(transformers, family.video_processor_class)()
        getattr(transformers, family.processor_class)(*parts, chat_template=_CHAT_TEMPLATE).save_pretrained(folder)
    return folder
