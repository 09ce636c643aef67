"""A pretrained model as a run starts from it: with new tokens, and then with adapters merged in."""

import copy
import hashlib
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from mmsp_models.adapters.lora import identify_adapter, listed_tensors
from mmsp_models.adapters.merging import overlay, unties
from mmsp_models.adapters.reading import lora_to_merge
from mmsp_models.loading.new_tokens import NewTokens, extended_folder, with_new_rows
from mmsp_models.weights.source import Source
from mmsp_models.weights.stored import AnyStored, Changed


@dataclass(frozen=True)
class EditedSource(Source):
    """Nothing but the tokenizer's files is written. Each tensor is changed when it is read."""

    new_tokens: NewTokens | None = None  # With none in it, the embedding still grows to the tokenizer's size.
    adapters: tuple[Path, ...] = ()

    @cached_property
    def plain(self) -> Source:
        return Source(self.name, self.revision, self.cache_dir, self.scaling, self.window, self.quantisation)

    @cached_property
    def _below(self) -> "EditedSource":
        return replace(self, adapters=self.adapters[:-1])

    def layers(self, kept: Path | None) -> list[tuple["EditedSource", Path]]:
        """Each merged adapter, and then `kept`, after the model that it lies on."""
        return [*(self._below.layers(self.adapters[-1]) if self.adapters else []), *([(self, kept)] if kept else [])]

    @cached_property
    def folder(self) -> Path:
        return extended_folder(self.plain, self.new_tokens) if self.new_tokens else self.plain.folder

    @cached_property
    def config(self) -> Any:
        if not self.adapters:
            return super().config
        config = copy.deepcopy(self._below.config)
        if unties(self._below, listed_tensors(self.adapters[-1])):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return config

    @cached_property
    def new_rows(self) -> range:
        """The ids of the tokens that had no trained row."""
        if not self.new_tokens:
            return range(0)
        rows = self.plain.config.get_text_config().vocab_size
        return range(min(rows, len(self.plain.tokenizer)), len(self.tokenizer))

    @property
    def has_other_config(self) -> bool:
        return super().has_other_config or self.config_digest() != self.plain.config_digest()

    @cached_property
    def tensors(self) -> dict[str, AnyStored]:
        if self.adapters:
            lora = lora_to_merge(self.adapters[-1], self._below)
            readers = {name: value.detach for name, value in lora.values.items()}
            return overlay(self._below, readers, lora.config, self.adapters[-1])
        tensors, size = dict(self.plain.tensors), self.config.get_text_config().vocab_size
        for name in {self.plain.embedding, "lm_head.weight"} & tensors.keys() if self.new_rows else ():
            tensors[name] = Changed(tensors[name], [size, tensors[name].shape[1]], partial(self._extended, name, size))
        return tensors

    def _extended(self, name: str, size: int, rows: slice | None) -> Tensor:
        seed = int(name == "lm_head.weight" and not self.config.tie_word_embeddings)
        return with_new_rows(self.plain.read(name), self.new_rows, size, seed)[rows or ...]

    @cached_property
    def weights_digest(self) -> str:
        if not (self.new_rows or self.adapters):
            return self.plain.weights_digest
        tokens = self.tokenizer.convert_ids_to_tokens(list(self.new_rows)) if self.new_rows else []
        parts = self.plain.weights_digest, tokens, list(map(identify_adapter, self.adapters))
        return hashlib.sha256(ascii(parts).encode()).hexdigest()
