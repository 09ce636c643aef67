"""Where tensors wait between the forward and the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmsp.distributed.device import is_gpu
from mmsp.planning.memory import RETURNING_BYTES

_AHEAD = 3  # One layer's input, attention output and log-sum-exp.
# torch rounds a pinned block up to a power of two, and reuses it only for that size. Equal pieces waste neither way.
_PIECE_BYTES = 2**26


class Stash:
    """Leaves them where they are."""

    def reserve(self) -> Any:
        """A place in the order, for a tensor that will be put later."""

    def put(self, tensor: Tensor, place: Any = None) -> Any:
        return tensor

    def get(self, ticket: Any, keep: bool = False) -> Tensor:
        """Unless `keep` is set, a ticket is good once."""
        return ticket


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1).split(_PIECE_BYTES // tensor.element_size())


def _on_host(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=is_gpu(like.device))


class HostStash(Stash):
    """Moves them to pinned host memory on a side stream. Taking one starts the return of those that were put before it.

    On the CPU it only copies, which runs the same bookkeeping.
    """

    def __init__(self, device: torch.device, stream: Any) -> None:
        self._device, self._stream, self._backend = device, stream, torch.get_device_module(device)
        self._away: list[tuple[torch.Size, list[Tensor]] | None] = []
        self._returning: dict[int, tuple[Tensor, Any]] = {}

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Any:
        """Returns the event of its end, if there is one to wait for."""
        self._stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        for tensor in (targets[0], sources[0]):
            if is_gpu(tensor.device):
                tensor.record_stream(self._stream)
        return self._stream.record_event()

    def reserve(self) -> Any:
        self._away.append(None)
        return len(self._away) - 1

    def put(self, tensor: Tensor, place: Any = None) -> Any:
        if tensor.device != self._device or not tensor.numel():
            return tensor
        pieces, place = _pieces(tensor.detach().contiguous()), self.reserve() if place is None else place
        self._away[place] = tensor.shape, (hosts := list(map(_on_host, pieces)))
        self._copy(hosts, pieces)
        return place

    def _fetch(self, shape: torch.Size, hosts: list[Tensor]) -> tuple[Tensor, Any]:
        tensor = torch.empty(shape, dtype=hosts[0].dtype, device=self._device)
        return tensor, self._copy(_pieces(tensor), hosts)

    def _look_ahead(self, ticket: int) -> None:
        room = RETURNING_BYTES - sum(tensor.nbytes for tensor, _ in self._returning.values())
        for number in reversed(range(max(0, ticket - _AHEAD), ticket)):
            if (away := self._away[number]) and (room := room - sum(piece.nbytes for piece in away[1])) >= 0:
                self._returning[number], self._away[number] = self._fetch(*away), None

    def get(self, ticket: Any, keep: bool = False) -> Tensor:
        if isinstance(ticket, Tensor):
            return ticket
        away = self._away[ticket]
        tensor, arrival = self._fetch(*away) if away else self._returning[ticket]
        if not keep:
            self._away[ticket] = None
            self._returning.pop(ticket, None)
            self._look_ahead(ticket)
        if arrival is not None:
            arrival.wait()
        return tensor
