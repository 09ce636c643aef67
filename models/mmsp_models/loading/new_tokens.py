"""Tokens that a run or an adapter adds: in the tokenizer's files, and as new rows of the embedding and the head."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp_models.errors import ModelError
from mmsp_models.loading.carried import Carried
from mmsp_models.weights.digests import cache_home, digest_files
from mmsp_models.weights.model_config import spell_settings
from mmsp_models.weights.source import Source, read_settings
from mmsp_models.weights.tokenizer_files import PROCESSOR_TEMPLATE_FILE, TEMPLATE_FILE, AddedToken

_MULTIPLE = 64  # Of an enlarged embedding's rows, as in LLaMA-Factory.
_SMALL = (".json", ".jinja", ".txt", ".model")


class NewTokens(NamedTuple):
    plain: tuple[str, ...]
    special: tuple[str, ...]

    @property
    def in_order(self) -> list[AddedToken]:
        plain = [AddedToken(content) for content in self.plain]
        return plain + [AddedToken(content, special=True) for content in self.special]


def extended_folder(source: Source, carried: Carried, new: NewTokens | None) -> Path:
    """Returns a copy of the source's small files in the cache, with an adapter's changes and then the `new` tokens."""
    files = [file for file in source.folder.iterdir() if file.suffix in _SMALL or file.name.startswith("value_head.")]
    changes = [carried.tokens, carried.rows, carried.chat_template, new]
    name = hashlib.sha256(json.dumps([digest_files(files), changes]).encode()).hexdigest()
    if not (folder := cache_home() / "tokenizers" / name).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch) / name).mkdir()
            for file in files:
                shutil.copyfile(file, made / file.name)
            if new or carried.changes_vocabulary:
                tokens = [*carried.tokens, *(new.in_order if new else ())]
                _add_tokens(Source(str(made)), tokens, carried.rows)
            if carried.chat_template:
                _set_chat_template(made, carried.chat_template)
            with suppress(OSError):  # Another rank was first.
                made.rename(folder)
    return folder


def _set_chat_template(folder: Path, template: str) -> None:
    """The template goes into every file that has one, since programs differ in which they read."""
    is_written = False
    for name in (PROCESSOR_TEMPLATE_FILE, "tokenizer_config.json"):
        if "chat_template" in (settings := read_settings(folder / name)):
            (folder / name).write_text(spell_settings(settings | {"chat_template": template}))
            is_written = True
    if (folder / TEMPLATE_FILE).exists() or not is_written:
        (folder / TEMPLATE_FILE).write_text(template, encoding="utf-8")


def _add_tokens(copy: Source, tokens: Sequence[AddedToken], rows: int | None) -> None:
    """The files keep their own spelling, so that whatever reads the source's reads these.

    The config gets `rows` as its `vocab_size`, or more if the tokens need more.
    """
    tokenizer = copy.tokenizer
    known = tokenizer.get_vocab()
    lacking: dict[str, tokenizers.AddedToken] = {}
    for token in tokens:
        if token.content not in known and token.content not in lacking:
            options = {name: getattr(token, name) for name in ("special", "lstrip", "rstrip", "single_word")}
            normalized = not token.special if token.normalized is None else token.normalized
            lacking[token.content] = tokenizers.AddedToken(token.content, normalized=normalized, **options)
    tokenizer.backend_tokenizer.add_tokens(list(lacking.values()))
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
    own_size = copy.config.get_text_config().vocab_size
    size = rows or own_size
    if len(tokenizer) > size:
        size = len(tokenizer) + -len(tokenizer) % _MULTIPLE
    if size != own_size:
        text_config = config.get("text_config") or config
        text_config["vocab_size"] = size
        if "vocab_size" in config:
            config["vocab_size"] = size
    for name, values in zip(names, files, strict=True):
        if values:
            (copy.folder / name).write_text(spell_settings(values))


def with_new_rows(table: Tensor, new: range, size: int, seed: int) -> Tensor:
    """As in LLaMA-Factory, a new row is the mean of the earlier ones plus noise. So are the rows up to `size`."""
    table = table[:size]
    rows = sorted({*new, *range(len(table), size)})
    if not rows:
        return table
    noise = torch.randn(len(rows), table.size(1), generator=torch.Generator().manual_seed(seed))
    mean = table[: rows[0]].mean(0, dtype=torch.float32)
    table = pad(table, (0, 0, 0, size - len(table))) if size > len(table) else table.clone()
    table[rows] = (mean + noise / table.size(1) ** 0.5).to(table.dtype)
    return table
