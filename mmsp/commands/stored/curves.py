"""Draws the curves of several runs into one picture, with a panel for the loss and for each score."""

import math
from collections.abc import Sequence
from pathlib import Path

from mmsp.commands.stored.comparing import LETTERS, main_scores
from mmsp.commands.stored.contenders import Contender
from mmsp.errors import writing
from mmsp.scoring.folder import read_results

_PANELS_IN_A_ROW = 3
_MOST_MARKERS = 40
Curve = dict[int, float]  # The values by step.


def _curve(contender: Contender, name: str) -> Curve:
    """The evaluations' own files also have the scores that `mmsp score` has added since the run."""
    curve = {line["current_steps"]: line[name] for line in contender.log if name in line}
    for step, stored in contender.evaluations.items():
        scores = read_results(stored.folder).get("scores", {})
        if name.startswith("eval_") and (found := scores.get(name.removeprefix("eval_"))):
            curve[step] = found["value"]
    return dict(sorted(curve.items()))


def draw_curves(contenders: Sequence[Contender], path: Path) -> bool:
    """Returns whether there was anything to draw."""
    names = ["loss", "eval_loss", "eval_accuracy", *(f"eval_{score}" for score in main_scores(contenders))]
    panels = {name: [_curve(each, name) for each in contenders] for name in names}
    panels = {name: curves for name, curves in panels.items() if any(curves)}
    if not panels:
        return False

    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = min(len(panels), _PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    with rc_context({"text.parse_math": False}):  # A folder's name may hold dollar signs.
        figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
        for number, (name, curves) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(rows, columns, number)
            for place, (each, curve) in enumerate(zip(contenders, curves, strict=True)):
                if curve:
                    style = f"C{place % 10}.-" if len(curve) <= _MOST_MARKERS else f"C{place % 10}-"
                    label = f"{LETTERS[place]}: {each.path}"
                    axes.plot(list(curve), list(curve.values()), style, label=label)
            axes.set(xlabel="step", title=name)
            axes.grid(alpha=0.3)
            if number == 1:
                axes.legend()
        with writing(path):
            figure.savefig(path, dpi=120)
    return True
