"""Calls the packed zigzag of the ring-flash-attn package, and pads each sample into the equal pieces that it wants."""

import importlib
import math
import sys
from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from mmsp.attention.kernels.base import Gradients
from mmsp.attention.modes.base import Attention, Group
from mmsp.attention.modes.ring import ZigzagRing
from mmsp.attention.online_softmax import index_rows
from mmsp.distributed.device import to_device
from mmsp.errors import UserError
from mmsp.sharding.layout import Layout, SegmentLike, Span


def _import_library() -> Any:
    # The package's __init__ loads adapters that need a name which transformers 5 has removed. They are not used here.
    adapters: Any = SimpleNamespace(substitute_hf_flash_attn=None, update_ring_flash_attn_params=None)
    sys.modules.setdefault("ring_flash_attn.adapters", adapters)
    # It also compiles a few functions with torch.jit.script, which torch 2.16 has removed. They work uncompiled.
    script = getattr(torch.jit, "script", lambda function: function)
    try:
        with mock.patch.object(torch.jit, "script", script, create=True):
            return importlib.import_module("ring_flash_attn.zigzag_ring_flash_attn_varlen")
    except ImportError as error:
        advice = 'In a clone of mmsp, run: pip install ".[flash]" && make flash-attn'
        raise UserError(f"sequence_parallel_mode ring-flash-attn cannot import a package: {error}. {advice}") from None


def _piece_size(segment: SegmentLike, sp_size: int) -> int:
    return math.ceil((segment.stop - segment.start) / (2 * sp_size))


def _spans(segments: Sequence[SegmentLike], sp_size: int, place: int) -> list[Span]:
    """Returns a rank's two spans of each sample, which may be short or empty.

    The padding is at a sample's end, where no real token attends to it.
    """
    early_piece = place
    late_piece = 2 * sp_size - 1 - place
    spans = []
    for number, segment in enumerate(segments):
        size = _piece_size(segment, sp_size)
        for piece in (early_piece, late_piece):
            start = min(segment.stop, segment.start + size * piece)
            stop = min(segment.stop, start + size)
            spans.append(Span(number, start, stop))
    return spans


class RingFlashAttn(ZigzagRing):
    shares_prefixes = False
    adapts = False
    narrows_queries = False
    exact_in_fp32 = False
    uses_chosen_kernel = False
    keeps_short_samples_whole = False
    serves_selection = False

    @staticmethod
    def check_installed() -> None:
        _import_library()

    def deal(
        self, segments: Sequence[SegmentLike], sp_size: int, token_cost: float = 0, limit: float = math.inf
    ) -> Layout:
        layout = []
        for place in range(sp_size):
            layout.append(tuple(span for span in _spans(segments, sp_size, place) if span.length))
        return tuple(layout)

    def attention(self, group: Group) -> Attention:
        if len(group.ranks) == 1 or not group.segments:
            return super().attention(group)
        return _PaddedRing(group)


class _PaddedRing:
    def __init__(self, group: Group) -> None:
        self._library = _import_library()
        self._group = group.world.sequence_group
        sp_size = len(group.ranks)
        device = group.world.device

        # The padded tensor holds two pieces of each sample, and `_rows` are its real tokens.
        piece_sizes = [_piece_size(segment, sp_size) for segment in group.segments for _ in range(2)]
        piece_starts = list(accumulate(piece_sizes, initial=0))
        spans = _spans(group.segments, sp_size, group.place)
        unpadded = [range(start, start + span.length) for start, span in zip(piece_starts[:-1], spans, strict=True)]
        self._rows = index_rows(unpadded, device)
        self._length = piece_starts[-1]

        sample_bounds = torch.tensor(piece_starts[::2], dtype=torch.int32)
        half_indices = []
        for front in (True, False):
            index = self._library.get_half_index(sample_bounds, front=front)
            half_indices.append(index if isinstance(index, slice) else to_device(index, device))
        longest_sample = 2 * max(piece_sizes)
        self._arguments = to_device(sample_bounds, device), longest_sample, *half_indices

    def _padded(self, tensor: Tensor) -> Tensor:
        padded = tensor.new_zeros(self._length, *tensor.shape[1:])
        padded[self._rows] = tensor
        return padded

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        tensors = (self._padded(tensor) for tensor in (q, k, v))
        out, lse = self._library.zigzag_ring_flash_attn_varlen_forward(self._group, *tensors, *self._arguments, scale)
        return out[self._rows], lse.contiguous()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        tensors = (self._padded(tensor) for tensor in (grad, q, k, v, out))
        backward = self._library.zigzag_ring_flash_attn_varlen_backward
        dq, dk, dv = backward(self._group, *tensors, lse, *self._arguments, scale)
        return dq[self._rows], dk[self._rows], dv[self._rows]
