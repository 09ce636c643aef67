"""One rank's whole run: check, load, train, save."""

import math
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import torch

from mmsp.command import say
from mmsp.config import Config
from mmsp.errors import USER_ERRORS, UserError
from mmsp.parallel.kernels import choose_kernel
from mmsp.parallel.ring_library import import_library
from mmsp.parallel.world import World, join_world
from mmsp.planning.plan import Cluster
from mmsp.trainer.batch import workload
from mmsp.trainer.data import describe_row, load_rows
from mmsp.trainer.features import FEATURES_FOLDER, FeatureCache
from mmsp.trainer.feed import Feed
from mmsp.trainer.job import Job, local_profile, prepare_job
from mmsp.trainer.log import Log, is_due
from mmsp.trainer.loop import Loop
from mmsp.trainer.model import load_policy, save_final
from mmsp.trainer.policy import open_source
from mmsp.trainer.reference_pass import reference_sums
from mmsp.trainer.shards import Sharder
from mmsp.trainer.solving import SolverAhead
from mmsp_processors.store import REPORT


def run(config: Config) -> None:
    # Before the ranks meet: preprocessing may outlast their timeout, and it forks.
    rows = mistake = None
    try:
        rows = load_rows(config, open_source(config))
    except USER_ERRORS as error:
        mistake = error
    with join_world(config.ddp_timeout) as world:
        profile = local_profile(config, world)
        with world.agreeing():
            if mistake:
                raise mistake
            job = prepare_job(config, Cluster(world.size, world.node_size), profile, rows)
            if config.sequence_parallel_mode == "ring-flash-attn":
                import_library()
            if world.rank == 0:
                _claim_output(job)
        if len(set(world.gather((job.steps, job.training.store.manifest["content"])))) > 1:
            raise UserError("The nodes read different data. Each needs the same config, datasets and media.")
        _announce(job, world)
        torch.manual_seed(config.seed + world.rank)
        kernel = choose_kernel(world.device, job.precision.compute)
        with _feature_cache(job, world) as features:
            library = config.sequence_parallel_mode == "ring-flash-attn"
            subgroup = world.subgroup(config.degree, config.ddp_timeout) if library else None
            sharder = Sharder(job, world, kernel, features, subgroup)
            reference = reference_sums(job, sharder)
            loop = Loop(load_policy(job, kernel, world), job.objective, reference, world)
            with Log(config, job.steps, writes=world.rank == 0) as log:
                _train(job, loop, sharder, log)
        if config.do_train:
            save_final(job, loop.engine, world)
            say(f"Saved the model to {config.output_dir}.")


def _train(job: Job, loop: Loop, sharder: Sharder, log: Log) -> None:
    config, world = job.config, loop.world

    def evaluate(step: int, epoch: float) -> None:
        if len(job.evaluation):
            with Feed(map(job.batcher.for_loss, job.evaluation_rows()), sharder) as rows:
                log.evaluation(step, epoch, loop.evaluate(rows))

    if not config.do_train:
        evaluate(0, 0.0)
    with ExitStack() as stack:
        batcher = job.batcher
        if config.is_auto and config.plan_solver == "milp":
            steps = (
                [workload(sample) for sample in job.batcher.samples(records)] for records, _ in job.training_rows()
            )
            batcher = replace(
                batcher, planner=stack.enter_context(SolverAhead(job.planner, steps, world.store, world.rank))
            )
        feed = stack.enter_context(Feed(starmap(batcher.for_loss, job.training_rows()), sharder))
        started = time.perf_counter()
        for step, batch in enumerate(feed, start=1):
            learning_rate = job.schedule(step - 1)
            metrics = loop.train(batch, feed, learning_rate)
            if not math.isfinite(grad_norm := metrics.pop("grad_norm")):
                if not (config.fp16 and math.isfinite(metrics["loss"])):
                    raise UserError(f"The gradient of step {step} is not finite. Lower learning_rate.")
                say(f"Step {step} overflowed fp16 and was skipped; the loss scale adapts.")
            latest = {"lr": learning_rate, "peak_memory_bytes": _peak_memory(world)}
            latest |= {"grad_norm": grad_norm} if math.isfinite(grad_norm) else {}
            log.step(
                step,
                batch.epoch,
                metrics | {"step_seconds": time.perf_counter() - started, "tokens": batch.tokens},
                latest,
            )
            if step == job.steps or is_due(
                config.eval_schedule, config.eval_steps or config.logging_steps, step, job.steps, batch.epoch
            ):
                evaluate(step, batch.epoch)
            started = time.perf_counter()


def _announce(job: Job, world: World) -> None:
    for notice in job.config.notices:
        say(notice)
    if getattr(job.source.config.get_text_config(), "attention_dropout", 0):
        say("The model's attention dropout is set to 0.")
    if job.config.rope_scaling and not job.source.is_scaled:
        say("rope_scaling changes nothing: cutoff_len is within the model's own length.")
    store = job.training.store
    for kind in ("shortened", "skipped"):
        if listed := store.report[kind]:
            say(f"{len(listed)} rows are {kind}, such as {describe_row(listed[0])}. See {store.folder / REPORT}.")
    planner = job.planner
    tokens = job.config.max_tokens_per_rank or math.ceil(job.longest / (planner.degree or world.size))
    if tokens > planner.memory.most_tokens(planner.profile.memory_bytes):
        sizes = f"{planner.memory.total(tokens) / 2**30:.1f} of {planner.profile.memory_bytes / 2**30:.1f} GiB"
        say(f"Warning: this may not fit. With {tokens} tokens a rank needs about {sizes}. See python -m mmsp.plan.")
    ranks = f"{world.size} ranks at degree {job.config.sequence_parallel_size}"
    say(f"{len(job.training)} rows, {job.batch_size} a step, {job.steps} steps, {ranks}.")


@contextmanager
def _feature_cache(job: Job, world: World) -> Iterator[FeatureCache | None]:
    """There is one if the whole tower is frozen and the run meets its media more than once."""
    config, tower = job.config, job.policy.adapter.tower
    again = job.objective.needs_reference or job.steps > job.order.count_steps(1)
    if tower is None or any(p.requires_grad for p in tower.parameters()) or not again or config.feature_cache_gb == 0:
        yield None
        return
    folder = Path(config.output_dir) / FEATURES_FOLDER
    if world.local_rank == 0:
        shutil.rmtree(folder, ignore_errors=True)  # A killed run's may be of another model.
        folder.mkdir(parents=True, exist_ok=True)
    world.largest(0)
    budget = min(config.feature_cache_gb * 1e9, shutil.disk_usage(config.output_dir).free / 4)
    try:
        yield FeatureCache(folder, budget / world.size, job.precision.compute)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _claim_output(job: Job) -> None:
    folder = Path(job.config.output_dir)
    if folder.resolve() == job.source.folder.resolve():
        raise UserError(f"output_dir {folder} is the model's own folder. Choose another.")
    if any(folder.glob("*config.json")) and not job.config.overwrite_output_dir:
        raise UserError(f"output_dir {folder} already holds a model. Choose another, or set overwrite_output_dir.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make output_dir {folder}: {error.strerror}.") from None


def _peak_memory(world: World) -> int:
    """The largest over all ranks."""
    if world.device.type == "cuda":
        return int(world.largest(torch.cuda.max_memory_allocated(world.device)))
    return int(
        world.largest(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    )
