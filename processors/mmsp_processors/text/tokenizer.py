"""Tokenises text so that a control token typed in a row, such as <|im_end|>, stays plain text."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

from jinja2 import TemplateError

from mmsp_processors.errors import RowError
from mmsp_processors.notes import Note

# Valid text never holds a lone surrogate, so one can mark escaped text without being forged.
_ESCAPE = "\ud800"
_QWEN_CONTROL = re.compile(
    r"<\|(im_start|im_end|endoftext|vision_start|vision_end|vision_pad|image_pad|video_pad)\|>|<(image|video|audio)>"
)
# Templates write these too, but they belong to a message's own text.
_CONTENT = re.compile(r"</?(think|tool_call|tool_response)>")
_UNFINISHED = re.compile(r"<[^<>\s]*+\Z")
_TYPED = "The chat template and the media place those tokens, so remove them from the rows unless they are quoted."
# A tokenizer needs over a hundred bytes for each character, so it gets long text in blocks.
_BLOCK_CHARACTERS = 2**20
_LAST_WORD_START = re.compile(r".*(?:\S(?= )|\n(?=\S))", re.DOTALL)

# This pattern cuts before each space that follows a character which is not white space.
_WORD = re.compile(r".[^ ]*(?:(?<=\s) [^ ]*)*", re.DOTALL)
_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# From Qwen3.5 on, combining marks count as letters.
_QWEN_SPLITS = (_SPLIT % (r"\p{L}", r"\p{L}"), _SPLIT % (r"[\p{L}\p{M}]", r"\p{L}\p{M}"))
_CACHED_WORDS = 200_000
_LONGEST_CACHED_WORD = 100


def sealed(text: str) -> str:
    """Marks the end of an escaped text, so that it cannot join what follows it into a control token."""
    return text + _ESCAPE if _UNFINISHED.search(text) else text


def _encodes_words_apart(tokenizer: Any) -> bool:
    """Whether the tokenizer splits text as Qwen's does, so that no token crosses a cut of `_WORD`."""

    def state(part: Any) -> dict[str, Any]:
        return json.loads(part.__getstate__()) if part else {}

    steps = state(tokenizer.pre_tokenizer).get("pretokenizers", [])
    added = tokenizer.get_added_tokens_decoder().values()
    return (
        [step["type"] for step in steps] == ["Split", "ByteLevel"]
        and steps[0]["pattern"].get("Regex") in _QWEN_SPLITS
        and not steps[1]["add_prefix_space"]
        and state(tokenizer.normalizer).get("type") in (None, "NFC")
        and not any(" " in token.content or token.lstrip or token.rstrip for token in added)
    )


def _control_tokens(tokenizer: Any, special: dict[str, int]) -> set[str]:
    """Returns the special tokens that mark turns, media or the ends of a text. Rows may use any other."""
    template_text = "".join(re.findall(r"<\|[^<>\s]+\|>", str(tokenizer.chat_template)))
    # Rendering finds the tokens that a template puts together from a role's name.
    template_text += _render_example(tokenizer)
    ends = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
    by_template = {token for token in special if token in template_text and not _CONTENT.fullmatch(token)}
    return by_template | {token for token in special if token in ends or _QWEN_CONTROL.fullmatch(token)}


def _render_example(tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        return ""
    dialogue = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user")]
    for messages in (dialogue, dialogue[1:]):
        with suppress(TemplateError, TypeError, ValueError):  # Some templates refuse a system message.
            return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return ""


def _blocks(text: str) -> Iterator[str]:
    """Cuts long text where a word or a line starts, which changes no id. A block with neither is cut at its limit."""
    start = 0
    while len(text) - start > _BLOCK_CHARACTERS:
        limit = start + _BLOCK_CHARACTERS
        match = _LAST_WORD_START.match(text, start, limit)
        stop = match.end() if match else limit
        yield text[start:stop]
        start = stop
    yield text[start:]


class Tokenizer:
    """Users' text goes through `escape` before a template sees it, and the rendered text through `encode`."""

    def __init__(self, tokenizer: Any) -> None:
        self._plain = copy.deepcopy(tokenizer.backend_tokenizer)
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.encode_special_tokens = True
        added = self._plain.get_added_tokens_decoder()
        self.special = {token.content: number for number, token in added.items() if token.special}
        self._control = _control_tokens(tokenizer, self.special)
        self.control_ids = [self.special[token] for token in self._control]
        longest_first = sorted(self.special, key=len, reverse=True)
        any_special = "|".join(map(re.escape, longest_first)) or "(?!)"  # The latter matches nothing.
        self._special_pattern = re.compile(f"({any_special})")
        # A token that a user adds may be set to take in the white space beside it.
        words = [token for token in added.values() if token.special and token.content not in self._control]
        self._strips_left = {token.content for token in words if token.lstrip}
        self._strips_right = {token.content for token in words if token.rstrip}
        # Words are cached, since a row of about 125 words then takes 0.07 ms of CPU time to tokenise.
        # `encode_batch_fast` alone takes 0.26 ms, even on 128 rows at once, which slows preprocessing by 70%.
        self._encode_cached = lru_cache(_CACHED_WORDS)(self._encode_plain)
        self._by_words = _encodes_words_apart(self._plain)

    def escape(self, text: str, notes: set[Note]) -> str:
        """Breaks up each control token in a row's text with marks that `encode` removes again."""
        try:
            text.encode()
        except UnicodeEncodeError:
            advice = "if the file is in another encoding, save it as UTF-8"
            raise RowError(f"its text is not valid Unicode; {advice}") from None

        def escaped(match: re.Match[str]) -> str:
            token = match[0]
            if token not in self._control:
                return token
            notes.add(Note("the typed control token {} is plain text", token, _TYPED))
            return _ESCAPE.join(token)

        return self._special_pattern.sub(escaped, text)

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(self.encode_blocks(text)))

    def encode_blocks(self, text: str) -> Iterator[Iterable[int]]:
        """Yields the ids of `encode`, a bounded number at a time."""
        pieces = self._special_pattern.split(text)  # The special tokens get the odd indices.
        if self._strips_left or self._strips_right:
            self._strip_beside_tokens(pieces)
        for index, piece in enumerate(pieces):
            if index % 2:
                yield (self.special[piece],)
            elif piece:
                yield from map(self._encode_block, _blocks(piece))

    def _strip_beside_tokens(self, pieces: list[str]) -> None:
        for index in range(1, len(pieces), 2):
            if pieces[index] in self._strips_left:
                pieces[index - 1] = pieces[index - 1].rstrip()
            if pieces[index] in self._strips_right:
                pieces[index + 1] = pieces[index + 1].lstrip()

    def _encode_block(self, text: str) -> list[int]:
        words = _WORD.findall(text) if self._by_words else [text]
        ids: list[int] = []
        for word in words:
            ids += self._encode_cached(word) if len(word) < _LONGEST_CACHED_WORD else self._encode_plain(word)
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        # The batch call is the one that skips character offsets.
        return self._plain.encode_batch_fast([text.replace(_ESCAPE, "")], add_special_tokens=False)[0].ids
