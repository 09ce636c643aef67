"""What a run tells the user before its first step: notices, warnings, and its size."""

import math
from collections.abc import Iterator

from mmsp.assembly import Job, host_share
from mmsp.command import say
from mmsp.config import Config
from mmsp.config.notices import training_notices
from mmsp.data.preprocessing import describe_row
from mmsp.distributed.world import World
from mmsp_processors.store.reading import REPORT


def announce(job: Job, world: World, stated: Config | None) -> None:
    """`stated` is the config as the user wrote it, if a user did."""
    about_keys = [*stated.notices, *training_notices(stated, job.rules is not None)] if stated else []
    for line in (*about_keys, *_about_model(job), *_about_data(job), *_about_memory(job, world)):
        say(line)
    rows, ranks = len(job.training), f"{world.size} at degree {job.config.sequence_parallel_size}"
    say(f"Rows: {rows}, {min(job.batch_size, rows)} a step. Steps: {job.steps}. Ranks: {ranks}.")


def _about_model(job: Job) -> Iterator[str]:
    config, source = job.config, job.source
    if getattr(source.config.get_text_config(), "attention_dropout", 0):
        yield "The model's attention dropout is set to 0."
    if config.rope_scaling and not source.is_scaled:
        yield "rope_scaling changes nothing: cutoff_len is within the model's own length."
    reports = [rows.store.report for rows in (job.training, job.evaluation)]
    if not all("highest_position" in report for report in reports):  # A store of format version 1.
        return
    highest = max(report["highest_position"] for report in reports)
    own = source.own_config.get_text_config().max_position_embeddings
    if source.is_scaled and highest < own:
        yield (
            f"Warning: the data's highest position is {highest:,}, which fits the model's own {own:,} without "
            "rope_scaling. Scaling harms a model's sense of where and when things are, so remove that key unless you "
            "will serve longer inputs."
        )
    if not source.is_scaled and highest >= own:
        yield f"Warning: the data's highest position is {highest:,}, beyond the model's own {own:,}. See rope_scaling."


def _about_data(job: Job) -> Iterator[str]:
    for store in dict.fromkeys([job.training.store, job.evaluation.store]):
        yield from store.report.get("notices", [])
        for kind in ("shortened", "skipped"):
            if listed := store.report[kind]:
                yield f"{len(listed)} rows are {kind}, such as {describe_row(listed[0])}. See {store.folder / REPORT}."
    yield from job.skips.warnings()
    if job.objective.kind == "verdict" and min(job.batch_size, len(job.training)) == 1:
        yield (
            "Warning: KTO estimates its KL term by giving each prompt another row's answer, and a step of one row has "
            "no other. Raise global_batch_size."
        )


def _about_memory(job: Job, world: World) -> Iterator[str]:
    planner, shortfalls = job.planner, []
    tokens = job.config.max_tokens_per_rank or math.ceil(job.longest / (planner.sp_size or world.size))
    if tokens > planner.memory.most_tokens(planner.profile.memory_bytes):
        shortfalls.append(
            f"{planner.memory.total(tokens) / 2**30:.1f} of {planner.profile.memory_bytes / 2**30:.1f} GiB"
        )
    if (host := planner.memory.on_host(tokens)) > host_share(world):
        shortfalls.append(f"{host / 2**30:.1f} GiB of host memory, and has {host_share(world) / 2**30:.1f}")
    for sizes in shortfalls:
        yield f"Warning: this may not fit. With {tokens} tokens a rank needs about {sizes}. See python -m mmsp.plan."
