"""Where tensors wait between the forward and the backward pass."""

from typing import Any

import torch
from torch import Tensor

_AHEAD = 3  # One layer's input, attention output and log-sum-exp.


class Stash:
    """Leaves them where they are."""

    def put(self, tensor: Tensor) -> Any:
        return tensor

    def get(self, ticket: Any) -> Tensor:
        return ticket


class HostStash(Stash):
    """Moves them to pinned host memory on a side stream. Taking one starts the return of those that were put before it.

    On the CPU it only copies, which runs the same bookkeeping.
    """

    def __init__(self, device: torch.device, stream: Any) -> None:
        self._device, self._stream, self._backend = device, stream, torch.get_device_module(device)
        self._away: list[Tensor | None] = []
        self._returning: dict[int, tuple[Tensor, Any]] = {}

    def _copy(self, target: Tensor, source: Tensor) -> Any:
        """Returns the event of its end, if there is one to wait for."""
        self._stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._stream):
            target.copy_(source.detach(), non_blocking=True)
        for tensor in (target, source):
            if tensor.is_cuda:
                tensor.record_stream(self._stream)
        return self._stream.record_event()

    def put(self, tensor: Tensor) -> Any:
        if tensor.device != self._device or not tensor.numel():
            return tensor
        self._away.append(host := torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda))
        self._copy(host, tensor)
        return len(self._away) - 1

    def get(self, ticket: Any) -> Tensor:
        """Each ticket is good once."""
        if isinstance(ticket, Tensor):
            return ticket
        for number in range(ticket, max(-1, ticket - _AHEAD - 1), -1):
            if (host := self._away[number]) is not None:
                tensor, self._away[number] = torch.empty_like(host, device=self._device), None
                self._returning[number] = tensor, self._copy(tensor, host)
        tensor, arrival = self._returning.pop(ticket)
        if arrival is not None:
            arrival.wait()
        return tensor
