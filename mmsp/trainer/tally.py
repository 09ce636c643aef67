"""Collects each row's loss and metrics over a step or an evaluation, and gives their means."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mmsp.distributed.world import World
from mmsp.experts.balance import busiest_load
from mmsp_processors.samples.stream import Record


@dataclass
class Tally:
    """Collects each row's loss and metrics, which stay on the device until they are read."""

    balance_weight: float = 0  # The weight of `moe_aux_loss` in the loss.
    records: list[Record] = field(default_factory=list)
    rows: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    expert_picks: Tensor | None = None  # [layers, experts]

    def add_rows(self, values: dict[str, Tensor]) -> None:
        """`values` holds each row's `loss` and metrics, and its `weight`, which the summed losses are divided by."""
        for name, tensor in values.items():
            self.rows[name].append(tensor.detach())

    def add_expert_picks(self, picks: Tensor) -> None:
        picks = picks.detach()
        self.expert_picks = picks if self.expert_picks is None else self.expert_picks + picks

    def share(self, world: World) -> None:
        """Copies the values from the last pipeline stage to all ranks."""
        if world.stages == 1:
            return
        on_host = None
        if world.rank == world.size - 1:
            rows = {name: [torch.cat(parts).cpu()] for name, parts in self.rows.items()}
            on_host = rows, None if self.expert_picks is None else self.expert_picks.cpu()
        shared = world.all_gather(on_host)[-1]
        assert shared is not None
        self.rows, self.expert_picks = shared

    def means(self, dataset: str | None = None) -> dict[str, float]:
        """Returns the means over all rows, or over those of one dataset."""
        chosen = torch.tensor([dataset in (None, record.dataset) for record in self.records])
        rows = {name: torch.cat(parts).cpu().double()[chosen] for name, parts in self.rows.items()}
        total_weight = rows.pop("weight").sum().item()
        means = {name: values.nanmean().item() for name, values in rows.items() if not values.isnan().all()}
        if dataset is None and self.expert_picks is not None:
            load = busiest_load(self.expert_picks.cpu())
            if not math.isnan(load):
                means["expert_load"] = load
        balancing_loss = self.balance_weight * means.get("moe_aux_loss", 0)
        means["loss"] = rows["loss"].sum().item() / total_weight + balancing_loss
        return means

    def not_finite(self) -> list[Record]:
        """Returns the rows whose loss is not finite."""
        is_finite = torch.cat(self.rows["loss"]).isfinite().tolist()
        return [record for record, finite in zip(self.records, is_finite, strict=True) if not finite]
