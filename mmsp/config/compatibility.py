"""Turns what a config of LLaMA-Factory or ms-swift says into mmsp's own keys, with notices and all of its problems."""

import difflib
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, get_args

from mmsp.config.foreign_keys import ALIASES, NOTICED, REFUSED, REFUSED_VALUES, SAME_VALUES
from mmsp.config.keys import GrpoKeys
from mmsp.config.keys.limits import PIXEL_KEYS
from mmsp.config.names import by_name, look_up
from mmsp.config.stages import STAGES
from mmsp.config.swift import table
from mmsp.config.swift.request import BadValue, Request
from mmsp.config.swift.table import Becomes, Idle, Refused
from mmsp.config.swift.variables import VARIABLES, Variable, read_variables
from mmsp.config.typos import shown_name, shown_value, swallowed_secret
from mmsp_processors.text.templates import TEMPLATES

LEAST_AREA = 4 * 28 * 28  # Four tokens, the least that Qwen's own preprocessing gives a picture.
_LONGEST_SIDE = 8192
# LLaMA-Factory reads a null in these as "off", and mmsp as the default.
_OFF_IF_NULL = {"max_grad_norm": "0", "freeze_vision_tower": "false", "freeze_multi_modal_projector": "false"}

_GRPO_LOSSES = get_args(GrpoKeys.model_fields["loss_type"].annotation)
_NULL_IS_A_VALUE = ("enable_thinking", "quantization_bit")

NOTICED_KEYS = by_name(NOTICED)
REFUSED_KEYS = by_name(REFUSED)
SWIFT_KEYS = by_name(table.KEYS)
_REFUSED_VALUES = by_name(REFUSED_VALUES)
FOREIGN = [key for key in (*ALIASES, *NOTICED_KEYS, *REFUSED_KEYS, "max_length") if not key.endswith("*")]


def is_foreign(key: str) -> bool:
    """Whether LLaMA-Factory has the key, and mmsp has not."""
    return key in FOREIGN or bool(look_up(key, NOTICED_KEYS))


def is_swifts(key: str) -> bool:
    """Whether only ms-swift has the key."""
    return key in table.VARIABLE_KEYS or bool(look_up(key, SWIFT_KEYS))


def suggestion(name: str, own_keys: Collection[str]) -> str | None:
    """Returns the key that a mistyped name stands for, unless that key does nothing or is refused."""
    translated = [key for key, listed in SWIFT_KEYS.items() if isinstance(listed.explanation, Becomes)]
    working = {*own_keys, *ALIASES, "max_length", *translated, *table.VARIABLE_KEYS}
    close = difflib.get_close_matches(name, {*working, *FOREIGN, *SWIFT_KEYS}, n=1)
    return close[0] if close and close[0] in working else None


def _asks_for_nothing(value: Any, harmless: Sequence[str]) -> bool:
    if "true" in harmless:  # The switch is on by default, so that false asks for something.
        return value is None or str(value).lower() in ("true", "t", "yes", "y", "1")
    text = str(value or "").lower()
    with suppress(ValueError):
        text = f"{float(text):g}"
    return text in ("", "0", "false", "f", "no", "n", *harmless)


def changes_nothing(keys: Sequence[str], reason: str) -> str:
    if len(keys) == 1:
        return f"{keys[0]} changes nothing: {reason}."
    return f"{', '.join(keys[:-1])} and {keys[-1]} change nothing: {reason}."


def _refusal(name: str, value: Any, explanation: tuple[str, str]) -> str:
    feature, nearest = explanation
    return f"{name} is {value!r}: mmsp does not support {feature}. {nearest}."


def refused_value(key: str, name: str, value: Any) -> str | None:
    """Explains why one of mmsp's own keys, written as `name`, does not take a value that another program has."""
    entry = _REFUSED_VALUES.get(key)
    if entry and ("*" in entry.values or value in entry.values):
        return _refusal(name, value, entry.explanation)
    return None


def _deepspeed_config(name: str) -> dict[str, Any]:
    stage, offloaded = table.DEEPSPEED[name]
    zero: dict[str, Any] = {"stage": stage}
    zero |= {section: {"device": "cpu", "pin_memory": True} for section in offloaded}
    if stage == 3:
        sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        zero |= dict.fromkeys(sizes, "auto")
    return {"zero_optimization": zero}


def _other_meanings(request: Request) -> dict[str, Becomes]:
    """Returns the keys that ms-swift shares with mmsp or LLaMA-Factory, and that have its meaning in this request."""
    # A run's record has all keys, and so has one of GRPO's losses in any stage.
    has_loss_of_grpo = request.stated.get("loss_type") in _GRPO_LOSSES and not request.has("rlhf_type")
    is_online = request.stage in STAGES and STAGES[request.stage].row_kind == "question"
    entries = {} if is_online or has_loss_of_grpo else dict(table.KEYS_OUTSIDE_GRPO)
    if request.is_for_swift:
        entries |= table.SHARED_KEYS
    if request.is_for_swift and is_online and not request.uses_a_result:
        entries |= table.SAMPLING_KEYS
        if request.is_grpo:
            entries |= table.GRPO_KEYS
    if request.has("external_plugins"):
        entries["reward_funcs"] = table.GRPO_KEYS["reward_funcs"]
    return entries


class Translation:
    """Turns the stated keys into mmsp's own `values`, and collects the `notices` and the `problems` on the way.

    Of two names for one key, the later counts. A null stands for the key's default, except in `_NULL_IS_A_VALUE`.
    """

    def __init__(self, request: Request, known: Collection[str]) -> None:
        self.values: dict[str, Any] = {}
        self.notices = request.notices
        self.problems: list[str] = []
        self.written_as: dict[str, str] = {}  # The name under which the user gave each key.
        self._request = request
        self._known = known
        self._other_meanings = _other_meanings(request)
        self._idle_keys: dict[str, list[str]] = defaultdict(list)  # They are listed by their reason.
        for name, value in request.stated.items():
            self._add(name, value)
        self.notices += [changes_nothing(keys, reason) for reason, keys in self._idle_keys.items()]
        for key, name in self.written_as.items():
            if name in ("image_resolution", "video_resolution"):
                self._check_resolution(name, self.values[key])
            if self.values[key] is None:
                self._read_null(key)
        max_length = request.stated.get("max_length")
        if max_length is not None and not swallowed_secret(max_length) and not request.is_for_swift:
            self._read_max_length(max_length)
        for variable in read_variables(request, self.problems):
            self._add_variable(variable)
        self._read_swift_names()

    def _add(self, name: str, value: Any) -> None:
        key = ALIASES.get(name, name)
        if secret := swallowed_secret(value):
            advice = "Give each key its own value, and in a config its own line with no indent."
            self.problems.append(f"The value of {shown_name(name)} has {secret} in it. {advice}")
        elif name in self._other_meanings and value is not None:
            self._translate(name, value, self._other_meanings[name])
        elif key in self._known:
            self._add_known(key, name, value)
        elif key in REFUSED_KEYS:
            self._check_refused(key, value)
        elif noticed := look_up(key, NOTICED_KEYS):
            if value is not None:
                self._idle_keys[noticed.explanation].append(key)
        elif listed := look_up(key, SWIFT_KEYS):
            if value is not None:
                self._add_swifts(key, value, listed.explanation, harmless=listed.values)
        elif key not in ("max_length", "local_rank", *table.VARIABLE_KEYS):  # Launchers add `local_rank`.
            meant = suggestion(key, self._known)
            hint = f" Did you mean {meant}?" if meant else ""
            self.problems.append(f"Unknown key {shown_name(key)}.{hint}")

    def _add_known(self, key: str, name: str, value: Any) -> None:
        if value is None and key in self.written_as:
            return
        if self.values.get(key) is not None:
            self.notices.append(f"{self.written_as[key]} changes nothing: {name} is the same key, and comes later.")
        self.written_as[key] = name
        self.values[key] = value
        if same := SAME_VALUES.get(key, {}).get(str(value)):
            self.values[key] = same
            self.notices.append(f"{key} {value} runs as {same}, which computes the same.")

    def _add_swifts(self, name: str, value: Any, entry: table.Entry, harmless: Sequence[str]) -> None:
        if isinstance(entry, Becomes):
            self._translate(name, value, entry)
        elif isinstance(entry, Idle):
            self._idle_keys[entry.reason].append(name)
        elif not _asks_for_nothing(value, harmless):
            self.problems.append(_refusal(name, value, entry))

    def _translate(self, name: str, value: Any, entry: Becomes) -> None:
        try:
            values = entry.translate(value, self._request) if entry.translate else {entry.key: value}
        except BadValue as error:
            self.problems.append(f"{name} is {shown_value(name, value)}: {error}.")
            return
        for key, translated in values.items():
            if key not in self.values or str(self.values[key]) != str(translated):
                self._add_known(key, name, translated)

    def _add_variable(self, variable: Variable) -> None:
        """A key overrides a variable. `max_pixels` does not, since ms-swift applies both."""
        harmless, entry = VARIABLES[variable.name]
        if isinstance(entry, Refused):
            if not _asks_for_nothing(variable.value, harmless):
                self.problems.append(_refusal(variable.written_as, variable.value, entry))
            return
        rivals = [key for key in (entry.key, PIXEL_KEYS.get(entry.key)) if key in self.values]
        overriding = [self.written_as[key] for key in rivals if self.written_as[key] != "max_pixels"]
        if overriding:
            if variable.name not in os.environ:  # The notices about the environment name the others.
                self.notices.append(changes_nothing([variable.written_as], f"{overriding[0]} is set"))
            return
        if entry.key in self.values:
            with suppress(TypeError, ValueError):
                if float(self.values[entry.key]) <= float(variable.value):
                    return
        self.values[entry.key] = variable.value
        self.written_as[entry.key] = variable.written_as

    def _read_swift_names(self) -> None:
        """Reads the values by which ms-swift names a template or a DeepSpeed config."""
        template = str(self.values.get("template"))
        if template in table.TEMPLATES and (self._request.is_for_swift or template not in TEMPLATES):
            self.values["template"] = table.TEMPLATES[template]
        deepspeed = str(self.values.get("deepspeed"))
        if deepspeed in table.DEEPSPEED and not os.path.isfile(deepspeed):
            self.values["deepspeed"] = _deepspeed_config(deepspeed)

    def _check_refused(self, key: str, value: Any) -> None:
        harmless = REFUSED_KEYS[key].values
        template = TEMPLATES.get(str(self._request.stated.get("template")))
        if key == "tool_format" and template:
            harmless = ["qwen3_5" if template.xml else "qwen"]
        if not _asks_for_nothing(value, harmless):
            self.problems.append(_refusal(key, value, REFUSED_KEYS[key].explanation))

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
            self.written_as["cutoff_len"] = "max_length"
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
