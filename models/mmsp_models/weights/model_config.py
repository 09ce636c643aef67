"""Writes a source's `config.json` with what training changed, in the source's own spelling.

Releases of `transformers` spell rope and dtype differently, and an older one takes a default for what it does not know.
So the file is edited, and never saved anew: whatever reads the source's then reads the result.
"""

import json
from pathlib import Path
from typing import Any

import torch

from mmsp_models.weights.source import Source, read_settings

_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_DTYPE_KEYS = ("dtype", "torch_dtype")


def spell_settings(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2) + "\n"


def write_config(source: Source, path: Path, dtype: torch.dtype | None = None) -> None:
    stated = read_settings(source.folder / "config.json")
    # Some releases repeat the text model's keys at the top. None reads those, and transformers 5 fails on yarn there.
    text = stated.get("text_config") or stated
    if source.is_scaled:
        _write_rope(text, source)
    text |= source.window_keys
    stated |= {key: value for key, value in source.window_keys.items() if key in stated}
    if dtype:
        _write_dtype(stated, text, str(dtype).removeprefix("torch."))
    if source.config.tie_word_embeddings != source.own_config.tie_word_embeddings:
        stated["tie_word_embeddings"] = False
        text["tie_word_embeddings"] = False
    path.write_text(spell_settings(stated))


def _write_dtype(stated: dict[str, Any], text: dict[str, Any], dtype_name: str) -> None:
    if not any(stated.get(key) for key in _DTYPE_KEYS):
        stated["torch_dtype"] = dtype_name  # Every release reads this spelling.
    for section in (stated, text, stated.get("vision_config") or {}):
        for key in _DTYPE_KEYS:
            if section.get(key):
                section[key] = dtype_name


def _write_rope(text: dict[str, Any], source: Source) -> None:
    scaled = source.config.get_text_config()
    rope = scaled.rope_parameters
    changes = {key: rope[key] for key in ("rope_type", "factor", "original_max_position_embeddings") if key in rope}
    keys_in_use = [key for key in _ROPE_KEYS if text.get(key)] or ["rope_scaling"]
    for key in keys_in_use:
        text[key] = (text.get(key) or {}) | changes
        if "type" in text[key]:  # This older name of `rope_type` overrides it in transformers 4.
            text[key]["type"] = rope["rope_type"]
    text["max_position_embeddings"] = scaled.max_position_embeddings
