"""The steps of a run in order, with its evaluations and checkpoints, and how it stops."""

import math
import signal
import time

from mmsp.checkpoints.format import Checkpoint
from mmsp.checkpoints.saver import Saver
from mmsp.console import counted, say
from mmsp.data.batch import Batch
from mmsp.data.loader import Prefetcher
from mmsp.engines.updating import WEIGHTS
from mmsp.errors import Interrupted, UserError
from mmsp.reporting.log import Log, is_due
from mmsp.reporting.throughput import Throughput
from mmsp.signals import catching_signals
from mmsp.trainer.best import Chooser
from mmsp.trainer.evaluation import Evaluation


class Trainer:
    def __init__(
        self,
        evaluation: Evaluation,
        chooser: Chooser,
        log: Log,
        throughput: Throughput,
        saver: Saver,
        resumed: Checkpoint | None,
    ) -> None:
        self._step, self._loader, self._evaluation, self._chooser = (
            evaluation.step,
            evaluation.loader,
            evaluation,
            chooser,
        )
        self._log, self._throughput, self._saver = log, throughput, saver
        self._world, self._total = self._step.world, self._loader.sampler.steps
        # Steps that are done, those of them that changed the weights, and the newest that can be resumed from.
        self._done, self._updates = (resumed.manifest[key] if resumed else 0 for key in ("step", "updates"))
        self._saved = self._done
        self._choose()

    def train(self) -> None:
        stopped_in_last_evaluation = self._done == self._total
        if self._evaluation.keys.eval_on_start and not self._done:
            self.evaluate()
        with catching_signals("Stopping after this step.") as caught, self._loader.training(self._done) as prefetcher:
            started = time.perf_counter()
            for batch in () if self._stops_early else prefetcher:
                try:
                    if batch.records:  # All of a step's rows may be listed to be skipped.
                        self._take_step(batch, prefetcher, started)
                    self._done += 1
                    self._evaluate_if_due(batch.epoch)
                except UserError as error:
                    # All ranks have agreed on it, and the weights are those of the last good step.
                    raise UserError(f"{error} {self._save_for_resuming()}") from None
                if number := int(self._world.max_over_ranks(caught.number)):
                    raise Interrupted(number, f"Stopped by {signal.Signals(number).name}. {self._save_for_resuming()}")
                self._save_if_due(batch.epoch)
                if self._stops_early:
                    break
                started = time.perf_counter()
            last = self._log.history[-1] if self._log.history else {}
            if stopped_in_last_evaluation and "eval_loss" not in last:
                self.evaluate(last.get("epoch", 0.0))
            if not self._updates:
                cause = (
                    "Every step overflowed fp16; use bf16, or a lower loss scale"
                    if last
                    else "skip_rows and skip_media leave no row"
                )
                raise UserError(f"No step changed the weights, so no model is saved. {cause}.")
            self._finish()

    def evaluate(self, epoch: float = 0.0) -> None:
        if metrics := self._evaluation():
            self._log.evaluation(self._done, epoch, metrics, self._chooser.metric)
            self._choose()

    def _choose(self) -> None:
        self._best = best = self._chooser.best(self._log.history)
        self._stops_early = self._done < self._total and self._chooser.stops(best)
        if best:
            folder = None if self._saver.keys.save_strategy == "no" else str(best.folder)
            self._log.best = {"best_global_step": best.step, "best_metric": best.value, "best_model_checkpoint": folder}

    def _finish(self) -> None:
        best, metric = self._best, self._chooser.metric
        if best and self._stops_early:
            since = counted(best.evaluations_since, "evaluation")
            say(f"Stopping early at step {self._done}, after {since} without a better {metric}.")
        if best:
            say(f"The best {metric} is {best.value:.4f}, at step {best.step}.")
        kept = best if self._chooser.keys.load_best_model_at_end else None
        self._log.saved_step = step = kept.step if kept else self._done
        ending = {"step": self._done, "saved_step": step, "stopped_early": self._stops_early}
        self._saver.save_final(ending, kept.folder if kept and step != self._done else None)
        say(f"Saved the model{f' of step {step}' if best else ''} to {self._saver.keys.output_dir}.")

    def _take_step(self, batch: Batch, prefetcher: Prefetcher, started: float) -> None:
        number = self._done + 1
        metrics, grad_norm = self._step.train(number, batch, prefetcher)
        latest = {"lr": self._step.schedule(self._done), "peak_memory_bytes": self._world.peak_memory()}
        if math.isfinite(grad_norm):
            latest["grad_norm"], self._updates = grad_norm, self._updates + 1
        else:
            say(f"Step {number} overflowed fp16 and was skipped. That is how the loss scale finds its level.")
        waits, encoded = zip(*self._world.all_gather(prefetcher.take_counts()), strict=True)
        encoded_tokens = min(sum(encoded), batch.work.media)  # KTO's extra pass is not counted.
        timing = self._throughput.of_step(batch.work, encoded_tokens, time.perf_counter() - started, max(waits))
        self._log.step(number, batch.epoch, metrics | timing, latest)

    def _evaluate_if_due(self, epoch: float) -> None:
        keys, progress = self._log.keys, (self._done, self._total, epoch)
        if self._done == self._total or is_due(keys.eval_schedule, keys.eval_steps or keys.logging_steps, *progress):
            self.evaluate(epoch)

    def _save_if_due(self, epoch: float) -> None:
        keys, progress = self._saver.keys, (self._done, self._total, epoch)
        asked = keys.save_strategy != "no" and {"save_strategy", "save_steps"} & keys.model_fields_set
        is_best = keys.save_strategy != "no" and self._best and self._best.step == self._done
        is_last = self._done == self._total or self._stops_early
        if is_best or (asked and is_last) or is_due(keys.save_strategy, keys.save_steps, *progress):
            self._save(keys.save_only_model)

    def _save_for_resuming(self) -> str:
        if self._saver.keys.save_strategy == "no" and self._world.size > self._world.node_size:
            return "Nothing was saved, since save_strategy is no and the nodes may share no disk."
        if self._done > self._saved:
            self._save(only_weights=False)
        how = " if you set overwrite_output_dir=false" * self._saver.keys.overwrite_output_dir
        return f"The run resumes from checkpoint-{self._done}{how}." if self._done else "No step was done yet."

    def _save(self, only_weights: bool) -> None:
        self._saver.save_checkpoint(
            self._done, self._updates, self._log.save, only_weights, self._best.step if self._best else None
        )
        if not only_weights or self._saver.kinds == WEIGHTS:
            self._saved = self._done
