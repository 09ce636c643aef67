"""The root module that an engine wraps: a shard goes in, this rank's part of each answer's sum comes out.

A model with experts appends its routers' counts to those sums, and the counts of hits come last. A pipeline's
earlier stages give what the next one receives instead. For generation, prompts go in and fill a cache, and then new
tokens go in and logits come out.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from mmsp.attention.cached.cache import Continuation, PromptCache
from mmsp.attention.cached.new_tokens import NewTokenMixers
from mmsp.attention.cached.prefill import PrefillMixers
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
from mmsp.objectives.balance import Balance
from mmsp.selfcheck.choice import Kernels
from mmsp.selfcheck.fused import LOSS
from mmsp_models.families.text import any_trains
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.layers.fp32_sums import has_half_weights
from mmsp_models.layers.head import is_likeliest, log_probabilities
from mmsp_models.layers.recomputing import same_dropout
from mmsp_models.layers.tower import Chunk, split_grids
from mmsp_models.sizes import Kept, tile_rows
from mmsp_processors.media.pixels import normalise
from mmsp_processors.media.rules import VisionRules

_Media = tuple[Tensor, Tensor] | None  # The rows of a shard's media tokens, and their features.


def _by_answer(values: Tensor, shard: Shard) -> Tensor:
    """Summed in fp64, since fp32 would lose the later tokens of a long answer."""
    sums = values.new_zeros(shard.answer_count, dtype=torch.float64)
    return sums.index_add(0, shard.answers, values.double()).float()


class Prompts:
    """Like `NewTokens` and `Shard`, a plain class that an engine passes on as it is."""

    def __init__(self, shard: Shard, cache: PromptCache) -> None:
        self.shard, self.cache = shard, cache


class NewTokens:
    """Both arrays are [prompts that this rank continues, tokens]."""

    def __init__(self, answers: Continuation, ids: np.ndarray, positions: np.ndarray) -> None:
        self.answers, self.ids, self.positions = answers, ids, positions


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

    def forward(self, work: Shard | Prompts | NewTokens) -> Tensor | Sequence[Tensor]:
        if self.training != torch.is_grad_enabled():
            self.train(torch.is_grad_enabled())
        if isinstance(work, NewTokens):
            return self._logits(work)
        if isinstance(work, Prompts):
            shard, mixers = work.shard, partial(PrefillMixers, work.cache)
            return self._hidden(shard, mixers, self._routing(shard, None), self._media(shard))
        return self._sums(work)

    def _hidden(
        self,
        shard: Shard,
        make_mixers: Callable[..., DecoderMixers],
        routing: Routing,
        media: _Media,
        arrived: Tensor | None = None,
    ) -> Tensor:
        kernels = self._kernels
        group = Group(
            shard.segments, shard.layout, shard.ranks, self._world, kernels.decoder, kernels.delta_rule, kernels.sparse
        )
        stash = Stash() if self._side_stream is None else HostStash(shard.ids.device, self._side_stream)
        mixers = make_mixers(self._mode, group, shard.is_scored, stash, self._saves_memory, routing, shard.group_ids)
        every_row = bool(routing.counts and self._balance and self._balance.weight)
        tokens = shard.ids, shard.positions, media, shard.scored_rows
        return self.family.hidden_states(*tokens, mixers, every_row, shard.keeping, arrived)

    def _sums(self, shard: Shard) -> Tensor | Sequence[Tensor]:
        family, routing = self.family, self._routing(shard, self._balance)
        arrived, media, earlier = (
            (None, self._media(shard), 0) if family.stage.is_first else self._receive(shard, routing)
        )
        hidden = self._hidden(shard, DecoderMixers, routing, media, arrived)
        nothing = hidden.new_empty(0, dtype=torch.float32)
        if not family.stage.is_last:
            hidden = hidden.clone()  # FSDP warns of a view.
            features = media[1] if media and family.stage.layers.stop < family.feature_layers else nothing
            if not routing.counts:
                return hidden, features, nothing
            # These depend on the hidden states, so that the counts' gradient is there before any layer needs it.
            zeros = hidden[:0].sum().float().expand(shard.answer_count)
            return hidden, features, routing.counts.appended_to(zeros) + earlier
        peers, targets = family.peers, shard.targets - family.first_word
        if family.v_head is None:
            values = log_probabilities(hidden, family.head_weight, targets, LOSS in self._kernels.fused, peers)
        else:
            values = family.v_head["summary"](hidden).squeeze(1).float() / peers.size  # Each of them has the same.
        sums = _by_answer(values, shard)
        if routing.counts:
            sums, counts = (routing.counts.appended_to(sums) + earlier).tensor_split([len(sums)])
            sums = torch.cat([sums, counts / peers.size])
        if not shard.counts_hits:
            return sums
        return torch.cat([sums, _by_answer(is_likeliest(hidden, family.head_weight, targets, peers), shard)])

    def _receive(self, shard: Shard, routing: Routing) -> tuple[Tensor, _Media, Tensor]:
        """From the stage before: the hidden states, features that are still to be added, and the routers' counts."""
        family, empty = self.family, partial(torch.empty, device=shard.ids.device)
        rows = len(shard.media_rows) * (family.stage.layers.start < family.feature_layers)
        shapes = (len(shard.ids), family.stream_width), (rows, family.feature_width)
        counts = empty(routing.counts.length(shard.answer_count) if routing.counts else 0)
        received = shard.receive([*(empty(shape, dtype=self._dtype) for shape in shapes), counts])
        hidden, features, counts = (
            own.requires_grad_(self.training and family.stage.follows_training) for own in received
        )
        return hidden, (shard.media_rows, features) if rows else None, counts

    def _logits(self, new: NewTokens) -> Tensor:
        """fp32 [prompts, vocabulary], after the last new token of each."""
        (prompts, count), kernels, world = new.ids.shape, self._kernels, self._world
        routing = Routing.agreed(None, world, new.ids.size, prompts) if self._has_experts else Routing()
        mixers = NewTokenMixers(new.answers, new.ids, routing, kernels.delta_rule, kernels.sparse)
        tokens = np.stack([new.ids.ravel(), new.positions.ravel()]) if prompts else np.zeros((2, 1), dtype=np.int64)
        ids, positions = to_device(torch.from_numpy(tokens), world.device)
        last_rows = torch.arange(1, prompts + 1, device=world.device) * count - 1
        hidden = self.family.hidden_states(ids, positions.expand(3, -1), None, last_rows, mixers)
        return (hidden @ self.family.head_weight.T).float()

    def _routing(self, shard: Shard, balance: Balance | None) -> Routing:
        counts, world = None, self._world
        if balance:
            spans, shape = (
                shard.layout[shard.ranks.index(world.rank)],
                (len(self.family.decoder.layers), balance.experts),
            )
            counts = RouterCounts(shard.segments, spans, shape, world.device, trains=bool(balance.weight))
        return Routing.agreed(counts, world, len(shard.ids), len(shard.scored_rows)) if self._has_experts else Routing()

    def _media(self, shard: Shard) -> _Media:
        peers, parts = self.family.peers, [] if shard.cached_features is None else [shard.cached_features]
        if self._rules and (shard.frame_pairs or self._tower_trains):
            # A tensor group's ranks have other frames, and must still draw the same dropout in the decoder.
            with same_dropout(shard.ids)() if peers.size > 1 else nullcontext():
                parts.insert(0, self._encode(shard, self._rules))
            if self._cache:
                self._cache.write(shard.frame_pairs, parts[0])
        if not (parts or len(shard.media_rows)):
            return None
        zeros = partial(torch.zeros, dtype=self._dtype, device=shard.ids.device)
        parts = parts or [zeros(0, self.family.feature_width)]
        features = (torch.cat(parts) if parts[1:] else parts[0])[shard.feature_rows]
        if shard.filled_rows is not None:
            whole = zeros(len(shard.media_rows), self.family.feature_width)
            features = peers.sum(whole.index_copy(0, shard.filled_rows, features.to(self._dtype)))
        return shard.media_rows, features

    def _encode(self, shard: Shard, rules: VisionRules) -> Tensor:
        assert isinstance(self.family, VisionLanguageFamily)
        patches, merge = shard.patches, rules.merge_size
        grids = [(len(pairs), media.rows * merge, media.columns * merge) for media, pairs in shard.frame_pairs]
        if not grids:
            # A tower that trains is sharded, so every rank must call it in every micro-batch: here on a blank token.
            grids, patches = [(1, merge, merge)], patches.new_zeros(merge**2, rules.patch_values)
        kept = shard.keeping.tower if self._tower_trains and torch.is_grad_enabled() else Kept.ALL
        # A chunk needs about the memory of a layer's tile.
        width = self.family.tower_row_width(trains=kept is Kept.LEAST)
        most: float = tile_rows(max(width, rules.patch_values), patches.is_cpu)
        if kept > Kept.LEAST and torch.is_grad_enabled() and has_half_weights(self.family.tower):
            most = math.inf  # Autograd would add up the chunks' gradients in the weights' own type.
        groups = split_grids(grids, most)
        parts = patches.split([sum(map(math.prod, group)) for group in groups])
        pixels = [partial(normalise, part, rules, self._dtype) for part in parts]
        chunks = [Chunk(*each, partial(to_device, device=patches.device)) for each in zip(pixels, groups, strict=True)]
        anchor = torch.zeros((), device=patches.device)
        return self.family.encode(anchor, chunks, partial(TowerAttention, self._kernels.tower), kept)
