"""Ends every rank, with one message, when one of them dies, freezes or fails alone.

Collectives cannot do that, since they are what hangs. This uses the ranks' shared store, from threads of its own.
"""

import json
import os
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from types import TracebackType
from typing import Any, NoReturn, Protocol

import torch.distributed as dist

from mmsp.console import show
from mmsp.distributed.caller import tell_caller_of_failure
from mmsp.distributed.memory import is_out_of_memory, out_of_memory_message
from mmsp.distributed.world import World
from mmsp.errors import USER_ERRORS, RankFailure
from mmsp.progress import close_display
from mmsp_processors.media.secrets import without_secrets

# These two are keys in the ranks' store.
_ALARM = "alarm"
_FIRST_ERROR = "first error"
_BEAT_SECONDS = 0.5
_ROLL_CALL_SECONDS = 3


@dataclass(frozen=True)
class Alarm:
    """Holds what the first rank to notice a failure tells the others."""

    status: int = 1
    all_alive: bool = False  # Whether a rank met an error, and is still there to take part in a save.
    remedy: dict[str, Any] = field(default_factory=dict)  # The keys with which the run can go on.
    sender: str = ""


class Rescue(Protocol):
    """Defines what a command does between one rank's error and the end of all ranks."""

    def remedy(self, error: BaseException) -> dict[str, Any]:
        """Returns the keys that avoid the error, if there are any. The rank that met it calls this."""

    def __call__(self, remedy: dict[str, Any]) -> None:
        """Saves what it can. All ranks call it, from any thread, while their main threads may hang in a collective."""


def _is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())


class Watchdog:
    """Watches the ranks within its context. Each rank counts up a heartbeat, and watches the next rank's."""

    def __init__(self, world: World, seconds: float, rescue: Rescue | None = None) -> None:
        self._world = world
        self._store = world.store
        self._seconds = seconds
        self._rescue = rescue
        self._closed = threading.Event()
        self._store_answered_at = time.monotonic()
        self._leaving = threading.Lock()  # The thread that ends the process takes it for good.
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._store_watcher = threading.Thread(target=self._watch_store, daemon=True)

    def __enter__(self) -> None:
        if self._world.size > 1:
            self._heartbeat.start()
            self._store_watcher.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._leaving:  # An error that follows from the alarm is no news.
            pass
        if self._world.size == 1:
            return
        if error is None or isinstance(error, (*USER_ERRORS, KeyboardInterrupt)):
            self._closed.set()
            # A thread that lets go of the store while Python shuts down would abort the process.
            for thread in (self._heartbeat, self._store_watcher):
                thread.join(timeout=2)
        elif _is_lost_peer(error) and not is_out_of_memory(error, self._world.device):
            self._roll_call(error)
        else:
            self._fail_alone(error)

    def _fail_alone(self, error: BaseException) -> NoReturn:
        """Raises the alarm for an error that only this rank has met."""
        rank = self._world.rank
        remedy = self._rescue.remedy(error) if self._rescue else {}
        status = 2  # The user can mend it.
        if remedy:
            message = f"Rank {rank} is out of memory."
        elif is_out_of_memory(error, self._world.device):
            message = f"error: rank {rank}: {out_of_memory_message(error)}"
        elif isinstance(error, RankFailure | OSError):
            message = f"error: rank {rank}: {error}"
        else:
            message = f"error: rank {rank} failed.\n{''.join(traceback.format_exception(error))}"
            status = 1
        self._end(message, Alarm(status, all_alive=True, remedy=remedy))

    def _beat(self) -> None:
        """Counts up this rank's heartbeat, listens for an alarm, and raises one if the next rank's heartbeat stops."""
        next_rank = (self._world.rank + 1) % self._world.size
        seen_beats = 0
        last_beat_at = time.monotonic()
        with suppress(RuntimeError):  # The store is gone, which the other thread reports.
            while not self._closed.wait(_BEAT_SECONDS):
                self._store.add(f"beat {self._world.rank}", 1)
                if self._store.check([_ALARM]):
                    self._end(message=None, alarm=Alarm())
                beats = self._store.add(f"beat {next_rank}", 0)
                if beats != seen_beats:
                    seen_beats = beats
                    last_beat_at = time.monotonic()
                self._store_answered_at = time.monotonic()
                if self._store_answered_at - last_beat_at > self._seconds:
                    frozen = f"rank {next_rank} has been dead or frozen for {self._seconds:g} s (rank_timeout)."
                    self._end(f"error: {frozen}", Alarm())

    def _watch_store(self) -> None:
        """Ends this rank if the store, which the first rank serves, no longer answers the heartbeat's thread."""
        while not self._closed.wait(_BEAT_SECONDS):
            if time.monotonic() - self._store_answered_at > self._seconds:
                self._lost_first_rank()

    def _lost_first_rank(self, report: str = "") -> NoReturn:
        message = f"error: rank 0 is dead, frozen or out of reach. {report}"
        self._leave(message if self._world.rank == 1 else None, Alarm())

    def _roll_call(self, error: BaseException) -> NoReturn:
        """Finds the rank that may be at fault after this one has lost a peer: all others end up here too.

        A rank that is missing may also be waiting for the one that failed first. So the first error is always reported.
        """
        report = f"Rank {self._world.rank} reported {type(error).__name__}: {' '.join(str(error).split())}"
        try:
            report = self._store.compare_set(_FIRST_ERROR, "", report).decode()
            self._store.set(f"waiting {self._world.rank}", "")
            time.sleep(_ROLL_CALL_SECONDS)
            missing = [str(rank) for rank in range(self._world.size) if not self._store.check([f"waiting {rank}"])]
        except RuntimeError:
            self._lost_first_rank(report)
        cause = "the ranks lost touch"
        if missing:
            cause = f"rank {', '.join(missing)} died, exceeded ddp_timeout, or waits for one that did"
        self._end(f"error: {cause}. {report}", Alarm())

    def _end(self, message: str | None, alarm: Alarm) -> NoReturn:
        """Raises the alarm and ends this rank. Only the first to raise one speaks, and its alarm holds for all."""
        with suppress(RuntimeError):
            sent = json.dumps(asdict(alarm) | {"sender": f"{self._world.rank} {threading.get_ident()}"})
            first = self._store.compare_set(_ALARM, "", sent).decode()
            if first != sent:
                message = None
                alarm = Alarm(**json.loads(first))
        self._leave(message, alarm)

    def _leave(self, message: str | None, alarm: Alarm) -> NoReturn:
        self._leaving.acquire()
        try:
            if message:
                show(f"mmsp: {without_secrets(message)}")
            if alarm.all_alive and self._rescue:
                self._rescue(alarm.remedy)
            if message:
                tell_caller_of_failure(message.removeprefix("error: "))
            close_display()
            time.sleep(1)  # The others must see the alarm while the store is still there.
        finally:
            os._exit(alarm.status)
