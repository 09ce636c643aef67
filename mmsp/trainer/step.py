"""The step, for every stage. Evaluation is the same step without gradients."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mmsp.checkpoints.reference_sums import ReferenceSums
from mmsp.data.batch import Batch
from mmsp.data.loader import Prefetcher
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.errors import UserError
from mmsp.objectives.balance import Balance, busiest_load
from mmsp.objectives.base import Objective, Scores
from mmsp.trainer.passes import run_passes
from mmsp_processors.samples.stream import Record


@dataclass
class Tally:
    """Each row's loss and metrics, kept on the device until they are read."""

    records: list[Record] = field(default_factory=list)
    rows: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    picks: Tensor | None = None  # The tokens that each expert of each layer got.
    balance_weight: float = 0

    def add(self, values: dict[str, Tensor]) -> None:
        for name, tensor in values.items():
            self.rows[name].append(tensor.detach())

    def share(self, world: World) -> None:
        """Only a pipeline's last stage has the values."""
        if world.stages > 1:
            rows = {name: [torch.cat(parts).cpu()] for name, parts in self.rows.items()}
            own = rows, None if self.picks is None else self.picks.cpu(), self.balance_weight
            shared: Any = world.all_gather(own if world.rank == world.size - 1 else None)[-1]
            self.rows, self.picks, self.balance_weight = shared

    def means(self, dataset: str | None = None) -> dict[str, float]:
        """Over all rows, or over those of one dataset."""
        chosen = torch.tensor([dataset in (None, record.dataset) for record in self.records])
        rows = {name: torch.cat(parts).cpu().double()[chosen] for name, parts in self.rows.items()}
        weight = rows.pop("weight").sum().item()  # What the summed losses are divided by.
        means = {name: values.nanmean().item() for name, values in rows.items() if not values.isnan().all()}
        if not dataset and self.picks is not None and not math.isnan(load := busiest_load(self.picks.cpu())):
            means["expert_load"] = load
        balancing = self.balance_weight * means.get("moe_aux_loss", 0)
        return means | {"loss": rows["loss"].sum().item() / weight + balancing}


@torch.no_grad()
def score(batch: Batch, prefetcher: Prefetcher, engine: Engine, world: World) -> Tensor:
    """[rows, answers in a row]: the sums of the whole batch."""
    local = torch.zeros(batch.counts.size, device=world.device)
    run_passes(engine, world, batch, prefetcher, lambda _, sums: local.add_(sums[: len(local)]))
    return world.sum_over_ranks(local).view(batch.counts.shape)


@dataclass(frozen=True)
class Step:
    engine: Engine
    objective: Objective
    reference: ReferenceSums
    world: World
    schedule: Callable[[int], float]  # The learning rate after a number of steps.
    seed: int
    scales_loss: bool  # In fp16 an overflowing gradient is part of finding the scale.
    balance: Balance | None = None

    def train(self, number: int, batch: Batch, prefetcher: Prefetcher) -> dict[str, float]:
        """Runs the forward and backward passes of step `number`, counted from 1, and returns its metrics."""
        # Dropout repeats after resuming, and is the same within a tensor group.
        torch.manual_seed(hash((self.seed, number, self.world.rank - self.world.peers.place)))
        tally = Tally()
        with prefetcher.showing("Computing a step", batch):
            self._run(batch, prefetcher, tally)
        tally.share(self.world)
        metrics = tally.means()
        if not math.isfinite(metrics["loss"]):
            finite = torch.cat(tally.rows["loss"]).isfinite().tolist()
            raise _not_finite("loss", [record for record, good in zip(tally.records, finite, strict=True) if not good])
        return metrics

    def update(self, number: int) -> float:
        """Updates the weights, unless the gradient is not finite, and returns the gradient's norm."""
        return self.engine.step(self.schedule(number - 1))

    def require_finite(self, grad_norm: float, batch: Batch) -> None:
        if not math.isfinite(grad_norm) and not self.scales_loss:
            raise _not_finite("gradient", batch.records)

    @torch.no_grad()
    def evaluate(self, batch: Batch, prefetcher: Prefetcher, tally: Tally, with_accuracy: bool) -> None:
        """Adds the batch's rows to `tally`."""
        self._run(batch, prefetcher, tally, with_accuracy)

    def _run(self, batch: Batch, prefetcher: Prefetcher, tally: Tally, with_accuracy: bool = False) -> None:
        """Each rank of the last stage computes the loss from the summed scores, and the gradient of its own term."""
        device = self.world.device
        counts, reference = torch.from_numpy(batch.counts).to(device), self.reference.of(batch.records).to(device)
        desirable = torch.tensor([record.desirable for record in batch.records], device=device)
        kl = self._kl(batch.mismatched, prefetcher) if batch.mismatched else torch.zeros((), device=device)
        weight = int(batch.counts.sum()) if self.objective.per_token else len(batch.records)
        weights = counts.sum(1) if self.objective.per_token else torch.ones_like(counts[:, 0])

        def loss_of(rows: list[int], own_sums: Tensor) -> Tensor:
            at = torch.tensor(rows).to(device, non_blocking=True)
            totals = self.world.of_stage.sum_over_ranks(own_sums)
            sums = totals[: counts.numel()].view(counts.shape)
            losses, metrics = self.objective.losses(Scores(sums[at], counts[at], reference[at], desirable[at], kl))
            loss = losses.sum() / weight
            if with_accuracy:
                totals, hits = totals.split([len(totals) - counts.numel(), counts.numel()])
                metrics = metrics | {"accuracy": hits[at] / counts[at, 0]}
            if self.balance:
                by_row, picks = self.balance.split(totals[counts.numel() :], counts.shape)
                tally.picks = picks if tally.picks is None else tally.picks + picks
                tally.balance_weight = self.balance.weight
                if self.balance.weight:
                    metrics = metrics | {"moe_aux_loss": self.balance.losses(by_row[at])}
                    loss = loss + self.balance.weight * metrics["moe_aux_loss"].sum() / len(batch.records)
            tally.add(metrics | {"loss": losses, "weight": weights[at]})
            return loss

        run_passes(self.engine, self.world, batch, prefetcher, loss_of, with_accuracy)
        tally.records += [batch.records[row] for groups in batch.plan for row in batch.rows_in(groups)]

    def _kl(self, mismatched: Batch, prefetcher: Prefetcher) -> Tensor:
        sums = score(mismatched, prefetcher, self.engine, self.world)
        return (sums - self.reference.of(mismatched.records).to(sums.device)).mean().clamp(min=0)


def _not_finite(what: str, records: Sequence[Record]) -> UserError:
    names = ",".join(f"{record.dataset}:{record.row}" for record in records)
    return UserError(f"The {what} is not finite on these rows. Lower learning_rate, or set skip_rows={names}.")
