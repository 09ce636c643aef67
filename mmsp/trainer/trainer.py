"""The steps of a run in order, with its evaluations and checkpoints, and how it stops."""

import math
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from mmsp.assembly import Job
from mmsp.checkpoints.format import WEIGHTS, Checkpoint, save_checkpoint
from mmsp.checkpoints.output_dir import RUN_FILE
from mmsp.checkpoints.reference_sums import REFERENCE_FILE
from mmsp.trainer.resuming import state_kinds
from mmsp.command import say
from mmsp.data.batch import Batch, Batcher, workload
from mmsp.data.loader import Feed
from mmsp.data.shard import Sharder
from mmsp.distributed.cores import decoding_threads
from mmsp.distributed.device import device_name
from mmsp.errors import Interrupted, UserError
from mmsp.model.loading import save_final
from mmsp.planning.hardware import peak_flops
from mmsp.planning.milp_thread import SolverAhead
from mmsp.reporting.log import Log, is_due
from mmsp.reporting.throughput import Throughput, feeding_advice
from mmsp.trainer.step import Loop


class Session:
    def __init__(
        self, job: Job, loop: Loop, sharder: Sharder, log: Log, identity: dict[str, Any], resumed: Checkpoint | None
    ) -> None:
        self._job, self._loop, self._sharder, self._log, self._identity = job, loop, sharder, log, identity
        self._config, self._world = job.config, loop.world
        # Steps that are done, those of them that changed the weights, and the newest that can be resumed from.
        self._step, self._updates = (resumed.manifest[key] if resumed else 0 for key in ("step", "updates"))
        self._first_step, self._saved, self._signal = self._step, self._step, 0
        config, world = self._config, self._world
        peak = config.peak_tflops * 1e12 if config.peak_tflops else peak_flops(device_name(world.device))
        threads, cores = (decoding_threads(stated, world.node_size) for stated in (config.dataloader_num_workers, 0))
        self._throughput = Throughput(job.planner.sizes, world.size, peak, feeding_advice(threads, cores))

    def run(self) -> None:
        if not self._config.do_train:
            return self._evaluate(0.0)
        with ExitStack() as stack:
            stack.enter_context(self._catching_signals())
            batches = starmap(self._batcher(stack).for_loss, self._job.training_rows(self._step))
            feed = stack.enter_context(Feed(batches, self._sharder))
            started = time.perf_counter()
            for batch in feed:
                try:
                    self._train(batch, feed, started)
                    self._evaluate_if_due(batch.epoch)
                except UserError as error:
                    # All ranks have agreed on it, and the weights are those of the last good step.
                    raise UserError(f"{error} {self._save_for_resuming()}") from None
                if number := int(self._world.max_over_ranks(self._signal)):
                    raise Interrupted(number, f"Stopped by {signal.Signals(number).name}. {self._save_for_resuming()}")
                self._save_if_due(batch.epoch)
                started = time.perf_counter()
            last = self._log.history[-1] if self._log.history else {}
            if self._first_step == self._job.steps and "eval_loss" not in last:  # It stopped in its last evaluation.
                self._evaluate(last.get("epoch", 0.0))
            if not self._updates:
                raise UserError(
                    "No step changed the weights, so no model is saved. "
                    + (
                        "Every step overflowed fp16; use bf16."
                        if self._log.history
                        else "skip_rows and skip_media leave no row."
                    )
                )
            save_final(self._job, self._loop.engine, self._world)
            say(f"Saved the model to {self._config.output_dir}.")

    def _train(self, batch: Batch, feed: Feed, started: float) -> None:
        step, learning_rate = self._step + 1, self._job.schedule(self._step)
        if batch.records:  # All of a step's rows may be listed to be skipped.
            torch.manual_seed(hash((self._config.seed, step, self._world.rank)))  # Dropout repeats after resuming.
            metrics, grad_norm = self._loop.train(batch, feed, learning_rate)
            latest = {"lr": learning_rate, "peak_memory_bytes": self._world.peak_memory()}
            if math.isfinite(grad_norm):
                latest["grad_norm"], self._updates = grad_norm, self._updates + 1
            else:
                say(f"Step {step} overflowed fp16 and was skipped; the loss scale adapts.")
            waits, encoded = zip(*self._world.all_gather(feed.take_counts()), strict=True)
            encoded_tokens = min(sum(encoded), batch.work.media)  # KTO's extra pass is not counted.
            timing = self._throughput.of_step(batch.work, encoded_tokens, time.perf_counter() - started, max(waits))
            self._log.step(step, batch.epoch, metrics | timing, latest)
        self._step = step

    def _batcher(self, stack: ExitStack) -> Batcher:
        job, world = self._job, self._world
        if not (job.config.is_auto and job.config.plan_solver == "milp"):
            return job.batcher
        steps = (
            list(map(workload, job.batcher.samples(records))) for records, _ in job.training_rows(self._step) if records
        )
        return replace(
            job.batcher, planner=stack.enter_context(SolverAhead(job.planner, steps, world.store, world.rank))
        )

    def _evaluate_if_due(self, epoch: float) -> None:
        config, steps = self._config, self._job.steps
        if self._step == steps or is_due(
            config.eval_schedule, config.eval_steps or config.logging_steps, self._step, steps, epoch
        ):
            self._evaluate(epoch)

    def _evaluate(self, epoch: float) -> None:
        if any(True for _ in self._job.evaluation_rows()):
            with Feed(map(self._job.batcher.for_loss, self._job.evaluation_rows()), self._sharder) as feed:
                self._log.evaluation(self._step, epoch, self._loop.evaluate(feed))

    def _save_if_due(self, epoch: float) -> None:
        config, steps = self._config, self._job.steps
        asked = config.save_strategy != "no" and {"save_strategy", "save_steps"} & config.model_fields_set
        if (asked and self._step == steps) or is_due(config.save_strategy, config.save_steps, self._step, steps, epoch):
            self._save(WEIGHTS if config.save_only_model else state_kinds(config))

    def _save_for_resuming(self) -> str:
        if self._config.save_strategy == "no" and self._world.size > self._world.node_size:
            return "Nothing was saved, since save_strategy is no and the nodes may share no disk."
        if self._step > self._saved:
            self._save(state_kinds(self._config))
        how = " if you set overwrite_output_dir=false" * self._config.overwrite_output_dir
        return f"The run resumes from checkpoint-{self._step}{how}." if self._step else "No step was done yet."

    def _save(self, kinds: tuple[str, ...]) -> None:
        output = Path(self._config.output_dir)

        def add_files(folder: Path) -> None:
            self._log.save(folder)
            for name in (RUN_FILE, *[REFERENCE_FILE] * (output / REFERENCE_FILE).exists()):
                shutil.copyfile(output / name, folder / name)
            if self._job.policy.lora:
                self._job.policy.lora.config.save_pretrained(folder)

        manifest = {"step": self._step, "updates": self._updates, "kinds": kinds, "identity": self._identity}
        save_checkpoint(output, manifest, add_files, self._loop.engine, self._world, self._config.save_total_limit)
        if kinds == state_kinds(self._config):
            self._saved = self._step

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
