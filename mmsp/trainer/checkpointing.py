"""When a run saves: on its schedule, by the clock, at its end, and when it has to stop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmsp.checkpoints.format import Checkpoint
from mmsp.checkpoints.output_dir import LOG_STATE_FILE, STATE_FILE
from mmsp.checkpoints.saver import CheckpointKind, SaveFailed, Saver
from mmsp.checkpoints.writing import prune, rewrite_files
from mmsp.console import say
from mmsp.distributed.world import World
from mmsp.reporting.log import Log, is_due
from mmsp.signals import Caught

_SECONDS_FOR_AN_UPDATE_TO_END = 10  # All ranks leave an update together, so one that takes longer is stuck.


def spelled(keys: dict[str, Any]) -> str:
    """Writes keys as a command line has them."""
    return " and ".join(f"{key}={str(value).lower()}" for key, value in keys.items())


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    updates: int = 0  # The steps that changed the weights.
    epoch: float = 0.0
    best_step: int | None = None
    caught: Caught = field(default_factory=Caught)  # A signal that has asked this rank to stop.


class Checkpointer:
    """All ranks make the same calls."""

    def __init__(self, saver: Saver, log: Log, position: Position, resumed: Checkpoint | None) -> None:
        self._saver, self._log, self.position = saver, log, position
        self.keys, self._world = saver.keys, saver.world
        self._resumable = resumed.folder if resumed else None  # The newest checkpoint that can be resumed,
        self._resumable_step = position.step  # its step,
        self._resumable_since = time.monotonic()  # and when it was saved.
        self._saved: dict[int, CheckpointKind] = {}  # Those in `output_dir` that this run has saved or resumed.
        if resumed and resumed.folder.resolve() == saver.folder(resumed.step).resolve():
            self._saved[resumed.step] = CheckpointKind(resumable=True, temporary=resumed.is_temporary)
        # Held while the weights change or are saved, so that a rescue waits for that.
        self._in_use = threading.RLock()
        self._weights_are_whole = True

    @property
    def has_saved(self) -> bool:
        return bool(self._saved)

    @contextmanager
    def holding_weights(self) -> Iterator[None]:
        """Keeps a rescue out of the body. No rank enters it unless all do."""
        self._world.barrier()
        with self._in_use:
            yield

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        """If the body fails, the weights may be those of no step, and are never saved."""
        self._weights_are_whole = False
        yield
        self._weights_are_whole = True

    def save_if_due(self, total_steps: int) -> None:
        """Saves as `save_strategy` asks, or because `save_minutes` have passed."""
        keys, position = self.keys, self.position
        is_scheduled = is_due(keys.save_strategy, keys.save_steps, position.step, total_steps, position.epoch)
        if is_scheduled or position.best_step == position.step:
            self._save_as_asked()
        minutes = self._world.max_over_ranks(time.monotonic() - self._resumable_since) / 60
        if keys.save_strategy != "no" and minutes >= keys.save_minutes:
            self._save_resumable(self._saver)

    def save_at_end(self) -> None:
        """Saves the last step, so that the run can be trained on from there."""
        if self.keys.save_only_model or {"save_strategy", "save_steps"} & self.keys.model_fields_set:
            self._save_as_asked()
        elif self.position.step not in self._saved:
            try:
                self._save(self._saver, CheckpointKind(resumable=True, temporary=True))
            except SaveFailed as failure:  # The model is far smaller, and may still fit.
                say(f"Warning: {failure} Only the model is saved, so the run cannot be trained on from its last step.")

    def _save_as_asked(self) -> None:
        saved = self._saved.get(self.position.step)
        if self.keys.save_strategy != "no" and (saved is None or (saved.temporary and self.keys.save_only_model)):
            self._save(self._saver, CheckpointKind(self._saver.always_resumable, temporary=False))

    def _save_resumable(self, saver: Saver) -> None:
        if self.position.step > self._resumable_step:
            # A plain model that was asked for at this step gains the optimiser, and stays.
            self._save(saver, CheckpointKind(resumable=True, temporary=self.position.step not in self._saved))

    def _save(self, saver: Saver, kind: CheckpointKind) -> None:
        step = self.position.step
        saver.world.barrier()  # If a rank has failed, the others must wait for it outside the lock.
        with self._in_use:
            saver.save_checkpoint(step, self.position.updates, kind, self._log.save)
            self._saved[step] = kind
            if kind.resumable:
                self._resumable, self._resumable_step = saver.folder(step), step
                self._resumable_since = time.monotonic()

    def add_evaluation(self) -> None:
        """Adds the evaluation that has just ended to the log in this step's checkpoint, if there is one."""
        if self.position.step in self._saved:
            with self._in_use, self._world.raising_on_all_ranks():
                if self._world.rank == 0:
                    folder = self._saver.folder(self.position.step)
                    rewrite_files(folder, (LOG_STATE_FILE, STATE_FILE), self._log.save)

    def prune(self, world: World | None = None) -> None:
        """Removes the checkpoints that this step's makes needless."""
        position, world = self.position, world or self._world
        if position.step in self._saved:
            with world.raising_on_all_ranks():
                if world.rank == 0:
                    protected = position.best_step, self._resumable_step
                    prune(self._saver.output_dir, position.step, protected, self.keys.save_total_limit)

    def save_model(self, ending: dict[str, Any], best: Path | None) -> None:
        """Saves the engine's model, or that of the checkpoint `best`, as the run's result."""
        with self.holding_weights():
            if best:
                self._weights_are_whole = False
            self._saver.save_final(ending, best, self._log.write_summaries)

    def end(self) -> None:
        """Writes the summaries, and records that nothing is left to do."""
        if not self._saver.always_resumable:
            self._resumable_step = self.position.step  # Nothing can be lost any more.
        self.prune()
        with self._world.raising_on_all_ranks():
            if record := self._saver.record:
                self._log.write_summaries()
                self._log.plot()
                record.end()

    @property
    def _can_save(self) -> bool:
        """With `save_strategy: no`, nobody has checked that several nodes share `output_dir`."""
        return self.keys.save_strategy != "no" or self._world.size == self._world.node_size

    def save_for_resuming(self) -> None:
        """Saves the last good step when the ranks have agreed to stop."""
        if self._can_save and self._weights_are_whole:
            self._save_resumable(self._saver)
            self.prune()

    def rescue(self, world: World) -> None:
        """Saves the last good step after one rank has failed alone. It uses only the `control` group of `world`.

        The main thread may hang in a collective meanwhile, but it can never change the weights again.
        """
        is_idle = self._in_use.acquire(timeout=_SECONDS_FOR_AN_UPDATE_TO_END)
        is_savable = is_idle and self._weights_are_whole and self._can_save and self._saver.engine.has_local_state
        states = world.all_gather((is_savable, self.position.step, self._resumable_step))
        if is_savable and len(set(states)) == 1:
            self._save_resumable(replace(self._saver, world=world, gathers=False))
            self.prune(world)

    def keys_for_resuming(self) -> dict[str, Any]:
        """Returns the keys that the same command needs in order to go on, and not to start again."""
        keys: dict[str, Any] = {}
        if self.has_saved and self.keys.overwrite_output_dir:
            keys["overwrite_output_dir"] = False
        if self.has_saved and self.keys.resume_from_checkpoint is False:
            keys["resume_from_checkpoint"] = True
        return keys

    def how_to_resume(self) -> str:
        if not self._resumable and not self._can_save:
            return "Nothing was saved, since save_strategy is no and the nodes may share no disk."
        if not self._resumable:
            return "No checkpoint was saved." if self.position.step else "No step was done yet."
        keys = spelled(self.keys_for_resuming())
        return f"The run resumes from {self._resumable.name}{f' if you set {keys}' if keys else ''}."
