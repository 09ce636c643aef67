"""Cuts the tokens of a dialogue without media to `cutoff_len`. A prompt loses its middle, and an answer its end."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from mmsp_processors.errors import RowError
from mmsp_processors.text.truncation import share_budget, share_evenly

_LONGEST_HEADER = 12  # The tokens from a control token to the end of its line, such as "assistant\n" in bytes.
_LONGEST_OPENING = 40  # The tokens after a prompt's last control token, with an empty thinking block in bytes.
_LEAST_TEXT = 8  # No message is cut to fewer tokens.
_PROTECTED_SHARE = 4  # A long prompt keeps one in this many of the budget's tokens before any go to other messages.


class Piece(NamedTuple):
    """A prompt or an answer. Its ids have one placeholder for each span of media."""

    ids: list[int]
    supervised: bool
    is_result: bool = False  # True for a prompt that holds only the results of tools.


@dataclass(frozen=True)
class _Part:
    """A piece, and the ranges of its tokens that may be cut. The others mark turns."""

    piece: Piece
    texts: list[range]

    def __len__(self) -> int:
        return len(self.piece.ids)

    @property
    def least(self) -> int:
        """The length of the piece when all its texts are cut as short as they may be."""
        return len(self) - sum(max(0, len(text) - _LEAST_TEXT) for text in self.texts)

    def cut_to(self, lengths: Sequence[int]) -> Piece:
        """Removes the middle of each text, so that it has the given length."""
        ids = self.piece.ids
        remaining = []
        resume_at = 0
        for text, length in zip(self.texts, lengths, strict=True):
            head = length // 2
            tail = length - head
            remaining += ids[resume_at : text.start + head]
            resume_at = text.stop - tail
        return self.piece._replace(ids=remaining + ids[resume_at:])


@dataclass(frozen=True)
class _Prompt:
    """All that stands between two supervised answers."""

    parts: list[_Part]
    history: list[tuple[int, int]]  # The indices of the prompt and the answer of each exchange that may be dropped.

    @property
    def _essential_indices(self) -> list[int]:
        optional = set(chain(*self.history))
        return [index for index in range(len(self.parts)) if index not in optional]

    @property
    def essential(self) -> list[_Part]:
        """The system message, the user's last message, and what directly precedes the answer."""
        return [self.parts[index] for index in self._essential_indices]

    def shortened(self, budget: int) -> list[Piece]:
        essential = self.essential
        protected = budget // _PROTECTED_SHARE
        history_budget = budget - _length(essential)
        if history_budget >= 0:
            size_of = partial(_protected_length, floor=min(history_budget, protected))
            history_indices = self._history_within(history_budget, size_of)
        else:  # The question loses its middle in any case, so it can spare a little for short exchanges before it.
            history_budget = min(protected, budget - _least(essential))
            history_indices = self._history_within(history_budget, size_of=_length)
        history = _cut_evenly([self.parts[index] for index in history_indices], history_budget)
        rest = _cut_evenly(essential, budget - count_tokens(history))
        pieces = dict(zip(history_indices + self._essential_indices, history + rest, strict=True))
        return [pieces[index] for index in sorted(pieces)]

    def _history_within(self, budget: int, size_of: Callable[[Sequence[_Part]], int]) -> list[int]:
        """Drops the oldest exchanges until the others fit, and returns the indices of their parts.

        The first exchange goes last, since it often sets the task.
        """
        sizes = {exchange: size_of([self.parts[index] for index in exchange]) for exchange in self.history}
        total = sum(sizes.values())
        for exchange in self.history[1:] + self.history[:1]:
            if total > budget:
                total -= sizes.pop(exchange)
        return list(chain(*sizes))


class _Size(NamedTuple):
    """The tokens of an exchange."""

    prompt: int
    essential: int  # The prompt without its history.
    protected: int  # The part of the prompt that is not cut to make room for others.
    answer: int


class Cutter:
    """Cuts lists of prompts and answers in turn. No cut touches the markers that open and close a turn."""

    def __init__(self, tokenizer: Any, control_ids: Collection[int], cutoff: int) -> None:
        self._tokenizer = tokenizer
        self._control_ids = list(control_ids)
        self._cutoff = cutoff
        self._ends_line = cache(lambda token: "\n" in tokenizer.decode([token]))

    def cut_question(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Gives the whole budget to a prompt that has no answer yet."""
        prompt = self._prompt(pieces)
        self._require_room(_least(prompt.essential))
        return prompt.shortened(self._cutoff)

    def cut(self, branches: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
        """Cuts each branch. A pair is cut by its longer side, so that both sides keep the same prompt."""
        exchanges_by_branch = [self._exchanges(branch) for branch in branches]
        sizes = []
        for sides in zip(*exchanges_by_branch, strict=True):
            sizes_of_sides = [self._size(prompt, answer) for prompt, answer in sides]
            sizes.append(_Size(*np.max(sizes_of_sides, axis=0).tolist()))
        self._require_room(sizes[0].protected + 1)
        budgets = _prompt_budgets(sizes, self._cutoff)
        return [self._cut_branch(exchanges, budgets) for exchanges in exchanges_by_branch]

    def _cut_branch(self, exchanges: Sequence[tuple[_Prompt, Piece]], budgets: Sequence[int]) -> list[Piece]:
        """Drops the exchanges that have no budget, and cuts the end of the last answer that is left."""
        pieces: list[Piece] = []
        for (prompt, answer), budget in zip(exchanges, budgets, strict=False):
            pieces += [*prompt.shortened(budget), answer]
        last_answer = pieces.pop()
        room = self._cutoff - count_tokens(pieces)
        return [*pieces, last_answer._replace(ids=last_answer.ids[:room])]

    def _require_room(self, tokens: int) -> None:
        if tokens > self._cutoff:
            problem = f"it needs {tokens} tokens even with its messages cut short, and cutoff_len is {self._cutoff}"
            raise RowError(f"{problem}; raise cutoff_len")

    def _size(self, prompt: _Prompt, answer: Piece) -> _Size:
        essential = prompt.essential
        return _Size(
            prompt=_length(prompt.parts),
            essential=_length(essential),
            protected=_protected_length(essential, floor=self._cutoff // _PROTECTED_SHARE),
            answer=len(answer.ids),
        )

    def _exchanges(self, pieces: Sequence[Piece]) -> list[tuple[_Prompt, Piece]]:
        """Pairs each supervised answer with its prompt, which takes in the answers that are not supervised."""
        answer_indices = [index for index in range(1, len(pieces), 2) if pieces[index].supervised]
        if not answer_indices:
            answer_indices = [len(pieces) - 1]
        exchanges = []
        start = 0
        for index in answer_indices:
            exchanges.append((self._prompt(pieces[start:index]), pieces[index]))
            start = index + 1
        return exchanges

    def _prompt(self, pieces: Sequence[Piece]) -> _Prompt:
        """Splits the system turn off the first piece, so that the prompts get the odd indices."""
        first, *later = pieces
        system_length = self._system_length(first.ids)
        system = first._replace(ids=first.ids[:system_length])
        first_prompt = first._replace(ids=first.ids[system_length:])
        pieces = [system, first_prompt, *later]
        prompt_indices = range(1, len(pieces), 2)
        parts = [self._part(piece, is_prompt=index in prompt_indices) for index, piece in enumerate(pieces)]
        last_question = max((index for index in prompt_indices if not pieces[index].is_result), default=None)
        history = [(index, index + 1) for index in prompt_indices[:-1] if index != last_question]
        return _Prompt(parts, history)

    def _system_length(self, ids: list[int]) -> int:
        """Counts the tokens of the system turn that opens a prompt in Qwen's format, or of another format's BOS."""
        if self._tokenizer.decode(ids[:_LONGEST_HEADER]).startswith("<|im_start|>system\n"):
            return ids.index(ids[0], 1)  # The next <|im_start|> ends it.
        return 1 if ids[:1] == [self._tokenizer.bos_token_id] else 0

    def _part(self, piece: Piece, is_prompt: bool) -> _Part:
        """Finds a piece's texts. They lie between its control tokens, each of which has the rest of its line."""
        ids = piece.ids
        controls = np.flatnonzero(np.isin(ids, self._control_ids)).tolist()
        texts = []
        text_start = 0
        for control in controls:
            if control > text_start:
                texts.append(range(text_start, control))
            text_start = max(text_start, self._header_stop(ids, control))
        opens_answer = is_prompt and bool(controls) and len(ids) - controls[-1] <= _LONGEST_OPENING
        if text_start < len(ids) and not opens_answer:
            texts.append(range(text_start, len(ids)))
        return _Part(piece, texts)

    def _header_stop(self, ids: list[int], control: int) -> int:
        """Returns where a control token's line ends. If it does not end soon, the token has no header."""
        first = control + 1
        for index in range(first, min(first + _LONGEST_HEADER, len(ids))):
            if self._ends_line(ids[index]):
                return index + 1
        return first


def count_tokens(pieces: Iterable[Piece]) -> int:
    return sum(len(piece.ids) for piece in pieces)


def _prompt_budgets(all_sizes: Sequence[_Size], cutoff: int) -> list[int]:
    """Returns the tokens for the prompt of each exchange that stays. Only the last of their answers may be cut."""
    sizes = []
    used = 0
    for size in all_sizes:
        if used + size.protected >= cutoff:
            break
        sizes.append(size)
        used += size.protected + size.answer

    protected = sum(size.protected for size in sizes)
    answers = sum(size.answer for size in sizes)
    _, answer_budget = share_budget(sum(size.essential for size in sizes), answers, cutoff)
    earlier_answers = answers - sizes[-1].answer
    answer_budget = max(answer_budget, earlier_answers + 1)
    answer_budget = min(answer_budget, cutoff - protected)
    extras = share_evenly([size.prompt - size.protected for size in sizes], cutoff - answer_budget - protected)
    return [size.protected + extra for size, extra in zip(sizes, extras, strict=True)]


def _cut_evenly(parts: Sequence[_Part], budget: int) -> list[Piece]:
    """Cuts the longest texts to one length, so that a short question beside a long document stays whole."""
    lengths = [len(text) for part in parts for text in part.texts]
    markers = _length(parts) - sum(lengths)
    shares = iter(share_evenly(lengths, budget - markers))
    return [part.cut_to([next(shares) for _ in part.texts]) for part in parts]


def _protected_length(parts: Sequence[_Part], floor: int) -> int:
    """Returns the length below which these parts are not cut to make room for others."""
    return min(_length(parts), max(floor, _least(parts)))


def _length(parts: Iterable[_Part]) -> int:
    return sum(map(len, parts))


def _least(parts: Iterable[_Part]) -> int:
    return sum(part.least for part in parts)
