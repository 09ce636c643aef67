"""Plans one job on each of several kinds and numbers of GPUs, for a single table."""

import json
from collections.abc import Callable
from itertools import product
from typing import Any

from mmsp.commands.plan.describing import duration
from mmsp.config import Config
from mmsp.config.keys.training import USP_DEGREES
from mmsp.errors import UserError
from mmsp.planning.hardware import read_profile
from mmsp.progress import counting

Facts = dict[str, Any]
_MOST_ROWS = 64
_HEADINGS = ("cost_profile", "GPUs", "Batch", "Step", "Whole run", "GPU hours", "Keys to change")
_ONLY_IN_TRAINING = ("Batch", "Step")


def compares_hardware(config: Config) -> bool:
    return len(config.cost_profile) > 1 or len(config.world_size) > 1


def forecast_each(config: Config, forecast: Callable[[Config], Facts]) -> Facts:
    """Returns the content of `plan.json`, which has a whole forecast for each profile and number of GPUs."""
    choices = list(product(config.cost_profile or ["h100"], config.world_size or [None]))
    if len(choices) > _MOST_ROWS:
        raise UserError(f"cost_profile and world_size make {len(choices)} combinations. List at most {_MOST_ROWS}.")
    for name in config.cost_profile:
        read_profile(name)
    forecasts = []
    for name, ranks in counting(choices, "Comparing the hardware", "clusters"):
        single = Config.model_validate(config.stated() | {"cost_profile": name, "world_size": ranks})
        try:
            if ranks:
                single.parallel_sizes.check_divides(ranks)
            forced = {}
        except UserError:  # The search finds sizes that suit these GPUs.
            forced = _undivided(single, ranks)
        facts = forecast(Config.model_validate(single.stated() | forced))
        forecasts.append(facts | {"profile": name, "changes": forced | facts.get("changes", {})})
    return {"hardware": forecasts}


def _undivided(config: Config, ranks: int | None) -> Facts:
    """Returns the keys that make one group of all ranks, which any number of them can take."""
    sizes = [f"{axis}_parallel_size" for axis in ("tensor", "pipeline", "expert")]
    keys: Facts = {"sequence_parallel_size": ranks}
    keys |= {key: 1 for key in sizes if getattr(config, key) > 1}
    return keys | {key: None for key in USP_DEGREES if getattr(config, key)}


def _cells(facts: Facts) -> dict[str, str]:
    cells = dict.fromkeys(_HEADINGS, "-") | {"cost_profile": facts["profile"], "GPUs": str(facts["world_size"])}
    is_prediction = facts.get("command") == "predict"
    if not facts["fits" if is_prediction else "recommended"]:
        return cells | {"Keys to change": "does not fit with these keys" if is_prediction else "nothing fits"}
    needs = facts if is_prediction else facts["with_changes"]
    if not is_prediction:
        cells |= {"Batch": str(facts["global_batch_size"]), "Step": duration(needs["seconds_per_step"])}
    if seconds := needs["run_seconds"]:
        cells |= {"Whole run": duration(seconds), "GPU hours": f"{seconds * facts['world_size'] / 3600:,.1f}"}
    changes = [f"{key}={json.dumps(value)}".replace('"', "") for key, value in facts["changes"].items()]
    return cells | {"Keys to change": " ".join(changes) or "none"}


def describe_hardware(facts: Facts) -> str:
    forecasts = facts["hardware"]
    is_prediction = forecasts[0].get("command") == "predict"
    headings = [name for name in _HEADINGS if not (is_prediction and name in _ONLY_IN_TRAINING)]
    rows = [{name: name for name in headings}, *map(_cells, forecasts)]
    widths = {name: max(len(row[name]) for row in rows) for name in headings}
    lines = [f"Predicted on {forecasts[0]['data']}, with the keys in the last column.", ""]
    lines += ["  ".join(row[name].ljust(widths[name]) for name in headings).rstrip() for row in rows]
    lines.append("")
    if len({each.get("global_batch_size") for each in forecasts}) > 1:
        lines.append("The batch size differs between the rows, and so would the result. Set global_batch_size.")
    if any(each.get("with_group_by_media") for each in forecasts):
        lines.append("group_by_media: true would be faster still. It changes which rows share a step.")
    if any("quantization_bit" in each["changes"] for each in forecasts):
        lines.append("quantization_bit changes the result: the frozen weights are rounded.")
    lines.append("For a row's memory and its other choices, plan with its cost_profile and world_size alone.")
    return "\n".join(lines)
