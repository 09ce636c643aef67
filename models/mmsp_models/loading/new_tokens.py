"""Tokens that a run adds: in the tokenizer's files, and as new rows of the embedding and the head."""

import hashlib
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp_models.errors import ModelError
from mmsp_models.weights.digests import cache_home, digest_files
from mmsp_models.weights.model_config import spell_settings
from mmsp_models.weights.source import Source, read_settings

_MULTIPLE = 64  # Of an enlarged embedding's rows, as in LLaMA-Factory.
_SMALL = (".json", ".jinja", ".txt", ".model")


class NewTokens(NamedTuple):
    plain: tuple[str, ...]
    special: tuple[str, ...]


def extended_folder(source: Source, tokens: NewTokens) -> Path:
    """A copy of the source's small files in the cache, with the tokens, and a `vocab_size` that holds them all."""
    files = [file for file in source.folder.iterdir() if file.suffix in _SMALL or file.name.startswith("value_head.")]
    name = hashlib.sha256(json.dumps([digest_files(files), tokens]).encode()).hexdigest()
    if not (folder := cache_home() / "tokenizers" / name).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch) / name).mkdir()
            for file in files:
                shutil.copyfile(file, made / file.name)
            _add_tokens(Source(str(made)), tokens)
            with suppress(OSError):  # Another rank was first.
                made.rename(folder)
    return folder


def _add_tokens(copy: Source, tokens: NewTokens) -> None:
    """The files keep their own spelling, so that whatever reads the source's reads these."""
    tokenizer, size = copy.tokenizer, copy.config.get_text_config().vocab_size
    known = tokenizer.get_vocab()
    for listed, is_special in zip(tokens, (False, True), strict=True):
        tokenizer.add_tokens([token for token in listed if token not in known], special_tokens=is_special)
    added = json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]
    new = [entry for entry in added if entry["content"] not in known]
    if {entry["id"] for entry in new} & set(known.values()):
        raise ModelError("The tokenizer's ids have gaps, so new tokens would get ids that are in use.")
    names = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "config.json")
    fast, settings, ids, config = files = [read_settings(copy.folder / name) for name in names]
    if fast:
        fast["added_tokens"] = added
    if "added_tokens_decoder" in settings or not fast:
        by_id = {str(entry["id"]): {key: entry[key] for key in entry if key != "id"} for entry in added}
        settings["added_tokens_decoder"] = by_id
    if ids:
        ids |= {entry["content"]: entry["id"] for entry in new}
    if len(tokenizer) > size:
        for part in (config.get("text_config") or config, *[config] * ("vocab_size" in config)):
            part["vocab_size"] = len(tokenizer) + -len(tokenizer) % _MULTIPLE
    for name, values in zip(names, files, strict=True):
        if values:
            (copy.folder / name).write_text(spell_settings(values))


def with_new_rows(table: Tensor, new: range, size: int, seed: int) -> Tensor:
    """As in LLaMA-Factory, a new row is the mean of the earlier ones plus noise. So are the rows up to `size`."""
    rows = sorted({*new, *range(len(table), size)})
    noise = torch.randn(len(rows), table.size(1), generator=torch.Generator().manual_seed(seed))
    mean = table[: rows[0]].mean(0, dtype=torch.float32)
    table = pad(table, (0, 0, 0, size - len(table))) if size > len(table) else table.clone()
    table[rows] = (mean + noise / table.size(1) ** 0.5).to(table.dtype)
    return table
