"""The root module that an engine wraps: a shard goes in, this rank's part of each answer's sum comes out."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from mmsp.assembly import Job
from mmsp.attention.mixers import DecoderAttention, WindowAttention
from mmsp.attention.offloading import HostStash, Stash
from mmsp.data.shard import Shard
from mmsp.distributed.device import to_device
from mmsp.selfcheck.choice import Kernels
from mmsp.selfcheck.fused import LOSS
from mmsp_models.families.text import QwenVLAdapter, TextAdapter
from mmsp_models.layers.decoder import tile_rows
from mmsp_models.layers.head import log_probabilities
from mmsp_models.layers.tower import Chunk, split_grids
from mmsp_processors.media.pixels import normalise
from mmsp_processors.media.rules import VisionRules


class Scorer(nn.Module):
    def __init__(self, job: Job, adapter: TextAdapter, kernels: Kernels, device: torch.device) -> None:
        super().__init__()
        self.adapter = adapter
        self._rules, self._kernel, self._dtype = job.rules, kernels.tower, job.precision.compute
        self._fuses_loss = LOSS in kernels.fused
        self._tower_trains = adapter.tower is not None and any(p.requires_grad for p in adapter.tower.parameters())
        self._chunks_tower = job.config.save_memory or not self._tower_trains
        self._side_stream = torch.get_device_module(device).Stream() if job.config.offloads else None

    def forward(self, shard: Shard) -> Tensor:
        if self.training != torch.is_grad_enabled():
            self.train(torch.is_grad_enabled())
        adapter = self.adapter
        stash = Stash() if self._side_stream is None else HostStash(shard.ids.device, self._side_stream)
        attend = DecoderAttention(shard.mode, shard.tokens, shard.last_layer_mode, stash)
        hidden = adapter.hidden_states(
            shard.ids, shard.positions, self._features(shard), shard.media_rows, shard.scored_rows, attend
        )
        if adapter.v_head is None:
            values = log_probabilities(hidden, adapter.head_weight, shard.targets, self._fuses_loss)
        else:
            values = adapter.v_head["summary"](hidden).squeeze(1)
        # In fp64, since fp32 would lose the later tokens of a long answer.
        sums = values.new_zeros(shard.answer_count, dtype=torch.float64).index_add(0, shard.answers, values.double())
        return sums.float()

    def _features(self, shard: Shard) -> Tensor | None:
        """[media tokens of the shard, feature size]"""
        parts = [] if shard.cached_features is None else [shard.cached_features]
        if self._rules and (shard.frame_pairs or self._tower_trains):
            parts.insert(0, self._encode(shard, self._rules))
            if shard.cache:
                shard.cache.take(shard.frame_pairs, parts[0])
        return (torch.cat(parts) if parts[1:] else parts[0])[shard.feature_rows] if parts else None

    def _encode(self, shard: Shard, rules: VisionRules) -> Tensor:
        assert isinstance(self.adapter, QwenVLAdapter)
        patches, merge = shard.patches, rules.merge_size
        grids = [
            (len(frame_pairs), media.rows * merge, media.columns * merge) for media, frame_pairs in shard.frame_pairs
        ]
        if not grids:
            # A tower that trains is sharded, so every rank must call it once a round: here on one blank token.
            grids, patches = [(1, merge, merge)], patches.new_zeros(merge**2, rules.patch_values)
        # A chunk needs about the memory of a layer's tile. One that trains keeps something of every block.
        tower = self.adapter.tower
        width = tower.patch_embed.embed_dim * (max(4, len(tower.blocks) // 2) if self._tower_trains else 4)
        most = tile_rows(max(width, rules.patch_values), patches.is_cpu) if self._chunks_tower else math.inf
        groups = split_grids(grids, most)
        parts = patches.split([sum(map(math.prod, group)) for group in groups])
        chunks = [
            Chunk(partial(normalise, part, rules, self._dtype), group, to_device)
            for part, group in zip(parts, groups, strict=True)
        ]
        anchor = torch.zeros((), device=patches.device)
        return self.adapter.encode(anchor, chunks, partial(WindowAttention, self._kernel), self._tower_trains)
