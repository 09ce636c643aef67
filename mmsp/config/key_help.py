"""Writes the part of `--help` that is about keys: the common ones, and those that a word finds."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from mmsp.config.compatibility import NOTICED_KEYS, REFUSED_KEYS, SWIFT_KEYS, suggestion
from mmsp.config.describing import default_of, groups, meaning_of, outcome_of
from mmsp.config.foreign_keys import ALIASES
from mmsp.config.names import look_up
from mmsp.config.settings import Config
from mmsp.config.swift import table
from mmsp.config.swift.table import Becomes, Entry, Idle, Refused
from mmsp.config.swift.variables import VARIABLES

COMMON_KEYS = {
    "train": """
        model_name_or_path stage finetuning_type lora_rank freeze_vision_tower dataset eval_dataset val_size cutoff_len
        video_fps video_maxlen video_max_pixels global_batch_size learning_rate num_train_epochs bf16
        sequence_parallel_size output_dir save_steps eval_steps eval_metrics metric_for_best_model report_to
    """,
    "predict": """
        model_name_or_path adapter_name_or_path eval_dataset predict_dir max_new_tokens temperature
        eval_metrics score_by
    """,
}
_NAME_WIDTH = 32
_WIDEST = 120


def common_keys(command: str) -> str:
    """Returns the command's common keys, if it has a list of them, and how to look up the others."""
    keys = COMMON_KEYS.get(command, "").split()
    lines = ["common keys, with their defaults:", *map(_own_row, keys), ""] if keys else []
    start = f"mmsp {command or 'train'} --help"
    lines += [
        "all other keys:",
        _row(f"{start} WORD", "The keys that a word such as lora or video finds."),
        _row(f"{start} KEY", "One key, also by its name in LLaMA-Factory or ms-swift."),
        _row(f"{start} all", "Every key of mmsp."),
    ]
    return "\n".join(lines)


def about(words: Sequence[str]) -> str:
    """Returns what each word finds. It repeats no word that finds nothing, since that may be a token."""
    return "\n\n".join("\n".join(_about(word.removeprefix("--").partition("=")[0])) for word in words)


def _about(word: str) -> Iterator[str]:
    name = word.replace("-", "_")
    if name == "all":
        yield from _by_group(Config.model_fields)
    elif name in Config.model_fields:
        yield from _in_full(name)
    elif entry := _foreign_entry(name):
        yield _row(name, f"{'It sets ' if isinstance(entry, Becomes) else ''}{outcome_of(entry)}.")
        if isinstance(entry, Becomes):
            yield from _in_full(entry.key)
    elif name in table.VARIABLE_KEYS:
        working = [variable for variable, listed in VARIABLES.items() if isinstance(listed.explanation, Becomes)]
        yield _row(name, f"A mapping of ms-swift's variables for media: {', '.join(working)}.")
    elif keys := _search(name.lower()):
        yield from _by_group(keys)
    else:
        meant = suggestion(name, Config.model_fields)
        yield f"No key has that word. Did you mean {meant}?" if meant else "No key has that word. Try --help all."


def _foreign_entry(name: str) -> Entry | None:
    if name in table.SHARED_KEYS:
        return table.SHARED_KEYS[name]
    if name in table.KEYS_OUTSIDE_GRPO:
        return table.KEYS_OUTSIDE_GRPO[name]
    if name in ALIASES:
        return Becomes(ALIASES[name])
    if name in REFUSED_KEYS:
        return Refused(*REFUSED_KEYS[name].explanation)
    if noticed := look_up(name, NOTICED_KEYS):
        return Idle(noticed.explanation)
    listed = look_up(name, SWIFT_KEYS) or VARIABLES.get(name)
    return listed.explanation if listed else None


def _other_names(key: str) -> list[str]:
    names = [name for name, own in ALIASES.items() if own == key]
    entries: dict[str, Entry] = {**table.KEYS, **table.SHARED_KEYS, **table.KEYS_OUTSIDE_GRPO, **table.VARIABLES}
    for listed, entry in entries.items():
        if isinstance(entry, Becomes) and entry.key == key:
            names += [name for name in listed.split() if name != key]
    return list(dict.fromkeys(names))


def _search(word: str) -> list[str]:
    """Returns the keys that have the word in one of their names, in their help or in their group's title."""
    found = []
    for group in groups():
        for key in group.own_keys():
            texts = [key, *_other_names(key), meaning_of(key), group.title]
            if word in " ".join(texts).lower():
                found.append(key)
    return found


def _by_group(keys: Iterable[str]) -> Iterator[str]:
    wanted = set(keys)
    for group in groups():
        if rows := [_own_row(key) for key in group.own_keys() if key in wanted]:
            yield f"{group.title}:"
            yield from rows


def _in_full(key: str) -> Iterator[str]:
    yield _own_row(key)
    if names := _other_names(key):
        yield _row("", f"Other programs' names: {', '.join(names)}.")
    for kind, defaults in table.DEFAULTS.items():
        if key in defaults:
            yield _row("", f"In a command for ms-swift, the default for {kind} is {str(defaults[key]).lower()}.")
    yield _row("", f"Another value on resuming: {Config.on_resuming(key).value.lower()}.")


def _own_row(key: str) -> str:
    default = default_of(key)
    return _row(f"{key}={default}" if default else key, meaning_of(key))


def _row(name: str, markdown: str) -> str:
    """Lays out a name and its text in two columns. A long name gets a line of its own."""
    width = max(2 * _NAME_WIDTH, min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns))
    indent = " " * _NAME_WIDTH
    plain = markdown.replace("`", "").replace("\\|", "|")
    text = textwrap.fill(plain, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    label = f"  {name}  "
    if len(label) > _NAME_WIDTH:
        return f"{label.rstrip()}\n{text}"
    return label + text[len(label) :]
