"""The order of a batch's forward and backward passes, and what the stages of a pipeline hand each other between them.

A stage runs one forward pass ahead for each stage after it, and then one forward and one backward pass in turn. Both
ends of a message know its size from the plan, so micro-batches may differ in length.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmsp.data.batch import Batch
from mmsp.distributed.world import PeerTensor, World
from mmsp.engines.base import Engine
from mmsp.sharded_model.feed import Feed, Work
from mmsp.sharded_model.inputs import ReadOut, Scoring
from mmsp.sharded_model.outputs import StageOutput, TokenScores
from mmsp.sharded_model.scorer import Scorer

_EARLIER = -1
_LATER = +1


class _Neighbours:
    """What a pass gives is sent together with what the next pass receives, so two stages never both wait to send."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._leaving: list[PeerTensor] = []

    def send(self, direction: int, tensors: Sequence[Tensor]) -> None:
        peer = self._world.in_stage(self._world.stage + direction)
        self._leaving += [(peer, tensor.detach().contiguous()) for tensor in tensors]

    def receive(self, direction: int, buffers: Sequence[Tensor]) -> list[Tensor]:
        peer = self._world.in_stage(self._world.stage + direction)
        leaving = self._leaving
        self._leaving = []
        return self._world.exchange(leaving, [(peer, buffer) for buffer in buffers], "pipeline").wait()

    def flush(self) -> None:
        """Sends what is waiting, where there is nothing to receive."""
        self.receive(0, ())

    def send_gradients(self, received: StageOutput | None) -> None:
        """Sends the stage before the gradients of what it handed on, unless nothing trains up to there."""
        needed = [tensor for tensor in received or () if tensor.requires_grad]
        self.send(_EARLIER, [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in needed])


class _HandedOn(torch.autograd.Function):
    """Stands for the loss before the last stage. By its backward pass, `gradients` holds those of the outputs."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, *ctx.gradients


class _Waiting(NamedTuple):
    """A micro-batch that an earlier stage has handed on, and whose gradients have not come back yet."""

    loss: Tensor
    gradients: list[Tensor]  # `loss` reads them from this list.
    layouts: list[tuple[torch.Size, torch.dtype]]  # The outputs themselves are not kept.
    received: StageOutput | None


@dataclass(frozen=True)
class ForwardPass:
    """One micro-batch on the last stage, after its forward pass."""

    rows: list[int]  # The rows of the batch that any rank works on in it.
    scores: TokenScores
    _engine: Engine
    _neighbours: _Neighbours
    _received: StageOutput | None
    _is_last: bool

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, self._is_last)
        self._neighbours.send_gradients(self._received)


@dataclass(frozen=True)
class ShardedModel:
    """A model that an engine holds across the ranks."""

    engine: Engine
    root: Scorer
    world: World

    def forward_passes(
        self, batch: Batch, feed: Feed, counts_hits: bool = False, read_out: ReadOut | None = None
    ) -> Iterator[ForwardPass]:
        """Yields each micro-batch. If gradients are on, the caller runs its `backward` before it takes the next.

        Only a pipeline's last stage has scores. The earlier ones run all their passes here, and yield nothing.
        """
        neighbours = _Neighbours(self.world)
        later_stages = self.world.stages - 1 - self.world.stage
        waiting: deque[_Waiting] = deque()
        for number, work in enumerate(feed.micro_batches(batch), start=1):
            is_last = number == len(batch.plan)
            if not later_stages:
                scores, received = self._forward(work, neighbours, counts_hits, batch.temperature, read_out)
                yield ForwardPass(work.rows, scores, self.engine, neighbours, received, is_last)
                del scores, received  # Their graph would hold memory through the next forward pass.
            else:
                self._hand_on(work, neighbours, waiting)
                most_waiting = 0 if is_last else later_stages
                while len(waiting) > most_waiting:
                    self._backward(waiting.popleft(), neighbours, is_last=is_last and not waiting)
            if is_last or self.world.stage == 0:  # No receive follows that would carry what is waiting.
                neighbours.flush()

    def _hand_on(self, work: Work, neighbours: _Neighbours, waiting: deque[_Waiting]) -> None:
        output, received = self._forward(work, neighbours, counts_hits=False)
        neighbours.send(_LATER, output)
        if torch.is_grad_enabled():
            gradients: list[Tensor] = []
            layouts = [(tensor.shape, tensor.dtype) for tensor in output]
            waiting.append(_Waiting(_HandedOn.apply(gradients, *output), gradients, layouts, received))

    def _forward(
        self,
        work: Work,
        neighbours: _Neighbours,
        counts_hits: bool,
        temperature: float = 1.0,
        read_out: ReadOut | None = None,
    ) -> tuple[Any, StageOutput | None]:
        """Returns this stage's output, and what it has received from the stage before."""
        received = None
        if self.world.stage > 0:
            received = StageOutput(*neighbours.receive(_EARLIER, self.root.buffers_to_receive(work.shard)))
        holds_weights = work.recomputation.weights and torch.is_grad_enabled()
        scoring = Scoring(work.shard, work.recomputation, received, counts_hits, temperature, read_out)
        output = self.engine.forward(scoring, holds_weights)
        return output, received

    def _backward(self, micro_batch: _Waiting, neighbours: _Neighbours, is_last: bool) -> None:
        loss = micro_batch.loss
        if not loss.requires_grad:  # Nothing trains up to this stage.
            return
        buffers = [loss.new_empty(shape, dtype=dtype) for shape, dtype in micro_batch.layouts]
        micro_batch.gradients.extend(neighbours.receive(_LATER, buffers))
        self.engine.backward(loss, is_last)
        neighbours.send_gradients(micro_batch.received)
