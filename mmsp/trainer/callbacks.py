"""Tells a Python program's callbacks what has happened in its run."""

from collections.abc import Callable

from mmsp.distributed.world import World
from mmsp.events import Event
from mmsp.reporting.log import Log
from mmsp.reporting.summaries import metrics_of
from mmsp.trainer.checkpointing import Checkpointer

# It takes the keyword `event`, returns whether the run is to stop, and raises a `UserError` if a callback fails.
Notify = Callable[..., bool]


class Callbacks:
    """All ranks make the same calls, and only the first passes the events on."""

    def __init__(self, notify: Notify | None, log: Log, checkpointer: Checkpointer, world: World) -> None:
        self._notify = notify
        self._log = log
        self._checkpointer = checkpointer
        self._world = world
        self._told_lines = len(log.history)
        self._told_checkpoints = set(checkpointer.saved_folders)

    def catch_up(self) -> bool:
        """Passes on all that has happened since the last call, and returns whether a callback has asked to stop."""
        events = self._new_events()
        if not events:
            return False
        stops = False
        with self._world.raising_on_all_ranks():
            if self._notify and self._world.rank == 0:
                for event in events:
                    stops |= self._notify(event=event)
        return bool(self._world.max_over_ranks(stops))

    def _new_events(self) -> list[Event]:
        events = []
        for line in self._log.history[self._told_lines :]:
            kind = "log" if "loss" in line else "evaluation"
            events.append(Event(kind, line["current_steps"], metrics_of(line)))
        self._told_lines = len(self._log.history)
        for step, folder in self._checkpointer.saved_folders.items():
            if step not in self._told_checkpoints:
                events.append(Event("checkpoint", step, folder=folder))
                self._told_checkpoints.add(step)
        return events
