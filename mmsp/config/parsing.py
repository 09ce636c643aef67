"""From a YAML file and a command line to a `Config`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from mmsp.config.compatibility import translate
from mmsp.config.settings import Config
from mmsp.errors import UserError


def load_config(path: str | PathLike[str] | None = None, /, **overrides: Any) -> Config:
    """The keys of the YAML file at `path`, if any, with `overrides` on top."""
    values, notices = translate({**(_read(Path(path)) if path else {}), **overrides}, Config.model_fields)
    try:
        config = Config(**values)
    except ValidationError as error:
        raise UserError(
            " ".join({problem["loc"][:1]: _describe(problem) for problem in reversed(error.errors())}.values())
        ) from None
    config._notices = tuple(notices)
    return config


def _describe(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    return f"{problem['loc'][0]} is {problem['input']!r}: {message}." if problem["loc"] else f"{message}."


def _read(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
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
    path, overrides, waiting = None, {}, list(arguments)
    while waiting:
        argument = waiting.pop(0)
        key, equals, text = argument.removeprefix("--").partition("=")
        key = key.replace("-", "_")
        if equals and (argument.startswith("--") or key.isidentifier()):
            overrides[key] = _value(key, text)
        elif argument.startswith("--"):
            overrides[key] = _value(key, waiting.pop(0)) if waiting and _takes(key, waiting[0]) else True
        elif path is None:
            path = argument
        else:
            raise UserError(f"Unexpected argument {argument}. After the config, write key=value or --key value.")
    return load_config(path, **overrides)


def _takes(key: str, following: str) -> bool:
    """Whether `following` is the value of the flag `--key`."""
    if key in Config.model_fields and Config.model_fields[key].annotation in (bool, bool | None):
        return following.lower() in ("true", "false", "yes", "no", "1", "0")
    return not following.startswith("--")


def _value(key: str, text: str) -> Any:
    """Scalars stay text, which the key's type then converts: `run_name=007` keeps its zeros."""
    if text in ("null", "None", "~"):
        return None
    field = Config.model_fields.get(key)
    if text.startswith(("{", "[")) and field is not None and field.annotation not in (str, str | None):
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            raise UserError(f"{key} is {text!r}, which is no valid list or mapping.") from None
    return text
