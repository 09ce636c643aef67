"""Counts what the routers chose for one rank's tokens, as sums that add up over the ranks."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from mmsp.distributed.device import to_device
from mmsp.sharding.layout import SegmentLike, Span


class AnswerSegment(SegmentLike, Protocol):
    @property
    def answer(self) -> int | None: ...


def _paths(segments: Sequence[AnswerSegment]) -> np.ndarray:
    """Returns [2, pairs]: each answer, paired with each segment on its path.

    A shared prefix so counts once for each of its answers.
    """
    pairs = []
    for leaf, segment in enumerate(segments):
        if segment.answer is None:
            continue
        on_path: int | None = leaf
        while on_path is not None:
            pairs.append((segment.answer, on_path))
            on_path = segments[on_path].parent
    return np.array(pairs, dtype=np.int64).reshape(-1, 2).T.copy()


class RouterCounts:
    """Adds up the routers' picks and probabilities in one micro-batch, for each segment.

    With `trains`, the sums of the probabilities carry a gradient back to the routers.
    """

    def __init__(
        self,
        segments: Sequence[AnswerSegment],
        spans: Sequence[Span],
        shape: tuple[int, int],
        device: torch.device,
        trains: bool,
    ) -> None:
        """Starts from zero. `shape` holds the numbers of layers and of experts, and `spans` are this rank's."""
        _, experts = shape
        token_segments = np.repeat([span.segment for span in spans], [span.length for span in spans])
        if not len(token_segments):
            token_segments = np.array([len(segments)])  # A filler token has a segment of its own, on no path.
        self._token_segments = to_device(torch.from_numpy(token_segments), device)
        self._answers, self._on_path = to_device(torch.from_numpy(_paths(segments)), device)
        self._trains = trains
        self.picks_by_layer = torch.zeros(shape, device=device)
        # Each of these is [segments, experts]. The gradient is that of the probabilities.
        self._picks, self._probabilities, self._gradient = torch.zeros(3, len(segments) + 1, experts, device=device)

    def add(self, layer: int, rows: slice, probabilities: Tensor, chosen: Tensor) -> None:
        """Counts one tile's `rows`. `probabilities` is [tokens, experts], and `chosen` is [tokens, top_k]."""
        segments = self._token_segments[rows]
        picked = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0)
        picks = torch.zeros_like(self._picks).index_add_(0, segments, picked)
        self._picks += picks
        self.picks_by_layer[layer] += picks[self._on_path].sum(0)
        self._probabilities += torch.zeros_like(picks).index_add_(0, segments, probabilities.detach())
        if self._trains and probabilities.requires_grad:
            probabilities.register_hook(lambda grad: grad + self._gradient[segments])

    def attached_to(self, output: Tensor, answers: int) -> tuple[Tensor, Tensor]:
        """Returns a copy of the layers' `output`, and [answers, 2, experts] of this rank's picks and probabilities."""
        by_segment = torch.stack([self._picks, self._probabilities], dim=1)
        by_answer = by_segment.new_zeros(answers, *by_segment.shape[1:])
        by_answer.index_add_(0, self._answers, by_segment[self._on_path])
        return _Attached.apply(output, by_answer, self._take_gradient)

    def _take_gradient(self, by_answer: Tensor) -> None:
        probabilities_grad = by_answer[:, 1]
        self._gradient.index_add_(0, self._on_path, probabilities_grad[self._answers])


class _Attached(torch.autograd.Function):
    """Ties the sums to the layers' output, so that their gradient is handed over before any layer runs backward.

    That gradient is known only when all layers have run.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, sums: Tensor, take_gradient: Any) -> tuple[Tensor, Tensor]:
        ctx.take_gradient = take_gradient
        return output.clone(), sums.clone()

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor, sums_grad: Tensor) -> Any:
        ctx.take_gradient(sums_grad)
        return output_grad, None, None
