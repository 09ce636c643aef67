"""From a YAML file and a command line to a `Config`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from mmsp.config.compatibility import translate
from mmsp.config.keys import MethodKeys
from mmsp.config.settings import Config
from mmsp.errors import UserError
from mmsp_processors.nesting import TOO_DEEP, is_too_deep


def load_config(path: str | PathLike[str] | None = None, /, **overrides: Any) -> Config:
    """The keys of the YAML file at `path`, if any, with `overrides` on top."""
    return _load(path, overrides, [])


def _load(path: str | PathLike[str] | None, overrides: Mapping[str, Any], notices: list[str]) -> Config:
    stated = _read(Path(path), notices) if path else {}
    # Overrides come last, so that they also win over a key's other name.
    stated = {key: value for key, value in stated.items() if key not in overrides} | dict(overrides)
    values, foreign = translate(stated, Config.model_fields)
    try:
        method = MethodKeys(do_predict=values.get("do_predict", False))
        if method.do_predict and not (values.get("dataset") and (values.get("eval_dataset") or values.get("val_size"))):
            values.setdefault("do_train", False)  # LLaMA-Factory's configs for predicting leave it out.
        config = Config(**values)
    except ValidationError as error:
        by_key = {problem["loc"][:1]: _describe(problem) for problem in reversed(error.errors())}
        raise UserError(" ".join(by_key.values())) from None
    config._notices = (*notices, *foreign)
    return config


def _describe(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    return f"{problem['loc'][0]} is {problem['input']!r}: {message}." if problem["loc"] else f"{message}."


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
        values = _parse_yaml(path.read_bytes(), f"The config {path}", notices)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        hint = " Save it as UTF-8." if isinstance(error, yaml.reader.ReaderError) else ""
        raise UserError(f"The config {path} is not valid YAML: {' '.join(str(error).split())}.{hint}") from None
    if not isinstance(values, dict):
        raise UserError(f"The config {path} must hold lines of `key: value`.")
    return {str(key): value for key, value in values.items()}


def parse_arguments(arguments: Sequence[str]) -> Config:
    """An optional config file, and any mix of `key=value`, `--key value`, `--key=value` and `--flag`."""
    path, waiting = None, list(arguments)
    pairs: list[tuple[str, Any]] = []
    notices: list[str] = []
    while waiting:
        argument = waiting.pop(0)
        key, equals, text = argument.removeprefix("--").partition("=")
        key = key.replace("-", "_")
        if equals and (argument.startswith("--") or key.isidentifier()):
            pairs.append((key, _value(key, text, notices)))
        elif argument.startswith("--"):
            pairs.append((key, _value(key, waiting.pop(0), notices) if waiting and _takes(key, waiting[0]) else True))
        elif path is None:
            path = argument
        else:
            raise UserError(f"Unexpected argument {argument}. After the config, write key=value or --key value.")
    overrides = dict(pairs)
    overruled = dict.fromkeys(key for key, value in pairs if value != overrides[key])
    notices += [f"The command line has {key} more than once, and only the last counts." for key in overruled]
    return _load(path, overrides, notices)


def _takes(key: str, following: str) -> bool:
    """Whether `following` is the value of the flag `--key`."""
    if key in Config.model_fields and Config.model_fields[key].annotation in (bool, bool | None):
        return following.lower() in ("true", "false", "yes", "no", "1", "0")
    return not following.startswith("--")


def _value(key: str, text: str, notices: list[str]) -> Any:
    """Scalars stay text, which the key's type then converts: `run_name=007` keeps its zeros."""
    if text in ("null", "None", "~"):
        return None
    field = Config.model_fields.get(key)
    if text.startswith(("{", "[")) and field is not None and field.annotation not in (str, str | None):
        try:
            return _parse_yaml(text, f"The value of {key} on the command line", notices)
        except yaml.YAMLError:
            raise UserError(f"{key} is {text!r}, which is no valid list or mapping.") from None
    return text
