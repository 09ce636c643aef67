"""Defines what a mode decides: how tokens are dealt to ranks, what travels between them, and what that costs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from mmsp.attention.kernels.base import Backend, Gradients
from mmsp.attention.linear.kernels import DeltaKernel, torch_delta_rule
from mmsp.attention.sparse.kernels import SparseKernel, TorchSparseKernel
from mmsp.distributed.world import World
from mmsp.planning.inputs import Sizes
from mmsp.sharding.layout import Layout, SegmentLike, Span, deal, query_pairs


class Attention(Protocol):
    """Does one rank's part in a micro-batch's attention. Tensors are [tokens, heads, head size], and may be empty."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Returns the output, and the log-sum-exp in whatever arrangement `backward` wants it."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients: ...


@dataclass(frozen=True, eq=False)
class Group:
    """Describes a micro-batch's sequence-parallel group, as one of its ranks sees it. `ranks[i]` holds `layout[i]`."""

    segments: Sequence[SegmentLike]
    layout: Layout
    ranks: Sequence[int]
    world: World
    backend: Backend
    delta_kernel: DeltaKernel = torch_delta_rule
    sparse_kernel: SparseKernel = TorchSparseKernel()  # noqa: RUF009
    wanted: np.ndarray | None = None  # A mask over the group's tokens. If given, only their outputs need be right.

    @property
    def place(self) -> int:
        """Returns this rank's index in the group."""
        return self.ranks.index(self.world.rank)

    @property
    def spans(self) -> tuple[Span, ...]:
        """Returns the spans that this rank holds."""
        return self.layout[self.place]


class Mode(ABC):
    """Decides a group's layout and its traffic.

    The defaults are those of a mode that gives each rank all heads of its own queries, in a zigzag.
    """

    shares_prefixes = True
    adapts = True  # Whether it can serve `sequence_parallel_size: auto`.
    exact_in_fp32 = True
    takes_ulysses_size = False
    uses_chosen_kernel = True
    overlaps = True  # Whether its traffic hides behind its computation.
    keeps_short_samples_whole = True
    narrows_queries = True  # Whether a rank computes all heads of its own queries, and can leave some queries out.
    serves_selection = True  # Whether its layout evens out an indexer's work, which cannot be divided by heads.

    def __init__(self, ulysses_limit: int = 1) -> None:
        self._ulysses_limit = ulysses_limit

    @staticmethod  # noqa: B027
    def check_installed() -> None:
        """Raises a `UserError` if a package that the mode needs is missing."""

    def ulysses_size(self, sp_size: int) -> int:
        """Returns how many consecutive ranks of a group trade tokens for heads."""
        return 1

    def deal(
        self, segments: Sequence[SegmentLike], sp_size: int, token_cost: float = 0, limit: float = math.inf
    ) -> Layout:
        """Returns each rank's spans. The arguments are those of `sharding.layout.deal`."""
        return deal(segments, sp_size, token_cost=token_cost, limit=limit)

    def pairs(self, segments: Sequence[SegmentLike], layout: Layout, heads: int) -> list[float]:
        """Returns each rank's query-key pairs, weighted by its share of the heads."""
        return [query_pairs(segments, spans) for spans in layout]

    def imbalance(self, heads: int, sp_size: int) -> float:
        """Returns the busiest rank's attention work as a multiple of the mean."""
        return 1

    @abstractmethod
    def attention(self, group: Group) -> Attention: ...

    @abstractmethod
    def traffic(self, sizes: Sizes, sp_size: int) -> tuple[float, float]:
        """Returns the values sent for one token in a layer's two passes: within Ulysses groups, and beyond them."""

    def buffer_bytes(self, sizes: Sizes, kernel_bytes: float, sp_size: int, ranks: int) -> float:
        """Returns a token's temporary bytes in the backward pass, given that a plain kernel needs `kernel_bytes`."""
        head_rounds = sizes.kv_heads if sizes.saves_memory else 1
        return kernel_bytes / head_rounds
