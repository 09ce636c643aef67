"""The root module that an engine wraps. It scores a shard, or runs one pass of generation."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from mmsp.attention.cached.new_tokens import NewTokenMixers
from mmsp.attention.cached.prefill import PrefillMixers
from mmsp.attention.cached.reusing import ReusingMixers
from mmsp.attention.mixers import DecoderMixers
from mmsp.attention.modes.base import Group, Mode
from mmsp.attention.offloading import HostStash, Stash
from mmsp.attention.online_softmax import WithFusedMerging
from mmsp.config.keys import ComputeKeys
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.shard import Shard
from mmsp.distributed.device import to_device
from mmsp.distributed.world import World
from mmsp.experts.counting import RouterCounts
from mmsp.experts.routing import Routing
from mmsp.kernel_choice.choice import Kernels
from mmsp.kernel_choice.fused import LOSS, MERGING
from mmsp.planning.reuse import Reuse
from mmsp.sharded_model.building import Model
from mmsp.sharded_model.inputs import Head, NextTokens, Prefill, Scoring
from mmsp.sharded_model.kept_attention import KeptAttention
from mmsp.sharded_model.outputs import StageOutput, TokenScores
from mmsp.sharded_model.vision import KeepFeatures, MediaEncoder, MediaFeatures
from mmsp.sharding.layout import Span
from mmsp_models.families.text import any_trains
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.layers.head import is_likeliest, log_probabilities
from mmsp_models.sizes import Recomputation


class Scorer(nn.Module):
    def __init__(
        self, model: Model, mode: Mode, kernels: Kernels, world: World, keys: ComputeKeys, cache: FeatureCache | None
    ) -> None:
        super().__init__()
        self.family = family = model.family  # Checkpoints store the parameters under this name.
        self.dtype = model.precision.compute
        self.kept_attention = KeptAttention(Reuse())  # A run that samples its answers replaces it.
        self._mode = mode
        self._kernels = kernels
        self._world = world
        self._balance = model.balance
        self._has_experts = bool(model.source.experts)
        self._saves_memory = keys.save_memory
        self._side_stream = torch.get_device_module(world.device).Stream() if keys.offloads else None
        self._encoder = None
        if model.rules and isinstance(family, VisionLanguageFamily):
            tower_trains = family.tower is not None and any_trains(family.tower.parameters())
            self._encoder = MediaEncoder(family, model.rules, kernels.tower, self.dtype, cache, tower_trains)

    def forward(self, work: Scoring | Prefill | NextTokens) -> TokenScores | StageOutput | Tensor:
        if self.training != torch.is_grad_enabled():
            self.train(torch.is_grad_enabled())
        if isinstance(work, Scoring):
            return self._score(work)
        if isinstance(work, Prefill):
            return self._prefill(work)
        return self._next_logits(work)

    def buffers_to_receive(self, shard: Shard) -> StageOutput:
        """Returns empty tensors in the shapes that the pipeline's stage before this one sends for the shard."""
        family = self.family
        empty = partial(torch.empty, device=shard.ids.device)
        adds_features = family.stage.layers.start < family.feature_layers
        hidden = empty(len(shard.ids), family.stream_width, dtype=self.dtype)
        features = empty(len(shard.media_rows) if adds_features else 0, family.feature_width, dtype=self.dtype)
        if not self._balance:
            return StageOutput(hidden, features, empty(0), empty(0))
        router_sums = empty(shard.answer_count, 2, self._balance.experts)
        return StageOutput(hidden, features, router_sums, empty(len(family.decoder.layers), self._balance.experts))

    def _score(self, work: Scoring) -> TokenScores | StageOutput:
        shard = work.shard
        received = work.received
        counts = self._router_counts(shard)
        routing = self._routing(shard, counts)
        if received is None:
            media = self._media(shard, work.recomputation)
            known = self.kept_attention.find(shard.sample, self._spans(shard))
            make_mixers = partial(ReusingMixers, known) if known else DecoderMixers
            hidden = self._decode(shard, work.recomputation, make_mixers, routing, media)
        else:
            for tensor in received:
                tensor.requires_grad_(self.training and self.family.stage.follows_training)
            media = (shard.media_rows, received.features) if len(received.features) else None
            hidden = self._decode(shard, work.recomputation, DecoderMixers, routing, media, received.hidden)
        if self.family.stage.is_last:
            return self._token_scores(hidden, work, counts)
        return self._stage_output(hidden, media, work, counts)

    def _token_scores(self, hidden: Tensor, work: Scoring, counts: RouterCounts | None) -> TokenScores:
        family = self.family
        shard = work.shard
        tensor_group = family.tensor_group
        targets = shard.targets - family.first_word
        if work.temperature != 1:
            hidden = hidden / work.temperature  # The head has no bias, so this divides the logits.
        if family.v_head is None:
            is_fused = LOSS in self._kernels.fused
            of_targets = partial(log_probabilities, hidden, family.head_weight, targets, is_fused, tensor_group)
            head = Head(hidden, family.head_weight, shard.selection, of_targets)
            values = work.read_out(head) if work.read_out else of_targets()
        else:
            rewards = family.v_head["summary"](hidden).squeeze(1).float()
            values = rewards / tensor_group.size  # Each rank of the group has the same rewards.
        hits = is_likeliest(hidden, family.head_weight, targets, tensor_group) if work.counts_hits else _nothing(hidden)
        values, router_sums, expert_picks = _with_counts(values, work, counts)
        return TokenScores(
            values, shard.answers, shard.places, hits, router_sums / tensor_group.size, expert_picks / tensor_group.size
        )

    def _stage_output(
        self, hidden: Tensor, media: MediaFeatures | None, work: Scoring, counts: RouterCounts | None
    ) -> StageOutput:
        features = _nothing(hidden)
        if media and self.family.stage.layers.stop < self.family.feature_layers:
            _, features = media
        hidden, router_sums, expert_picks = _with_counts(hidden, work, counts)
        return StageOutput(hidden, features, router_sums, expert_picks)

    def _prefill(self, work: Prefill) -> Tensor:
        shard = work.shard
        routing = self._routing(shard, counts=None)
        media = self._media(shard, work.recomputation, work.keep_features)
        # A smaller group's prompts may go to other ranks in the later passes.
        is_on_all_ranks = len(shard.ranks) == self._world.size
        keep = self.kept_attention.keeper(shard.sample, self._spans(shard), shard.layout) if is_on_all_ranks else None
        return self._decode(shard, work.recomputation, partial(PrefillMixers, work.cache, keep), routing, media)

    def _next_logits(self, work: NextTokens) -> Tensor:
        """Returns fp32 [slots, vocabulary], after the last new token of each slot."""
        slot_count, token_count = work.ids.shape
        device = self._world.device
        kernels = self._kernels
        routing = Routing.known(None, self._world, work.most_slots * token_count, work.most_slots)
        mixers = NewTokenMixers(work.slots, work.ids, routing, kernels.decoding, kernels.delta_rule, kernels.sparse)
        tokens = np.zeros((2, 1), dtype=np.int64)  # A rank that has no slot runs on one filler token.
        if slot_count:
            tokens = np.stack([work.ids.ravel(), work.positions.ravel()])
        ids, positions = to_device(torch.from_numpy(tokens), device)
        last_rows = torch.arange(1, slot_count + 1, device=device) * token_count - 1
        hidden = self.family.hidden_states(ids, positions.expand(3, -1), None, last_rows, mixers)
        logits = hidden @ self.family.head_weight.T
        return self.family.tensor_group.join_columns(logits, self.family.decoder.config.vocab_size).float()

    def _decode(
        self,
        shard: Shard,
        recomputation: Recomputation,
        make_mixers: Callable[..., DecoderMixers],
        routing: Routing,
        media: MediaFeatures | None,
        received: Tensor | None = None,
    ) -> Tensor:
        """Runs this stage's decoder layers. The last stage returns the hidden states of the scored tokens alone."""
        kernels = self._kernels
        backend = WithFusedMerging(kernels.decoder) if MERGING in kernels.fused else kernels.decoder
        group = Group(
            shard.segments, shard.layout, shard.ranks, self._world, backend, kernels.delta_rule, kernels.sparse
        )
        stash = Stash() if self._side_stream is None else HostStash(shard.ids.device, self._side_stream)
        mixers = make_mixers(self._mode, group, shard.is_scored, stash, self._saves_memory, routing, shard.sample.ids)
        # The balancing loss needs the last layer's router at every token, and not only at the scored ones.
        every_row = bool(routing.counts and self._balance and self._balance.weight)
        return self.family.hidden_states(
            shard.ids, shard.positions, media, shard.scored_rows, mixers, every_row, recomputation, received
        )

    def _media(
        self, shard: Shard, recomputation: Recomputation, keep: KeepFeatures | None = None
    ) -> MediaFeatures | None:
        return self._encoder.features(shard, recomputation.tower, keep) if self._encoder else None

    def _spans(self, shard: Shard) -> tuple[Span, ...]:
        return shard.layout[shard.ranks.index(self._world.rank)]

    def _router_counts(self, shard: Shard) -> RouterCounts | None:
        if not self._balance:
            return None
        shape = len(self.family.decoder.layers), self._balance.experts
        return RouterCounts(
            shard.segments, self._spans(shard), shape, self._world.device, trains=bool(self._balance.weight)
        )

    def _routing(self, shard: Shard, counts: RouterCounts | None) -> Routing:
        if not self._has_experts:
            return Routing()
        return Routing.agreed(counts, self._world, len(shard.ids), len(shard.scored_rows))


def _nothing(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32)


def _with_counts(output: Tensor, work: Scoring, counts: RouterCounts | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a stage's main output, and the routers' sums and the experts' picks of all stages so far."""
    if counts is None:
        # FSDP warns of an output that is a view. Attaching the counts copies it too.
        return output.clone(), _nothing(output), _nothing(output)
    output, router_sums = counts.attached_to(output, work.shard.answer_count)
    expert_picks = counts.picks_by_layer
    if work.received:
        router_sums = router_sums + work.received.router_sums
        expert_picks = expert_picks + work.received.expert_picks.detach()
    return output, router_sums, expert_picks
