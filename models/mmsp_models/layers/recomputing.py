"""Provides gradient checkpointing, and keeps the inputs that the decoder's layers are recomputed from."""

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
Replay = Callable[[], AbstractContextManager[None]]


def same_dropout(like: Tensor) -> Replay:
    """Returns a context within which the tensor's device draws the random numbers that it would draw now."""
    host_state = torch.get_rng_state()
    devices, device_states = get_device_states(like)
    device_type = like.device.type

    @contextmanager
    def replay() -> Iterator[None]:
        with torch.random.fork_rng(devices, device_type=device_type):
            torch.set_rng_state(host_state)
            set_device_states(devices, device_states, device_type=device_type)
            yield

    return replay


class DividedStash:
    """Stashes tensors that all ranks of a tensor group hold alike. Each rank keeps a share of the last dimension."""

    def __init__(self, stash: Any, tensor_group: TensorGroup) -> None:
        self._stash = stash
        self._tensor_group = tensor_group
        self.reserve = stash.reserve

    def put(self, tensor: Tensor, reserved: Any = None) -> Any:
        share = tensor.detach().chunk(self._tensor_group.size, -1)[self._tensor_group.place]
        return self._stash.put(share.clone(memory_format=torch.contiguous_format), reserved)

    def get(self, ticket: Any, keep: bool = False) -> Tensor:
        return self._tensor_group.gather(self._stash.get(ticket, keep)).movedim(0, -2).flatten(-2)


class LayerInputs:
    """Keeps the layers' inputs in one micro-batch. With a `stride`, most are dropped, and rebuilt from an earlier one.

    That repeats no attention and none of its traffic, since the mixers save their results anyway.
    """

    def __init__(self, stash: Any, stride: int = 1, first_layer: int = 0) -> None:
        self._stash = stash
        self._stride = stride
        self._first_layer = first_layer
        # The keys of these three are the layers' numbers.
        self._tickets: dict[int, Any] = {}
        self._dropped: set[int] = set()
        self._module_calls: dict[int, tuple[Layer, Replay]] = {}

    def recomputed(self, number: int, run: Layer, call_module: Layer, hidden: Tensor) -> Tensor:
        """Returns `run(hidden)` under gradient checkpointing, and keeps or drops `hidden`.

        `call_module` does the same work through the layer's module, for which an engine gathers the weights. It serves
        to rebuild the next layer's input.
        """
        if self._stride > 1:
            self._module_calls[number] = call_module, same_dropout(hidden)
        is_on_stride = (number - self._first_layer) % self._stride == 0
        is_dropped = not is_on_stride and hidden.requires_grad

        def pack(tensor: Tensor) -> Tensor | int:
            if not tensor.numel():  # Checkpointing saves an empty tensor of its own.
                return tensor
            if is_dropped:
                self._dropped.add(number)
                self._tickets[number] = self._stash.reserve()
            else:
                self._tickets[number] = self._stash.put(tensor)
            return number

        with saved_tensors_hooks(pack, self._unpack):
            return recomputed(run, hidden)

    def _unpack(self, packed: Tensor | int) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        if packed in self._dropped:
            return self._rebuild(packed)
        return self._stash.get(self._tickets.pop(packed))

    @torch.no_grad()
    def _rebuild(self, wanted: int) -> Tensor:
        """Returns the input of layer `wanted`. The inputs on the way go to the stash, so each is made only once."""
        first = next(number for number in reversed(range(wanted)) if number not in self._dropped)
        hidden = self._stash.get(self._tickets[first], keep=True)
        for number in range(first, wanted):
            if number > first:
                self._tickets[number] = self._stash.put(hidden, self._tickets[number])
                self._dropped.remove(number)
            call_module, replay_dropout = self._module_calls.pop(number)
            with replay_dropout():
                hidden = call_module(hidden)
        return hidden
