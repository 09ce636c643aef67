"""Lets new tokens attend to a rank's part of the prompts, by split-key decoding.

The keys are cut into *pieces*. Each is one block of training's attention kernel, with the queries of all answers that
see it. So a key is read once however many answers share it, and a few queries still keep a whole GPU busy.
"""

import math

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.cached.cache import KeyPlaces
from mmsp.attention.cached.partials import Partial, merge_stacked
from mmsp.attention.kernels.base import Kernel, Shapes
from mmsp.attention.kernels.masked import MASKED
from mmsp.distributed.device import is_gpu, to_device

_USUAL_PIECES = 64  # With a few KV heads, these fill a GPU.
_SHORTEST_PIECE = 512
_KEYS_PER_QUERY = 8  # With this many keys for each query, a piece's results are small beside its keys.


def _piece_starts(places: KeyPlaces, first_depths: np.ndarray, longest: int) -> np.ndarray:
    """Returns the first row of each piece. All keys of a piece are seen by the same prompts."""
    depths_passed = np.searchsorted(np.sort(first_depths), places.depths, side="right")
    is_cut = places.changes_prompts() | (np.diff(depths_passed, prepend=-1) != 0)
    cuts = np.flatnonzero(is_cut)
    rows_since_cut = np.arange(len(places)) - cuts[np.cumsum(is_cut) - 1]
    return np.flatnonzero(rows_since_cut % longest == 0)


class Pieces:
    """Serves a fixed number of queries. No tensor's shape depends on which prompts those belong to."""

    def __init__(self, places: KeyPlaces, first_depths: np.ndarray, queries: int, device: torch.device) -> None:
        """A prompt's queries see its keys from its entry in `first_depths` on."""
        longest = len(places)
        if is_gpu(device):
            longest = max(_SHORTEST_PIECE, math.ceil(len(places) / _USUAL_PIECES), _KEYS_PER_QUERY * queries)
        starts = _piece_starts(places, first_depths, longest)
        self._key_counts = np.diff(starts, append=len(places)).tolist()
        self._device = device

        prompts = np.arange(len(first_depths))
        prompt_starts, prompt_stops = places.prompts[starts].T
        is_held = (prompt_starts[:, None] <= prompts) & (prompts < prompt_stops[:, None])
        self._is_seen = is_held & (places.depths[starts, None] >= first_depths)  # [pieces, prompts]
        self._most_per_query = max(1, self._is_seen.sum(0).max())
        self._is_whole = len(starts) == 1 and self._is_seen.all()  # All queries then visit one piece, in order.

    def aim(self, prompts: np.ndarray, is_live: np.ndarray) -> None:
        """Says which prompt each query belongs to from now on. A piece that no live query sees is not read."""
        attends = self._is_seen[:, prompts] & (is_live | self._is_whole)  # [pieces, queries]
        pieces, queries = np.nonzero(attends)  # A *visit* is a query in a piece. These are in the order of the pieces.
        self._query_counts = attends.sum(1).tolist()
        if not len(pieces):
            self._query_counts[0] = 1  # A kernel needs something to compute.

        # These two list each visit's query, and each query's visits. Both are filled up with zeros.
        visitors = np.zeros(self._most_per_query * len(prompts), dtype=np.int64)
        visitors[: len(queries)] = queries
        visits = np.zeros((self._most_per_query, len(prompts)), dtype=np.int64)
        earlier_visits = attends.cumsum(0)[pieces, queries] - 1
        visits[earlier_visits, queries] = np.arange(len(queries))
        is_filler = np.arange(self._most_per_query)[:, None] >= attends.sum(0)

        self._visitors = to_device(torch.from_numpy(visitors), self._device)
        self._visits = to_device(torch.from_numpy(visits), self._device)
        self._is_filler = to_device(torch.from_numpy(is_filler[..., None]), self._device)
        self._shapes: Shapes | None = None

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Partial:
        """Tensors are [queries or keys, heads, size]."""
        kv_heads = k.size(1)
        sharing = q.size(1) // kv_heads
        if self._shapes is None:
            sizes = [(sharing * count, keys) for count, keys in zip(self._query_counts, self._key_counts, strict=True)]
            self._shapes = Shapes(sizes, causal=False, device=self._device, most_queries=sharing * len(q))

        # The heads that share a KV head become further queries, so that its keys are read once.
        packed = q.view(len(q), kv_heads, sharing, -1).transpose(1, 2)
        if not self._is_whole:
            packed = packed.index_select(0, self._visitors)
        results = kernel.forward(packed.flatten(0, 1), k, v, self._shapes, scale)

        out, lse = (tensor.unflatten(0, (-1, sharing)).transpose(1, 2) for tensor in results)
        if self._is_whole:
            return Partial(out.flatten(1, 2), lse.flatten(1, 2))
        lse = lse[self._visits].flatten(2, 3).masked_fill(self._is_filler, MASKED)
        return merge_stacked(out[self._visits].flatten(2, 3), lse)
