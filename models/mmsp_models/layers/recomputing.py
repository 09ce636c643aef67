"""Gradient checkpointing, and the inputs that the decoder's layers are recomputed from."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from mmsp_models.layers.tensor_group import TensorGroup

# A sharded engine may have freed a frozen weight again by the time that its shape would be compared.
recomputed = partial(checkpoint, use_reentrant=False, determinism_check="none")
Layer = Callable[[Tensor], Tensor]


def same_dropout(like: Tensor) -> Callable[[], AbstractContextManager[None]]:
    """Within the result's context, the tensor's device draws the random numbers that it would draw now."""
    on_host, (devices, states), kind = torch.get_rng_state(), get_device_states(like), like.device.type

    @contextmanager
    def again() -> Iterator[None]:
        with torch.random.fork_rng(devices, device_type=kind):
            torch.set_rng_state(on_host)
            set_device_states(devices, states, device_type=kind)
            yield

    return again


class DividedStash:
    """For tensors that all of a tensor group hold alike. Each rank keeps a share."""

    def __init__(self, stash: Any, tensor_group: TensorGroup) -> None:
        self._stash, self._tensor_group, self.reserve = stash, tensor_group, stash.reserve

    def put(self, tensor: Tensor, place: Any = None) -> Any:
        own = tensor.detach().chunk(self._tensor_group.size, -1)[self._tensor_group.place]
        return self._stash.put(own.clone(memory_format=torch.contiguous_format), place)

    def get(self, ticket: Any, keep: bool = False) -> Tensor:
        return self._tensor_group.gather(self._stash.get(ticket, keep)).movedim(0, -2).flatten(-2)


class LayerInputs:
    """For one micro-batch. With a `stride`, most inputs are dropped, and made again from an earlier layer's.

    That repeats no attention and none of its traffic, since the mixers keep their results anyway.
    """

    def __init__(self, stash: Any, stride: int = 1, first_layer: int = 0) -> None:
        self._stash, self._stride, self._first_layer = stash, stride, first_layer
        self._tickets: dict[int, Any] = {}
        self._dropped: set[int] = set()
        self._again: dict[int, tuple[Layer, Callable[[], AbstractContextManager[None]]]] = {}

    def recomputed(self, number: int, run: Layer, again: Layer, hidden: Tensor) -> Tensor:
        """`run` is the layer's work, and `again` calls its module, for which an engine gathers the weights."""
        if self._stride > 1:
            self._again[number] = again, same_dropout(hidden)
        is_dropped = bool((number - self._first_layer) % self._stride) and hidden.requires_grad

        def put(tensor: Tensor) -> Any:
            if not tensor.numel():  # Checkpointing's own.
                return tensor
            self._dropped |= {number} if is_dropped else set()
            self._tickets[number] = self._stash.reserve() if is_dropped else self._stash.put(tensor)
            return number

        with saved_tensors_hooks(put, self._get):
            return recomputed(run, hidden)

    def _get(self, number: Any) -> Tensor:
        if isinstance(number, Tensor):
            return number
        return self._rebuild(number) if number in self._dropped else self._stash.get(self._tickets.pop(number))

    @torch.no_grad()
    def _rebuild(self, wanted: int) -> Tensor:
        """The inputs on the way go to the stash, so each is made only once."""
        first = next(number for number in reversed(range(wanted)) if number not in self._dropped)
        hidden = self._stash.get(self._tickets[first], keep=True)
        for number in range(first, wanted):
            if number > first:
                self._tickets[number] = self._stash.put(hidden, self._tickets[number])
                self._dropped.remove(number)
            layer, dropout = self._again.pop(number)
            with dropout():
                hidden = layer(hidden)
        return hidden
