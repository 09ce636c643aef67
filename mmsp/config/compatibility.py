"""Turns what a config of LLaMA-Factory says into mmsp's own keys, with notices and with all of its problems."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mmsp.config.foreign_keys import ALIASES, NOTICED, REFUSED, REFUSED_VALUES, SAME_VALUES
from mmsp.config.typos import shown_name, swallowed_secret
from mmsp.errors import UserError
from mmsp_processors.text.templates import TEMPLATES

# Environment variables of LLaMA-Factory and ms-swift that would change the data.
VARIABLES = {
    "USE_OPENMIND_HUB": "mmsp downloads from the Hugging Face Hub and from ModelScope",
    "IMAGE_PLACEHOLDER VIDEO_PLACEHOLDER": "the placeholders are always <image> and <video>",
    "MAX_PIXELS MIN_PIXELS IMAGE_MAX_TOKEN_NUM IMAGE_MIN_TOKEN_NUM": "set image_max_pixels or image_min_pixels",
    "VIDEO_MAX_PIXELS VIDEO_TOTAL_PIXELS VIDEO_MAX_TOKEN_NUM": "set video_max_pixels",
    "VIDEO_MIN_PIXELS VIDEO_MIN_TOKEN_NUM": "set video_min_pixels",
    "FPS NFRAMES FPS_MAX_FRAMES FPS_MIN_FRAMES": "set video_fps or video_maxlen",
    "ROOT_IMAGE_DIR": "set media_dir",
}
LEAST_AREA = 4 * 28 * 28  # Four tokens, the least that Qwen's own preprocessing gives a picture.
_LONGEST_SIDE = 8192
# LLaMA-Factory reads a null in these as "off", and mmsp as the default.
_OFF_IF_NULL = {"max_grad_norm": "0", "freeze_vision_tower": "false", "freeze_multi_modal_projector": "false"}

_NULL_IS_A_VALUE = ("enable_thinking", "quantization_bit")


def _read_max_length(value: Any, own: dict[str, Any], notices: list[str], problems: list[str]) -> None:
    """ms-swift's `max_length` is the limit of a sample, and LLaMA-Factory's is that of a generated sequence."""
    if "cutoff_len" not in own:
        own["cutoff_len"] = value
        notices.append(f"max_length {value} is read as cutoff_len, as in ms-swift. max_new_tokens limits an answer.")
        return
    with suppress(TypeError, ValueError):  # The check of `cutoff_len` names a bad value of its own.
        if float(value) > float(own["cutoff_len"]):
            problems.append(
                f"max_length is {value} and cutoff_len is {own['cutoff_len']}, and either may be meant to limit a "
                "sample. Remove max_length, and give that limit as cutoff_len. max_new_tokens limits an answer."
            )
            return
    notices.append("max_length changes nothing: cutoff_len limits a sample, and max_new_tokens an answer.")


def _check_resolution(key: str, value: Any) -> list[str]:
    """Early versions of LLaMA-Factory took it for a picture's longer side, and later ones for its area."""
    try:
        number = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return []  # The key's own check names it.
    advice = f"For a side of {number} pixels, write {ALIASES[key]}: {number**2}."
    if 0 < number < LEAST_AREA:
        raise UserError(
            f"{key} is {number}. Older versions of LLaMA-Factory read that as the length of a side, but it is now an "
            f"area, which would leave a picture fewer than four tokens. {advice}"
        )
    return [f"{key} is read as an area, and not as a side. {advice}"] if number <= _LONGEST_SIDE else []


def _by_key(table: Mapping[str, Any]) -> dict[str, tuple[list[str], Any]]:
    """For each name in a table, the values after its `=`, and its entry."""
    parts = ((name.partition("="), entry) for names, entry in table.items() for name in names.split())
    return {key: (values.split(","), entry) for (key, _, values), entry in parts}


_NOTICED, _REFUSED, _REFUSED_VALUES = _by_key(NOTICED), _by_key(REFUSED), _by_key(REFUSED_VALUES)
FOREIGN = [key for key in (*ALIASES, *_NOTICED, *_REFUSED, "max_length") if not key.endswith("*")]


def _idle_reason(key: str) -> str | None:
    starts = (entry for name, (_, entry) in _NOTICED.items() if name.endswith("*") and key.startswith(name[:-1]))
    return _NOTICED[key][1] if key in _NOTICED else next(starts, None)


def is_foreign(key: str) -> bool:
    return key in FOREIGN or bool(_idle_reason(key))


def _asks_for_nothing(value: Any, harmless: Sequence[str]) -> bool:
    text = str(value or "").lower()
    with suppress(ValueError):
        text = f"{float(text):g}"
    return text in ("", "0", "false", "f", "no", "n", *harmless)


def changes_nothing(keys: Sequence[str], reason: str) -> str:
    subject = f"{', '.join(keys[:-1])} and {keys[-1]} change" if keys[1:] else f"{keys[0]} changes"
    return f"{subject} nothing: {reason}."


def _refusal(key: str, value: Any, feature: str, nearest: str) -> str:
    return f"{key} is {value!r}: mmsp does not support {feature}. {nearest}."


def refused_value(key: str, value: Any) -> str | None:
    """For a value that one of mmsp's own keys does not take: why, if LLaMA-Factory has it."""
    values, entry = _REFUSED_VALUES.get(key, ([], None))
    return _refusal(key, value, *entry) if "*" in values or value in values else None


class Translation(NamedTuple):
    values: dict[str, Any]
    notices: list[str]
    problems: list[str]


def translate(values: Mapping[str, Any], known: Collection[str]) -> Translation:
    """Of two names for one key, the later counts.

    A null value stands for the key's default, except in `_NULL_IS_A_VALUE`.
    """
    own: dict[str, Any] = {}
    names: dict[str, str] = {}
    idle: dict[str, list[str]] = defaultdict(list)
    notices: list[str] = []
    problems: list[str] = []
    max_length = None
    for name, value in values.items():
        key = ALIASES.get(name, name)
        if secret := swallowed_secret(value):
            advice = "Give each key its own value, and in a config its own line with no indent."
            problems.append(f"The value of {shown_name(name)} has {secret} in it. {advice}")
        elif key in known:
            if value is None and names.get(key):
                continue
            if own.get(key) is not None:
                notices.append(f"{names[key]} changes nothing: {name} is the same key, and comes later.")
            own[key], names[key] = SAME_VALUES.get(key, {}).get(str(value), value), name
            if own[key] is not value:
                notices.append(f"{key} {value} runs as {own[key]}, which computes the same.")
        elif key == "max_length":
            max_length = value
        elif key in _REFUSED:
            harmless, entry = _REFUSED[key]
            if key == "tool_format" and (named := TEMPLATES.get(str(values.get("template")))):
                harmless = ["qwen3_5" if named.xml else "qwen"]
            if not _asks_for_nothing(value, harmless):
                problems.append(_refusal(key, value, *entry))
        elif reason := _idle_reason(key):
            if value is not None:
                idle[reason].append(key)
        elif key != "local_rank":  # Launchers add it; the environment says the same.
            close = difflib.get_close_matches(key, [*known, *FOREIGN], n=1)
            problems.append(f"Unknown key {shown_name(key)}." + (f" Did you mean {close[0]}?" if close else ""))
    notices += [changes_nothing(keys, reason) for reason, keys in idle.items()]
    for key, name in names.items():
        try:
            notices += _check_resolution(name, own[key]) if name in ("image_resolution", "video_resolution") else []
        except UserError as error:
            problems.append(str(error))
        if own[key] is None and key in _OFF_IF_NULL:
            notices.append(f"{key} is null, so it has its default. To turn it off, write {_OFF_IF_NULL[key]}.")
    own = {key: value for key, value in own.items() if value is not None or key in _NULL_IS_A_VALUE}
    if max_length is not None:
        _read_max_length(max_length, own, notices, problems)
    return Translation(own, notices, problems)
