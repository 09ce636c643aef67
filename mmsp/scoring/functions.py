"""Loads the user's own metrics, and calls them as TRL calls a reward function."""

import copy
import importlib
import inspect
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from mmsp.config.keys.metrics import Role
from mmsp.console import counted
from mmsp.errors import UserError
from mmsp.scoring.answers import Answer
from mmsp.scoring.awaiting import wait_for
from mmsp.scoring.swift_names import with_swifts_names

Values = list[float | None]
# Every metric is offered these beside the rows' columns. A column of the name `labels` takes the place of the last.
_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "labels")
_PLUG_IN_BASES = ("ORM", "AsyncORM")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_COMPLETION_HINT = ' As in TRL, a completion is a list of one message, whose text is completion[0]["content"].'


class MetricFailed(UserError):
    """A user's metric has raised an error, or has not returned a number for each answer."""


@dataclass(frozen=True)
class TrainerState:
    """How far the run has come, under the names of `transformers`. Outside a run all three are 0."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., Any]
    role: Role
    is_async: bool = False
    takes_texts: bool = False  # ms-swift's plug-ins get each completion as a text, and not as a list of messages.

    @classmethod
    def of(cls, name: str, given: Callable[..., Any], role: Role) -> "Metric":
        """Takes a function, a class that needs no arguments, or an object of one of ms-swift's plug-ins."""
        if inspect.isclass(given):
            try:
                instance: Any = given()
            except Exception as error:
                raise UserError(f"Cannot make the {role.noun} {name}, because of {describe_error(error)}.") from None
            return cls(name, instance, role, _is_async(instance), takes_texts=True)
        is_plug_in = any(base.__name__ in _PLUG_IN_BASES for base in type(given).__mro__)
        return cls(name, given, role, _is_async(given), takes_texts=is_plug_in)

    def check_arguments(self, columns: Collection[str]) -> None:
        """Refuses a function that needs an argument which no row has, before any answer is generated."""
        offered = dict.fromkeys([*_ARGUMENTS, *columns])
        parameters = inspect.signature(self.function).parameters.values()
        needed = [each.name for each in parameters if each.kind in _BY_NAME and each.default is each.empty]
        if missing := [name for name in needed if name not in offered]:
            raise MetricFailed(
                f"The {self.role.noun} {self.name} takes {' and '.join(missing)}, "
                f"and mmsp can give it {', '.join(offered)}."
            )

    def __call__(self, **arguments: Any) -> Values:
        """Returns a value for each completion, which is None where the metric does not apply."""
        try:
            returned = self._call_in_either_form(arguments)
        except MetricFailed:
            raise
        except (Exception, SystemExit) as error:
            hint = _COMPLETION_HINT if _takes_list_for_text(error) and not self.takes_texts else ""
            raise MetricFailed(f"The {self.role.noun} {self.name} raised {describe_error(error)}.{hint}") from error
        return self._checked(returned, count=len(arguments["completions"]))

    def _call_in_either_form(self, arguments: dict[str, Any]) -> Any:
        """Time-R1's functions take texts, and Video-R1's take messages. Only an error tells them apart."""
        try:
            return self._call(arguments, as_texts=self.takes_texts)
        except Exception as error:
            if _wants_other_form(error):
                with suppress(Exception):  # The first error is the one to report.
                    return self._call(arguments, as_texts=not self.takes_texts)
            raise

    def _call(self, arguments: dict[str, Any], as_texts: bool) -> Any:
        if as_texts:
            arguments = arguments | {"completions": [message["content"] for (message,) in arguments["completions"]]}
        returned = self.function(**self._accepted(arguments))
        return wait_for(returned) if inspect.isawaitable(returned) else returned

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns a copy of the arguments that the function takes, so that it cannot change those of the next."""
        parameters = inspect.signature(self.function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        accepted = {name: value for name, value in arguments.items() if takes_any or name in parameters}
        return copy.deepcopy(accepted)

    def _checked(self, returned: Any, count: int) -> Values:
        if hasattr(returned, "tolist"):  # It is an array or a tensor.
            returned = returned.tolist()
        if not isinstance(returned, list | tuple) or len(returned) != count:
            what = (
                counted(len(returned), "value")
                if isinstance(returned, list | tuple)
                else f"a {type(returned).__name__}"
            )
            raise MetricFailed(
                f"The {self.role.noun} {self.name} returned {what} for {counted(count, 'answer')}. "
                "It must return a list with a number or None for each."
            )
        return [self._number(value, place) for place, value in enumerate(returned)]

    def _number(self, value: Any, place: int) -> float | None:
        if hasattr(value, "tolist"):
            value = value.tolist()
        if value is None:
            return None
        if not hasattr(value, "__float__") or math.isinf(value):
            shown = repr(value)[:60]
            raise MetricFailed(
                f"The {self.role.noun} {self.name} returned {shown} for answer {place}, and no finite number."
            )
        return None if math.isnan(value) else float(value)


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _takes_list_for_text(error: BaseException) -> bool:
    return isinstance(error, TypeError | AttributeError) and "list" in str(error)


def _wants_other_form(error: Exception) -> bool:
    takes_text_for_list = isinstance(error, TypeError) and "string indices" in str(error)
    return takes_text_for_list or _takes_list_for_text(error)


def describe_error(error: BaseException) -> str:
    """Names an error of the user's code, and the line of that code at which it came."""
    frames = traceback.extract_tb(error.__traceback__)
    library_folders = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<frozen")
    own = [frame for frame in frames if not frame.filename.startswith(library_folders)]
    place = f" at line {own[-1].lineno} of {own[-1].filename}" if own else ""
    return f"{type(error).__name__}{place}: {error}".rstrip(". :")


def call_metric(metric: Metric, answers: Sequence[Answer], trainer_state: TrainerState) -> Values:
    """Calls the metric once for each `problem_type`, since Video-R1's reward takes the first row's for all rows."""
    places_by_type = defaultdict(list)
    for place, answer in enumerate(answers):
        places_by_type[str(answer.columns.get("problem_type"))].append(place)
    arguments = _arguments_for(answers)
    values: dict[int, float | None] = {}
    for places in places_by_type.values():
        of_type = {name: [column[place] for place in places] for name, column in arguments.items()}
        values |= zip(places, metric(**of_type | {"trainer_state": trainer_state}), strict=True)
    return [values[place] for place in range(len(answers))]


def _arguments_for(answers: Sequence[Answer]) -> dict[str, list[Any]]:
    """Returns the arguments that have a value for each answer, which is None for a column that its row lacks."""
    names = dict.fromkeys(name for answer in answers for name in answer.columns)
    columns = {name: [answer.columns.get(name) for answer in answers] for name in names}
    return {
        "labels": [answer.label or None for answer in answers],
        **columns,
        "prompts": [answer.messages for answer in answers],
        "completions": [[{"role": "assistant", "content": answer.text}] for answer in answers],
        "completion_ids": [answer.tokens for answer in answers],
    }


def load_metric(place: str, name: str, role: Role) -> Metric:
    """Loads the function or the class `name` from `place`, which is a Python file or a module."""
    try:
        module = _load_file(Path(place).expanduser().resolve()) if place.endswith(".py") else _load_module(place)
        found: Any = getattr(module, name, None)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load the {role.noun} {place}:{name}, because of {describe_error(error)}.") from None
    if not callable(found):
        raise UserError(f"{role.key} names {place}:{name}, and {_functions_in(vars(module), module.__name__)}.")
    return Metric.of(name, found, role)


def _functions_in(members: Mapping[str, Any], module_name: str) -> str:
    defined = [name for name, value in members.items() if getattr(value, "__module__", None) == module_name]
    return f"it defines only {', '.join(defined)}" if defined else "it defines no function"


def _load_module(name: str) -> ModuleType:
    """Finds modules in the working directory too, as `python -m` does."""
    _add_to_path(Path.cwd())
    return importlib.import_module(name)


def _load_file(path: Path) -> ModuleType:
    return _run_file(path, path.read_bytes())


@cache  # Several metrics of one file share its module, and an edited file is run again.
def _run_file(path: Path, source: bytes) -> ModuleType:
    _add_to_path(path.parent)  # The file may import its neighbours.
    module = ModuleType(f"mmsp_metrics_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with with_swifts_names():
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _add_to_path(folder: Path) -> None:
    """The folder comes last, so that none of its files takes the place of a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
