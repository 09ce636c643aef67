"""Implements the mixers for a forward pass over new tokens. Only attention needs other ranks than the owner."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp.attention.cached.attending import DecodingKernels, NewAttention, SelectedBlocks
from mmsp.attention.cached.slots import Slots
from mmsp.attention.linear.kernels import DeltaKernel, one_token_each
from mmsp.attention.mixers import with_filler
from mmsp.attention.sparse.kernels import SparseKernel
from mmsp.attention.sparse.selection import UNFINISHED, best_blocks
from mmsp.distributed.device import to_device
from mmsp.experts.routing import Routing
from mmsp_models.layers.mixers import LookbackTile, NgramWindow
from mmsp_models.sizes import DeltaHeads, IndexHeads


class NewTokenMixers:
    """Serves the layers for `ids` of [local slots, new tokens]. A rank that has no slot passes a filler token."""

    stash = None

    def __init__(
        self,
        slots: Slots,
        ids: np.ndarray,
        routing: Routing,
        kernels: DecodingKernels,
        delta: DeltaKernel,
        sparse: SparseKernel,
    ) -> None:
        self._slots = slots
        self._ids = ids
        self._new_tokens = ids.shape[1]
        self._delta_kernel = delta
        self._sparse_kernel = sparse
        self._attention = NewAttention(slots, self._new_tokens, kernels)
        self.expert_tiles = routing.tiles
        self.scored_rows = range(ids.size)

    def _by_slot(self, tokens: Tensor) -> Tensor:
        """Turns [tokens, ...] into [local slots, new tokens, ...]."""
        return tokens.unflatten(0, self._ids.shape)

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
        return self._attend(layer, (q, k, v), scale, window, selected=None)

    def _attend(
        self,
        layer: Hashable,
        tensors: Sequence[Tensor],
        scale: float,
        window: int | None,
        selected: SelectedBlocks | None,
    ) -> Tensor:
        q, k, v = tensors if self._ids.size else (tensor[:0] for tensor in tensors)
        out = self._attention(layer, q, k, v, scale, window, selected)
        return out if self._ids.size else with_filler(out)

    def indexed_attention(
        self,
        layer: Hashable,
        tensors: Sequence[Tensor],
        scale: float,
        scored_only: bool,
        index: IndexHeads,
        block_keys: Callable[[Tensor], Tensor],
    ) -> Tensor:
        q, k, v, index_queries, index_keys = tensors
        deepest = int(self._slots.cache.lengths.max(initial=0)) + self._slots.capacity
        limit = deepest // index.block + 1  # All blocks are numbered below this.
        budget_blocks = min(index.budget // index.block, limit)
        if not self._ids.size:
            blocks = index_queries.new_empty(0, budget_blocks + 1, dtype=torch.long)
        else:
            scores = self._block_scores(layer, index_queries, index_keys, index.block, limit, block_keys)
            finished_blocks = (self._attention.local_queries.depths + 1) // index.block
            scores.masked_fill_(torch.arange(limit, device=scores.device) >= finished_blocks, UNFINISHED)
            best = best_blocks(scores, budget_blocks, 1)
            # The block after the finished ones is always selected, and must not be listed twice.
            blocks = torch.cat([torch.where(best < finished_blocks, best, -1), finished_blocks], dim=1)
        return self._attend(layer, (q, k, v), scale, window=None, selected=SelectedBlocks(blocks, index.block))

    def _block_scores(
        self, layer: Hashable, queries: Tensor, keys: Tensor, size: int, limit: int, pool: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Returns [new tokens, limit]: the indexer's score of each block of `size` tokens on each query's path."""
        slots = self._slots
        score = self._sparse_kernel.scores

        # All queries are scored against the blocks of all local prompts, and then pick out their own prompt's.
        prompt_blocks = slots.states["blocks"][:, None].expand(-1, self._new_tokens, -1)
        scores = self._by_slot(score(queries, slots.cache.block_keys[layer])).gather(2, prompt_blocks).flatten(0, 1)

        # The same goes for the blocks that end in the answers.
        new_blocks = self._keep_new_blocks(layer, keys, size, pool)
        all_new_scores = score(queries, new_blocks.flatten(0, 1)).view(*self._ids.shape, len(slots), -1)
        new_scores = all_new_scores.diagonal(dim1=0, dim2=2).permute(2, 0, 1).flatten(0, 1)[:, :-1]

        # A block that no answer can reach goes to a spare column, which is cut off.
        first_new_blocks = self._attention.local_queries.lengths // size
        columns = (first_new_blocks + torch.arange(new_scores.size(1), device=scores.device)).clamp(max=limit)
        scores = pad(scores, (0, limit + 1 - scores.size(1))).scatter_(1, columns, new_scores)
        return scores[:, :limit].contiguous()

    def _keep_new_blocks(self, layer: Hashable, keys: Tensor, size: int, pool: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns [local slots, cells, key size]: the pooled keys of the blocks that end in each answer so far.

        Each new token pools the block that would end in it. If none does, that key goes to the last cell, a spare one.
        """
        queries = self._attention.local_queries
        recent_keys = self._slots.slide((layer, "index"), self._by_slot(keys))
        pooled = pool(recent_keys.unfold(1, size, 1).mT.flatten(0, 1))

        cells = self._slots.capacity // size + 2
        ends_block = (queries.depths + 1) % size == 0
        own_cells = torch.where(ends_block, queries.depths // size - queries.lengths // size, cells - 1)
        new_blocks = self._slots.buffer((layer, "new blocks"), cells, like=pooled)
        new_blocks.flatten(0, 1).index_copy_(0, self._attention.rows_in_slots(cells, own_cells).flatten(), pooled)
        return new_blocks

    def lookback(
        self, layer: Hashable, hidden: Tensor, window: NgramWindow, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        if not self._ids.size:
            return hidden.new_empty(0, window.tokens, hidden.size(1)), []
        halos = self._slots.slide((layer, "hidden"), self._by_slot(hidden))[:, : window.tokens]
        ids = self._slots.slide((layer, "ids"), torch.from_numpy(self._ids))
        embeddings = partial(to_device, look_up(list(ids)), hidden.device)
        return halos, [LookbackTile(lengths=[self._new_tokens] * len(self._slots), embeddings=embeddings)]

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        qkv, g, beta, weight = tensors
        if not self._ids.size:
            return qkv.new_zeros(1, heads.value_heads, heads.value_size)

        # The slots are convolved end to end, each after its halo. The rows between two of them belong to no token.
        with_halo = self._slots.slide((layer, "halo"), self._by_slot(qkv))
        rows = with_halo.flatten(0, 1)
        halo_width = heads.convolution_width - 1
        convolved = convolve(rows[halo_width:], rows[:halo_width], weight, heads)
        by_slot = [part.unfold(0, self._new_tokens, with_halo.size(1)) for part in convolved]
        q, k, v = (part.movedim(3, 1).flatten(0, 1) for part in by_slot)

        states = self._slots.states[layer, "state"]
        if self._new_tokens == 1:
            return one_token_each(q, k, v, g, beta, states)
        out, last_states = self._delta_kernel(q, k, v, g, beta, states, [self._new_tokens] * len(self._slots))
        states.copy_(last_states)
        return out
