"""Adds up values of tokens for each answer, first on each rank and then over all ranks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mmsp.data.batch import Batch
from mmsp.distributed.world import World
from mmsp.sharded_model.feed import Feed
from mmsp.sharded_model.passes import ShardedModel


def sum_by_answer(values: Tensor, answers: Tensor, batch: Batch) -> Tensor:
    """Returns [rows, answers in a row]. It sums in fp64, since fp32 would lose the later tokens of a long answer."""
    sums = values.new_zeros(batch.counts.size, dtype=torch.float64)
    return sums.index_add(0, answers, values.double()).float().view(batch.counts.shape)


def sum_over_ranks(local: Mapping[str, Tensor], world: World) -> dict[str, Tensor]:
    """Adds up all the tensors in one all-reduce. Gradients flow to this rank's own terms alone."""
    flat = torch.cat([tensor.flatten() for tensor in local.values()])
    totals = world.sum_over_ranks(flat).split([tensor.numel() for tensor in local.values()])
    return {name: total.view(local[name].shape) for name, total in zip(local, totals, strict=True)}


@torch.no_grad()
def score_batch(model: ShardedModel, batch: Batch, feed: Feed) -> Tensor:
    """Returns each answer's log-probability or reward as [rows, answers in a row], on all ranks of all stages."""
    local = torch.zeros(batch.counts.shape, device=model.world.device)
    for micro_batch in model.forward_passes(batch, feed):
        local += sum_by_answer(micro_batch.scores.values, micro_batch.scores.answers, batch)
        del micro_batch  # In a pipeline it holds the hidden states that came from the stage before.
    return model.world.sum_over_ranks(local)


@torch.no_grad()
def score_tokens(model: ShardedModel, batch: Batch, feed: Feed) -> Tensor:
    """Returns each token's log-probability as [rows, answers in a row, tokens] on all ranks, padded with zeros."""
    local = torch.zeros(batch.counts.size, batch.counts.max(), device=model.world.device)
    for micro_batch in model.forward_passes(batch, feed):
        scores = micro_batch.scores
        local[scores.answers, scores.places] = scores.values
    return model.world.sum_over_ranks(local).unflatten(0, batch.counts.shape)
