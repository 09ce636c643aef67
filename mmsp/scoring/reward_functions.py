"""Computes the built-in rewards of a step's completions, and calls the user's own within their time limit."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from mmsp.errors import UserError
from mmsp.scoring.answers import Answer
from mmsp.scoring.awaiting import abandon_event_loop
from mmsp.scoring.built_in import built_in_scores
from mmsp.scoring.functions import Metric, MetricFailed, TrainerState, Values, call_metric

T = TypeVar("T")


class AnsweredRow(NamedTuple):
    dataset: str
    name: str  # Messages call the row this.
    answers: list[Answer]


class _Call(NamedTuple):
    """A function's call that is under way."""

    function: Metric
    rows: Sequence[AnsweredRow]
    future: Future[Values]
    deadline: float


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Starts a thread that the process does not wait for at its end, since a user's function may never return."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@dataclass(frozen=True)
class RewardFunctions:
    by_dataset: Mapping[str, Sequence[str]]  # The names of each dataset's rewards.
    own: Mapping[str, Metric]  # The user's functions, which apply to all datasets. Only the first rank has them.
    timeout: float

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.by_dataset.values() for name in names))

    def __call__(self, rows: Sequence[AnsweredRow], state: TrainerState) -> np.ndarray:
        """Returns [rows, completions, rewards], with NaN where a reward does not apply."""
        names = self.names
        values = np.full((len(rows), len(rows[0].answers), len(names)), np.nan)
        for place, row in enumerate(rows):
            built_in = [name for name in self.by_dataset[row.dataset] if name not in self.own]
            for sample, found in enumerate(built_in_scores(row.answers, built_in)):
                values[place, sample] = [found.scores.get(name, np.nan) for name in names]
        for name, returned in self._call_own(rows, state).items():
            values[:, :, names.index(name)] = np.array(returned, dtype=np.float64).reshape(len(rows), -1)
        return values

    def _call_own(self, rows: Sequence[AnsweredRow], state: TrainerState) -> dict[str, Values]:
        """Async functions run together. The others run one after another, since they need not be safe in threads."""
        functions = self.own.values()
        under_way = [self._start(function, rows, state) for function in functions if function.is_async]
        returned = {call.function.name: self._finish(call, state) for call in under_way}
        for function in functions:
            if not function.is_async:
                returned[function.name] = self._finish(self._start(function, rows, state), state)
        return returned

    def _start(self, function: Metric, rows: Sequence[AnsweredRow], state: TrainerState) -> _Call:
        answers = [answer for row in rows for answer in row.answers]
        future = in_thread(partial(call_metric, function, answers, state))
        return _Call(function, rows, future, deadline=time.monotonic() + self.timeout)

    def _finish(self, call: _Call, state: TrainerState) -> Values:
        try:
            return self._in_time(call)
        except MetricFailed as failure:
            # The function has had all rows at once, so only another call can tell which one it fails on.
            for row in call.rows:
                try:
                    self._in_time(self._start(call.function, [row], state))
                except MetricFailed as of_row:
                    raise UserError(f"{of_row} That was for {row.name}.") from of_row.__cause__
            raise UserError(f"{failure} That was for {_listed(call.rows)}.") from failure.__cause__

    def _in_time(self, call: _Call) -> Values:
        wait([call.future], timeout=max(0, call.deadline - time.monotonic()))
        if not call.future.done():
            abandon_event_loop()
            raise UserError(
                f"The reward {call.function.name} did not return within reward_timeout, which is {self.timeout:g} s, "
                f"for {_listed(call.rows)}."
            )
        return call.future.result()


def _listed(rows: Sequence[AnsweredRow]) -> str:
    return ", ".join(row.name for row in rows)
