"""Chooses what a micro-batch saves for its backward pass, so that it recomputes only what memory forces it to."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mmsp.planning.hardware import Profile
from mmsp.planning.inputs import Sizes
from mmsp.planning.memory import USABLE, Memory
from mmsp.planning.saved_activations import saved_by_layer, saved_by_tower
from mmsp_models.sizes import Recomputation, SaveLevel

# Only this share of the free memory is used. Running out would cost more than the rest could gain.
_USED_SHARE = 0.85


@dataclass(frozen=True)
class RecomputationPolicy:
    sizes: Sizes
    memory: Memory  # The prediction with all layers recomputed.
    profile: Profile
    mixes: bool = False  # Whether it uses every level, whatever the memory, so that a check meets them all.
    measured_error: float = 0  # The bytes by which a run's measured peaks were above the predicted ones.

    def _free_bytes(self, tokens: int, holds_weights: bool) -> float:
        unused = USABLE * self.profile.memory_bytes - self.memory.total(tokens) - self.measured_error
        free = _USED_SHARE * unused
        return free - self._gathered_bytes if holds_weights else free

    @property
    def _gathered_bytes(self) -> float:
        """Returns the bytes of the layers and the tower if their weights all stay gathered."""
        sizes = self.sizes
        return sizes.layers * sizes.local_layer_weights * sizes.layer_bytes + sizes.tower_weights * sizes.value_bytes

    @property
    def _matmul_output_bytes(self) -> float:
        """Returns the further bytes that one token needs if no matmul is to be recomputed."""
        sizes = self.sizes
        per_layer = saved_by_layer(sizes, SaveLevel.MORE) - saved_by_layer(sizes, SaveLevel.LEAST)
        tower = saved_by_tower(sizes, SaveLevel.MORE) / sizes.tp_size
        return sizes.in_flight * (sizes.layers * per_layer + tower)

    @property
    def _layers(self) -> range:
        return range(self.sizes.first_layer, self.sizes.first_layer + self.sizes.layers)

    @property
    def roomy_tokens(self) -> int:
        """Returns the most tokens that a rank can hold without recomputing a matmul."""
        return self.memory.most_tokens(self.profile.memory_bytes, self._matmul_output_bytes / _USED_SHARE)

    @property
    def needs_agreement(self) -> bool:
        """Returns whether all ranks must choose alike, because recomputing a layer repeats its traffic.

        That is so with spread experts, with tensor parallelism, and with n-gram layers.
        """
        sizes = self.sizes
        repeats_traffic = sizes.ep_size > 1 or sizes.tp_size > 1 or sizes.ngram_width > 0
        return sizes.keeps_more and repeats_traffic

    def holds_weights(self, tokens: int) -> bool:
        """Returns whether sharded weights stay gathered in a step whose fullest group has about `tokens` on a rank.

        Activations have the first claim on free memory, since gathers overlap with compute.
        """
        sizes = self.sizes
        if not sizes.keeps_more or sizes.zero_stage != 3 or sizes.offload_weights:
            return False
        return self._free_bytes(tokens, holds_weights=True) >= tokens * self._matmul_output_bytes

    def choose(self, tokens: int, media: int, holds_weights: bool = False) -> Recomputation:
        """Returns what to save in a micro-batch with `tokens` on the rank, of which `media` go through the tower."""
        sizes = self.sizes
        if not sizes.keeps_more:
            return Recomputation(
                tower=sizes.default_save_level,
                projections=not sizes.offload_activations,
                input_stride=sizes.input_stride,
            )
        if self.mixes:
            third = sizes.layers // 3
            return Recomputation(
                first_more=self._layers.start + third,
                first_all=self._layers.stop - min(self._most_layers_saving_all, third),
                tower=SaveLevel.MORE,
                weights=holds_weights,
            )
        return self._fill_free_memory(tokens, media, holds_weights)

    @property
    def _most_layers_saving_all(self) -> int:
        # A layer that saved everything would keep its 4-bit weights unpacked.
        return 0 if self.sizes.packed_bytes else self.sizes.layers

    def _fill_free_memory(self, tokens: int, media: int, holds_weights: bool) -> Recomputation:
        """Raises the levels of the tower and the last layers, beginning with what spares most work for its bytes."""
        sizes = self.sizes
        free = self._free_bytes(tokens, holds_weights)

        def raise_level(saved_by: Callable[[Sizes, SaveLevel], float], level: SaveLevel, rows: int, most: int) -> int:
            """Returns how many of `most` modules can rise by one to `level`, and takes their bytes out of `free`."""
            nonlocal free
            added_per_row = saved_by(sizes, level) - saved_by(sizes, SaveLevel(level - 1))
            added = max(1, sizes.in_flight * rows * added_per_row)
            raised = max(0, min(most, math.floor(free / added)))
            free -= raised * added
            return raised

        tower_more = raise_level(saved_by_tower, SaveLevel.MORE, media, most=1)
        layers_more = raise_level(saved_by_layer, SaveLevel.MORE, tokens, most=sizes.layers)
        tower_all = raise_level(saved_by_tower, SaveLevel.ALL, media, most=tower_more)
        layers_all = raise_level(
            saved_by_layer, SaveLevel.ALL, tokens, most=min(layers_more, self._most_layers_saving_all)
        )
        return Recomputation(
            first_more=self._layers.stop - layers_more,
            first_all=self._layers.stop - layers_all,
            tower=SaveLevel(tower_more + tower_all),
            weights=holds_weights,
        )

    def extra_bytes(self, tokens: int, media: int, recomputation: Recomputation) -> float:
        """Returns what `recomputation` adds to the memory of a micro-batch in which all is recomputed."""
        sizes = self.sizes
        if not sizes.keeps_more:
            return 0
        least = saved_by_layer(sizes, SaveLevel.LEAST)
        per_token = sum(saved_by_layer(sizes, recomputation.of_layer(layer)) - least for layer in self._layers)
        activations = sizes.in_flight * (tokens * per_token + media * saved_by_tower(sizes, recomputation.tower))
        return activations + (self._gathered_bytes if recomputation.weights else 0)

    def spared_seconds(self, tokens: int, media: int) -> float:
        """Returns the seconds that one rank gains in one micro-batch, against recomputing everything."""
        sizes = self.sizes
        if not sizes.keeps_more:
            return 0
        recomputation = self.choose(tokens, media)

        # The last layer has next to nothing to recompute, so it does not count.
        last_layer = self._layers.stop - 1
        layers_more = max(0, last_layer - recomputation.first_more)
        layers_all = max(0, last_layer - recomputation.first_all)
        # The two first matmuls of routed experts are spared only where a layer saves everything.
        routed_flops = 4 * sizes.hidden * sizes.routed_width
        decoder_flops = layers_more * (sum(sizes.recomputed_flops) - routed_flops) + layers_all * routed_flops

        spared_tower_passes = sizes.tower_passes(SaveLevel.LEAST) - sizes.tower_passes(recomputation.tower)
        tower_flops = spared_tower_passes * sizes.tower_forward_flops
        return tokens * decoder_flops / self.profile.linear_flops + media * tower_flops / self.profile.tower_flops
