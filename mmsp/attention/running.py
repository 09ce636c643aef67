"""Keeps attention's running softmax and the running sums of its gradients, in fp32.

Reading and writing such a total costs four times what reading a term does. So with fused operators the terms wait, and
one pass takes several.
"""

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mmsp_models.layers.compiling import Compiled, renamed

Rows = slice | Tensor

MOST_TERMS = 4  # In one pass.
_MOST_WAITING_VALUES = 2**28
_MOST_ROWS_THAT_WAIT = 2**15  # A longer tensor has such large tiles that merging costs little, and memory is short.


def _add_terms(total: Tensor, *terms: Tensor) -> None:
    for term in terms:
        total.add_(term)


def _merge_softmaxes(total: Tensor, total_lse: Tensor, *outputs_and_lses: Tensor) -> None:
    running_lse = total_lse
    for out, lse in zip(outputs_and_lses[::2], outputs_and_lses[1::2], strict=True):
        total.lerp_(out.float(), torch.sigmoid(lse - running_lse))  # That is the new keys' share of the probability.
        running_lse = torch.logaddexp(running_lse, lse)
    total_lse.copy_(running_lse)


class _Fold(Compiled):
    """Takes slices of rows. torch would compile each mix of slices that do and do not start their tensors anew.

    What it compiles for whole tensors serves any slices, so those come first.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(renamed(function, function.__name__))
        self._compiled_kinds: set[Hashable] = set()

    def __call__(self, *tensors: Tensor) -> None:
        kind = tuple((tensor.dtype, tensor.size(1)) for tensor in tensors)
        if kind not in self._compiled_kinds and len(tensors[0]) > 1:
            self._compiled_kinds.add(kind)
            super().__call__(*(tensor.clone() for tensor in tensors))
        super().__call__(*tensors)


def _for_each_count(function: Callable[..., None]) -> dict[int, Compiled]:
    return {count: _Fold(function) for count in range(1, MOST_TERMS + 1)}


class _Term(NamedTuple):
    start: int
    stop: int
    tensors: tuple[Tensor, ...]  # Each is [rows, heads, values].


class _Running:
    """Folds terms that each cover some rows into totals. A single whole term is not copied."""

    _folds: ClassVar[dict[int, Compiled]]  # Each takes the totals, and then the tensors of that many terms.

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._totals: list[Tensor] = []
        self._waiting: list[_Term] = []
        self._fused = False

    def _empty_totals(self) -> list[Tensor]:
        return [self._like.new_zeros(self._like.shape, dtype=torch.float32)]

    @property
    def _starts_whole(self) -> bool:
        return not self._totals and bool(self._waiting) and self._waiting[0][:2] == (0, len(self._like))

    @property
    def _is_one_whole_term(self) -> bool:
        return self._starts_whole and len(self._waiting) == 1

    def _take(self, rows: slice, tensors: tuple[Tensor, ...], fused: bool) -> None:
        self._fused |= fused
        self._waiting.append(_Term(rows.start, rows.stop, tensors))
        room = 0
        if self._fused and len(self._like) <= _MOST_ROWS_THAT_WAIT:
            room = min(MOST_TERMS * self._like.numel(), _MOST_WAITING_VALUES)
        if sum(term.tensors[0].numel() for term in self._waiting) >= room and not self._is_one_whole_term:
            self._fold_waiting()

    def _fold_waiting(self) -> list[Tensor]:
        """Returns the totals."""
        if self._starts_whole:
            self._totals = [tensor.float() for tensor in self._waiting.pop(0).tensors]
        self._totals = self._totals or self._empty_totals()
        terms = self._waiting
        self._waiting = []
        if self._fused:
            self._totals = [total.contiguous() for total in self._totals]
            terms = [term._replace(tensors=tuple(tensor.contiguous() for tensor in term.tensors)) for term in terms]
        bounds = sorted({bound for term in terms for bound in (term.start, term.stop)})
        for start, stop in pairwise(bounds):
            covering = [term for term in terms if term.start <= start < term.stop]
            for first in range(0, len(covering), MOST_TERMS):
                self._fold(start, stop, covering[first : first + MOST_TERMS])
        return self._totals

    def _fold(self, start: int, stop: int, terms: list[_Term]) -> None:
        tensors = [total[start:stop] for total in self._totals]
        for term in terms:
            tensors += [tensor[start - term.start : stop - term.start] for tensor in term.tensors]
        fold = self._folds[len(terms)]
        if self._fused:
            fold(*(tensor.view(-1, tensor.size(-1)) for tensor in tensors))  # One compilation serves any heads.
        else:
            fold.plain(*tensors)

    def _results(self) -> list[Tensor]:
        return list(self._waiting[0].tensors) if self._is_one_whole_term else self._fold_waiting()


class RowSum(_Running):
    """Adds up terms of a tensor that is shaped as `like`."""

    _folds = _for_each_count(_add_terms)

    def add(self, rows: Rows, term: Tensor, fused: bool = False) -> None:
        if isinstance(rows, slice):
            self._take(rows, (term,), fused)
        else:
            (total,) = self._fold_waiting()
            total.index_add_(0, rows, term.float())

    def result(self) -> Tensor:
        (total,) = self._results()
        return total.to(self._like.dtype)


def gradient_sums(*tensors: Tensor) -> list[RowSum]:
    """Returns an empty sum for the gradient of each tensor."""
    return [RowSum(tensor) for tensor in tensors]


class Softmax(_Running):
    """Holds the output and the log-sum-exp of the queries `like` over the keys that have been merged in so far."""

    _folds = _for_each_count(_merge_softmaxes)

    def _empty_totals(self) -> list[Tensor]:
        lse = self._like.new_full((*self._like.shape[:2], 1), -torch.inf, dtype=torch.float32)
        return [*super()._empty_totals(), lse]

    def merge(self, rows: Rows, out: Tensor, lse: Tensor, fused: bool = False) -> None:
        """Merges in the output and the log-sum-exp of the queries `rows` over some further keys."""
        if isinstance(rows, slice):
            self._take(rows, (out, lse[..., None]), fused)
            return
        totals = self._fold_waiting()
        picked = [total[rows] for total in totals]
        _merge_softmaxes(picked[0], picked[1], out, lse[..., None])
        for total, merged in zip(totals, picked, strict=True):
            total[rows] = merged

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._results()
        return out.to(self._like.dtype), lse.squeeze(2)
