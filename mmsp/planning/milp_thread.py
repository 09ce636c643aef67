"""`plan_solver: milp`: the integer program runs ahead of the steps, and never holds one up."""

import hashlib
import json
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from mmsp.planning.milp import plan_by_program
from mmsp.planning.planner import Planner
from mmsp.planning.types import Assignment, Plan, Workload

_SECONDS_A_STEP = 10
_UNSOLVED = "[]"


class SolverAhead:
    """A context manager and a planner. Ranks take turns at solving, each in a thread.

    A plan is whatever was first written under its key in the ranks' shared store: the program's, or else the mark of a
    rank that needed it sooner and took the heuristic's. So all ranks hold the same one, whatever the timing.
    """

    def __init__(self, planner: Planner, steps: Iterable[Sequence[Workload]], store: Any, rank: int) -> None:
        self._planner, self._store, self._closed = planner, store, False
        self._credit = threading.Semaphore(2 * planner.cluster.ranks + 8)
        self._thread = threading.Thread(target=self._solve, args=(steps, rank), daemon=True)

    def __enter__(self) -> "SolverAhead":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._credit.release()
        self._thread.join()

    @staticmethod
    def _key(samples: Sequence[Workload]) -> str:
        return "plan " + hashlib.sha256(repr(list(samples)).encode()).hexdigest()[:32]

    def _solve(self, steps: Iterable[Sequence[Workload]], rank: int) -> None:
        for number, samples in enumerate(steps):
            self._credit.acquire()
            if self._closed:
                return
            if number % self._planner.cluster.ranks == rank and not self._store.check([self._key(samples)]):
                prices = self._planner.prices(samples)
                plan = plan_by_program(prices, self._planner.max_tokens, _SECONDS_A_STEP)
                if plan and prices.of_plan(plan) <= prices.of_plan(self._planner(samples)):
                    listed = [[[g.ranks.start, g.ranks.stop, g.samples] for g in groups] for groups in plan]
                    self._store.compare_set(self._key(samples), "", json.dumps(listed))

    def __call__(self, samples: Sequence[Workload]) -> Plan:
        self._credit.release()
        listed = json.loads(self._store.compare_set(self._key(samples), "", _UNSOLVED))
        plan = tuple(
            tuple(Assignment(range(start, stop), tuple(held)) for start, stop, held in groups) for groups in listed
        )
        return plan or self._planner(samples)
