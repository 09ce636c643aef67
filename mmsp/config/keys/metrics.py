"""The values of `eval_metrics` and `reward_funcs`: built-in scores, functions in files, and a Python program's own."""

import difflib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, PlainSerializer

from mmsp.config.keys.fields import split_commas

BUILT_IN_SCORES = (
    "exact_match",
    "choice_accuracy",
    "miou",
    "r@0.3",
    "r@0.5",
    "r@0.7",
    "box_iou",
    "box_accuracy",
    "number_accuracy",
    "relative_accuracy",
    "format",
    "video_r1",
    "time_r1_iou",
    "time_r1_iou_v2",
    "solution_accuracy",
    "bleu-4",
    "rouge-1",
    "rouge-2",
    "rouge-l",
)
SCORES_OF_COLUMNS = ("video_r1", "time_r1_iou_v2", "solution_accuracy")  # These read more than the label.
IN_CALLER = "<python>"  # It stands for the program that called `mmsp.api`, where a file or a module would.
REWARD = "reward"  # The score that a reward model gives.
REWARD_MODEL = "reward_model"  # The name of that score among the rewards of stage grpo.
_TAKEN_NAMES = ("loss", "runtime", "samples_per_second")


class Role(NamedTuple):
    """What the user's functions are for, in the words of the messages about them."""

    key: str
    noun: str


METRICS = Role("eval_metrics", "metric")
REWARDS = Role("reward_funcs", "reward")


class GivenFunction:
    """A metric that a Python program has handed over. Records and ranks know it by its name alone."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.function = function

    def __repr__(self) -> str:
        return f"{IN_CALLER}:{self.name}"


def metric_name(metric: str | GivenFunction) -> str:
    return str(metric).rpartition(":")[2]


def built_in_name(name: str) -> str:
    """Returns a built-in score's name as mmsp spells it, or raises a `ValueError` that says what else to write."""
    plain = name.lower().removeprefix("eval_").removeprefix("predict_")
    if plain in BUILT_IN_SCORES:
        return plain
    close = difflib.get_close_matches(plain, BUILT_IN_SCORES, n=1, cutoff=0.5)
    hint = f" Is {close[0]} meant?" if close else ""
    raise ValueError(
        f"{name} is no built-in score.{hint} They are {', '.join(BUILT_IN_SCORES)}. "
        "Name your own as FILE.py:function or module:function"
    )


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        raise ValueError('a lambda has no name to report it by, so write {"NAME": lambda ...}')
    return name


def _read_metric(metric: Any, role: Role) -> list[str | GivenFunction]:
    if isinstance(metric, GivenFunction):
        return [metric]
    if callable(metric):
        return [GivenFunction(_name_of(metric), metric)]
    if isinstance(metric, Mapping) and all(map(callable, metric.values())):
        return [GivenFunction(str(name).replace(":", "_"), function) for name, function in metric.items()]
    if not isinstance(metric, str):
        raise ValueError(f"each {role.noun} must be a built-in score's name, FILE.py:function or module:function")
    place, colon, name = metric.rpartition(":")
    if not colon:
        return [built_in_name(metric)]
    if not place or not name or name.endswith(".py"):
        raise ValueError(f"{metric} must be written as FILE.py:function or module:function")
    return [metric]


def _read_metrics(value: Any, role: Role) -> list[str | GivenFunction]:
    listed = split_commas(value)
    if not isinstance(listed, list | tuple):
        listed = [listed]
    metrics = list(dict.fromkeys(metric for item in listed for metric in _read_metric(item, role)))
    for name, count in Counter(map(metric_name, metrics)).items():
        if count > 1:
            raise ValueError(f"two {role.noun}s would both be reported as {name}, so rename one")
        is_taken = name == REWARD_MODEL if role is REWARDS else name in _TAKEN_NAMES or name.endswith("samples")
        if is_taken:
            raise ValueError(f"mmsp reports a value of its own as {name}, so rename that {role.noun}")
    return metrics


def _as_texts(metrics: tuple[str | GivenFunction, ...]) -> list[str]:
    return [str(metric) for metric in metrics]


MetricList = Annotated[
    tuple[Any, ...], BeforeValidator(lambda value: _read_metrics(value, METRICS)), PlainSerializer(_as_texts)
]
RewardList = Annotated[
    tuple[Any, ...], BeforeValidator(lambda value: _read_metrics(value, REWARDS)), PlainSerializer(_as_texts)
]
