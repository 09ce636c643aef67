"""What a micro-batch keeps for its backward pass, so that it recomputes only what memory forces it to."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mmsp.planning.hardware import Profile
from mmsp.planning.inputs import Sizes
from mmsp.planning.memory import USABLE, Memory, saved_by_layer, saved_by_tower
from mmsp_models.sizes import Recomputation, SaveLevel

_TRUSTED = 0.85  # The share of the free memory that is used. Running out would cost more than the rest could gain.


@dataclass(frozen=True)
class RecomputationPolicy:
    sizes: Sizes
    memory: Memory  # With all layers recomputed.
    profile: Profile
    mixes: bool = False  # Whether it keeps some of everything, whatever the memory, so that a check meets it all.
    measured_error: float = 0  # The bytes by which a run's measured peaks were above the predicted ones.

    def _free(self, tokens: int, holds_weights: bool = False) -> float:
        free = _TRUSTED * (USABLE * self.profile.memory_bytes - self.memory.total(tokens) - self.measured_error)
        return free - holds_weights * self._gathered

    @property
    def _gathered(self) -> float:
        sizes = self.sizes
        return sizes.layers * sizes.local_layer_weights * sizes.layer_bytes + sizes.tower_weights * sizes.value_bytes

    @property
    def _more_per_token(self) -> float:
        """The bytes for which no matmul is recomputed."""
        more = saved_by_layer(self.sizes, SaveLevel.MORE) - saved_by_layer(self.sizes, SaveLevel.LEAST)
        tower = saved_by_tower(self.sizes, SaveLevel.MORE) / self.sizes.tp_size
        return self.sizes.in_flight * (self.sizes.layers * more + tower)

    @property
    def roomy_tokens(self) -> int:
        """The most that a rank can hold and recompute no matmul."""
        return self.memory.most_tokens(self.profile.memory_bytes, self._more_per_token / _TRUSTED)

    @property
    def needs_agreement(self) -> bool:
        """Recomputing spread experts, a divided layer or n-grams repeats their traffic, so ranks must keep alike."""
        return self.sizes.keeps_more and bool(self.sizes.ep_size * self.sizes.tp_size > 1 or self.sizes.ngram_width)

    def holds_weights(self, tokens: int) -> bool:
        """For a step whose fullest group has about that many on a rank. Activations come first, as gathers overlap."""
        sizes = self.sizes
        can_hold = sizes.keeps_more and sizes.zero_stage == 3 and not sizes.offload_weights
        return can_hold and self._free(tokens, True) >= tokens * self._more_per_token

    def choose(self, tokens: int, media: int, holds_weights: bool = False) -> Recomputation:
        """`media` of the rank's `tokens` go through the tower. What spares the most work for its bytes comes first."""
        sizes, layers, stop = self.sizes, self.sizes.layers, self.sizes.first_layer + self.sizes.layers
        if not sizes.keeps_more:
            tower = SaveLevel.LEAST if sizes.recompute else SaveLevel.ALL
            return Recomputation(
                tower=tower, projections=not sizes.offload_activations, input_stride=sizes.input_stride
            )
        # A layer that kept all would keep its 4-bit weights unpacked.
        most_whole = 0 if sizes.packed_bytes else layers
        if self.mixes:
            return Recomputation(
                stop - layers + layers // 3, stop - min(most_whole, layers // 3), SaveLevel.MORE, weights=holds_weights
            )
        free = self._free(tokens, holds_weights)

        def take(size: Callable[[Sizes, SaveLevel], float], kept: SaveLevel, count: int, most: int) -> int:
            nonlocal free
            each = max(1, sizes.in_flight * count * (size(sizes, kept) - size(sizes, SaveLevel(kept - 1))))
            taken = max(0, min(most, math.floor(free / each)))
            free -= taken * each
            return taken

        blocks = take(saved_by_tower, SaveLevel.MORE, media, 1)
        more = take(saved_by_layer, SaveLevel.MORE, tokens, layers)
        blocks += take(saved_by_tower, SaveLevel.ALL, media, blocks)
        whole = take(saved_by_layer, SaveLevel.ALL, tokens, min(more, most_whole))
        return Recomputation(stop - more, stop - whole, SaveLevel(blocks), weights=holds_weights)

    def extra_bytes(self, tokens: int, media: int, recomputation: Recomputation) -> float:
        """Returns what `recomputation` adds to the memory of a micro-batch in which all is recomputed."""
        sizes = self.sizes
        if not sizes.keeps_more:
            return 0
        layers = range(sizes.first_layer, sizes.first_layer + sizes.layers)
        least = saved_by_layer(sizes, SaveLevel.LEAST)
        per_token = sum(saved_by_layer(sizes, recomputation.of_layer(layer)) - least for layer in layers)
        activations = sizes.in_flight * (tokens * per_token + media * saved_by_tower(sizes, recomputation.tower))
        return activations + (self._gathered if recomputation.weights else 0)

    def spared_seconds(self, tokens: int, media: int) -> float:
        """Of one rank in one micro-batch, against recomputing all."""
        if not (sizes := self.sizes).keeps_more:
            return 0
        recomputation, routed = self.choose(tokens, media), 4 * sizes.hidden * sizes.routed_width
        more, whole = (
            sizes.first_layer + sizes.layers - first for first in (recomputation.first_more, recomputation.first_all)
        )
        # The last layer has next to nothing to recompute. Routed experts are spared only where a layer keeps all.
        decoder = max(0, more - 1) * (sum(sizes.recomputed_flops) - routed) + max(0, whole - 1) * routed
        tower = (
            (sizes.tower_passes(SaveLevel.LEAST) - sizes.tower_passes(recomputation.tower))
            * 2
            * 4
            * sizes.tower_weights
        )
        return tokens * decoder / self.profile.linear_flops + media * tower / self.profile.tower_flops
