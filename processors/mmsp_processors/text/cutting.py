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
_PROTECTED_SHARE = 4  # A long prompt keeps this part of the budget before any of it goes to other messages.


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
        return len(self) - sum(max(0, len(text) - _LEAST_TEXT) for text in self.texts)

    def cut_to(self, lengths: Sequence[int]) -> Piece:
        """Removes the middle of each text, so that it has the given length."""
        ids, kept, done = self.piece.ids, [], 0
        for text, length in zip(self.texts, lengths, strict=True):
            head = length // 2
            kept += ids[done : text.start + head]
            done = text.stop - (length - head)
        return self.piece._replace(ids=kept + ids[done:])


@dataclass(frozen=True)
class _Prompt:
    """All that stands between two supervised answers. `history` lists the places of the exchanges that may go."""

    parts: list[_Part]
    history: list[tuple[int, int]]

    @property
    def _essential_places(self) -> list[int]:
        optional = set(chain(*self.history))
        return [place for place in range(len(self.parts)) if place not in optional]

    @property
    def essential(self) -> list[_Part]:
        """The system message, the user's last message, and what directly precedes the answer."""
        return [self.parts[place] for place in self._essential_places]

    def shortened(self, budget: int) -> list[Piece]:
        essential = self.essential
        room = budget - _length(essential)
        if room >= 0:
            kept = self._history_within(room, partial(_wish, floor=min(room, budget // _PROTECTED_SHARE)))
        else:  # The question loses its middle in any case, so it can spare a little for short exchanges before it.
            room = min(budget // _PROTECTED_SHARE, budget - _least(essential))
            kept = self._history_within(room, _length)
        history = _cut_evenly([self.parts[place] for place in kept], room)
        rest = _cut_evenly(essential, budget - sum(len(piece.ids) for piece in history))
        pieces = dict(zip([*kept, *self._essential_places], [*history, *rest], strict=True))
        return [pieces[place] for place in sorted(pieces)]

    def _history_within(self, room: int, wish: Callable[[Sequence[_Part]], int]) -> list[int]:
        """Drops the oldest exchanges until the others fit. The first goes last, since it often sets the task."""
        wishes = {places: wish([self.parts[place] for place in places]) for places in self.history}
        wished = sum(wishes.values())
        for places in (*self.history[1:], *self.history[:1]):
            if wished > room:
                wished -= wishes.pop(places)
        return list(chain(*wishes))


class _Size(NamedTuple):
    """The tokens of an exchange: its whole prompt, the essential part of that, the least to keep, and its answer."""

    prompt: int
    essential: int
    wish: int
    answer: int


class Cutter:
    """Each branch is a list of prompts and answers in turn. No cut touches the markers that open and close a turn."""

    def __init__(self, tokenizer: Any, control_ids: Collection[int], cutoff: int) -> None:
        self._tokenizer, self._control_ids, self._cutoff = tokenizer, list(control_ids), cutoff
        self._ends_line = cache(lambda token: "\n" in tokenizer.decode([token]))

    def cut_question(self, prompt: Sequence[Piece]) -> list[Piece]:
        """Gives the whole budget to a prompt that has no answer yet."""
        parsed = self._prompt(prompt)
        self._require_room(_least(parsed.essential))
        return parsed.shortened(self._cutoff)

    def cut(self, branches: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
        """Cuts a pair by its longer side, so that both sides keep the same prompt."""
        exchanges = [self._exchanges(branch) for branch in branches]
        sizes = []
        for sides in zip(*exchanges, strict=True):
            of_sides = [self._size(prompt, answer) for prompt, answer in sides]
            sizes.append(_Size(*np.max(of_sides, axis=0).tolist()))
        self._require_room(sizes[0].wish + 1)
        budgets = _prompt_budgets(sizes, self._cutoff)
        return [self._cut_branch(branch, budgets) for branch in exchanges]

    def _cut_branch(self, exchanges: Sequence[tuple[_Prompt, Piece]], budgets: Sequence[int]) -> list[Piece]:
        pieces: list[Piece] = []
        for (prompt, answer), budget in zip(exchanges, budgets, strict=False):
            pieces += [*prompt.shortened(budget), answer]
        last = pieces.pop()
        room = self._cutoff - sum(len(piece.ids) for piece in pieces)
        return [*pieces, last._replace(ids=last.ids[:room])]

    def _require_room(self, tokens: int) -> None:
        if tokens > self._cutoff:
            problem = f"it needs {tokens} tokens even with its messages cut short, and cutoff_len is {self._cutoff}"
            raise RowError(f"{problem}; raise cutoff_len")

    def _size(self, prompt: _Prompt, answer: Piece) -> _Size:
        essential = prompt.essential
        wish = _wish(essential, self._cutoff // _PROTECTED_SHARE)
        return _Size(_length(prompt.parts), _length(essential), wish, len(answer.ids))

    def _exchanges(self, pieces: Sequence[Piece]) -> list[tuple[_Prompt, Piece]]:
        """Pairs each supervised answer with its prompt, which takes in the answers that are not supervised."""
        supervised = [place for place in range(1, len(pieces), 2) if pieces[place].supervised]
        exchanges, start = [], 0
        for place in supervised or [len(pieces) - 1]:
            exchanges.append((self._prompt(pieces[start:place]), pieces[place]))
            start = place + 1
        return exchanges

    def _prompt(self, pieces: Sequence[Piece]) -> _Prompt:
        first, size = pieces[0], self._system_length(pieces[0].ids)
        apart = [first._replace(ids=first.ids[:size]), first._replace(ids=first.ids[size:]), *pieces[1:]]
        parts = [self._part(piece, is_prompt=place % 2 == 1) for place, piece in enumerate(apart)]
        prompts = range(1, len(apart), 2)
        question = max((place for place in prompts if not apart[place].is_result), default=None)
        return _Prompt(parts, [(place, place + 1) for place in prompts[:-1] if place != question])

    def _system_length(self, ids: list[int]) -> int:
        """Counts the tokens of the system turn that opens a prompt in Qwen's format, or of another format's BOS."""
        if self._tokenizer.decode(ids[:_LONGEST_HEADER]).startswith("<|im_start|>system\n"):
            return ids.index(ids[0], 1)
        return 1 if ids[:1] == [self._tokenizer.bos_token_id] else 0

    def _part(self, piece: Piece, is_prompt: bool) -> _Part:
        ids, texts, start = piece.ids, [], 0
        controls = np.flatnonzero(np.isin(ids, self._control_ids)).tolist()
        for place in controls:
            if place > start:
                texts.append(range(start, place))
            line = range(place + 1, min(place + 1 + _LONGEST_HEADER, len(ids)))
            header_end = next((at for at in line if self._ends_line(ids[at])), place)
            start = max(start, header_end + 1)
        opens_answer = is_prompt and bool(controls) and len(ids) - controls[-1] <= _LONGEST_OPENING
        if start < len(ids) and not opens_answer:
            texts.append(range(start, len(ids)))
        return _Part(piece, texts)


def _prompt_budgets(sizes: Sequence[_Size], cutoff: int) -> list[int]:
    """Returns the tokens for the prompt of each exchange that stays. Only the last of their answers may be cut."""
    kept, used = [], 0
    for size in sizes:
        if used + size.wish >= cutoff:
            break
        kept.append(size)
        used += size.wish + size.answer
    wished = sum(size.wish for size in kept)
    answers = sum(size.answer for size in kept)
    _, for_answers = share_budget(sum(size.essential for size in kept), answers, cutoff)
    earlier_answers = answers - kept[-1].answer
    for_answers = min(max(for_answers, earlier_answers + 1), cutoff - wished)
    more = share_evenly([size.prompt - size.wish for size in kept], cutoff - for_answers - wished)
    return [size.wish + extra for size, extra in zip(kept, more, strict=True)]


def _cut_evenly(parts: Sequence[_Part], budget: int) -> list[Piece]:
    """Cuts the longest texts to one length, so that a short question beside a long document stays whole."""
    lengths = [len(text) for part in parts for text in part.texts]
    markers = _length(parts) - sum(lengths)
    shares = iter(share_evenly(lengths, budget - markers))
    return [part.cut_to([next(shares) for _ in part.texts]) for part in parts]


def _wish(parts: Sequence[_Part], floor: int) -> int:
    """The length below which these parts are not cut to make room for others."""
    return min(_length(parts), max(floor, _least(parts)))


def _length(parts: Iterable[_Part]) -> int:
    return sum(map(len, parts))


def _least(parts: Iterable[_Part]) -> int:
    return sum(part.least for part in parts)
