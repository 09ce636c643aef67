"""Adds a run's or an adapter's tokens to the tokenizer's files, and as new rows to the embedding and the head."""

import hashlib
import json
import math
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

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

_ROW_MULTIPLE = 64  # An enlarged embedding has a multiple of this many rows, as in LLaMA-Factory.
_SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model")


class NewTokens(NamedTuple):
    plain: tuple[str, ...]
    special: tuple[str, ...]

    @property
    def in_order(self) -> list[AddedToken]:
        plain = [AddedToken(content) for content in self.plain]
        return plain + [AddedToken(content, special=True) for content in self.special]


def extended_folder(source: Source, carried: Carried, new: NewTokens | None) -> Path:
    """Returns a copy of the source's small files in the cache, with an adapter's changes and then the `new` tokens."""
    files = [
        file
        for file in source.folder.iterdir()
        if file.suffix in _SMALL_SUFFIXES or file.name.startswith("value_head.")
    ]
    changes = [carried.tokens, carried.rows, carried.chat_template, new]
    name = hashlib.sha256(json.dumps([digest_files(files), changes]).encode()).hexdigest()
    folder = cache_home() / "tokenizers" / name
    if folder.exists():
        return folder

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / name
        draft.mkdir()
        for file in files:
            shutil.copyfile(file, draft / file.name)
        if new or carried.changes_vocabulary:
            new_tokens = new.in_order if new else []
            _add_tokens(Source(str(draft)), [*carried.tokens, *new_tokens], carried.rows)
        if carried.chat_template:
            _set_chat_template(draft, carried.chat_template)
        with suppress(OSError):  # Another rank was first.
            draft.rename(folder)
    return folder


def _set_chat_template(folder: Path, template: str) -> None:
    """Writes the template into every file that has one, since programs differ in which they read."""
    is_written = False
    for name in (PROCESSOR_TEMPLATE_FILE, "tokenizer_config.json"):
        settings = read_settings(folder / name)
        if "chat_template" in settings:
            (folder / name).write_text(spell_settings(settings | {"chat_template": template}))
            is_written = True
    if (folder / TEMPLATE_FILE).exists() or not is_written:
        (folder / TEMPLATE_FILE).write_text(template, encoding="utf-8")


def _add_tokens(copy: Source, tokens: Sequence[AddedToken], rows: int | None) -> None:
    """Adds the tokens to the files of a source's copy. The files keep their spelling, so the same programs read them.

    The config gets `rows` as its `vocab_size`, or more if the tokens need more.
    """
    tokenizer = copy.tokenizer
    known = tokenizer.get_vocab()
    lacking: dict[str, tokenizers.AddedToken] = {}
    for token in tokens:
        if token.content not in known and token.content not in lacking:
            lacking[token.content] = _as_library_token(token)
    tokenizer.backend_tokenizer.add_tokens(list(lacking.values()))

    entries = json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]
    new_ids = {entry["content"]: entry["id"] for entry in entries if entry["content"] not in known}
    if set(new_ids.values()) & set(known.values()):
        raise ModelError("The tokenizer's ids have gaps, so new tokens would get ids that are in use.")
    _write_added_tokens(copy.folder, entries, new_ids)
    _write_vocabulary_size(copy, rows, len(tokenizer))


def _as_library_token(token: AddedToken) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        token.content,
        special=token.special,
        normalized=not token.special if token.normalized is None else token.normalized,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        single_word=token.single_word,
    )


def _write_added_tokens(folder: Path, entries: list[dict[str, Any]], new_ids: dict[str, int]) -> None:
    """Updates each file that lists added tokens. `entries` are all of them, as `tokenizer.json` spells them."""
    fast_tokenizer = read_settings(folder / "tokenizer.json")
    if fast_tokenizer:
        fast_tokenizer["added_tokens"] = entries
        (folder / "tokenizer.json").write_text(spell_settings(fast_tokenizer))

    settings = read_settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings or not fast_tokenizer:
        by_id = {}
        for entry in entries:
            by_id[str(entry["id"])] = {key: value for key, value in entry.items() if key != "id"}
        settings["added_tokens_decoder"] = by_id
    if settings:
        (folder / "tokenizer_config.json").write_text(spell_settings(settings))

    ids = read_settings(folder / "added_tokens.json")
    if ids:
        (folder / "added_tokens.json").write_text(spell_settings(ids | new_ids))


def _write_vocabulary_size(copy: Source, rows: int | None, tokens: int) -> None:
    earlier_size = copy.config.get_text_config().vocab_size
    size = rows or earlier_size
    if tokens > size:
        size = math.ceil(tokens / _ROW_MULTIPLE) * _ROW_MULTIPLE
    config = read_settings(copy.folder / "config.json")
    if size != earlier_size:
        text_config = config.get("text_config") or config
        text_config["vocab_size"] = size
        if "vocab_size" in config:
            config["vocab_size"] = size
    (copy.folder / "config.json").write_text(spell_settings(config))


def with_new_rows(table: Tensor, new: range, size: int, seed: int) -> Tensor:
    """Returns the table with `size` rows, in which the `new` rows and any added ones start afresh.

    As in LLaMA-Factory, such a row is the mean of the earlier ones plus noise.
    """
    table = table[:size]
    rows = sorted({*new, *range(len(table), size)})
    if not rows:
        return table
    noise = torch.randn(len(rows), table.size(1), generator=torch.Generator().manual_seed(seed))
    mean = table[: rows[0]].mean(0, dtype=torch.float32)
    table = pad(table, (0, 0, 0, size - len(table))) if size > len(table) else table.clone()
    table[rows] = (mean + noise / table.size(1) ** 0.5).to(table.dtype)
    return table
