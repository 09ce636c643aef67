"""Decides when a run saves: on its schedule, by the clock, at its end, and when it has to stop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmsp.checkpoints.format import Checkpoint
from mmsp.checkpoints.output_dir import LOG_STATE_FILE, STATE_FILE, named_step
from mmsp.checkpoints.saver import CheckpointKind, SaveFailed, Saver
from mmsp.checkpoints.writing import drop_lent_optimizers, prune, rewrite_files
from mmsp.config.keys import OutputKeys
from mmsp.console import say
from mmsp.distributed.world import World
from mmsp.reporting.log import Log, is_due
from mmsp.signals import Caught

_SECONDS_FOR_AN_UPDATE_TO_END = 10  # All ranks leave an update together, so one that takes longer is stuck.


def spelled(keys: dict[str, Any]) -> str:
    """Writes keys as a command line has them."""
    return " and ".join(f"{key}={str(value).lower()}" for key, value in keys.items())


def condition_for_resuming(stated: OutputKeys) -> str:
    """Returns the words that a promise to go on needs where the user's own keys would start the run again."""
    keys: dict[str, Any] = {}
    if stated.overwrite_output_dir:
        keys["overwrite_output_dir"] = False
    if stated.resume_from_checkpoint is False:
        keys["resume_from_checkpoint"] = "null"
    return f" if you set {spelled(keys)}" if keys else ""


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

    def __init__(
        self, saver: Saver, log: Log, position: Position, resumed: Checkpoint | None, stated: OutputKeys
    ) -> None:
        """`stated` are the keys as the user gave them, which a restart may have changed for `saver`."""
        self._stated = stated
        self._has_saved_model = False
        self._saver = saver
        self._log = log
        self._world = saver.world
        self.position = position
        self.keys = saver.keys
        # These describe the newest checkpoint that can be resumed.
        self._resumable = resumed.folder if resumed else None
        self._resumable_step = position.step
        self._resumable_since = time.monotonic()
        self._saved: dict[int, CheckpointKind] = {}  # This run has saved or resumed these checkpoints in `output_dir`.
        if resumed and resumed.folder.resolve() == saver.folder(resumed.step).resolve():
            self._saved[resumed.step] = CheckpointKind(resumable=True, temporary=resumed.is_temporary)
        # The lock is held while the weights change or are saved, so that a rescue waits for that.
        self._in_use = threading.RLock()
        self._weights_are_whole = True

    @property
    def has_saved(self) -> bool:
        return bool(self._saved) or self._has_saved_model

    @property
    def saved_folders(self) -> dict[int, Path]:
        """The checkpoints that this run has saved or resumed, by step. Some may have been removed since."""
        return {step: self._saver.folder(step) for step in self._saved}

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
        keys = self.keys
        position = self.position
        is_scheduled = is_due(keys.save_strategy, keys.save_steps, position.step, total_steps, position.epoch)
        if is_scheduled or position.best_step == position.step:
            self._save_as_asked()
        minutes = self._world.max_over_ranks(time.monotonic() - self._resumable_since) / 60
        if keys.save_strategy != "no" and minutes >= keys.save_minutes:
            self._save_resumable(self._saver)

    def save_at_end(self, model_comes_next: bool) -> None:
        """Saves the last step, so that the run can be ended or trained on from there."""
        keys = self.keys
        step = self.position.step
        is_scheduled = is_due(keys.save_strategy, keys.save_steps, step, step, self.position.epoch)
        states_a_schedule = not keys.model_fields_set.isdisjoint(("save_strategy", "save_steps"))
        is_asked = is_scheduled or keys.save_only_model or states_a_schedule
        with self.unless_disk_is_full():
            if is_asked:
                self._save_as_asked()
            if keys.save_strategy == "no" or (model_comes_next and not self._saver.always_resumable):
                return
            if step not in self._saved:
                self._save(self._saver, CheckpointKind(resumable=True, temporary=True))
            self._save_resumable(self._saver)

    @contextmanager
    def unless_disk_is_full(self) -> Iterator[None]:
        """Passes over a failed checkpoint of the last step. The model is far smaller, and may still fit."""
        try:
            yield
        except SaveFailed as failure:
            say(f"Warning: {failure} Only the model is saved, so the run cannot be trained on from its last step.")

    def _save_as_asked(self) -> None:
        saved = self._saved.get(self.position.step)
        if self.keys.save_strategy == "no":
            return
        if saved is None:
            self._save(self._saver, CheckpointKind(self._saver.always_resumable, temporary=False))
        elif saved.temporary and self.keys.save_only_model:  # It gains the plain model, and stays.
            self._save(self._saver, CheckpointKind(resumable=True, temporary=False))

    def _save_resumable(self, saver: Saver) -> None:
        if self.position.step > self._resumable_step:
            # A plain model that was asked for at this step gains the optimiser for the time being.
            self._save(saver, CheckpointKind(resumable=True, temporary=self.position.step not in self._saved))

    def _save(self, saver: Saver, kind: CheckpointKind) -> None:
        step = self.position.step
        saver.world.barrier()  # If a rank has failed, the others must wait for it outside the lock.
        with self._in_use:
            saver.save_checkpoint(step, self.position.updates, kind, self._log.save)
            self._saved[step] = kind
            if kind.resumable:
                self._resumable = saver.folder(step)
                self._resumable_step = step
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
        position = self.position
        world = world or self._world
        if position.step in self._saved:
            with world.raising_on_all_ranks():
                if world.rank == 0:
                    protected = position.best_step, self._resumable_step
                    named = named_step(self._stated)
                    prune(self._saver.output_dir, position.step, protected, named, self.keys.save_total_limit)
                    drop_lent_optimizers(self._saver.output_dir, before=self._resumable_step)

    def save_model(self, ending: dict[str, Any], best: Path | None) -> None:
        """Saves the engine's model, or that of the checkpoint `best`, as the run's result."""
        with self.holding_weights():
            if best:
                self._weights_are_whole = False
            self._saver.save_final(ending, best, self._log.write_summaries)
            self._has_saved_model = True

    def end(self) -> None:
        """Writes the summaries, and records that nothing is left to do."""
        self.prune()
        with self._world.raising_on_all_ranks():
            if record := self._saver.record:
                self._log.write_summaries()
                self._log.plot()
                record.end()
        if not self._saver.always_resumable:
            self._resumable_step = self.position.step + 1  # Nothing can be lost any more.
            self.prune()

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

    def how_to_resume(self) -> str:
        if not self._resumable and not self._can_save:
            return "Nothing was saved, since save_strategy is no and the nodes may share no disk."
        if not self._resumable:
            return "No checkpoint was saved." if self.position.step else "No step was done yet."
        condition = condition_for_resuming(self._stated) if self.has_saved else ""
        return f"The run resumes from {self._resumable.name}{condition}."
