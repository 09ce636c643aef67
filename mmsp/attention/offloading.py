"""Where tensors wait between the forward and the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmsp.distributed.device import is_gpu

_AHEAD = 3  # One layer's input, attention output and log-sum-exp.
# torch rounds a pinned block up to a power of two, and reuses it only for that size. Equal pieces waste neither way.
_PIECE_BYTES = 2**26


class Stash:
    """Leaves them where they are."""

    def put(self, tensor: Tensor) -> Any:
        return tensor

    def get(self, ticket: Any) -> Tensor:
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

    def put(self, tensor: Tensor) -> Any:
        if tensor.device != self._device or not tensor.numel():
            return tensor
        pieces = _pieces(tensor.detach().contiguous())
        self._away.append((tensor.shape, hosts := list(map(_on_host, pieces))))
        self._copy(hosts, pieces)
        return len(self._away) - 1

    def get(self, ticket: Any) -> Tensor:
        """Each ticket is good once."""
        if isinstance(ticket, Tensor):
            return ticket
        for number in range(ticket, max(-1, ticket - _AHEAD - 1), -1):
            if away := self._away[number]:
                (shape, hosts), self._away[number] = away, None
                tensor = torch.empty(shape, dtype=hosts[0].dtype, device=self._device)
                self._returning[number] = tensor, self._copy(_pieces(tensor), hosts)
        tensor, arrival = self._returning.pop(ticket)
        if arrival is not None:
            arrival.wait()
        return tensor
