"""How a key is declared: its type, its default, its help, and what another value of it does to a resumed run."""

import json
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter


class OnResuming(Enum):
    """What happens if a run is resumed with another value of a key. The values are shown in the list of keys."""

    LOCATION = "Allowed only for the same content"
    FIXED = "Refused"
    ANNOUNCED = "Announced"
    FREE = "Free"


def _key(default: Any, help_text: str, on_resuming: OnResuming, **options: Any) -> Any:
    return Field(default, description=help_text, json_schema_extra={"on_resuming": on_resuming.name}, **options)


def location(default: Any, help_text: str) -> Any:
    """Declares a key that says where a model or data lies. A resumed run compares the content."""
    return _key(default, help_text, OnResuming.LOCATION)


def fixed(default: Any, help_text: str, **bounds: Any) -> Any:
    """Declares a key that shapes the data, the objective or the starting weights."""
    return _key(default, help_text, OnResuming.FIXED, **bounds)


def announced(default: Any, help_text: str, **bounds: Any) -> Any:
    """Declares a key that changes the optimisation from the step at which it is changed."""
    return _key(default, help_text, OnResuming.ANNOUNCED, **bounds)


def free(default: Any, help_text: str, **bounds: Any) -> Any:
    """Declares a key that changes only speed, memory or reporting."""
    return _key(default, help_text, OnResuming.FREE, **bounds)


def secret(help_text: str) -> Any:
    """Declares a key that is in no record, and that reaches the ranks through their environment."""
    return _key(None, f"{help_text} It is never written to a file.", OnResuming.FREE, exclude=True, repr=False)


def split_commas(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.split(",") if part.strip()]


def read_mapping(value: Any) -> Any:
    """Reads a mapping that may be JSON text. PyYAML leaves 1e-6 as text, where LLaMA-Factory reads a number."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if not isinstance(value, dict):
        return value
    mapping = {key: read_mapping(item) for key, item in value.items()}
    for key, item in mapping.items():
        if isinstance(item, str):
            with suppress(ValueError):
                mapping[key] = float(item)
    return mapping


def one_or_several(value: Any) -> Any:
    if value is None:
        return []
    return split_commas(value) if isinstance(value, str | list | tuple) else [value]


Names = Annotated[tuple[str, ...], BeforeValidator(split_commas)]
Bits = Annotated[Literal[4], BeforeValidator(lambda value: 4 if value == "4" else value)]
# YAML reads a bare `no` as false.
FalseIsNo = BeforeValidator(lambda value: "no" if value is False else value)


class Keys(BaseModel):
    """A group of keys. `title` is its heading in the list of keys."""

    title: ClassVar[str]
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=()
    )

    @classmethod
    def own_keys(cls) -> list[str]:
        """Returns the group's keys, without those that it inherits from another group."""
        return [key for key in cls.model_fields if key in cls.__annotations__]

    @classmethod
    def on_resuming(cls, key: str) -> OnResuming:
        declared: Any = cls.model_fields[key].json_schema_extra
        return OnResuming[declared["on_resuming"]]

    def stating(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy in which these keys are set. Each value is checked by itself, and not against the others."""
        checked = {key: _validator(type(self), key).validate_python(value) for key, value in values.items()}
        return self.model_copy(update=checked)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with these values. Only those that differ count as set."""
        return self.stating({key: value for key, value in values.items() if value != getattr(self, key)})


@cache
def _validator(group: type[Keys], key: str) -> TypeAdapter[Any]:
    return TypeAdapter(group.model_fields[key].rebuild_annotation())
