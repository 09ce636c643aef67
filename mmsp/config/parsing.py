"""Turns a YAML file and a command line into a `Config`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from mmsp.config.compatibility import FOREIGN, Translation, is_foreign, refused_value
from mmsp.config.keys import MethodKeys
from mmsp.config.settings import Config
from mmsp.config.typos import describe_yaml_error, shown_name, shown_value, swallowed_secret
from mmsp.errors import Problems, UserError
from mmsp_processors.media.secrets import HIDDEN
from mmsp_processors.nesting import TOO_DEEP, is_too_deep

_MAPPINGS = ("lr_scheduler_kwargs", "gradient_checkpointing_kwargs")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_TRUTH_VALUES = ("true", "false", "yes", "no", "t", "f", "y", "n", "1", "0")


def load_config(path: str | PathLike[str] | None = None, /, **overrides: Any) -> Config:
    """Returns the keys of the YAML file at `path`, if any, with `overrides` on top."""
    return _load(path, overrides, [])


def _load(path: str | PathLike[str] | None, overrides: Mapping[str, Any], notices: list[str]) -> Config:
    stated = _read(Path(path), notices) if path else {}
    for key, value in overrides.items():
        outer, _, inner = key.partition(".")
        if inner and outer in _MAPPINGS:  # As in lr_scheduler_kwargs.min_lr=1e-6.
            earlier = stated.get(outer)
            mapping = earlier if isinstance(earlier, dict) else {}
            key = outer
            value = mapping | {inner: value}
        stated.pop(key, None)  # Overrides come last, so that they also win over a key's other name.
        stated[key] = value
    translation = Translation(stated, Config.model_fields)
    problems = translation.problems
    config = _validate(translation.values, problems)
    if problems or not config:
        raise Problems(*problems)
    config._notices = (*notices, *translation.notices)
    return config


def _validate(values: dict[str, Any], problems: list[str]) -> Config | None:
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
            problems += message.splitlines()
            return None
        key = str(found["loc"][0])
        if key not in bad_keys:
            value = found["input"]
            problems.append(refused_value(key, value) or f"{key} is {shown_value(key, value)}: {message}.")
            bad_keys.add(key)
    return _validate({key: value for key, value in values.items() if key not in bad_keys}, problems)


class _Loader(yaml.SafeLoader):
    """Notes the keys that a mapping has more than once, which YAML's own loader passes over."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.repeated: list[str] = []

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        self.repeated += [key for key, count in counts.items() if count > 1 and key != "<<"]
        return node


def _parse_yaml(text: str | bytes, where: str, notices: list[str]) -> Any:
    loader = _Loader(text)
    try:
        value = loader.get_single_data()
    except RecursionError:
        raise UserError(f"{where} {TOO_DEEP}.") from None
    except ValueError as error:  # Such as a date that does not exist.
        raise yaml.YAMLError(error) from None
    if is_too_deep(value):
        raise UserError(f"{where} {TOO_DEEP}.")
    notices += [f"{where} has {key} more than once, and only the last counts." for key in loader.repeated]
    return value


def _read(path: Path, notices: list[str]) -> dict[str, Any]:
    try:
        text = path.read_bytes()
        if path.suffix == ".json":  # JSON is YAML, except for the tabs that may indent it.
            text = text.replace(b"\t", b" ")
        values = _parse_yaml(text, f"The config {path}", notices)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"The config {path} is not valid YAML: {describe_yaml_error(error)}.") from None
    if not isinstance(values, dict):
        raise UserError(f"The config {path} must hold lines of `key: value`.")
    return {str(key): value for key, value in values.items()}


def parse_arguments(arguments: Sequence[str]) -> Config:
    """Reads an optional config file, and any mix of `key=value`, `--key value`, `--key=value` and `--flag`."""
    path = None
    waiting = list(arguments)
    pairs: list[tuple[str, Any]] = []
    notices: list[str] = []
    while waiting:
        argument = waiting.pop(0)
        is_flag = argument.startswith("--")
        key, equals, text = argument.removeprefix("--").partition("=")
        key = key.replace("-", "_")
        is_key = key.isidentifier() or key.partition(".")[0] in _MAPPINGS
        if equals and (is_flag or is_key):
            key = _completed(key) if is_flag else key
            pairs.append((key, _value(key, text, notices)))
        elif is_flag:
            pairs.append(_flag(key, waiting, notices))
        elif path is None and _may_be_config(argument):
            path = argument
        else:
            raise _unexpected(argument, number=len(arguments) - len(waiting))
    overrides = dict(pairs)
    overruled = dict.fromkeys(key for key, value in pairs if value != overrides[key])
    notices += [f"The command line has {key} more than once, and only the last counts." for key in overruled]
    return _load(path, overrides, notices)


def _may_be_config(argument: str) -> bool:
    return os.path.exists(argument) or argument.endswith(_CONFIG_SUFFIXES)


def _unexpected(argument: str, number: int) -> UserError:
    """Quotes only a file or a key, since any other word may be a token that has lost its key."""
    name = shown_name(argument)
    shown = ""
    if _may_be_config(argument):
        shown = f" ({argument})"
    elif _is_known(name.removesuffix(HIDDEN)):
        shown = f" ({name})"
    advice = "Give at most one config file, which must exist, and then key=value or --key value."
    return UserError(f"Unexpected argument number {number}{shown}. {advice}")


def _flag(name: str, waiting: list[str], notices: list[str]) -> tuple[str, Any]:
    """Returns the key and the value of `--name` as `HfArgumentParser` reads them. It takes that out of `waiting`."""
    negated = name.removeprefix("no_")
    if not _is_known(name) and _is_known(negated):
        return negated, False
    key = _completed(name)
    has_value = bool(waiting) and not waiting[0].startswith("--")
    if not has_value or (_is_switch(key) and waiting[0].lower() not in _TRUTH_VALUES):
        return key, True
    texts = [waiting.pop(0)]
    while key == "report_to" and waiting and waiting[0].isidentifier():
        texts.append(waiting.pop(0))
    return key, _value(key, ",".join(texts), notices)


def _is_known(key: str) -> bool:
    return key in Config.model_fields or is_foreign(key)


def _is_switch(key: str) -> bool:
    return key in Config.model_fields and Config.model_fields[key].annotation in (bool, bool | None)


def _completed(name: str) -> str:
    """A flag may be any start of a key that no other key has."""
    found = [key for key in (*Config.model_fields, *FOREIGN) if key.startswith(name)]
    return found[0] if len(found) == 1 and not _is_known(name) else name


def _value(key: str, text: str, notices: list[str]) -> Any:
    """Scalars stay text, which the key's type then converts: `run_name=007` keeps its zeros."""
    if text in ("null", "None", "~"):
        return None
    field = Config.model_fields.get(key)
    is_text = field is None or field.annotation in (str, str | None) or key in ("add_tokens", "add_special_tokens")
    if text.startswith(("{", "[")) and not is_text:
        try:
            return _parse_yaml(text, f"The value of {key} on the command line", notices)
        except yaml.YAMLError:
            shown = HIDDEN if swallowed_secret(text) else shown_value(key, text)
            raise UserError(f"{key} is {shown}, which is no valid list or mapping.") from None
    return text
