"""Turns a YAML file and a command line into a `Config`."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from mmsp.config.command_line import MAPPINGS, CommandLine
from mmsp.config.compatibility import Translation, refused_value
from mmsp.config.keys import MethodKeys
from mmsp.config.settings import Config
from mmsp.config.swift.defaults import with_defaults
from mmsp.config.swift.request import Request
from mmsp.config.typos import describe_yaml_error, shown_value
from mmsp.config.yaml_text import parse_yaml
from mmsp.errors import Problems, UserError


def load_config(path: str | PathLike[str] | None = None, /, **overrides: Any) -> Config:
    """Returns the keys of the YAML file at `path`, if any, with `overrides` on top."""
    return load_for_command("train", path, overrides)


def load_for_command(command: str, path: str | PathLike[str] | None, overrides: Mapping[str, Any]) -> Config:
    """The command decides what some of ms-swift's keys mean, and which of its defaults apply."""
    notices: list[str] = []
    stated = _read(Path(path), notices) if path else {}
    return _load(Request(_overridden(stated, overrides), command, notices))


def parse_arguments(arguments: Sequence[str], command: str = "train") -> Config:
    """Reads a command line, with the config file that it may name."""
    notices: list[str] = []
    line = CommandLine(arguments, notices)
    stated = _read(Path(line.path), notices) if line.path else {}
    is_for_swift = Request(stated | line.overrides(is_for_swift=True)).is_for_swift
    return _load(Request(_overridden(stated, line.overrides(is_for_swift)), command, notices))


def _overridden(stated: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(stated)
    for key, value in overrides.items():
        outer, _, inner = key.partition(".")
        if inner and outer in MAPPINGS:  # As in lr_scheduler_kwargs.min_lr=1e-6.
            earlier = values.get(outer)
            mapping = earlier if isinstance(earlier, dict) else {}
            key = outer
            value = mapping | {inner: value}
        values.pop(key, None)  # Overrides come last, so that they also win over a key's other name.
        values[key] = value
    return values


def _load(request: Request) -> Config:
    translation = Translation(request, Config.model_fields)
    values = translation.values
    problems = translation.problems
    if request.is_for_swift:
        values = with_defaults(values, request, problems)
    config = _validate(values, translation.written_as, problems)
    if problems or not config:
        raise Problems(*problems)
    config._notices = tuple(request.notices)
    config._written_as = translation.written_as
    return config


def _validate(values: dict[str, Any], written_as: Mapping[str, str], problems: list[str]) -> Config | None:
    """Adds to `problems`. Keys with a bad value are left out, so that the others are still held against each other."""
    try:
        predicts = MethodKeys(do_predict=values.get("do_predict", False)).do_predict
        has_both_kinds_of_data = values.get("dataset") and (values.get("eval_dataset") or values.get("val_size"))
        if predicts and not has_both_kinds_of_data:
            values.setdefault("do_train", False)  # LLaMA-Factory's configs for predicting leave it out.
        return Config(**values)
    except ValidationError as error:
        errors = error.errors()
    bad_keys = set()
    for found in errors:
        message = found["msg"].removeprefix("Value error, ")
        if not found["loc"]:  # The keys are each valid, and do not go together.
            problems += [_with_written_names(line, written_as) for line in message.splitlines()]
            return None
        key = str(found["loc"][0])
        if key not in bad_keys:
            name = written_as.get(key, key)
            value = found["input"]
            problems.append(refused_value(key, name, value) or f"{name} is {shown_value(key, value)}: {message}.")
            bad_keys.add(key)
    return _validate({key: value for key, value in values.items() if key not in bad_keys}, written_as, problems)


def _with_written_names(problem: str, written_as: Mapping[str, str]) -> str:
    """Adds the user's own name for each key in the message that was given under another."""
    for key in dict.fromkeys(re.findall(r"\w+", problem)):
        if written_as.get(key, key) != key:
            problem += f" {written_as[key]} has set {key}."
    return problem


def _read(path: Path, notices: list[str]) -> dict[str, Any]:
    try:
        text = path.read_bytes()
        if path.suffix == ".json":  # JSON is YAML, except for the tabs that may indent it.
            text = text.replace(b"\t", b" ")
        values = parse_yaml(text, f"The config {path}", notices)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"The config {path} is not valid YAML: {describe_yaml_error(error)}.") from None
    if not isinstance(values, dict):
        raise UserError(f"The config {path} must hold lines of `key: value`.")
    return {str(key): value for key, value in values.items()}
