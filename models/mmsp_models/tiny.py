"""Makes small random checkpoints of the real classes, for the demo, tests and benchmarks. Nothing is downloaded."""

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

# Each of these holds what the published models of one series share.
_QWEN2_5_VL = Shape(vocabulary=152064, tower_hidden=1280, tower_heads=16, tower_mlp=3420, tower_blocks=32)
_QWEN3_TOWER = Shape(tower_hidden=1152, tower_heads=16, tower_mlp=4304, tower_blocks=27)
_QWEN3_VL_MOE = replace(_QWEN3_TOWER, vocabulary=151936, stated_head_size=128, deepstack=3, experts=128, top_k=8)
_QWEN3_5 = replace(_QWEN3_TOWER, vocabulary=248320, stated_head_size=256, delta_heads=(16, 32))
_QWEN3_5_MOE = replace(_QWEN3_5, hidden=2048, heads=16, kv_heads=2, mlp=512, layers=40, experts=256, top_k=8)

_SMALL_TOWER: dict[str, Any] = {"tower_hidden": 1024, "tower_mlp": 4096, "tower_blocks": 24}
REAL_SHAPES = {
    "72B": replace(_QWEN2_5_VL, hidden=8192, heads=64, kv_heads=8, mlp=29568, layers=80),
    # This is Qwen3's decoder.
    "8B": replace(_QWEN2_5_VL, hidden=4096, heads=32, kv_heads=8, mlp=12288, layers=36, vocabulary=151936),
    "7B": replace(_QWEN2_5_VL, hidden=3584, heads=28, kv_heads=4, mlp=18944, layers=28),
    "3B": replace(_QWEN2_5_VL, hidden=2048, heads=16, kv_heads=2, mlp=11008, layers=36, vocabulary=151936, tied=True),
    "4B": replace(_QWEN3_5, hidden=2560, heads=16, kv_heads=4, mlp=9216, layers=32, tied=True, **_SMALL_TOWER),
    "9B": replace(_QWEN3_5, hidden=4096, heads=16, kv_heads=4, mlp=12288, layers=32),
    "27B": replace(_QWEN3_5, hidden=5120, heads=24, kv_heads=4, mlp=17408, layers=64, delta_heads=(16, 48)),
    "35B-A3B": _QWEN3_5_MOE,
    # This is Qwen4-35B-A3B. No published config confirms its heads and its experts' width.
    "Qwen4": replace(_QWEN3_5_MOE, budget=2048, ngram_rows=20_000_000),
    "30B-A3B": replace(_QWEN3_VL_MOE, hidden=2048, heads=32, kv_heads=4, mlp=768, layers=48),
    "235B": replace(_QWEN3_VL_MOE, hidden=4096, heads=64, kv_heads=4, mlp=1536, layers=94),
}


def make_tokenizer(texts: Sequence[str] = ()) -> Any:
    """Returns a tokenizer with a token for each byte and for each word of `texts`, and Qwen's control tokens."""
    vocabulary = {character: number for number, character in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    if texts:
        tokenizer = tokenizer.train_new_from_iterator([texts], vocab_size=4096, show_progress=False)
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in _SPECIAL]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer


def make_config(model_type: str, shape: Shape, tokenizer: Any) -> Any:
    family = FAMILIES[model_type]
    text = family.text_keys(shape) | {
        "vocab_size": max(shape.vocabulary, len(tokenizer)),
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6} | family.rope_keys(shape),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if not issubclass(family, VisionLanguageFamily):
        return transformers.AutoConfig.for_model(model_type, **text, tie_word_embeddings=shape.tied)
    vision = {"depth": shape.tower_blocks, "num_heads": shape.tower_heads, "initializer_range": shape.initializer_range}
    vision |= family.published_tower_keys | family.tower_keys(shape)
    token_id = tokenizer.convert_tokens_to_ids
    return transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision,
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        tie_word_embeddings=shape.tied,
    )


def make_checkpoint(
    folder: Path,
    model_type: str,
    shape: Shape,
    texts: Sequence[str] = (),
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Path:
    """Saves a random model with its tokenizer and any processor into `folder`, and returns that."""
    family = FAMILIES[model_type]
    tokenizer = make_tokenizer(texts)
    config = make_config(model_type, shape, tokenizer)
    torch.manual_seed(seed)
    model = family.auto_class.from_config(config, dtype=dtype)
    family.make_sensitive(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if issubclass(family, VisionLanguageFamily):
        _make_processor(family, config, tokenizer).save_pretrained(folder)
    return folder


def _make_processor(family: type[VisionLanguageFamily], config: Any, tokenizer: Any) -> Any:
    rules = family.media_rules(config)
    normalisation = {f"image_{key}": rules[key] for key in ("mean", "std") if key in rules}
    image_processor = transformers.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size, **normalisation)
    video_processor = getattr(transformers, family.video_processor_class)()
    processor_class = getattr(transformers, family.processor_class)
    return processor_class(image_processor, tokenizer, video_processor, chat_template=_CHAT_TEMPLATE)
