"""The training step."""

from dataclasses import dataclass

import torch

from mmsp.engines.base import Engine
from mmsp.objectives.base import Objective, Scores
from mmsp.parallel.world import World
from mmsp.trainer.batch import Batch
from mmsp.trainer.feed import Feed


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float


def train_step(batch: Batch, feed: Feed, engine: Engine, objective: Objective, world: World, lr: float) -> Outcome:
    """Every rank computes the same loss from the summed scores, and its gradient through its own tokens."""
    counts = torch.from_numpy(batch.counts).to(world.device)
    weight = objective.weight(counts)
    total = torch.zeros((), device=world.device)
    for number, (rows, shard) in enumerate(feed.shards(batch), start=1):
        sums = world.total(engine.forward(shard)).view(counts.shape)
        loss = objective.losses(Scores(sums[rows], counts[rows])).sum() / weight
        engine.backward(loss, last=number == len(batch.plan))
        total += loss.detach()
    grad_norm = engine.step(lr)
    return Outcome(total.item(), grad_norm)
