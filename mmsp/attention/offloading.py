"""Keeps tensors between the forward and the backward pass, on their device or in host memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmsp.distributed.device import is_gpu
from mmsp.planning.memory import RETURNING_BYTES

_AHEAD = 3  # This many tensors return early: one layer's input, attention output and log-sum-exp.
# torch rounds a pinned block up to a power of two, and reuses it only for that size. Equal pieces waste neither way.
_PIECE_BYTES = 2**26


class Stash:
    """Leaves tensors where they are."""

    def reserve(self) -> Any:
        """Returns a ticket that holds a place in the order, for a tensor that will be put later."""

    def put(self, tensor: Tensor, reserved: Any = None) -> Any:
        """Keeps the tensor, in a `reserved` place if one is given, and returns a ticket for it."""
        return tensor

    def get(self, ticket: Any, keep: bool = False) -> Tensor:
        """Returns a ticket's tensor. Unless `keep` is set, a ticket is good once."""
        return ticket


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1).split(_PIECE_BYTES // tensor.element_size())


def _on_host(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=is_gpu(like.device))


class _Offloaded(NamedTuple):
    shape: torch.Size
    pieces: list[Tensor]  # They are on the host.


class _Returning(NamedTuple):
    tensor: Tensor
    arrival: Any  # The event after which the tensor holds its values, or None on the CPU.


class HostStash(Stash):
    """Moves tensors to pinned host memory on a side stream. Taking one starts the return of those put before it.

    On the CPU it only copies, which runs the same bookkeeping.
    """

    def __init__(self, device: torch.device, stream: Any) -> None:
        self._device = device
        self._stream = stream
        self._backend = torch.get_device_module(device)
        # A ticket is an index into the first of these, and a key of the second.
        self._offloaded: list[_Offloaded | None] = []
        self._returning: dict[int, _Returning] = {}

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Any:
        """Starts the copies on the side stream. Returns the event of their end, if there is one to wait for."""
        self._stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        for tensor in (targets[0], sources[0]):
            if is_gpu(tensor.device):
                tensor.record_stream(self._stream)
        return self._stream.record_event()

    def reserve(self) -> Any:
        self._offloaded.append(None)
        return len(self._offloaded) - 1

    def put(self, tensor: Tensor, reserved: Any = None) -> Any:
        if tensor.device != self._device or not tensor.numel():
            return tensor
        pieces = _pieces(tensor.detach().contiguous())
        host_pieces = [_on_host(piece) for piece in pieces]
        ticket = self.reserve() if reserved is None else reserved
        self._offloaded[ticket] = _Offloaded(tensor.shape, host_pieces)
        self._copy(host_pieces, pieces)
        return ticket

    def _fetch(self, offloaded: _Offloaded) -> _Returning:
        tensor = torch.empty(offloaded.shape, dtype=offloaded.pieces[0].dtype, device=self._device)
        return _Returning(tensor, arrival=self._copy(_pieces(tensor), offloaded.pieces))

    def _prefetch_before(self, ticket: int) -> None:
        """Starts the return of the tensors that will be asked for next, as long as they fit `RETURNING_BYTES`."""
        room = RETURNING_BYTES - sum(returning.tensor.nbytes for returning in self._returning.values())
        for earlier in reversed(range(max(0, ticket - _AHEAD), ticket)):
            offloaded = self._offloaded[earlier]
            if offloaded is None:
                continue
            room -= sum(piece.nbytes for piece in offloaded.pieces)
            if room < 0:
                return
            self._returning[earlier] = self._fetch(offloaded)
            self._offloaded[earlier] = None

    def get(self, ticket: Any, keep: bool = False) -> Tensor:
        if isinstance(ticket, Tensor):
            return ticket
        offloaded = self._offloaded[ticket]
        tensor, arrival = self._fetch(offloaded) if offloaded else self._returning[ticket]
        if not keep:
            self._offloaded[ticket] = None
            self._returning.pop(ticket, None)
            self._prefetch_before(ticket)
        if arrival is not None:
            arrival.wait()
        return tensor
