"""What a mode decides: how tokens are dealt to a group's ranks, what travels between them, and what that costs."""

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
from mmsp.sharding.layout import Layout, SegmentLike, deal, query_pairs


class Attention(Protocol):
    """One rank's part in a micro-batch's attention. Tensors are [tokens, heads, head size], and may have no tokens."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp in whatever arrangement `backward` wants it."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients: ...


@dataclass(frozen=True, eq=False)
class Group:
    """A sequence-parallel group in one micro-batch, as one of its ranks sees it. `ranks[i]` holds `layout[i]`."""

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
        return self.ranks.index(self.world.rank)


class Mode(ABC):
    """The defaults are those of a mode that gives each rank all heads of its own queries, in a zigzag."""

    shares_prefixes = True
    adapts = True  # Whether it can serve `sequence_parallel_size: auto`.
    exact_in_fp32 = True
    takes_ulysses_size = False
    uses_chosen_kernel = True
    overlaps = True  # Whether its traffic hides behind its computation.
    keeps_short_samples_whole = True
    serves_selection = True  # Whether its layout evens out an indexer's work, which cannot be divided by heads.

    def __init__(self, ulysses_limit: int = 1) -> None:
        self._ulysses_limit = ulysses_limit

    @staticmethod  # noqa: B027
    def check_installed() -> None:
        """Raises a `UserError` if a package that it needs is missing."""

    def ulysses_size(self, sp_size: int) -> int:
        """How many consecutive ranks of a group trade tokens for heads."""
        return 1

    def deal(
        self, segments: Sequence[SegmentLike], sp_size: int, token_cost: float = 0, limit: float = math.inf
    ) -> Layout:
        """The arguments are those of `sharding.layout.deal`."""
        return deal(segments, sp_size, token_cost=token_cost, limit=limit)

    def pairs(self, segments: Sequence[SegmentLike], layout: Layout, heads: int) -> list[float]:
        """Each rank's query-key pairs, weighted by its share of the heads."""
        return [query_pairs(segments, spans) for spans in layout]

    def imbalance(self, heads: int, sp_size: int) -> float:
        """The busiest rank's attention against the mean."""
        return 1

    @abstractmethod
    def attention(self, group: Group) -> Attention: ...

    @abstractmethod
    def traffic(self, sizes: Sizes, sp_size: int) -> tuple[float, float]:
        """The values sent for one token in a layer's forward and backward: within Ulysses groups, and beyond."""

    def buffer_bytes(self, sizes: Sizes, kernel_bytes: float, sp_size: int, ranks: int) -> float:
        """A token's bytes of temporary tensors in the backward pass, of which a plain kernel needs `kernel_bytes`."""
        return kernel_bytes / (sizes.kv_heads if sizes.saves_memory else 1)
