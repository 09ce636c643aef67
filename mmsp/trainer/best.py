"""Finds a run's best evaluation. It is read off the log, which a resumed run has too."""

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
    first_step: int  # This many steps were done before this start.
    earlier: Mapping[int, Path]  # These checkpoints of those steps are still there.
    metric: str  # The name of the score to choose by, as the log has it.

    @property
    def _greater_is_better(self) -> bool:
        if self.keys.greater_is_better is None:
            return not self.metric.endswith("loss")
        return self.keys.greater_is_better

    def best(self, log: Sequence[dict[str, Any]]) -> Best | None:
        """Returns the earliest of equally good ones. The evaluation before the first step does not compete."""
        if not self.keys.chooses:
            return None
        values = {line["current_steps"]: line[self.metric] for line in log if self.metric in line}
        candidates = [step for step, value in values.items() if step > 0 and not math.isnan(value)]
        if self.keys.load_best_model_at_end:
            candidates = [step for step in candidates if step > self.first_step or step in self.earlier]
        if not candidates:
            return None
        choose = max if self._greater_is_better else min
        step = choose(candidates, key=lambda candidate: values[candidate])
        folder = self.earlier.get(step, self.output_dir / f"checkpoint-{step}")
        later_steps = [later for later in values if later > step]
        return Best(step, values[step], folder, evaluations_since=len(later_steps))

    def stops(self, best: Best | None) -> bool:
        patience = self.keys.early_stopping_steps
        if not (best and patience):
            return False
        return best.evaluations_since >= patience
