"""Says how one row's answer is decoded and where it ends: as the config's keys say, with the row's own on top."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from mmsp.config.keys import GenerationKeys
from mmsp.errors import UserError

ROW_KEYS = ("max_new_tokens", "stop_strings", "do_sample", "temperature", "top_p", "top_k", "repetition_penalty")


@dataclass(frozen=True)
class AnswerSettings:
    """The keys of generation for one answer. A temperature of 0 stands for greedy decoding."""

    max_new_tokens: int
    stop_strings: tuple[str, ...] = ()
    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0

    @classmethod
    def of(cls, keys: GenerationKeys) -> "AnswerSettings":
        greedy = cls(keys.max_new_tokens, keys.stop_strings, keys.repetition_penalty)
        if not keys.samples:
            return greedy
        return replace(greedy, temperature=keys.temperature, top_p=keys.top_p, top_k=keys.top_k)

    @property
    def samples(self) -> bool:
        return self.temperature > 0


def with_row_keys(keys: GenerationKeys, stated: Any, place: str) -> GenerationKeys:
    """Returns the keys with those that a row has `stated` on top. `place` says where they stand, in an error."""
    if not isinstance(stated, Mapping):
        raise UserError(f'{place} must be an object, such as {{"max_new_tokens": 16}}.')
    for key, value in stated.items():
        if value is None:  # A table gives each row the fields of all others.
            continue
        if key not in ROW_KEYS:
            raise UserError(f"{place} cannot hold {key}. The choices are {', '.join(ROW_KEYS)}.")
        try:
            keys = keys.stating({key: value})
        except ValidationError as error:
            raise UserError(f"{place} has the {key} {value!r}: {error.errors()[0]['msg']}.") from None
    if keys.about_equal_samples:
        raise UserError(f"{place} turns sampling off: {keys.about_equal_samples}")
    return keys


def before_stop_string(text: str, stop_strings: Sequence[str]) -> str:
    """Returns the text up to the first stop string in it."""
    starts = [text.index(stop) for stop in stop_strings if stop in text]
    return text[: min(starts, default=len(text))]


def ends_at_stop_string(answer: Sequence[int], stop_strings: Sequence[str], tokenizer: Any) -> bool:
    """Returns whether the answer's last token completes a stop string, given that no earlier token did."""
    if not stop_strings:
        return False
    # A token holds at least a byte. One more is decoded, since some tokenizers drop the space that opens a text.
    most_tokens = max(len(stop.encode()) for stop in stop_strings) + 1
    text = tokenizer.decode(answer[-most_tokens:])
    return any(stop in text for stop in stop_strings)
