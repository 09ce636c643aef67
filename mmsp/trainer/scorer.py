"""The root module that an engine wraps: a shard goes in, this rank's part of each answer's sum comes out."""

import torch
from torch import Tensor, nn

from mmsp.parallel.attention import DecoderAttention, WindowAttention
from mmsp.parallel.kernels import Kernel
from mmsp.trainer.head import log_probabilities
from mmsp.trainer.shards import Shard
from mmsp_models.adapters import QwenVLAdapter, TextAdapter
from mmsp_processors.pixels import normalise
from mmsp_processors.vision import FRAMES_PER_UNIT, VisionRules


class Scorer(nn.Module):
    def __init__(self, adapter: TextAdapter, rules: VisionRules | None, kernel: Kernel, dtype: torch.dtype) -> None:
        super().__init__()
        self.adapter = adapter
        self._rules, self._kernel, self._dtype = rules, kernel, dtype
        self._tower_trains = adapter.tower is not None and any(p.requires_grad for p in adapter.tower.parameters())

    def forward(self, shard: Shard) -> Tensor:
        attend = DecoderAttention(shard.mode, shard.tokens)
        hidden = self.adapter.hidden_states(shard.ids, shard.positions, self._features(shard), shard.media_rows, attend)
        values = log_probabilities(hidden[shard.scored_rows], self.adapter.head_weight, shard.targets)
        # In fp64, since fp32 would lose the later tokens of a long answer.
        sums = values.new_zeros(shard.answer_count, dtype=torch.float64).index_add(0, shard.answers, values.double())
        return sums.float()

    def _features(self, shard: Shard) -> Tensor | None:
        """[media tokens of the shard, hidden]"""
        rules, patches, grids = self._rules, shard.patches, shard.grids
        if rules is None or not (grids or self._tower_trains):
            return None
        assert isinstance(self.adapter, QwenVLAdapter)
        if not grids:
            # A tower that trains is sharded, so every rank must call it once a round: here on one blank token.
            grids = [(1, rules.merge_size, rules.merge_size)]
            patches = patches.new_zeros(rules.merge_size**2, 3 * FRAMES_PER_UNIT * rules.patch_size**2)
        pixels, grid_tensor = normalise(patches, rules, self._dtype), torch.tensor(grids, device=patches.device)
        return self.adapter.encode(pixels, grid_tensor, WindowAttention(self._kernel))[shard.feature_rows]
