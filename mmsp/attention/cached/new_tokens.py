"""Implements the mixers for a forward pass over new tokens. Only attention needs other ranks than the owner."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mmsp.attention.cached.attending import NewAttention, SelectedBlocks
from mmsp.attention.cached.cache import Continuation
from mmsp.attention.linear.kernels import DeltaKernel, one_token_each
from mmsp.attention.linear.recurrence import split_heads
from mmsp.attention.mixers import with_filler
from mmsp.attention.sparse.kernels import SparseKernel
from mmsp.attention.sparse.selection import UNFINISHED, best_blocks
from mmsp.distributed.device import to_device
from mmsp.experts.routing import Routing
from mmsp_models.layers.mixers import LookbackTile, NgramWindow
from mmsp_models.sizes import DeltaHeads, IndexHeads


class NewTokenMixers:
    """Serves the layers for `ids` of [local prompts, new tokens]. A rank that owns none passes a filler token."""

    stash = None

    def __init__(
        self, answers: Continuation, ids: np.ndarray, routing: Routing, delta: DeltaKernel, sparse: SparseKernel
    ) -> None:
        self._answers = answers
        self._ids = ids
        self._prompts, self._new_tokens = ids.shape
        self._delta_kernel = delta
        self._sparse_kernel = sparse
        self._attention = NewAttention(answers, self._new_tokens)
        self.expert_tiles = routing.tiles
        self.scored_rows = range(ids.size)

    def _by_prompt(self, tokens: Tensor) -> Tensor:
        """Turns [tokens, ...] into [local prompts, new tokens, ...]."""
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
        q, k, v = (tensor[: self._ids.size] for tensor in tensors)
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
        limit = self._attention.deepest // index.block + 1
        budget_blocks = min(index.budget // index.block, limit)
        if not self._ids.size:
            blocks = index_queries.new_empty(0, budget_blocks + 1, dtype=torch.long)
        else:
            scores = self._block_scores(layer, index_queries, index_keys, index.block, limit, block_keys)
            query_depths = self._attention.new_depths[:, -self._new_tokens :].reshape(-1, 1)
            finished_blocks = (query_depths + 1) // index.block
            scores.masked_fill_(torch.arange(limit, device=scores.device) >= finished_blocks, UNFINISHED)
            # The block after the finished ones is always selected.
            blocks = torch.cat([best_blocks(scores, budget_blocks, 1), finished_blocks], dim=1)
        selected = SelectedBlocks(blocks, index.block, limit)
        return self._attend(layer, (q, k, v), scale, window=None, selected=selected)

    def _block_scores(
        self, layer: Hashable, queries: Tensor, keys: Tensor, size: int, limit: int, pool: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Returns [new tokens, limit]: the indexer's score of each block of `size` tokens on each query's path."""
        answers = self._answers
        prompts = self._prompts
        new_tokens = self._new_tokens
        score = self._sparse_kernel.scores

        # Each new token keeps the key of a block that ends in it, whether or not one does.
        recent_keys = answers.slide((layer, "index"), self._by_prompt(keys))
        candidate_blocks = recent_keys.unfold(1, size, 1).mT.flatten(0, 1)
        candidate_keys = answers.extend((layer, "new blocks"), self._by_prompt(pool(candidate_blocks)))

        # All queries are scored against the blocks of all local prompts, and then pick out their own prompt's.
        prompt_blocks = answers.states["blocks"][:, None].expand(-1, new_tokens, -1)
        scores = self._by_prompt(score(queries, answers.cache.block_keys[layer])).gather(2, prompt_blocks)
        all_candidate_scores = score(queries, candidate_keys.flatten(0, 1)).view(prompts, new_tokens, prompts, -1)
        candidate_scores = all_candidate_scores.diagonal(dim1=0, dim2=2).permute(2, 0, 1)

        # A candidate that is no true block goes to a spare column, which is cut off.
        depths = self._attention.new_depths[:, None].expand(-1, new_tokens, -1)
        ends_block = (depths + 1) % size == 0
        columns = torch.where(ends_block, depths // size, limit)
        scores = pad(scores, (0, limit + 1 - scores.size(2))).scatter_(2, columns, candidate_scores)
        return scores.flatten(0, 1)[:, :limit].contiguous()

    def lookback(
        self, layer: Hashable, hidden: Tensor, window: NgramWindow, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        if not self._ids.size:
            return hidden.new_empty(0, window.tokens, hidden.size(1)), []
        halos = self._answers.slide((layer, "hidden"), self._by_prompt(hidden))[:, : window.tokens]
        ids = self._answers.slide((layer, "ids"), torch.from_numpy(self._ids))
        embeddings = partial(to_device, look_up(list(ids)), hidden.device)
        return halos, [LookbackTile(lengths=[self._new_tokens] * self._prompts, embeddings=embeddings)]

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        qkv, g, beta, weight = tensors
        if not self._prompts:
            return qkv.new_zeros(1, heads.value_heads, heads.value_size)

        # The prompts are convolved end to end, each after its halo. The rows between two of them belong to no token.
        with_halo = self._answers.slide((layer, "halo"), self._by_prompt(qkv))
        convolved = pad(convolve(with_halo.flatten(0, 1), weight), (0, 0, 0, heads.convolution_width - 1))
        q, k, v = split_heads(convolved.view(with_halo.shape)[:, : self._new_tokens].flatten(0, 1), heads)

        states = self._answers.states[layer, "state"]
        if self._new_tokens > 1:
            out, states = self._delta_kernel(q, k, v, g, beta, states, [self._new_tokens] * self._prompts)
        else:
            out, states = one_token_each(q, k, v, g, beta, states)
        self._answers.states[layer, "state"] = states
        return out
