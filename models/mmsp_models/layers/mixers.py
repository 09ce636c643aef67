"""Defines what a layer asks of the trainer in order to look across tokens."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from mmsp_models.layers.experts import Dispatch
from mmsp_models.sizes import DeltaHeads, IndexHeads


class NgramWindow(NamedTuple):
    """Says how far an n-gram layer looks back."""

    tokens: int  # The earlier tokens that its convolution reads.
    ids: int  # The earlier ids that each of those tokens needs for its n-grams.
    tile: int  # The most tokens in a tile.


class LookbackTile(NamedTuple):
    """Describes one tile of an n-gram layer. It is made of pieces, each of which is contiguous in its sample."""

    lengths: list[int]  # The tokens in each piece.
    embeddings: Callable[[], Tensor]  # Returns the n-gram embeddings of each piece's halo and then of the piece itself.


class Mixers(Protocol):
    """Looks across one micro-batch's tokens. The trainer gives it, and it alone knows that other ranks hold some."""

    @property
    def stash(self) -> Any:
        """Returns an object whose `put` and `get` keep a tensor from the forward to the backward pass."""

    @property
    def scored_rows(self) -> Sequence[int]:
        """Returns the rows of the rank's tokens that reach the head, in ascending order and on the host."""

    def attention(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, scale: float, scored_only: bool, window: int | None
    ) -> Tensor:
        """Computes causal softmax attention. With `scored_only`, only the outputs of scored tokens need be right."""

    def indexed_attention(
        self,
        layer: Hashable,
        tensors: Sequence[Tensor],
        scale: float,
        scored_only: bool,
        index: IndexHeads,
        block_keys: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Computes attention over selected blocks. `tensors` are q, k, v, and the indexer's queries and keys."""

    def lookback(
        self, layer: Hashable, hidden: Tensor, window: NgramWindow, look_up: Callable[[list[Tensor]], Tensor]
    ) -> tuple[Tensor, list[LookbackTile]]:
        """Cuts the rank's tokens into tiles. Returns the hidden states before each of their pieces, and the tiles."""

    def delta_rule(
        self, layer: Hashable, heads: DeltaHeads, convolve: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        """Computes linear attention, and returns [tokens, value heads, value size].

        `tensors` are the results of `DeltaRuleLayer.before`, and then the convolution's weight.
        """

    def expert_tiles(self, layer: int, tokens: int, size: float, scored_rows: Tensor | None) -> Sequence[Dispatch]:
        """Cuts `tokens` into consecutive tiles of at most `size`. They are all the rank's, or its `scored_rows`."""
