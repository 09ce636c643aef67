"""One step's plan: ranks down, predicted time across, a box for each group."""

from matplotlib.figure import Figure

from mmsp.commands.plan.estimate import Forecast
from mmsp.console import counted


def draw_plan(forecast: Forecast) -> Figure:
    planner, samples, plan = forecast.own.planner, forecast.own.job.steps[0], forecast.own.first_plan
    prices, size = planner.prices(samples), planner.cluster.ranks
    sp_sizes = sorted({len(group.ranks) for groups in plan for group in groups if group.samples})
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes, start, total, boxes = figure.subplots(), 0.0, forecast.own.first_seconds, {}
    # Prices are for recomputing all, in a single stage.
    scale = total / (prices.model.step + sum(map(prices.of_micro_batch, plan)))
    for groups in plan:
        for group in (group for group in groups if group.samples):
            sp_size, seconds = len(group.ranks), scale * (prices.model.micro_batch + prices.of_group(group).sum())
            colour = f"C{sp_sizes.index(sp_size) % 10}"
            style = {"align": "edge", "color": colour, "edgecolor": "white", "linewidth": 0.5}
            boxes[sp_size] = axes.barh(group.ranks.start, seconds, sp_size, start, **style)[0]  # type: ignore[arg-type]
            if sp_size / size > 0.04 and seconds / total > 0.15:
                label = (
                    f"{counted(len(group.samples), 'sample')}, {sum(prices.tokens[n] for n in group.samples):,} tokens"
                )
                centre = start + seconds / 2, group.ranks.start + sp_size / 2
                axes.text(*centre, label, ha="center", va="center", color="white", size=8)
        start += scale * prices.of_micro_batch(groups)
        axes.axvline(start, color="grey", linewidth=0.8)
    each = planner.sizes.tp_size * planner.sizes.pp_size
    label = "rank" if each == 1 else f"set of {each} ranks that divide the model"
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(xlabel="predicted seconds; a line ends each micro-batch", ylabel=label, xlim=(0, total), ylim=(size, 0))
    figure.legend([boxes[d] for d in sp_sizes], [f"groups of {d}" for d in sp_sizes], loc="outside right upper")
    return figure
