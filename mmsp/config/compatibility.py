"""Turns what a config of LLaMA-Factory says into mmsp's own keys, with notices and with all of its problems."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mmsp.config.foreign_keys import ALIASES, NOTICED, REFUSED, REFUSED_VALUES, SAME_VALUES
from mmsp.config.typos import shown_name, swallowed_secret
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


class _Entry(NamedTuple):
    """What a table of `foreign_keys` says about one key."""

    values: list[str]  # They stand after the key's `=`.
    explanation: Any


def _by_key(table: Mapping[str, Any]) -> dict[str, _Entry]:
    entries = {}
    for names, explanation in table.items():
        for name in names.split():
            key, _, values = name.partition("=")
            entries[key] = _Entry(values.split(","), explanation)
    return entries


_NOTICED = _by_key(NOTICED)
_REFUSED = _by_key(REFUSED)
_REFUSED_VALUES = _by_key(REFUSED_VALUES)
FOREIGN = [key for key in (*ALIASES, *_NOTICED, *_REFUSED, "max_length") if not key.endswith("*")]


def _idle_reason(key: str) -> str | None:
    """Returns why a key is accepted and changes nothing, if it is such a key."""
    if key in _NOTICED:
        return _NOTICED[key].explanation
    for pattern, entry in _NOTICED.items():
        if pattern.endswith("*") and key.startswith(pattern.removesuffix("*")):
            return entry.explanation
    return None


def is_foreign(key: str) -> bool:
    return key in FOREIGN or bool(_idle_reason(key))


def _asks_for_nothing(value: Any, harmless: Sequence[str]) -> bool:
    text = str(value or "").lower()
    with suppress(ValueError):
        text = f"{float(text):g}"
    return text in ("", "0", "false", "f", "no", "n", *harmless)


def changes_nothing(keys: Sequence[str], reason: str) -> str:
    if len(keys) == 1:
        return f"{keys[0]} changes nothing: {reason}."
    return f"{', '.join(keys[:-1])} and {keys[-1]} change nothing: {reason}."


def _refusal(key: str, value: Any, entry: _Entry) -> str:
    feature, nearest = entry.explanation
    return f"{key} is {value!r}: mmsp does not support {feature}. {nearest}."


def refused_value(key: str, value: Any) -> str | None:
    """Explains why one of mmsp's own keys does not take a value, if LLaMA-Factory has that value."""
    entry = _REFUSED_VALUES.get(key)
    if entry and ("*" in entry.values or value in entry.values):
        return _refusal(key, value, entry)
    return None


class Translation:
    """Turns the stated keys into mmsp's own `values`, and collects the `notices` and the `problems` on the way.

    Of two names for one key, the later counts. A null stands for the key's default, except in `_NULL_IS_A_VALUE`.
    """

    def __init__(self, stated: Mapping[str, Any], known: Collection[str]) -> None:
        self.values: dict[str, Any] = {}
        self.notices: list[str] = []
        self.problems: list[str] = []
        self._stated = stated
        self._known = known
        self._written_as: dict[str, str] = {}  # The name under which the user gave each key.
        self._idle_keys: dict[str, list[str]] = defaultdict(list)  # They are listed by their reason.
        for name, value in stated.items():
            self._add(name, value)
        self.notices += [changes_nothing(keys, reason) for reason, keys in self._idle_keys.items()]
        for key, name in self._written_as.items():
            if name in ("image_resolution", "video_resolution"):
                self._check_resolution(name, self.values[key])
            if self.values[key] is None:
                self._read_null(key)
        max_length = stated.get("max_length")
        if max_length is not None and not swallowed_secret(max_length):
            self._read_max_length(max_length)

    def _add(self, name: str, value: Any) -> None:
        key = ALIASES.get(name, name)
        if secret := swallowed_secret(value):
            advice = "Give each key its own value, and in a config its own line with no indent."
            self.problems.append(f"The value of {shown_name(name)} has {secret} in it. {advice}")
        elif key in self._known:
            self._add_known(key, name, value)
        elif key in _REFUSED:
            self._check_refused(key, value)
        elif reason := _idle_reason(key):
            if value is not None:
                self._idle_keys[reason].append(key)
        elif key not in ("max_length", "local_rank"):  # Launchers add the second, and the environment says the same.
            close = difflib.get_close_matches(key, [*self._known, *FOREIGN], n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            self.problems.append(f"Unknown key {shown_name(key)}.{hint}")

    def _add_known(self, key: str, name: str, value: Any) -> None:
        if value is None and key in self._written_as:
            return
        if self.values.get(key) is not None:
            self.notices.append(f"{self._written_as[key]} changes nothing: {name} is the same key, and comes later.")
        self._written_as[key] = name
        self.values[key] = value
        if same := SAME_VALUES.get(key, {}).get(str(value)):
            self.values[key] = same
            self.notices.append(f"{key} {value} runs as {same}, which computes the same.")

    def _check_refused(self, key: str, value: Any) -> None:
        harmless = _REFUSED[key].values
        template = TEMPLATES.get(str(self._stated.get("template")))
        if key == "tool_format" and template:
            harmless = ["qwen3_5" if template.xml else "qwen"]
        if not _asks_for_nothing(value, harmless):
            self.problems.append(_refusal(key, value, _REFUSED[key]))

    def _check_resolution(self, name: str, value: Any) -> None:
        """Early versions of LLaMA-Factory took it for a picture's longer side, and later ones for its area."""
        try:
            number = int(float(value))
        except (TypeError, ValueError, OverflowError):
            return  # The key's own check names it.
        advice = f"For a side of {number} pixels, write {ALIASES[name]}: {number**2}."
        if 0 < number < LEAST_AREA:
            self.problems.append(
                f"{name} is {number}. Older versions of LLaMA-Factory read that as the length of a side, but it is now "
                f"an area, which would leave a picture fewer than four tokens. {advice}"
            )
        elif number <= _LONGEST_SIDE:
            self.notices.append(f"{name} is read as an area, and not as a side. {advice}")

    def _read_null(self, key: str) -> None:
        if key in _OFF_IF_NULL:
            self.notices.append(f"{key} is null, so it has its default. To turn it off, write {_OFF_IF_NULL[key]}.")
        if key not in _NULL_IS_A_VALUE:
            del self.values[key]

    def _read_max_length(self, value: Any) -> None:
        """ms-swift's `max_length` is the limit of a sample, and LLaMA-Factory's is that of a generated sequence."""
        if "cutoff_len" not in self.values:
            self.values["cutoff_len"] = value
            self.notices.append(
                f"max_length {value} is read as cutoff_len, as in ms-swift. max_new_tokens limits an answer."
            )
            return
        cutoff_len = self.values["cutoff_len"]
        with suppress(TypeError, ValueError):  # The check of `cutoff_len` names a bad value of its own.
            if float(value) > float(cutoff_len):
                self.problems.append(
                    f"max_length is {value} and cutoff_len is {cutoff_len}, and either may be meant to limit a "
                    "sample. Remove max_length, and give that limit as cutoff_len. max_new_tokens limits an answer."
                )
                return
        self.notices.append("max_length changes nothing: cutoff_len limits a sample, and max_new_tokens an answer.")
