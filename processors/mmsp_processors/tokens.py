"""Text to ids, such that what a user typed never becomes a control token."""

import copy
import json
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

from mmsp_processors.errors import RowError

# A lone surrogate: valid text never holds one, so it can mark escaped text without being forged.
_ESCAPE = "\ud800"
# Grounding data types these around boxes and names. They carry no structure, so they stay tokens.
_GROUNDING = re.compile(r"<\|(box|quad|object_ref)_(start|end)\|>")


# Cuts before each space that follows a character which is not white space.
_WORD = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")
_QWEN_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
_QWEN_SPLIT += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_REMEMBERED_WORDS = 200_000


def _encodes_words_apart(tokenizer: Any) -> bool:
    """Whether it is Qwen's kind, which always starts a new token where `_WORD` cuts."""

    def state(part: Any) -> dict[str, Any]:
        return json.loads(part.__getstate__()) if part else {}

    steps = state(tokenizer.pre_tokenizer).get("pretokenizers", [])
    added = tokenizer.get_added_tokens_decoder().values()
    return (
        [step["type"] for step in steps] == ["Split", "ByteLevel"]
        and steps[0]["pattern"] == {"Regex": _QWEN_SPLIT}
        and not steps[1]["add_prefix_space"]
        and state(tokenizer.normalizer).get("type") in (None, "NFC")
        and not any(" " in token.content or token.lstrip or token.rstrip for token in added)
    )


class _Remembered(dict[str, list[int]]):
    """Looking a word up is several times as fast as tokenising it."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode

    def __missing__(self, text: str) -> list[int]:
        ids = self._encode(text)
        if len(text) < 100 and len(self) < _REMEMBERED_WORDS:
            self[text] = ids
        return ids


class Tokenizer:
    """Users' text goes through `escape` before a template sees it, and the rendered text through `encode`."""

    def __init__(self, tokenizer: Any) -> None:
        self._plain = copy.deepcopy(tokenizer.backend_tokenizer)
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.encode_special_tokens = True
        added = self._plain.get_added_tokens_decoder()
        self.special = {token.content: number for number, token in added.items() if token.special}
        longest_first = sorted(self.special, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._remembered, self._by_words = _Remembered(self._encode_plain), _encodes_words_apart(self._plain)

    def escape(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowError(
                "its text is not valid Unicode; if the file is in another encoding, save it as UTF-8"
            ) from None
        return self._pattern.sub(lambda m: m[0] if _GROUNDING.fullmatch(m[0]) else _ESCAPE.join(m[0]), text)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for place, piece in enumerate(self._pattern.split(text)):
            if place % 2:
                ids.append(self.special[piece])
            elif piece:
                ids += chain.from_iterable(
                    map(self._remembered.__getitem__, _WORD.findall(piece) if self._by_words else [piece])
                )
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        # The batch call is the one that skips character offsets.
        return self._plain.encode_batch_fast([text.replace(_ESCAPE, "")], add_special_tokens=False)[0].ids
