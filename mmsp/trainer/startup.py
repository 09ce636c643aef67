"""One rank's whole run: check, load, train, save."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from mmsp.assembly import Job, local_profile, prepare_job
from mmsp.attention.modes.ring_flash_attn import import_library
from mmsp.checkpoints import output_dir as output
from mmsp.trainer import resuming
from mmsp.checkpoints.identity import identify, identify_model
from mmsp.command import say
from mmsp.config import Config
from mmsp.config.effects import Change
from mmsp.data.feature_cache import FEATURES_FOLDER, FeatureCache
from mmsp.data.preprocessing import Rows, load_rows
from mmsp.data.shard import Sharder
from mmsp.distributed.device import is_gpu
from mmsp.distributed.environment import return_freed_tensors
from mmsp.distributed.launch import launch_id
from mmsp.distributed.watchdog import Watchdog
from mmsp.distributed.world import World, join_world
from mmsp.errors import USER_ERRORS, UserError, require_extra
from mmsp.model.building import open_source
from mmsp.model.loading import load_policy
from mmsp.planning.types import Cluster
from mmsp.reporting.announcements import announce
from mmsp.reporting.log import Log
from mmsp.selfcheck.choice import choose_kernels
from mmsp.trainer.reference_pass import reference_sums
from mmsp.trainer.step import Loop
from mmsp.trainer.trainer import Session


def run(config: Config, is_trial: bool = False) -> None:
    """In `mmsp verify`'s trial, short samples reach the attention kernel that otherwise gets only long blocks."""
    # Before the ranks meet: preprocessing may outlast their timeout, and it forks.
    rows: tuple[Rows, Rows] | Exception
    restarted = False
    try:
        _check_extras(config)
        restarted = resuming.is_restart(config)
        config, earlier = resuming.earlier_run(resuming.after_restart(config) if restarted else config)
        rows = load_rows(config, open_source(config), Path(config.output_dir).resolve(), earlier)
    except USER_ERRORS as error:
        rows = error
    with join_world(config.ddp_timeout) as world, Watchdog(world, config.rank_timeout), ExitStack() as stack:
        if any(world.all_gather(restarted)):  # A node that has taken a lost one's place cannot tell.
            config = resuming.after_restart(config)
        with world.raising_on_all_ranks():
            if isinstance(rows, Exception):
                raise rows
            if world.rank == 0:
                stack.enter_context(output.claim(config))
        _run(config, rows, world, is_trial)


def _run(config: Config, rows: tuple[Rows, Rows], world: World, is_trial: bool) -> None:
    stated = None if is_trial else config
    return_freed_tensors(world.device.type)
    resuming.check_shared_folder(config, world)
    profile, checkpoint = local_profile(config, world), resuming.find_checkpoint(config, world)
    with world.raising_on_all_ranks():
        config = resuming.keep_batch_size(config, checkpoint, world.size)
        job = prepare_job(config, Cluster(world.size, world.node_size), profile, rows)
        identity = identify(job)
        changes: list[Change] | None = []
        if checkpoint:
            resuming.check_same_run(checkpoint, identity, job)
            changes = resuming.check_remaining(checkpoint, job)
    if any(
        other != (identity, job.steps, job.longest) for other in world.all_gather((identity, job.steps, job.longest))
    ):
        raise UserError("The nodes differ. Each needs the same config, model, datasets and media.")
    if changes is None:
        return say(f"The run in {config.output_dir} has already finished, and nothing has changed. Its model is there.")
    # Before an earlier run is cleared away, since a forced kernel may be refused.
    kernels = choose_kernels(config, job.source, job.precision.compute, world)
    kernels = kernels.with_short_tiles() if is_trial else kernels
    facts = {"launches": sorted(set(filter(None, world.all_gather(launch_id())))), "base": identify_model(job.source)}
    with world.raising_on_all_ranks():
        if world.rank == 0:
            resumed, step = (checkpoint.folder, checkpoint.manifest["step"]) if checkpoint else (None, 0)
            noted = [{"after_step": step, **change._asdict()} for change in changes]
            output.begin(config, [part.store for part in rows], resumed, noted, facts)
    announce(job, world, stated)
    if is_gpu(world.device):
        world.connect(world.size if config.is_auto else config.sp_size)
    library = config.sequence_parallel_mode == "ring-flash-attn"
    subgroup = world.subgroup(config.sp_size, config.ddp_timeout) if library else None
    with _feature_cache(job, world) as features:
        sharder = Sharder(job, world, kernels.decoder, features, subgroup)
        reference = reference_sums(job, kernels, sharder, checkpoint)
        engine = load_policy(job, kernels, world)
        if checkpoint:
            say(f"Resuming from {checkpoint.folder}.")
            for change in changes:
                say(f"From here on the run differs: {change}.")
            checkpoint.restore(engine, world)
        loop = Loop(engine, job.objective, reference, world, config.fp16)
        with Log(config, job.steps, world.rank == 0, checkpoint.folder if checkpoint else None) as log:
            Session(job, loop, sharder, log, identity, checkpoint).run()


def _check_extras(config: Config) -> None:
    for tracker in set(config.report_to) - {"none"}:
        require_extra(tracker, tracker, f"report_to {tracker}")
    if config.sequence_parallel_mode == "ring-flash-attn":
        import_library()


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
    world.barrier()
    budget = min(config.feature_cache_gb * 1e9, shutil.disk_usage(config.output_dir).free / 4)
    try:
        with closing(FeatureCache(folder, budget / world.size, job.precision.compute)) as cache:
            yield cache
    finally:
        shutil.rmtree(folder, ignore_errors=True)
