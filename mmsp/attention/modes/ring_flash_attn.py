"""The packed zigzag of the ring-flash-attn package. It wants each sample in equal pieces, so this pads them."""

import importlib
import sys
from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.online_softmax import select_rows
from mmsp.distributed.device import to_device
from mmsp.errors import UserError
from mmsp.sharding.layout import Layout, Segment, Span


def import_library() -> Any:
    # The package's __init__ loads adapters that need a name which transformers 5 has removed. They are not used here.
    adapters: Any = SimpleNamespace(substitute_hf_flash_attn=None, update_ring_flash_attn_params=None)
    sys.modules.setdefault("ring_flash_attn.adapters", adapters)
    try:
        return importlib.import_module("ring_flash_attn.zigzag_ring_flash_attn_varlen")
    except ImportError as error:
        raise UserError(f"sequence_parallel_mode ring-flash-attn needs the extra `flash`: {error}.") from None


def _piece_size(segment: Segment, sp_size: int) -> int:
    return -((segment.start - segment.stop) // (2 * sp_size))


def _pieces(number: int, segment: Segment, sp_size: int, place: int) -> list[Span]:
    """A rank's two pieces of a sample. The padding is at the sample's end, where no real token attends to it."""
    size = _piece_size(segment, sp_size)
    starts = [min(segment.stop, segment.start + size * piece) for piece in (place, 2 * sp_size - 1 - place)]
    return [Span(number, start, min(segment.stop, start + size)) for start in starts]


def deal_equal(segments: Sequence[Segment], sp_size: int) -> Layout:
    return tuple(
        tuple(
            span
            for n, segment in enumerate(segments)
            for span in _pieces(n, segment, sp_size, place)
            if span.stop > span.start
        )
        for place in range(sp_size)
    )


class LibraryRing:
    def __init__(self, segments: Sequence[Segment], sp_size: int, place: int, group: Any, device: torch.device) -> None:
        self._library, self._group = import_library(), group
        sizes = [_piece_size(segment, sp_size) for segment in segments for _ in range(2)]
        starts = list(accumulate(sizes, initial=0))
        spans = [span for number, segment in enumerate(segments) for span in _pieces(number, segment, sp_size, place)]
        self._rows = select_rows(
            [range(at, at + span.stop - span.start) for at, span in zip(starts, spans, strict=False)], device
        )
        self._length, bounds = starts[-1], torch.tensor(starts[::2], dtype=torch.int32)
        halves = [self._library.get_half_index(bounds, front=front) for front in (True, False)]
        self._arguments = (
            to_device(bounds, device),
            2 * max(sizes),
            *(h if isinstance(h, slice) else to_device(h, device) for h in halves),
        )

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
        dq, dk, dv = self._library.zigzag_ring_flash_attn_varlen_backward(
            self._group, *tensors, lse, *self._arguments, scale
        )
        return dq[self._rows], dk[self._rows], dv[self._rows]
