"""The packed zigzag of the ring-flash-attn package. It wants each sample in equal pieces, so this pads them."""

import importlib
import math
import sys
from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Attention, Group
from mmsp.attention.modes.ring import ZigzagRing
from mmsp.attention.online_softmax import select_rows
from mmsp.distributed.device import to_device
from mmsp.errors import UserError
from mmsp.sharding.layout import Layout, SegmentLike, Span


def _import_library() -> Any:
    # The package's __init__ loads adapters that need a name which transformers 5 has removed. They are not used here.
    adapters: Any = SimpleNamespace(substitute_hf_flash_attn=None, update_ring_flash_attn_params=None)
    sys.modules.setdefault("ring_flash_attn.adapters", adapters)
    try:
        return importlib.import_module("ring_flash_attn.zigzag_ring_flash_attn_varlen")
    except ImportError as error:
        advice = 'In a clone of mmsp, run: pip install ".[flash]" && make flash-attn'
        raise UserError(f"sequence_parallel_mode ring-flash-attn cannot import a package: {error}. {advice}") from None


def _piece_size(segment: SegmentLike, sp_size: int) -> int:
    return -((segment.start - segment.stop) // (2 * sp_size))


def _spans(segments: Sequence[SegmentLike], sp_size: int, place: int) -> list[Span]:
    """A rank's two spans of each sample. The padding is at a sample's end, where no real token attends to it."""
    spans = []
    for number, segment in enumerate(segments):
        size = _piece_size(segment, sp_size)
        starts = [min(segment.stop, segment.start + size * piece) for piece in (place, 2 * sp_size - 1 - place)]
        spans += [Span(number, start, min(segment.stop, start + size)) for start in starts]
    return spans


class RingFlashAttn(ZigzagRing):
    shares_prefixes = adapts = exact_in_fp32 = uses_chosen_kernel = keeps_short_samples_whole = False
    serves_selection = False

    @staticmethod
    def check_installed() -> None:
        _import_library()

    def deal(
        self, segments: Sequence[SegmentLike], sp_size: int, token_cost: float = 0, limit: float = math.inf
    ) -> Layout:
        dealt = (_spans(segments, sp_size, place) for place in range(sp_size))
        return tuple(tuple(span for span in spans if span.stop > span.start) for spans in dealt)

    def attention(self, group: Group) -> Attention:
        return _PaddedRing(group) if len(group.ranks) > 1 and group.segments else super().attention(group)


class _PaddedRing:
    def __init__(self, group: Group) -> None:
        self._library, self._group = _import_library(), group.world.sequence_group
        segments, sp_size, device = group.segments, len(group.ranks), group.world.device
        sizes = [_piece_size(segment, sp_size) for segment in segments for _ in range(2)]
        starts = list(accumulate(sizes, initial=0))
        spans = _spans(segments, sp_size, group.place)
        unpadded = [range(at, at + span.stop - span.start) for at, span in zip(starts, spans, strict=False)]
        self._rows = select_rows(unpadded, device)
        self._length, bounds = starts[-1], torch.tensor(starts[::2], dtype=torch.int32)
        halves = [self._library.get_half_index(bounds, front=front) for front in (True, False)]
        halves = [half if isinstance(half, slice) else to_device(half, device) for half in halves]
        self._arguments = to_device(bounds, device), 2 * max(sizes), *halves

    def _padded(self, tensor: Tensor) -> Tensor:
        padded = tensor.new_zeros(self._length, *tensor.shape[1:])
        padded[self._rows] = tensor
        return padded

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        tensors = map(self._padded, (q, k, v))
        out, lse = self._library.zigzag_ring_flash_attn_varlen_forward(self._group, *tensors, *self._arguments, scale)
        return out[self._rows], lse.contiguous()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        tensors = map(self._padded, (grad, q, k, v, out))
        backward = self._library.zigzag_ring_flash_attn_varlen_backward
        dq, dk, dv = backward(self._group, *tensors, lse, *self._arguments, scale)
        return dq[self._rows], dk[self._rows], dv[self._rows]
