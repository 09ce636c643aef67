"""The steps of a run in order, with its evaluations and checkpoints, and how it stops."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mmsp.checkpoints.saver import SaveFailed
from mmsp.console import counted, say
from mmsp.data.batch import Batch
from mmsp.errors import Interrupted, UserError
from mmsp.progress import working
from mmsp.reporting.log import Log, is_due
from mmsp.reporting.throughput import Throughput
from mmsp.scoring.functions import TrainerState
from mmsp.sharded_model.feed import Feed
from mmsp.signals import catching_signals
from mmsp.trainer.batches import Batches
from mmsp.trainer.best import Chooser
from mmsp.trainer.callbacks import Callbacks
from mmsp.trainer.checkpointing import Checkpointer
from mmsp.trainer.evaluation import Evaluation
from mmsp.trainer.step import Step


class Trainer:
    """A save that is due comes before whatever else follows a step, since that may fail."""

    def __init__(
        self,
        step: Step,
        batches: Batches,
        evaluation: Evaluation,
        chooser: Chooser,
        log: Log,
        throughput: Throughput,
        checkpointer: Checkpointer,
        callbacks: Callbacks | None,
    ) -> None:
        self._evaluation = evaluation
        self._step = step
        self._batches = batches
        self._chooser = chooser
        self._log = log
        self._throughput = throughput
        self._checkpointer = checkpointer
        self._callbacks = callbacks
        self._is_asked_to_end = False  # Whether a callback has ended the run.
        self._position = checkpointer.position
        self._world = step.model.world
        self._total = self._batches.sampler.steps
        self._choose()

    def train(self) -> None:
        with catching_signals("Stopping after this step.") as self._position.caught:
            with self._saving_on_errors():
                self._take_steps()
            self._require_updates()
            with self._saving_on_errors():
                self._finish()

    @contextmanager
    def _saving_on_errors(self) -> Iterator[None]:
        """All ranks have agreed on a user's error, and the weights are then those of the last good step."""
        try:
            yield
        except SaveFailed as failure:
            raise UserError(f"{failure} {self._checkpointer.how_to_resume()}") from None
        except UserError as error:
            raise UserError(f"{error} {self._save_for_resuming()}") from None

    def evaluate(self) -> None:
        """Runs the one evaluation of a run that does not train."""
        self._evaluate()
        self._tell_callbacks()
        self._checkpointer.end()

    def _take_steps(self) -> None:
        position = self._position
        if position.step == 0 and self._evaluation.keys.eval_on_start:
            self._evaluate()
            self._tell_callbacks()
        elif 0 < position.step < self._total:
            self._evaluate_if_due()  # The checkpoint may have been saved before its step's evaluation ended.
        if self._ends_early:
            return
        with (
            self._batches.training(position.step) as feed,
            working("Training", self._total, "steps") as progress,
        ):
            progress.done = position.step
            started = time.perf_counter()
            for batch in feed:
                self._take_step(batch, feed, started)
                progress.done = position.step
                progress.status = self._log.time_left
                if position.step < self._total:
                    self._between_steps()
                if self._ends_early:
                    break
                started = time.perf_counter()

    def _between_steps(self) -> None:
        self._checkpointer.save_if_due(self._total)
        self._tell_callbacks()
        self._stop_if_asked()
        self._evaluate_if_due()
        self._checkpointer.prune()

    def _tell_callbacks(self) -> None:
        if self._callbacks and self._callbacks.catch_up():
            self._is_asked_to_end = True

    @property
    def _ends_early(self) -> bool:
        """A run that is asked to end before its first step takes that one, so that it has a model to save."""
        return self._stops_early or (self._is_asked_to_end and self._position.step > 0)

    def _take_step(self, batch: Batch, feed: Feed, started: float) -> None:
        position = self._position
        number = position.step + 1
        if not batch.records:  # All of a step's rows may be listed to be skipped.
            with self._checkpointer.holding_weights():
                position.step = number
                position.epoch = batch.epoch
            return
        budget = self._batches.budget
        budget.begin_step()
        trained, metrics = self._step.train(TrainerState(position.step, self._total, position.epoch), batch, feed)
        with self._checkpointer.holding_weights():
            latest = {"lr": self._step.schedule(number - 1)}
            if trained.plan:
                latest |= self._update(number, trained)
            position.step = number
            position.epoch = batch.epoch
            if trained.plan:
                budget.end_step()
            latest["peak_memory_bytes"] = budget.peak_bytes
            self._log.step(number, batch.epoch, metrics | self._timing(trained, feed, started), latest)

    def _update(self, number: int, batch: Batch) -> dict[str, float]:
        """Updates the weights, and returns what the log says of that."""
        with self._checkpointer.changing_weights():
            grad_norm = self._step.update(number)
        self._step.require_finite(grad_norm, batch)
        if not math.isfinite(grad_norm):
            say(f"Step {number} overflowed fp16 and was skipped. That is how the loss scale finds its level.")
            return {}
        self._position.updates += 1
        return {"grad_norm": grad_norm}

    def _timing(self, batch: Batch, feed: Feed, started: float) -> dict[str, float]:
        waits, encoded = zip(*self._world.all_gather(feed.take_counts()), strict=True)
        encoded_tokens = min(sum(encoded), batch.work.media)  # A side batch is not counted.
        return self._throughput.of_step(batch.work, encoded_tokens, time.perf_counter() - started, max(waits))

    def _evaluate_if_due(self) -> None:
        keys = self._log.keys
        position = self._position
        every = keys.eval_steps or keys.logging_steps
        is_last = position.step == self._total or self._is_asked_to_end
        is_asked = is_last or is_due(keys.eval_schedule, every, position.step, self._total, position.epoch)
        if not is_asked or self._log.has_evaluation(position.step):
            return
        if self._evaluate():
            self._checkpointer.add_evaluation()
            self._checkpointer.save_if_due(self._total)  # The step may be the best now, and time has passed.
            self._tell_callbacks()

    def _evaluate(self) -> bool:
        """Returns whether there was anything to evaluate on."""
        position = self._position
        state = TrainerState(position.step, self._total, position.epoch)
        metrics, shown = self._evaluation(state, before_batch=self._stop_if_asked)
        if metrics:
            with self._world.raising_on_all_ranks():
                self._log.evaluation(position.step, position.epoch, metrics, shown)
            self._choose()
        return bool(metrics)

    def _choose(self) -> None:
        best = self._chooser.best(self._log.history)
        self._best = best
        self._stops_early = self._position.step < self._total and self._chooser.stops(best)
        if best:
            self._position.best_step = best.step
            folder = None if self._checkpointer.keys.save_strategy == "no" else str(best.folder)
            self._log.best = {"best_global_step": best.step, "best_metric": best.value, "best_model_checkpoint": folder}

    def _require_updates(self) -> None:
        if not self._position.updates:
            cause = "skip_rows and skip_media leave no row"
            if any(line.get("frac_reward_zero_std") == 1 for line in self._log.history):
                cause = "All completions of each row got the same reward, so see them with log_completions"
            elif any(line.get("reward") is not None and not line["tokens"] for line in self._log.history):
                cause = "mask_truncated_completions left no completion with an advantage; raise max_completion_length"
            elif any("loss" in line for line in self._log.history):
                cause = "Every step overflowed fp16; use bf16, or a lower loss scale"
            raise UserError(f"No step changed the weights, so no model is saved. {cause}.")

    def _finish(self) -> None:
        takes_best = self._chooser.keys.load_best_model_at_end
        self._checkpointer.save_at_end(model_comes_next=not takes_best)
        if not takes_best:
            self._save_model()
        self._tell_callbacks()
        with self._checkpointer.unless_disk_is_full():
            self._evaluate_if_due()
        best = self._best
        metric = self._chooser.metric
        if best and self._stops_early:
            since = counted(best.evaluations_since, "evaluation")
            say(f"Stopping early at step {self._position.step}, after {since} without a better {metric}.")
        elif self._is_asked_to_end and self._position.step < self._total:
            say(f"Stopping at step {self._position.step}, since a callback has asked for that.")
        if best:
            say(f"The best {metric} is {best.value:.4f}, at step {best.step}.")
        if takes_best:
            self._save_model()
        self._checkpointer.end()

    def _save_model(self) -> None:
        step = self._position.step
        best = self._best if self._chooser.keys.load_best_model_at_end else None
        saved_step = best.step if best else step
        self._log.saved_step = saved_step
        ending = {"step": step, "saved_step": saved_step, "stopped_early": self._stops_early}
        self._checkpointer.save_model(ending, best.folder if best and saved_step != step else None)
        which = f" of step {saved_step}" if self._chooser.keys.chooses else ""
        say(f"Saved the model{which} to {self._checkpointer.keys.output_dir}.")

    def _stop_if_asked(self) -> None:
        number = int(self._world.max_over_ranks(self._position.caught.number))
        if number:
            raise Interrupted(number, f"Stopped by {signal.Signals(number).name}. {self._save_for_resuming()}")

    def _save_for_resuming(self) -> str:
        """Saves the last good step, and returns the sentences that tell the user how to go on."""
        try:
            self._checkpointer.save_for_resuming()
        except UserError as failure:
            return f"{failure} {self._checkpointer.how_to_resume()}"
        return self._checkpointer.how_to_resume()
