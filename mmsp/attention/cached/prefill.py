"""The forward pass over the prompts: training's own mixers, which also fill a `PromptCache`."""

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
from mmsp.attention.linear.halo import Halo
from mmsp.attention.linear.recurrence import Recurrence
from mmsp.attention.mixers import DecoderMixers, with_filler
from mmsp.attention.modes.base import Group
from mmsp.attention.sparse.history import History
from mmsp.distributed.device import to_device
from mmsp.sharding.layout import Span
from mmsp.sharding.paths import find_predecessors, tokens_before
from mmsp_models.layers.mixers import LookbackTile, NgramWindow
from mmsp_models.sizes import DeltaHeads, IndexHeads, tile_rows


class _NextToken(NamedTuple):
    start: int
    stop: int
    parent: int


class PrefillMixers(DecoderMixers):
    def __init__(self, cache: PromptCache, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cache, self._device = cache, cache.world.device

    @cached_property
    def _continued(self) -> Group:
        """The group with one more token after each prompt, on the prompt's owner.

        That token is never computed. But whatever brings a span the tokens or the state before it brings them there.
        """
        group, cache = self._group, self._cache
        segments, layout = list(group.segments), [list(spans) for spans in group.layout]
        for leaf, owner in zip(cache.leaves, cache.owners.tolist(), strict=True):
            start = segments[-1].stop
            layout[owner].append(Span(len(segments), start, start + 1))
            segments.append(_NextToken(start, start + 1, leaf))
        return replace(group, segments=segments, layout=tuple(map(tuple, layout)))

    @cached_property
    def _next(self) -> tuple[Span, ...]:
        """Those added tokens that this rank holds."""
        place = self._group.place
        return self._continued.layout[place][len(self._group.layout[place]) :]

    def _last_tokens(self, tokens: Tensor, count: int) -> Tensor:
        """[own prompts, count, channels]"""
        halo = self._shared(lambda _: Halo(self._continued, count), (Halo, count), False).fetch(tokens)
        return halo[len(halo) - len(self._next) :].clone()

    def _keep_keys(self, layer: Hashable, k: Tensor, v: Tensor, window: int | None) -> None:
        rows = to_device(torch.from_numpy(self._cache.key_places(window).rows), self._device)
        self._cache.keys[layer] = (
            k.to(v.dtype).transpose(0, 1).index_select(1, rows),
            v.transpose(0, 1).index_select(1, rows),
        )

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
        self._keep_keys(layer, k, v, window)
        return super().attention(layer, q, k, v, scale, scored_only, window)

    def indexed_attention(
        self,
        layer: Hashable,
        tensors: Sequence[Tensor],
        scale: float,
        scored_only: bool,
        index: IndexHeads,
        block_keys: Callable[[Tensor], Tensor],
    ) -> Tensor:
        (_, k, v, _, keys), cache = tensors, self._cache
        self._keep_keys(layer, k, v, None)
        cache.states[layer, "index"] = self._last_tokens(keys, index.block - 1)
        history, blocks, cache.states["blocks"] = self._shared(lambda _: self._blocks(index.block), "blocks", False)
        keys = history.fetch(pad(keys[: self._tokens], (0, 0, 0, len(self._next))))
        if self._next:
            parts = blocks.split(tile_rows(index.block * keys.size(1), keys.is_cpu))
            cache.block_keys[layer] = torch.cat([block_keys(keys[part]) for part in parts])
        return super().indexed_attention(layer, tensors, scale, scored_only, index, block_keys)

    def _blocks(self, size: int) -> tuple[History, Tensor, Tensor]:
        """The way to the tokens of this rank's prompts, the rows of each block in them, and each prompt's blocks."""
        history, segments = History(self._continued, math.inf), self._continued.segments
        paths = [history.rows(tokens_before(segments, span, math.inf)) for span in self._next]
        by_prompt = [path[: len(path) // size * size].reshape(-1, size) for path in paths]
        # A block of zeros fills the table's rows up. Prompts share the blocks that end in the same token.
        listed = np.concatenate([np.zeros((1, size), dtype=np.int64), *by_prompt])
        _, firsts, numbers = np.unique(listed[:, -1], return_index=True, return_inverse=True)
        counts = np.array([len(blocks) for blocks in by_prompt], dtype=np.int64)
        table = np.zeros((len(paths), counts.max(initial=0)), dtype=np.int64)
        table[np.arange(table.shape[1]) < counts[:, None]] = numbers[1:]
        return (
            history,
            to_device(torch.from_numpy(listed[firsts]), self._device),
            to_device(torch.from_numpy(table), self._device),
        )

    def lookback(
        self, layer: Hashable, hidden: Tensor, window: NgramWindow, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        assert self._ids is not None
        ids = np.full((len(self._next), width := window.tokens + window.ids), -1)
        for row, span in zip(ids, self._next, strict=True):
            places = [place for part in tokens_before(self._continued.segments, span, width) for place in part]
            row[width - len(places) :] = self._ids[places]
        self._cache.states[layer, "ids"] = torch.from_numpy(ids)
        self._cache.states[layer, "hidden"] = self._last_tokens(hidden, window.tokens)
        return super().lookback(layer, hidden, window, look_up)

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        self._recurrence = self._recurrence or Recurrence(self._group, heads, self._continued)
        qkv, g, beta = (tensor[: self._tokens] for tensor in tensors[:3])
        out, arrived, _ = self._recurrence.forward(convolve, qkv, g, beta, tensors[3], None)
        self._cache.states[layer, "halo"] = self._last_tokens(qkv, heads.convolution_width - 1)
        if self._next:
            self._cache.states[layer, "state"] = torch.stack([arrived.states[span] for span in self._last_spans])
        return out if self._tokens else with_filler(out)

    @cached_property
    def _last_spans(self) -> list[Any]:
        predecessors = find_predecessors(self._continued.segments, self._continued.layout)
        return [predecessors[span] for span in self._next]
