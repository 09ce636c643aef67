"""The root module that an engine wraps: a shard goes in, this rank's part of each answer's sum comes out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmsp.parallel.attention import DecoderAttention, WindowAttention
from mmsp.parallel.kernels import Kernel
from mmsp.trainer.head import log_probabilities
from mmsp.trainer.shards import Shard
from mmsp_models.adapters import QwenVLAdapter, TextAdapter
from mmsp_models.layers import tile_rows
from mmsp_processors.pixels import normalise
from mmsp_processors.vision import FRAMES_PER_UNIT, VisionRules

Grid = tuple[int, int, int]  # Units, and each one's rows and columns of patches.


class Scorer(nn.Module):
    def __init__(self, adapter: TextAdapter, rules: VisionRules | None, kernel: Kernel, dtype: torch.dtype) -> None:
        super().__init__()
        self.adapter = adapter
        self._rules, self._kernel, self._dtype = rules, kernel, dtype
        self._tower_trains = adapter.tower is not None and any(p.requires_grad for p in adapter.tower.parameters())

    def forward(self, shard: Shard) -> Tensor:
        attend = DecoderAttention(shard.mode, shard.tokens, shard.last_layer_mode)
        features = self._features(shard)
        hidden = self.adapter.hidden_states(
            shard.ids, shard.positions, features, shard.media_rows, shard.scored_rows, attend
        )
        values = log_probabilities(hidden, self.adapter.head_weight, shard.targets)
        # In fp64, since fp32 would lose the later tokens of a long answer.
        sums = values.new_zeros(shard.answer_count, dtype=torch.float64).index_add(0, shard.answers, values.double())
        return sums.float()

    def _features(self, shard: Shard) -> Tensor | None:
        """[media tokens of the shard, hidden]"""
        rules, patches, grids = self._rules, shard.patches, shard.grids
        if rules is None or not (grids or self._tower_trains):
            return None
        if not grids:
            # A tower that trains is sharded, so every rank must call it once a round: here on one blank token.
            grids = [(1, rules.merge_size, rules.merge_size)]
            patches = patches.new_zeros(rules.merge_size**2, 3 * FRAMES_PER_UNIT * rules.patch_size**2)
        chunks = [grids] if self._tower_trains else _in_chunks(grids, tile_rows(patches.size(1), patches.device))
        parts = patches.split([sum(map(math.prod, chunk)) for chunk in chunks])
        assert isinstance(self.adapter, QwenVLAdapter)
        features = [
            self.adapter.encode(
                normalise(part, rules, self._dtype),
                torch.tensor(chunk, device=part.device),
                WindowAttention(self._kernel),
            )
            for part, chunk in zip(parts, chunks, strict=True)
        ]
        return torch.cat(features)[shard.feature_rows]


def _in_chunks(grids: Sequence[Grid], most_patches: int) -> list[list[Grid]]:
    """Whole units in order, so that a frozen tower's memory does not grow with the video."""
    chunks: list[list[Grid]] = []
    room = 0
    for units, rows, columns in grids:
        while units:
            if room < rows * columns:
                chunks.append([])
                room = max(most_patches, rows * columns)
            taken = min(units, room // (rows * columns))
            chunks[-1].append((taken, rows, columns))
            units, room = units - taken, room - taken * rows * columns
    return chunks
