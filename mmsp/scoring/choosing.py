"""Turns `eval_metrics` and the datasets' own lists into the metrics that are computed."""

import re
from collections.abc import Collection, Mapping, Sequence

from mmsp.config.keys import ScoreKeys
from mmsp.config.keys.metrics import (
    BUILT_IN_SCORES,
    IN_CALLER,
    METRICS,
    GivenFunction,
    Role,
    built_in_name,
    metric_name,
)
from mmsp.distributed.caller import IS_ASYNC, function_of_caller
from mmsp.errors import UserError, require_extra
from mmsp.scoring.functions import Metric, load_metric
from mmsp.scoring.metrics import Metrics
from mmsp.scoring.texts import OVERLAP_PACKAGES, OVERLAPS


def choose_metrics(
    keys: ScoreKeys, usual: Mapping[str, Sequence[str]], decisive: str | None, loads_functions: bool
) -> Metrics:
    """`usual` holds the scores that each dataset's entry lists, and `decisive` is `metric_for_best_model`.

    The user's code may load a model of its own, so only the rank that scores `loads_functions`.
    """
    asked = [metric_name(metric) for metric in keys.eval_metrics]
    require_packages(keys.eval_metrics)
    return Metrics(
        asked=asked,
        added=_built_in_part(decisive or "", asked),
        usual={dataset: built_in_of_entry(dataset, names, METRICS) for dataset, names in usual.items()},
        functions={
            metric_name(metric): load_function(metric, METRICS) if loads_functions else None
            for metric in keys.own_metrics
        },
        each_dataset=keys.eval_on_each_dataset,
    )


def check_arguments(metrics: Metrics, columns: Collection[str]) -> None:
    for metric in filter(None, metrics.functions.values()):
        metric.check_arguments(columns)


def _built_in_part(decisive: str, asked: Sequence[str]) -> list[str]:
    """Returns the built-in score in a name such as `eval_videomme_choice_accuracy/duration=long`, if there is one."""
    name = decisive.lower().removeprefix("eval_").partition("/")[0]
    name = re.sub(r"_(pass|max|maj)@\d+$", "", name)
    if name in map(str.lower, asked):
        return []
    return [score for score in BUILT_IN_SCORES if re.fullmatch(rf"(?:.*_)?{re.escape(score)}", name)]


def require_packages(names: Collection[str]) -> None:
    if any(name in OVERLAPS for name in names):
        for package in OVERLAP_PACKAGES:
            require_extra(package, "metrics", "Scoring with BLEU or ROUGE")


def built_in_of_entry(dataset: str, names: Sequence[str], role: Role) -> list[str]:
    """An entry may name only built-in scores, since reading a dataset must never run code that came with it."""
    if any(":" in name for name in names):
        raise UserError(
            f"The entry of the dataset {dataset} may list only built-in scores. Put your own into the config's "
            f"{role.key}."
        )
    try:
        return [built_in_name(name) for name in names]
    except ValueError as error:
        raise UserError(f"In the {role.key} of the dataset {dataset}, {error}.") from None


def name_in_caller(metric: str | GivenFunction, role: Role) -> str:
    """A program may give a metric and a reward of the same name."""
    return f"{role.key} {metric}"


def load_function(metric: str | GivenFunction, role: Role) -> Metric:
    if isinstance(metric, GivenFunction):
        return Metric.of(metric.name, metric.function, role)
    place, _, name = metric.rpartition(":")
    if place != IN_CALLER:
        return load_metric(place, name, role)
    function = function_of_caller(name_in_caller(metric, role))
    is_async = function_of_caller(IS_ASYNC)
    if function is None or is_async is None:
        raise UserError(
            f"The {role.noun} {name} was a function of a Python program. Name it as FILE.py:{name} instead."
        )
    return Metric(name, function, role, is_async(function=name_in_caller(metric, role)))
