"""The mixers for one forward pass over new tokens. Only attention needs other ranks; the rest is on the owner."""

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
    """`ids` is [own prompts, new tokens]. A rank that owns none passes a filler token, as in training."""

    stash = None

    def __init__(
        self, answers: Continuation, ids: np.ndarray, routing: Routing, delta: DeltaKernel, sparse: SparseKernel
    ) -> None:
        self._answers, self._ids, self._delta_kernel, self._sparse_kernel = answers, ids, delta, sparse
        self._attention, self.expert_tiles = NewAttention(answers, ids.shape[1]), routing.tiles
        self.scored_rows = range(ids.size)

    def _by_prompt(self, tokens: Tensor) -> Tensor:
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
        return self._attend(layer, (q, k, v), scale, window, None)

    def _attend(
        self, layer: Hashable, tensors: Sequence[Tensor], scale: float, window: int | None, kept: SelectedBlocks | None
    ) -> Tensor:
        q, k, v = (tensor[: self._ids.size] for tensor in tensors)
        out = self._attention(layer, q, k, v, scale, window, kept)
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
        (*qkv, queries, keys), limit = tensors, self._attention.deepest // index.block + 1
        count = min(index.budget // index.block, limit)
        if not self._ids.size:
            blocks = queries.new_empty(0, count + 1, dtype=torch.long)
        else:
            scores = self._block_scores(layer, queries, keys, index.block, limit, block_keys)
            finished = (self._attention.new_depths[:, -self._ids.shape[1] :].reshape(-1, 1) + 1) // index.block
            scores.masked_fill_(torch.arange(limit, device=scores.device) >= finished, UNFINISHED)
            blocks = torch.cat([best_blocks(scores, count, 1), finished], dim=1)
        return self._attend(layer, qkv, scale, None, SelectedBlocks(blocks, index.block, limit))

    def _block_scores(
        self, layer: Hashable, queries: Tensor, keys: Tensor, size: int, limit: int, pool: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """[new tokens, limit]. Each new token keeps the key of a block that ends in it, whether or not one does."""
        answers, (prompts, count), score = self._answers, self._ids.shape, self._sparse_kernel.scores
        windows = answers.slide((layer, "index"), self._by_prompt(keys)).unfold(1, size, 1).mT.flatten(0, 1)
        new_keys = answers.extend((layer, "new blocks"), self._by_prompt(pool(windows)))
        table = answers.states["blocks"][:, None].expand(-1, count, -1)
        scores = self._by_prompt(score(queries, answers.cache.block_keys[layer])).gather(2, table)
        new = score(queries, new_keys.flatten(0, 1)).view(prompts, count, prompts, -1).diagonal(dim1=0, dim2=2)
        depths = self._attention.new_depths[:, None].expand(-1, count, -1)
        columns = torch.where((depths + 1) % size == 0, depths // size, limit)
        scores = pad(scores, (0, limit + 1 - scores.size(2))).scatter_(2, columns, new.permute(2, 0, 1))
        return scores.flatten(0, 1)[:, :limit].contiguous()

    def lookback(
        self, layer: Hashable, hidden: Tensor, window: NgramWindow, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        if not self._ids.size:
            return hidden.new_empty(0, window.tokens, hidden.size(1)), []
        halos = self._answers.slide((layer, "hidden"), self._by_prompt(hidden))[:, : window.tokens]
        ids = self._answers.slide((layer, "ids"), torch.from_numpy(self._ids))
        embeddings = partial(to_device, look_up(list(ids)), hidden.device)
        return halos, [LookbackTile([self._ids.shape[1]] * len(self._ids), embeddings)]

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        (qkv, g, beta, weight), (prompts, count), states = tensors, self._ids.shape, self._answers.states
        if not prompts:
            return qkv.new_zeros(1, heads.value_heads, heads.value_size)
        joined = self._answers.slide((layer, "halo"), self._by_prompt(qkv))
        mixed = pad(convolve(joined.flatten(0, 1), weight), (0, 0, 0, heads.convolution_width - 1))
        inputs = *split_heads(mixed.view(joined.shape)[:, :count].flatten(0, 1), heads), g, beta, states[layer, "state"]
        out, states[layer, "state"] = (
            self._delta_kernel(*inputs, [count] * prompts) if count > 1 else one_token_each(*inputs)
        )
        return out
