"""Ends every rank, with one message, when one of them dies, freezes or fails alone.

Collectives cannot do that, since they are what hangs. This uses the ranks' shared store, from threads of its own.
"""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

import torch.distributed as dist

from mmsp.distributed.world import World
from mmsp.errors import USER_ERRORS, RankFailure

_ALARM, _FIRST_ERROR = "alarm", "first error"
_ROLL_CALL_SECONDS = 3


def _is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())


class Watchdog:
    """A context manager. Each rank counts up a heartbeat, and watches the next rank's."""

    def __init__(self, world: World, seconds: float) -> None:
        self._world, self._store, self._seconds = world, world.store, seconds
        self._closed, self._heard = threading.Event(), time.monotonic()
        self._leaving = threading.Lock()  # Taken for good by the thread that ends the process.
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._beat, self._watch_store)]

    def __enter__(self) -> None:
        for thread in self._threads if self._world.size > 1 else ():
            thread.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._leaving:  # An error that follows from the alarm is no news.
            pass
        if error is None or isinstance(error, (*USER_ERRORS, KeyboardInterrupt)) or self._world.size == 1:
            self._closed.set()
            if self._world.size > 1:
                self._threads[0].join(timeout=2)
        elif isinstance(error, RankFailure | OSError):
            self._end(f"rank {self._world.rank}: {error}", 2)
        elif _is_lost_peer(error):
            self._roll_call(error)
        else:
            self._end(f"rank {self._world.rank} failed.\n{''.join(traceback.format_exception(error))}")

    def _beat(self) -> None:
        following, count, changed = (self._world.rank + 1) % self._world.size, 0, time.monotonic()
        with suppress(RuntimeError):  # The store is gone, which the other thread reports.
            while not self._closed.wait(0.5):
                self._store.add(f"beat {self._world.rank}", 1)
                if self._store.check([_ALARM]):
                    self._end(None)
                if (latest := self._store.add(f"beat {following}", 0)) != count:
                    count, changed = latest, time.monotonic()
                self._heard = time.monotonic()
                if self._heard - changed > self._seconds:
                    self._end(f"rank {following} has been dead or frozen for {self._seconds:g} s (rank_timeout).")

    def _watch_store(self) -> None:
        while not self._closed.wait(0.5):
            if time.monotonic() - self._heard > self._seconds:
                self._lost_first_rank()

    def _lost_first_rank(self, report: str = "") -> NoReturn:
        self._leave(f"rank 0 is dead, frozen or out of reach. {report}" if self._world.rank == 1 else None, 1)

    def _roll_call(self, error: BaseException) -> NoReturn:
        """The ranks that lost a peer all end up here, so one that does not may be at fault.

        It may also be waiting for the rank that failed first, such as for lack of memory. So that error is always told.
        """
        report = f"Rank {self._world.rank} reported {type(error).__name__}: {' '.join(str(error).split())}"
        try:
            report = self._store.compare_set(_FIRST_ERROR, "", report).decode()
            self._store.set(f"waiting {self._world.rank}", "")
            time.sleep(_ROLL_CALL_SECONDS)
            missing = [str(rank) for rank in range(self._world.size) if not self._store.check([f"waiting {rank}"])]
        except RuntimeError:
            self._lost_first_rank(report)
        if missing:
            self._end(f"rank {', '.join(missing)} died, exceeded ddp_timeout, or waits for one that did. {report}")
        self._end(f"the ranks lost touch. {report}")

    def _end(self, message: str | None, status: int = 1) -> NoReturn:
        """The first to raise the alarm is the one that speaks."""
        with suppress(RuntimeError):
            mine = f"{self._world.rank} {status} {threading.get_ident()}"
            if (first := self._store.compare_set(_ALARM, "", mine).decode()) != mine:
                message, status = None, int(first.split()[1])
        self._leave(message, status)

    def _leave(self, message: str | None, status: int) -> NoReturn:
        self._leaving.acquire()
        if message:
            print(f"mmsp: error: {message}", file=sys.stderr, flush=True)
        time.sleep(1)  # For the others to see the alarm while the store is still there.
        os._exit(status)
