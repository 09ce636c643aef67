"""Runs the integer program of `plan_solver: milp` ahead of the steps, so that it never holds one up."""

import hashlib
import json
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from mmsp.planning.milp import plan_by_program
from mmsp.planning.planner import Planner
from mmsp.planning.types import Assignment, Plan, Workload

_SECONDS_A_STEP = 10
_UNSOLVED = "[]"  # This is an empty plan.


def _key(samples: Sequence[Workload]) -> str:
    return "plan " + hashlib.sha256(repr(list(samples)).encode()).hexdigest()[:32]


def _encode(plan: Plan) -> str:
    micro_batches = []
    for groups in plan:
        micro_batches.append([[group.ranks.start, group.ranks.stop, group.samples] for group in groups])
    return json.dumps(micro_batches)


def _decode(text: bytes) -> Plan:
    plan = []
    for groups in json.loads(text):
        plan.append(tuple(Assignment(range(start, stop), tuple(samples)) for start, stop, samples in groups))
    return tuple(plan)


class SolverAhead:
    """Acts as a planner, and within its context solves the coming steps in a thread. The ranks take turns at that.

    A plan is whatever was first written under its key in the ranks' shared store: the program's, or else the mark of a
    rank that needed it sooner and took the heuristic's. So all ranks hold the same one, whatever the timing.
    """

    def __init__(self, planner: Planner, steps: Iterable[Sequence[Workload]], store: Any, rank: int) -> None:
        self._planner = planner
        self._store = store
        self._closed = False
        self._steps_ahead = threading.Semaphore(2 * planner.cluster.ranks + 8)
        self._thread = threading.Thread(target=self._solve_steps, args=(steps, rank), daemon=True)

    def __enter__(self) -> "SolverAhead":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._steps_ahead.release()
        self._thread.join()

    def __call__(self, samples: Sequence[Workload]) -> Plan:
        self._steps_ahead.release()
        plan = _decode(self._write_if_absent(samples, _UNSOLVED))
        return plan or self._planner(samples)

    def _write_if_absent(self, samples: Sequence[Workload], text: str) -> bytes:
        """Returns what the store holds for the step afterwards."""
        return self._store.compare_set(_key(samples), "", text)

    def _solve_steps(self, steps: Iterable[Sequence[Workload]], rank: int) -> None:
        for step, samples in enumerate(steps):
            self._steps_ahead.acquire()
            if self._closed:
                return
            has_turn = step % self._planner.cluster.ranks == rank
            if has_turn and not self._store.check([_key(samples)]):
                self._solve(samples)

    def _solve(self, samples: Sequence[Workload]) -> None:
        """Offers the program's plan to all ranks, unless it is slower than the heuristic's."""
        prices = self._planner.prices(samples)
        plan = plan_by_program(prices, self._planner.max_tokens, _SECONDS_A_STEP)
        if plan and prices.of_plan(plan) <= prices.of_plan(self._planner(samples)):
            self._write_if_absent(samples, _encode(plan))
