"""The step, for every method. An evaluation is the same step without gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mmsp.data.batch import Batch
from mmsp.errors import UserError
from mmsp.experts.balance import Balance
from mmsp.methods.base import Collected, Method, Scored
from mmsp.scoring.functions import TrainerState
from mmsp.sharded_model.feed import Feed
from mmsp.sharded_model.outputs import TokenScores
from mmsp.sharded_model.passes import ForwardPass, ShardedModel
from mmsp.sharded_model.sums import score_batch, sum_by_answer, sum_over_ranks
from mmsp.trainer.tally import Tally
from mmsp_processors.samples.stream import Record


class Trained(NamedTuple):
    batch: Batch  # The one that the passes ran on. If its plan is empty, there is no gradient.
    metrics: dict[str, float]


@dataclass(frozen=True)
class Step:
    model: ShardedModel
    method: Method
    schedule: Callable[[int], float]  # It gives the learning rate after a number of steps.
    seed: int
    scales_loss: bool  # In fp16, an overflowing gradient is part of finding the loss scale.
    balance: Balance | None = None

    def train(self, state: TrainerState, batch: Batch, feed: Feed) -> Trained:
        """Runs the forward and backward passes of the step that follows `state`."""
        world = self.model.world
        # Dropout repeats after resuming, and is the same within a tensor group.
        torch.manual_seed(hash((self.seed, state.global_step + 1, world.rank - world.tensor_group.place)))
        tally = self.new_tally()
        with (
            self.model.root.kept_attention.for_one_step(),
            self.method.collect(batch, feed, state, trains=True) as collected,
            collected.feed.showing("Computing a step", collected.batch),
        ):
            self._run(collected, tally)
        tally.share(world)
        metrics = tally.means()
        if not math.isfinite(metrics["loss"]):
            raise _not_finite("loss", tally.not_finite())
        return Trained(collected.batch, metrics | dict(collected.metrics))

    def _run(self, collected: Collected, tally: Tally, with_accuracy: bool = False) -> None:
        batch = collected.batch
        constants = self._constants(collected)
        for micro_batch in self.model.forward_passes(batch, collected.feed, with_accuracy, collected.read_out):
            loss = self._loss(micro_batch, batch, constants, tally, with_accuracy)
            if torch.is_grad_enabled():
                micro_batch.backward(loss)
            del micro_batch, loss  # Their graph would hold memory through the next forward pass.
        planned = batch.planned_rows
        others = sorted(set(range(len(batch.records))) - set(planned))
        if others:
            self._tally_without_pass(others, constants, tally)
        tally.records += [batch.records[row] for row in (*planned, *others)]

    def _tally_without_pass(self, numbers: list[int], constants: dict[str, Tensor], tally: Tally) -> None:
        rows = {name: values[numbers] for name, values in constants.items()}
        losses, metrics = self.method.losses_without_pass(rows)
        if self.balance and self.balance.weight:
            metrics["moe_aux_loss"] = torch.zeros_like(losses)
        tally.add_rows(metrics | {"loss": losses, "weight": rows["weight"]})

    def _constants(self, collected: Collected) -> dict[str, Tensor]:
        """Returns what is known of each row before its forward pass, on the device."""
        batch = collected.batch
        side = None
        if batch.side:
            side = Scored(batch.side.records, score_batch(self.model, batch.side, collected.feed))
        tokens = torch.from_numpy(batch.counts)
        weights = tokens.sum(1) if self.method.averages_tokens else torch.ones_like(tokens[:, 0])
        constants = {"tokens": tokens, "weight": weights} | self.method.constants(batch.records, side)
        constants |= collected.constants
        return {name: values.to(self.model.world.device) for name, values in constants.items()}

    def _sums(
        self, scores: TokenScores, batch: Batch, constants: dict[str, Tensor], with_accuracy: bool
    ) -> dict[str, Tensor]:
        """Adds up the method's terms and the routers' counts for each answer, over all ranks."""
        terms = self.method.terms(scores, constants)
        if with_accuracy:
            terms["hits"] = scores.hits
        local = {name: sum_by_answer(values, scores.answers, batch) for name, values in terms.items()}
        if self.balance:
            local["router_sums"] = scores.router_sums.unflatten(0, batch.counts.shape)
            local["expert_picks"] = scores.expert_picks
        return sum_over_ranks(local, self.model.world.of_stage)

    def _loss(
        self, micro_batch: ForwardPass, batch: Batch, constants: dict[str, Tensor], tally: Tally, with_accuracy: bool
    ) -> Tensor:
        """Returns a micro-batch's share of the step's loss. It is the same on all ranks, but its gradient is not."""
        sums = self._sums(micro_batch.scores, batch, constants, with_accuracy)
        if self.balance:
            tally.add_expert_picks(sums.pop("expert_picks"))
        row_numbers = torch.tensor(micro_batch.rows).to(self.model.world.device, non_blocking=True)
        rows = {name: values[row_numbers] for name, values in (constants | sums).items()}

        losses, metrics = self.method.losses(rows)
        total_weight = int(batch.counts.sum()) if self.method.averages_tokens else len(batch.records)
        loss = losses.sum() / total_weight
        if self.balance and self.balance.weight:
            metrics["moe_aux_loss"] = self.balance.losses(rows["router_sums"])
            loss = loss + self.balance.weight * metrics["moe_aux_loss"].sum() / len(batch.records)
        if with_accuracy:
            metrics["accuracy"] = rows["hits"][:, 0] / rows["tokens"][:, 0]
        tally.add_rows(metrics | {"loss": losses, "weight": rows["weight"]})
        return loss

    def update(self, number: int) -> float:
        """Updates the weights, unless the gradient is not finite, and returns the gradient's norm."""
        return self.model.engine.step(self.schedule(number - 1))

    def require_finite(self, grad_norm: float, batch: Batch) -> None:
        if not math.isfinite(grad_norm) and not self.scales_loss:
            raise _not_finite("gradient", batch.records)

    @torch.no_grad()
    def evaluate(self, state: TrainerState, batch: Batch, feed: Feed, tally: Tally, with_accuracy: bool) -> None:
        """Adds the batch's rows to `tally`."""
        with (
            self.model.root.kept_attention.for_one_step(),
            self.method.collect(batch, feed, state, trains=False) as collected,
        ):
            self._run(collected, tally, with_accuracy)

    def new_tally(self) -> Tally:
        return Tally(self.balance.weight if self.balance else 0)


def _not_finite(what: str, records: Sequence[Record]) -> UserError:
    names = ",".join(f"{record.dataset}:{record.row}" for record in records)
    return UserError(f"The {what} is not finite on these rows. Lower learning_rate, or set skip_rows={names}.")
