"""The order of a batch's forward and backward passes, and what the stages of a pipeline hand each other between them.

A stage runs one forward pass ahead for each stage after it, and then one forward and one backward pass in turn. Both
ends of a message know its size from the plan, so micro-batches may differ in length.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmsp.data.batch import Batch
from mmsp.data.loader import Prefetcher
from mmsp.distributed.world import Message, World
from mmsp.engines.base import Engine


class _Neighbours:
    """What a pass gives is sent together with what the next pass receives, so two stages never both wait to send."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._leaving: list[Message] = []

    def send(self, direction: int, tensors: Sequence[Tensor]) -> None:
        peer = self._world.in_stage(self._world.stage + direction)
        self._leaving += [(peer, tensor.detach().contiguous()) for tensor in tensors]

    def receive(self, direction: int = 0, into: Sequence[Tensor] = ()) -> list[Tensor]:
        peer, leaving, self._leaving = self._world.in_stage(self._world.stage + direction), self._leaving, []
        return self._world.exchange(leaving, [(peer, tensor) for tensor in into], "pipeline").wait()


class _Continued(torch.autograd.Function):
    """Stands for the loss before the last stage. By its backward pass, `gradients` holds those of the outputs."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, *ctx.gradients


class _Pass:
    """One micro-batch on one stage."""

    loss: Tensor

    def __init__(self, neighbours: _Neighbours) -> None:
        self._neighbours = neighbours
        self._inputs: list[Tensor] = []
        self._outputs: list[tuple[torch.Size, torch.dtype]] = []
        self._gradients: list[Tensor] = []

    def receive(self, into: Sequence[Tensor]) -> list[Tensor]:
        self._inputs = self._neighbours.receive(-1, into)
        return self._inputs

    def hand_on(self, outputs: Sequence[Tensor]) -> None:
        self._neighbours.send(+1, outputs)
        self._outputs = [(output.shape, output.dtype) for output in outputs]
        self.loss = _Continued.apply(self._gradients, *outputs)

    def backward(self, engine: Engine, is_last: bool) -> None:
        if not self.loss.requires_grad:  # Nothing trains up to this stage.
            return
        empty = [self.loss.new_empty(shape, dtype=dtype) for shape, dtype in self._outputs]
        self._gradients += self._neighbours.receive(+1, empty)
        engine.backward(self.loss, is_last)
        inputs = (own for own in self._inputs if own.requires_grad)
        self._neighbours.send(-1, [torch.zeros_like(own) if own.grad is None else own.grad for own in inputs])


def run_passes(
    engine: Engine,
    world: World,
    batch: Batch,
    prefetcher: Prefetcher,
    loss_of: Callable[[list[int], Tensor], Tensor],
    counts_hits: bool = False,
) -> None:
    """The last stage calls `loss_of` with each micro-batch's rows and this rank's sums."""
    neighbours, later_stages = _Neighbours(world), world.stages - 1 - world.stage
    shards, waiting, trains = prefetcher.shards(batch), deque[_Pass](), torch.is_grad_enabled()
    for number in range(1, len(batch.plan) + 1):
        if not world.stage:
            neighbours.receive()
        (rows, shard), own = next(shards), _Pass(neighbours)
        shard.counts_hits, shard.receive = counts_hits, own.receive
        if later_stages:
            own.hand_on(engine.forward(shard, shard.keeping.weights and trains))
        else:
            own.loss = loss_of(rows, engine.forward(shard, shard.keeping.weights and trains))
        waiting += [own] * trains
        is_last = number == len(batch.plan)
        while len(waiting) > (0 if is_last else later_stages):
            waiting.popleft().backward(engine, is_last and not waiting)
    neighbours.receive()
    next(shards, None)  # Where the stages agree on what went wrong in decoding.
