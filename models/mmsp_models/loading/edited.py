"""Describes a pretrained model as a run starts from it: with new tokens, merged adapters and trained weights."""

import copy
import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from mmsp_models.adapters.files import listed_tensors, read_value_head
from mmsp_models.adapters.lora import identify_adapter
from mmsp_models.adapters.merging import Readers, overlay, unties
from mmsp_models.adapters.reading import lora_to_merge
from mmsp_models.loading.carried import Carried
from mmsp_models.loading.new_tokens import NewTokens, extended_folder, with_new_rows
from mmsp_models.weights.source import Source
from mmsp_models.weights.stored import AnyStored, Changed, take_rows


class TrainedWeights(Protocol):
    """Gives the tensors that a run has trained, from files that only mmsp reads."""

    @property
    def folder(self) -> Path: ...

    @property
    def readers(self) -> Readers: ...

    @property
    def lora(self) -> Any:
        """Returns peft's config if the tensors are an adapter's, and otherwise None."""

    @property
    def digest(self) -> str: ...


@dataclass(frozen=True)
class EditedSource(Source):
    """Changes each tensor of a source when it is read. Nothing but the tokenizer's files is written."""

    new_tokens: NewTokens | None = None  # With none in it, the embedding still grows to the tokenizer's size.
    adapters: tuple[Path, ...] = ()
    carried: Carried = field(default_factory=Carried)  # What these adapters bring, and one that is not merged.
    checkpoints: tuple[TrainedWeights, ...] = ()  # They lie on top of the adapters, each on the one before.

    @property
    def trained(self) -> TrainedWeights | None:
        return self.checkpoints[-1] if self.checkpoints else None

    @cached_property
    def plain(self) -> Source:
        """Returns the pretrained model without any of the edits."""
        return Source(self.name, self.revision, self.cache_dir, self.scaling, self.window, self.quantisation)

    @cached_property
    def unmerged(self) -> "EditedSource":
        """Returns the model with its whole vocabulary, and without the adapters or the trained weights."""
        return replace(self, adapters=(), checkpoints=())

    @cached_property
    def _below(self) -> "EditedSource":
        """Returns the model without its topmost checkpoint or adapter."""
        if self.checkpoints:
            return replace(self, checkpoints=self.checkpoints[:-1])
        return replace(self, adapters=self.adapters[:-1])

    @property
    def _changes_vocabulary(self) -> bool:
        return bool(self.new_tokens) or self.carried.changes_vocabulary

    @cached_property
    def folder(self) -> Path:
        if self._changes_vocabulary or self.carried.chat_template:
            return extended_folder(self.plain, self.carried, self.new_tokens)
        return self.plain.folder

    @cached_property
    def config(self) -> Any:
        if self.trained:
            adapted = list(self.trained.readers) if self.trained.lora else []
        elif self.adapters:
            adapted = list(listed_tensors(self.adapters[-1]))
        else:
            return super().config
        config = copy.deepcopy(self._below.config)
        if unties(self._below, adapted):
            config.tie_word_embeddings = False
            config.get_text_config().tie_word_embeddings = False
        return config

    @cached_property
    def new_rows(self) -> range:
        """Returns the ids of the tokens that have no trained row in the pretrained model."""
        if not self._changes_vocabulary:
            return range(0)
        rows = self.plain.config.get_text_config().vocab_size
        return range(min(rows, len(self.plain.tokenizer)), len(self.tokenizer))

    @cached_property
    def fresh_rows(self) -> range:
        """Returns the ids of the new tokens that no adapter has brought."""
        if not self.carried.tokens:
            return self.new_rows
        last_carried = self.tokenizer.convert_tokens_to_ids(self.carried.tokens[-1].content)
        return range(last_carried + 1, self.new_rows.stop)

    @property
    def has_other_config(self) -> bool:
        return super().has_other_config or self.config_digest() != self.plain.config_digest()

    @cached_property
    def tensors(self) -> dict[str, AnyStored]:
        if self.trained:
            return overlay(self._below, self.trained.readers, self.trained.lora, self.trained.folder)
        if self.adapters:
            lora = lora_to_merge(self.adapters[-1], self._below)
            readers = {name: value.detach for name, value in lora.values.items()}
            return overlay(self._below, readers, lora.config, self.adapters[-1])
        tensors = dict(self.plain.tensors)
        if self.new_rows or self.carried.rows:
            size = self.config.get_text_config().vocab_size
            for name in {self.plain.embedding, "lm_head.weight"} & tensors.keys():
                shape = [size, tensors[name].shape[1]]
                tensors[name] = Changed(tensors[name], shape, partial(self._extended, name, size))
        return tensors

    def _extended(self, name: str, size: int, rows: slice | None) -> Tensor:
        """Returns some rows, or all, of the embedding or the head after it has grown to `size` rows."""
        is_untied_head = name == "lm_head.weight" and not self.config.tie_word_embeddings
        table = with_new_rows(self.plain.read(name), self.fresh_rows, size, seed=1 if is_untied_head else 0)
        return take_rows(table, rows)

    def value_head(self) -> dict[str, Tensor]:
        """Returns the tensors of the topmost value head, which only a reward model has."""
        if self.trained:
            head = {name: read() for name, read in self.trained.readers.items() if name.startswith("v_head.")}
            return head or self._below.value_head()
        folder = self.adapters[-1] if self.adapters else self.folder
        head = read_value_head(folder)
        if head or not self.adapters:
            return head
        values = lora_to_merge(folder, self._below).values
        head = {name: value for name, value in values.items() if name.startswith("v_head.")}
        return head or self._below.value_head()

    @cached_property
    def weights_digest(self) -> str:
        overlays = [identify_adapter(folder) for folder in self.adapters]
        overlays += [checkpoint.digest for checkpoint in self.checkpoints]
        if not (self.new_rows or overlays):
            return self.plain.weights_digest
        tokens = self.tokenizer.convert_ids_to_tokens(list(self.new_rows)) if self.new_rows else []
        return hashlib.sha256(ascii((self.plain.weights_digest, tokens, overlays)).encode()).hexdigest()
