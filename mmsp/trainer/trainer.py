"""The steps of a run in order, with its evaluations and checkpoints, and how it stops."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mmsp.checkpoints.format import WEIGHTS, Checkpoint
from mmsp.checkpoints.saver import Saver
from mmsp.console import say
from mmsp.data.batch import Batch
from mmsp.data.loader import DataLoader, Prefetcher
from mmsp.errors import Interrupted, UserError
from mmsp.reporting.log import Log, is_due
from mmsp.reporting.throughput import Throughput
from mmsp.trainer.step import Step


class Trainer:
    def __init__(
        self, step: Step, loader: DataLoader, log: Log, throughput: Throughput, saver: Saver, resumed: Checkpoint | None
    ) -> None:
        self._step, self._loader, self._log, self._throughput, self._saver = step, loader, log, throughput, saver
        self._world, self._total = step.world, loader.sampler.steps
        # Steps that are done, those of them that changed the weights, and the newest that can be resumed from.
        self._done, self._updates = (resumed.manifest[key] if resumed else 0 for key in ("step", "updates"))
        self._saved, self._signal = self._done, 0

    def train(self) -> None:
        stopped_in_last_evaluation = self._done == self._total
        with self._catching_signals(), self._loader.training(self._done) as prefetcher:
            started = time.perf_counter()
            for batch in prefetcher:
                try:
                    if batch.records:  # All of a step's rows may be listed to be skipped.
                        self._take_step(batch, prefetcher, started)
                    self._done += 1
                    self._evaluate_if_due(batch.epoch)
                except UserError as error:
                    # All ranks have agreed on it, and the weights are those of the last good step.
                    raise UserError(f"{error} {self._save_for_resuming()}") from None
                if number := int(self._world.max_over_ranks(self._signal)):
                    raise Interrupted(number, f"Stopped by {signal.Signals(number).name}. {self._save_for_resuming()}")
                self._save_if_due(batch.epoch)
                started = time.perf_counter()
            last = self._log.history[-1] if self._log.history else {}
            if stopped_in_last_evaluation and "eval_loss" not in last:
                self.evaluate(last.get("epoch", 0.0))
            if not self._updates:
                cause = "Every step overflowed fp16; use bf16" if last else "skip_rows and skip_media leave no row"
                raise UserError(f"No step changed the weights, so no model is saved. {cause}.")
            self._saver.save_final(self._total)
            say(f"Saved the model to {self._saver.keys.output_dir}.")

    def evaluate(self, epoch: float = 0.0) -> None:
        if any(self._loader.sampler.evaluation_rows()):
            with self._loader.evaluation() as prefetcher:
                self._log.evaluation(self._done, epoch, self._step.evaluate(prefetcher))

    def _take_step(self, batch: Batch, prefetcher: Prefetcher, started: float) -> None:
        number = self._done + 1
        metrics, grad_norm = self._step.train(number, batch, prefetcher)
        latest = {"lr": self._step.schedule(self._done), "peak_memory_bytes": self._world.peak_memory()}
        if math.isfinite(grad_norm):
            latest["grad_norm"], self._updates = grad_norm, self._updates + 1
        else:
            say(f"Step {number} overflowed fp16 and was skipped. DeepSpeed lowers the loss scale.")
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
        if (asked and self._done == self._total) or is_due(keys.save_strategy, keys.save_steps, *progress):
            self._save(keys.save_only_model)

    def _save_for_resuming(self) -> str:
        if self._saver.keys.save_strategy == "no" and self._world.size > self._world.node_size:
            return "Nothing was saved, since save_strategy is no and the nodes may share no disk."
        if self._done > self._saved:
            self._save(only_weights=False)
        how = " if you set overwrite_output_dir=false" * self._saver.keys.overwrite_output_dir
        return f"The run resumes from checkpoint-{self._done}{how}." if self._done else "No step was done yet."

    def _save(self, only_weights: bool) -> None:
        self._saver.save_checkpoint(self._done, self._updates, self._log.save, only_weights)
        if not only_weights or self._saver.kinds == WEIGHTS:
            self._saved = self._done

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            if not self._signal:
                say("Stopping after this step.")
            self._signal = number

        caught = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, note) for number in caught}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
