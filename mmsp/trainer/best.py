"""Which evaluation of a run is the best. It is read off the log, which a resumed run has too."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.config.keys import BestKeys


class Best(NamedTuple):
    step: int
    value: float
    folder: Path
    evaluations_since: int


@dataclass(frozen=True)
class Chooser:
    keys: BestKeys
    output_dir: Path
    first_step: int  # The steps that were done before this start,
    earlier: Mapping[int, Path]  # and those of their checkpoints that are still there.

    @property
    def metric(self) -> str:
        return "eval_" + (self.keys.metric_for_best_model or "loss").removeprefix("eval_")

    def best(self, log: Sequence[dict[str, Any]]) -> Best | None:
        """The earliest of equals. The evaluation before the first step does not compete."""
        if not self.keys.chooses:
            return None
        greater = self.keys.greater_is_better
        choose = max if (not self.metric.endswith("loss") if greater is None else greater) else min
        values = {line["current_steps"]: line[self.metric] for line in log if self.metric in line}
        steps = [step for step, value in values.items() if step and not math.isnan(value)]
        if self.keys.load_best_model_at_end:
            steps = [step for step in steps if step > self.first_step or step in self.earlier]
        if not steps:
            return None
        step = choose(steps, key=values.__getitem__)
        folder = self.earlier.get(step, self.output_dir / f"checkpoint-{step}")
        return Best(step, values[step], folder, sum(later > step for later in values))

    def stops(self, best: Best | None) -> bool:
        return bool(
            best and self.keys.early_stopping_steps and best.evaluations_since >= self.keys.early_stopping_steps
        )
