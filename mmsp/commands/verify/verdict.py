"""Measures a step's errors against the fp32 reference, holds them to their limits, and prints them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from torch import Tensor

from mmsp_models.parts import part_of

EXACT = 1e-4  # The largest relative error in fp32.
_TIMES_STOCK = 2  # In half precision, an error may be this many times that of unmodified transformers.


class StepOutcome(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]
    # The sum of the sizes of the loss's terms, where those cancel. The loss's error is then relative to this.
    loss_size: float | None = None


class Ties(NamedTuple):
    """The ties among the reference's choices of experts and blocks."""

    exact: int = 0
    near: int = 0  # These are so near that rounding decides.
    # After a mismatch, this holds how much the reference changes if each near tie goes the other way.
    effect: dict[str, float] | None = None

    def lines(self, errors: dict[str, float]) -> Iterator[str]:
        if self.exact:
            yield (
                f"Blocks had equal scores in {self.exact:,} selections. Both sides took the earlier block, which "
                "transformers by itself may not."
            )
        if self.effect and all(error <= EXACT + 2 * self.effect[name] for name, error in errors.items()):
            yield (
                f"Ties could explain this: rounding decides {self.near:,} choices of experts or blocks, and the other "
                "outcome changes transformers' own result as much. Check again with another seed or other rows."
            )
        elif self.effect:
            yield "Ties between experts or blocks do not explain this."


def relative_errors(step: StepOutcome, reference: StepOutcome) -> dict[str, float]:
    """Returns the relative error of the loss, and of the gradients of each part of the model."""
    squared_errors: dict[str, float] = defaultdict(float)
    squared_norms: dict[str, float] = defaultdict(float)
    for name, gradient in reference.gradients.items():
        group = "gradient: " + part_of(name)
        squared_errors[group] += (step.gradients[name] - gradient).square().sum().item()
        squared_norms[group] += gradient.square().sum().item()
    errors = {"loss": abs(step.loss - reference.loss) / (reference.loss_size or abs(reference.loss) or 1)}
    total_squared_norm = sum(squared_norms.values()) or 1
    for group, squared_norm in squared_norms.items():
        # A group whose gradient is zero is measured against the whole model's.
        errors[group] = math.sqrt(squared_errors[group] / (squared_norm or total_squared_norm))
    return errors


@dataclass(frozen=True)
class Comparison:
    """The relative errors of a step in one precision."""

    precision: str
    errors: dict[str, float]
    stock: dict[str, float] | None = None  # The errors of unmodified transformers in the same half precision.
    ties: Ties = Ties()  # noqa: RUF009

    def is_within_limit(self, name: str) -> bool:
        if self.stock is None:
            return self.errors[name] <= EXACT
        # The loss, or a small group, can come out nearly right by chance. So none is held to less than the typical one.
        typical = median(error for key, error in self.stock.items() if key != "loss")
        return self.errors[name] <= _TIMES_STOCK * max(self.stock[name], typical)

    @property
    def passed(self) -> bool:
        return all(map(self.is_within_limit, self.errors))

    def __str__(self) -> str:
        columns = {"mmsp": self.errors}
        if self.stock:
            columns["transformers"] = self.stock
        lines = [f"In {self.precision}".ljust(32) + "".join(f"{title:>14}" for title in columns)]
        for name in self.errors:
            figures = "".join(f"{errors[name]:14.1e}" for errors in columns.values())
            lines.append(f"  {name:30}{figures}  {'ok' if self.is_within_limit(name) else 'MISMATCH'}")
        if self.stock is None:
            outcome = "matches" if self.passed else "DOES NOT match"
            lines.append(f"The step {outcome} unmodified transformers within {EXACT:.0e}.")
            lines += self.ties.lines(self.errors)
        else:
            outcome = "about the same as" if self.passed else "MUCH LARGER than"
            lines.append(f"mmsp's error in {self.precision} is {outcome} that of unmodified transformers.")
        return "\n".join(lines)


@dataclass(frozen=True)
class Verdict:
    """The outcome of `mmsp verify`."""

    setting: str  # The text that says what was checked.
    comparisons: list[Comparison]

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    def __str__(self) -> str:
        return "\n\n".join([self.setting, *map(str, self.comparisons)])
