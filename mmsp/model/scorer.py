"""The root module that an engine wraps: a shard goes in, this rank's part of each answer's sum comes out.

A model with experts appends its routers' counts to those sums.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

from mmsp.attention.mixers import DecoderMixers, TowerAttention
from mmsp.attention.modes.base import Group, Mode
from mmsp.attention.offloading import HostStash, Stash
from mmsp.config.keys import ComputeKeys
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.shard import Shard
from mmsp.distributed.device import to_device
from mmsp.distributed.world import World
from mmsp.experts.counting import RouterCounts
from mmsp.experts.routing import Routing
from mmsp.model.building import Model
from mmsp.selfcheck.choice import Kernels
from mmsp.selfcheck.fused import LOSS
from mmsp_models.families.text import any_trains
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.layers.head import log_probabilities
from mmsp_models.layers.tower import Chunk, split_grids
from mmsp_models.sizes import tile_rows
from mmsp_processors.media.pixels import normalise
from mmsp_processors.media.rules import VisionRules


class Scorer(nn.Module):
    def __init__(
        self, model: Model, mode: Mode, kernels: Kernels, world: World, keys: ComputeKeys, cache: FeatureCache | None
    ) -> None:
        super().__init__()
        self.family, self._rules, self._dtype = model.family, model.rules, model.precision.compute
        self._mode, self._kernels, self._world, self._cache = mode, kernels, world, cache
        self._tower_trains = self.family.tower is not None and any_trains(self.family.tower.parameters())
        self._balance, self._has_experts = model.balance, bool(model.source.experts)
        self._saves_memory = keys.save_memory
        self._side_stream = torch.get_device_module(world.device).Stream() if keys.offloads else None

    def forward(self, shard: Shard) -> Tensor:
        if self.training != torch.is_grad_enabled():
            self.train(torch.is_grad_enabled())
        family, kernels = self.family, self._kernels
        group = Group(
            shard.segments, shard.layout, shard.ranks, self._world, kernels.decoder, kernels.delta_rule, kernels.sparse
        )
        stash = Stash() if self._side_stream is None else HostStash(shard.ids.device, self._side_stream)
        routing, balances = self._routing(shard), bool(self._balance and self._balance.weight)
        mixers = DecoderMixers(self._mode, group, shard.is_scored, stash, self._saves_memory, routing, shard.group_ids)
        media = self._media(shard)
        hidden = family.hidden_states(shard.ids, shard.positions, media, shard.scored_rows, mixers, every_row=balances)
        if family.v_head is None:
            values = log_probabilities(hidden, family.head_weight, shard.targets, LOSS in kernels.fused)
        else:
            values = family.v_head["summary"](hidden).squeeze(1)
        # In fp64, since fp32 would lose the later tokens of a long answer.
        sums = values.new_zeros(shard.answer_count, dtype=torch.float64).index_add(0, shard.answers, values.double())
        return routing.counts.appended_to(sums.float()) if routing.counts else sums.float()

    def _routing(self, shard: Shard) -> Routing:
        counts, world = None, self._world
        if balance := self._balance:
            spans, shape = (
                shard.layout[shard.ranks.index(world.rank)],
                (len(self.family.decoder.layers), balance.experts),
            )
            counts = RouterCounts(shard.segments, spans, shape, world.device, trains=bool(balance.weight))
        return Routing.agreed(counts, world, len(shard.ids), len(shard.scored_rows)) if self._has_experts else Routing()

    def _media(self, shard: Shard) -> tuple[Tensor, Tensor] | None:
        """The rows of the shard's media tokens, and their features."""
        parts = [] if shard.cached_features is None else [shard.cached_features]
        if self._rules and (shard.frame_pairs or self._tower_trains):
            parts.insert(0, self._encode(shard, self._rules))
            if self._cache:
                self._cache.write(shard.frame_pairs, parts[0])
        return (shard.media_rows, (torch.cat(parts) if parts[1:] else parts[0])[shard.feature_rows]) if parts else None

    def _encode(self, shard: Shard, rules: VisionRules) -> Tensor:
        assert isinstance(self.family, VisionLanguageFamily)
        patches, merge = shard.patches, rules.merge_size
        grids = [(len(pairs), media.rows * merge, media.columns * merge) for media, pairs in shard.frame_pairs]
        if not grids:
            # A tower that trains is sharded, so every rank must call it in every micro-batch: here on a blank token.
            grids, patches = [(1, merge, merge)], patches.new_zeros(merge**2, rules.patch_values)
        # A chunk needs about the memory of a layer's tile.
        width = self.family.tower_row_width(self._tower_trains)
        most: float = tile_rows(max(width, rules.patch_values), patches.is_cpu)
        most = math.inf if self._tower_trains and not self._saves_memory else most
        groups = split_grids(grids, most)
        parts = patches.split([sum(map(math.prod, group)) for group in groups])
        pixels = [partial(normalise, part, rules, self._dtype) for part in parts]
        chunks = [Chunk(*each, partial(to_device, device=patches.device)) for each in zip(pixels, groups, strict=True)]
        anchor = torch.zeros((), device=patches.device)
        return self.family.encode(anchor, chunks, partial(TowerAttention, self._kernels.tower), self._tower_trains)
