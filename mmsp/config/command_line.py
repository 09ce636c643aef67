"""Splits a command line into its config file and its keys."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, get_origin

import yaml

from mmsp.config.compatibility import FOREIGN, SWIFT_KEYS, is_foreign, is_swifts
from mmsp.config.keys import LimitKeys
from mmsp.config.names import look_up
from mmsp.config.settings import Config
from mmsp.config.swift import table
from mmsp.config.swift.request import MODEL_KEYS
from mmsp.config.typos import shown_name, shown_value, swallowed_secret
from mmsp.config.yaml_text import parse_yaml
from mmsp.errors import UserError
from mmsp_processors.media.secrets import HIDDEN, is_secret_name

MAPPINGS = ("lr_scheduler_kwargs", "gradient_checkpointing_kwargs")
_YAML_SUFFIXES = (".yaml", ".yml")
_CONFIG_SUFFIXES = (*_YAML_SUFFIXES, ".json")
_FOREIGN_LISTS = ("new_special_tokens", "label_names", "model_name", "model_author")
_TRUTH_VALUES = ("true", "false", "yes", "no", "t", "f", "y", "n", "1", "0")


class _Setting(NamedTuple):
    name: str
    value: Any
    is_flag: bool


class CommandLine:
    """Reads an optional config file, and any mix of `key=value`, `--key value ...`, `--key=value` and `--flag`."""

    def __init__(self, arguments: Sequence[str], notices: list[str]) -> None:
        self.path: str | None = None
        self._waiting = list(arguments)
        self._notices = notices
        self._settings: list[_Setting] = []
        flags = [argument.partition("=")[0] for argument in arguments]
        self._has_swifts_model = any(f"--{key}" in flags for key in MODEL_KEYS)
        while self._waiting:
            self._read(self._waiting.pop(0), number=len(arguments) - len(self._waiting))
        last = {setting.name: setting.value for setting in self._settings}
        overruled = dict.fromkeys(name for name, value, _ in self._settings if value != last[name])
        notices += [f"The command line has {key} more than once, and only the last counts." for key in overruled]

    def overrides(self, is_for_swift: bool) -> dict[str, Any]:
        """Returns the keys. Some of ms-swift's, such as `--stream`, otherwise stand for a key that starts so."""
        overrides = {}
        for name, value, is_flag in self._settings:
            key = _completed(name) if is_flag and not is_for_swift else name
            overrides[key] = value
        return overrides

    def _read(self, argument: str, number: int) -> None:
        is_flag = argument.startswith("--")
        name, equals, text = argument.removeprefix("--").partition("=")
        name = name.replace("-", "_")
        if is_flag and not is_swifts(name):
            name = _completed(name)
        if is_flag and not equals:
            self._settings.append(self._flag(name))
        elif is_flag or _is_assignment(argument):
            self._settings.append(_Setting(name, self._value(name, text), is_flag))
        elif self.path is None and _may_be_config(argument):
            self.path = argument
        else:
            raise _unexpected(argument, number, self._settings[-1] if self._settings else None)

    def _flag(self, name: str) -> _Setting:
        """Reads `--name` and the words after it as `HfArgumentParser` does."""
        negated = name.removeprefix("no_")
        if not _is_known(name) and _is_known(negated):
            return _Setting(negated, False, is_flag=True)
        if not self._has_value(name):
            return _Setting(name, True, is_flag=True)
        words = [self._waiting.pop(0)]
        while _takes_several(name) and self._waiting and self._continues_a_list(self._waiting[0]):
            words.append(self._waiting.pop(0))
        value = words if len(words) > 1 else self._value(name, words[0])
        return _Setting(name, value, is_flag=True)

    def _has_value(self, name: str) -> bool:
        if not self._waiting or self._waiting[0].startswith("--"):
            return False
        word = self._waiting[0]
        if _annotation(name) in (bool, bool | None):
            return word.lower() in _TRUTH_VALUES
        if is_swifts(name) and word.endswith(_YAML_SUFFIXES):
            return False
        # A key that changes nothing must not take the next key for its value.
        is_next_key = _is_assignment(word) and _is_known(word.partition("=")[0])
        return name in Config.model_fields or not is_next_key

    def _continues_a_list(self, word: str) -> bool:
        """A list ends at the next key, or at the config file. In a command for ms-swift, a JSON file is a dataset."""
        name = shown_name(word).removesuffix(HIDDEN)
        if word.startswith("--") or _is_assignment(word) or (_is_known(name) and is_secret_name(name)):
            return False
        if self.path or self._has_swifts_model:
            return not word.endswith(_YAML_SUFFIXES)
        is_plain_file = os.path.exists(word) and not os.path.isdir(word) and not os.path.splitext(word)[1]
        return not (word.endswith(_CONFIG_SUFFIXES) or is_plain_file)

    def _value(self, name: str, text: str) -> Any:
        """Scalars stay text, which the key's type then converts: `run_name=007` keeps its zeros."""
        if text in ("null", "None", "~"):
            return None
        is_text = _annotation(name) in (None, str, str | None) or name in ("add_tokens", "add_special_tokens")
        if text.startswith(("{", "[")) and not is_text:
            try:
                return parse_yaml(text, f"The value of {name} on the command line", self._notices)
            except yaml.YAMLError:
                shown = HIDDEN if swallowed_secret(text) else shown_value(name, text)
                raise UserError(f"{name} is {shown}, which is no valid list or mapping.") from None
        return text


def _is_assignment(argument: str) -> bool:
    name, equals, _ = argument.replace("-", "_").partition("=")
    return bool(equals) and (name.isidentifier() or name.partition(".")[0] in MAPPINGS)


def _may_be_config(argument: str) -> bool:
    return os.path.exists(argument) or argument.endswith(_CONFIG_SUFFIXES)


def _unexpected(argument: str, number: int, previous: _Setting | None) -> UserError:
    """Quotes only a file or a key, since any other word may be a token that has lost its key."""
    name = shown_name(argument)
    shown = ""
    if _may_be_config(argument):
        shown = f" ({argument})"
    elif _is_known(name.removesuffix(HIDDEN)):
        shown = f" ({name})"
    advice = "Give at most one config file, which must exist, and then key=value or --key value."
    if previous and previous.value is True and _is_known(previous.name):
        advice = f"--{previous.name} takes only true or false. {advice}"
    return UserError(f"Unexpected argument number {number}{shown}. {advice}")


def _is_known(name: str) -> bool:
    return name in Config.model_fields or is_foreign(name) or is_swifts(name)


def _annotation(name: str) -> Any:
    """Returns the type of one of mmsp's keys, or of the one that takes the value of ms-swift's key as it is."""
    entry = SWIFT_KEYS[name].explanation if name in SWIFT_KEYS else None
    key = entry.key if isinstance(entry, table.Becomes) and not entry.translate else name
    return Config.model_fields[key].annotation if key in Config.model_fields else None


def _takes_several(name: str) -> bool:
    """An unknown or a refused key takes all its words, so that the message about it is the only one."""
    listed = look_up(name, SWIFT_KEYS)
    if is_foreign(name) or (listed and isinstance(listed.explanation, table.Idle)):
        return name in _FOREIGN_LISTS
    if name == "loss_type":  # ms-swift's DPO takes a mix of losses, which is refused by name.
        return True
    annotation = _annotation(name)
    return annotation is None or get_origin(annotation) is tuple


def _completed(name: str) -> str:
    """A flag may be any start of a key that no other key has. ms-swift's keys are never shortened."""
    if name in Config.model_fields or is_foreign(name):
        return name
    keys = [key for key in (*Config.model_fields, *FOREIGN) if key not in LimitKeys.model_fields]
    found = [key for key in keys if key.startswith(name)]
    return found[0] if len(found) == 1 else name
