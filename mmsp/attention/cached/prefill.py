"""Implements the forward pass over the prompts with training's own mixers, which also fill a `PromptCache`."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp.attention.cached.cache import PromptCache
from mmsp.attention.cached.reusing import Keep
from mmsp.attention.linear.halo import Halo
from mmsp.attention.linear.recurrence import Recurrence
from mmsp.attention.mixers import DecoderMixers, Forward, with_filler
from mmsp.attention.modes.base import Attention, Group
from mmsp.attention.sparse.history import History
from mmsp.distributed.device import to_device
from mmsp.sharding.layout import Span
from mmsp.sharding.paths import find_predecessors, tokens_before
from mmsp_models.layers.mixers import LookbackTile, NgramWindow
from mmsp_models.sizes import DeltaHeads, IndexHeads, tile_rows


class _DummySegment(NamedTuple):
    start: int
    stop: int
    parent: int


class _PromptBlocks(NamedTuple):
    """Describes the indexer's blocks in the prompts that a rank owns."""

    history: History  # It fetches those prompts' tokens.
    token_rows: Tensor  # [blocks, block size]: the rows of each distinct block among the fetched tokens.
    by_prompt: Tensor  # [local prompts, most blocks]: each prompt's blocks, as rows of `token_rows`.


class PrefillMixers(DecoderMixers):
    def __init__(self, cache: PromptCache, keep: Keep | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cache = cache
        self._keep = keep
        self._device = cache.world.device

    @cached_property
    def _with_dummies(self) -> Group:
        """Returns the group with a dummy token after each prompt, on the prompt's owner.

        The owner needs the prompt's last tokens and its last recurrent state. The dummy is never computed, but the
        training code sends every span what comes before it, and so sends those to the owner.
        """
        segments = list(self._group.segments)
        layout = [list(spans) for spans in self._group.layout]
        for leaf, owner in zip(self._cache.leaves, self._cache.owners.tolist(), strict=True):
            start = segments[-1].stop
            layout[owner].append(Span(len(segments), start, start + 1))
            segments.append(_DummySegment(start, start + 1, parent=leaf))
        return replace(self._group, segments=segments, layout=tuple(tuple(spans) for spans in layout))

    @cached_property
    def _dummies(self) -> tuple[Span, ...]:
        """Returns the dummy tokens that this rank holds, one for each prompt that it owns."""
        return self._with_dummies.spans[len(self._group.spans) :]

    def _last_tokens(self, tokens: Tensor, count: int) -> Tensor:
        """Returns the last `count` tokens of each prompt that this rank owns, as [local prompts, count, channels]."""
        halo: Halo = self._shared(lambda _: Halo(self._with_dummies, count), kind=(Halo, count), scored_only=False)
        return halo.fetch(tokens)[len(self._group.spans) :].clone()

    def _cache_keys(self, layer: Hashable, k: Tensor, v: Tensor, window: int | None) -> None:
        tokens = to_device(torch.from_numpy(self._cache.key_places(window).tokens), self._device)
        self._cache.keys[layer] = k.to(v.dtype).index_select(0, tokens), v.index_select(0, tokens)

    def attention(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        scored_only: bool,
        window: int | None = None,
    ) -> Tensor:
        self._cache_keys(layer, k, v, window)
        return super().attention(layer, q, k, v, scale, scored_only, window)

    def _dense_forward(self, layer: Hashable, attention: Attention) -> Forward:
        def forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
            out, lse = attention.forward(q, k, v, scale)
            if self._keep:
                self._keep(layer, out, lse)
            return out, lse

        return forward

    def indexed_attention(
        self,
        layer: Hashable,
        tensors: Sequence[Tensor],
        scale: float,
        scored_only: bool,
        index: IndexHeads,
        block_keys: Callable[[Tensor], Tensor],
    ) -> Tensor:
        _, k, v, _, index_keys = tensors
        self._cache_keys(layer, k, v, window=None)
        self._cache.states[layer, "index"] = self._last_tokens(index_keys, index.block - 1)

        blocks: _PromptBlocks = self._shared(lambda _: self._find_blocks(index.block), kind="blocks", scored_only=False)
        self._cache.states["blocks"] = blocks.by_prompt
        fetched = blocks.history.fetch(pad(index_keys[: self._tokens], (0, 0, 0, len(self._dummies))))
        if self._dummies:
            tiles = blocks.token_rows.split(tile_rows(index.block * fetched.size(1), fetched.is_cpu))
            self._cache.block_keys[layer] = torch.cat([block_keys(fetched[rows]) for rows in tiles])
        return super().indexed_attention(layer, tensors, scale, scored_only, index, block_keys)

    def _find_blocks(self, size: int) -> _PromptBlocks:
        history = History(self._with_dummies, window=math.inf)
        prompt_blocks = []
        for dummy in self._dummies:
            path = history.rows(tokens_before(self._with_dummies.segments, dummy, math.inf))
            finished_tokens = len(path) // size * size
            prompt_blocks.append(path[:finished_tokens].reshape(-1, size))

        # A block of zeros fills the table's rows up. Prompts share the blocks that end in the same token.
        all_blocks = np.concatenate([np.zeros((1, size), dtype=np.int64), *prompt_blocks])
        _, distinct, block_numbers = np.unique(all_blocks[:, -1], return_index=True, return_inverse=True)
        counts = np.array([len(blocks) for blocks in prompt_blocks], dtype=np.int64)
        table = np.zeros((len(counts), counts.max(initial=0)), dtype=np.int64)
        is_used = np.arange(table.shape[1]) < counts[:, None]
        table[is_used] = block_numbers[1:]
        return _PromptBlocks(
            history=history,
            token_rows=to_device(torch.from_numpy(all_blocks[distinct]), self._device),
            by_prompt=to_device(torch.from_numpy(table), self._device),
        )

    def lookback(
        self, layer: Hashable, hidden: Tensor, window: NgramWindow, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        assert self._ids is not None
        width = window.tokens + window.ids
        last_ids = np.full((len(self._dummies), width), -1)  # An id of -1 stands before the start of a prompt.
        for row, dummy in zip(last_ids, self._dummies, strict=True):
            places = [place for part in tokens_before(self._with_dummies.segments, dummy, width) for place in part]
            row[width - len(places) :] = self._ids[places]
        self._cache.states[layer, "ids"] = torch.from_numpy(last_ids)
        self._cache.states[layer, "hidden"] = self._last_tokens(hidden, window.tokens)
        return super().lookback(layer, hidden, window, look_up)

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        if self._recurrence is None:
            self._recurrence = Recurrence(self._group, heads, relayed=self._with_dummies)
        qkv, g, beta, weight = tensors
        qkv, g, beta = self._without_filler(qkv, g, beta)
        out, arrived, _ = self._recurrence.forward(convolve, qkv, g, beta, weight, arrived=None)
        self._cache.states[layer, "halo"] = self._last_tokens(qkv, heads.convolution_width - 1)
        if self._dummies:
            self._cache.states[layer, "state"] = torch.stack([arrived.states[span] for span in self._last_spans])
        return out if self._tokens else with_filler(out)

    @cached_property
    def _last_spans(self) -> list[Any]:
        """Returns the span that ends each prompt that this rank owns."""
        predecessors = find_predecessors(self._with_dummies.segments, self._with_dummies.layout)
        return [predecessors[span] for span in self._dummies]
