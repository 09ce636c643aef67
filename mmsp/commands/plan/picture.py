"""Draws the first step's plan, with ranks down, predicted time across, and a box for each group."""

from typing import Any

from matplotlib.figure import Figure

from mmsp.commands.plan.estimate import Forecast
from mmsp.console import counted

# A box gets a label if it has more than these shares of the picture's height and width.
_LABELLED_HEIGHT = 0.04
_LABELLED_WIDTH = 0.15


def draw_plan(forecast: Forecast) -> Figure:
    trial = forecast.configured
    plan = trial.first_plan
    prices = trial.planner.prices(trial.job.steps[0])
    ranks = trial.planner.cluster.ranks
    sp_sizes = sorted({len(group.ranks) for groups in plan for group in groups if group.samples})
    # The prices assume that everything is recomputed, in a single stage. So they are scaled to the predicted time.
    step_seconds = trial.seconds_of(0, plan).update
    scale = step_seconds / (prices.model.step + sum(map(prices.of_micro_batch, plan)))

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes: Any = figure.subplots()
    legend_boxes = {}
    start = 0.0
    for groups in plan:
        for group in groups:
            if not group.samples:
                continue
            sp_size = len(group.ranks)
            seconds = scale * (prices.model.micro_batch + prices.of_group(group).sum())
            (legend_boxes[sp_size],) = axes.barh(
                y=group.ranks.start,
                width=seconds,
                height=sp_size,
                left=start,
                align="edge",
                color=f"C{sp_sizes.index(sp_size) % 10}",
                edgecolor="white",
                linewidth=0.5,
            )
            if sp_size / ranks > _LABELLED_HEIGHT and seconds / step_seconds > _LABELLED_WIDTH:
                tokens = sum(prices.tokens[sample] for sample in group.samples)
                label = f"{counted(len(group.samples), 'sample')}, {tokens:,} tokens"
                centre = start + seconds / 2, group.ranks.start + sp_size / 2
                axes.text(*centre, label, ha="center", va="center", color="white", size=8)
        start += scale * prices.of_micro_batch(groups)
        axes.axvline(start, color="grey", linewidth=0.8)

    ranks_per_model = trial.planner.sizes.tp_size * trial.planner.sizes.pp_size
    axes.yaxis.get_major_locator().set_params(integer=True)
    shown = "predicted seconds of the update" if trial.rollouts else "predicted seconds"
    axes.set(
        xlabel=f"{shown}; a line ends each micro-batch",
        ylabel="rank" if ranks_per_model == 1 else f"set of {ranks_per_model} ranks that divide the model",
        xlim=(0, step_seconds),
        ylim=(ranks, 0),
    )
    handles = [legend_boxes[size] for size in sp_sizes]
    figure.legend(handles, [f"groups of {size}" for size in sp_sizes], loc="outside right upper")
    return figure
