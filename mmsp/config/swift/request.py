"""What the user has asked for, in the words that were written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

Values = dict[str, Any]  # Values of mmsp's own keys.
MODEL_KEYS = ("model", "adapters")  # Every command of ms-swift has one of these.
_TRUTH = TypeAdapter(bool)


class BadValue(Exception):
    """A key cannot be translated. The message follows `KEY is VALUE:`."""


@dataclass(frozen=True)
class Request:
    stated: Mapping[str, Any]
    command: str = "train"
    notices: list[str] = field(default_factory=list)  # Translating adds to them.

    @property
    def is_for_swift(self) -> bool:
        """Whether the model is named as ms-swift names it. No config of LLaMA-Factory or of mmsp does that."""
        return any(self.has(key) for key in MODEL_KEYS) and not self.has("model_name_or_path")

    @property
    def stage(self) -> str:
        """The value of the later of `stage` and `rlhf_type`, which is empty if neither is stated."""
        stages = [value for key, value in self.stated.items() if key in ("stage", "rlhf_type") and value is not None]
        return str(stages[-1]) if stages else ""

    @property
    def is_grpo(self) -> bool:
        return self.stage == "grpo"

    @property
    def uses_a_result(self) -> bool:
        """Whether the command stands for `swift infer` or `swift export`, and not for training."""
        return self.command in ("predict", "chat", "export", "serve")

    @property
    def runs_the_model(self) -> bool:
        """An export reads no media and computes nothing, so limits and precision must not change what it writes."""
        return self.command != "export"

    def has(self, key: str) -> bool:
        return self.stated.get(key) is not None

    def says(self, key: str, wanted: bool) -> bool:
        """Whether a switch is stated with that value."""
        try:
            return truth(self.stated.get(key)) is wanted
        except BadValue:
            return False


def truth(value: Any) -> bool:
    try:
        return _TRUTH.validate_python(value)
    except ValidationError:
        raise BadValue("It must be true or false") from None


def words(value: Any) -> list[str]:
    """Returns the items of a value that may be one word or a list."""
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) for item in items]


def unsupported(feature: str, nearest: str) -> BadValue:
    return BadValue(f"mmsp does not support {feature}. {nearest}")
