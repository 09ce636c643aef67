"""What a config will need and take on a cluster, and what would be better."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmsp.commands.plan.job import Job, Trial, read_job
from mmsp.commands.plan.search import Search, divisors
from mmsp.config import Config
from mmsp.planning.memory import HOST_USABLE, USABLE
from mmsp.progress import counting, working


@dataclass(frozen=True)
class Forecast:
    facts: dict[str, Any]  # As written to `plan.json`.
    own: Trial  # Of the config as it is.


def _needs(trial: Trial) -> dict[str, Any]:
    job, tokens = trial.job, trial.held_tokens
    return {
        "engine": trial.config.engine_name,
        "tokens_per_rank": tokens,
        "memory_bytes": {name: round(part) for name, part in trial.planner.memory.parts(tokens).items()},
        "host_memory_bytes": round(trial.host_bytes(tokens)),
        "stage_layers": list(trial.planner.cost.stages),
        "seconds_per_step": trial.seconds,
        "run_seconds": trial.seconds * job.run_in_steps if job.step_count else None,
    }


def _as_it_is(config: Config, job: Job, own: Trial) -> dict[str, Any]:
    ranks, most = own.planner.cluster.ranks, min(config.max_tokens_per_rank or own.most_tokens, own.most_tokens)
    least = math.ceil(job.longest / most) if most else None
    return _needs(own) | {
        "profile": job.profile.name,
        "world_size": job.cluster.ranks,
        "node_size": job.cluster.node_size,
        "data": "the dataset" if config.dataset or config.tokenized_path else "every row at cutoff_len",
        "steps": job.step_count,
        "global_batch_size": config.batch_size(job.cluster.ranks),
        "longest_sample": job.longest,
        "frame_rate_notes": list(job.frame_rate_notes),
        "device_bytes": round(job.profile.memory_bytes),
        "usable_device_bytes": round(USABLE * job.profile.memory_bytes),
        "node_host_bytes": round(job.host_bytes * job.cluster.node_size),
        "usable_node_host_bytes": round(HOST_USABLE * job.host_bytes * job.cluster.node_size),
        "is_host_memory_stated": bool(config.host_memory_gib),
        "fits": own.fits and own.held_tokens <= own.most_tokens,
        "max_tokens_per_rank": own.planner.max_tokens,
        "longest_that_fits": own.most_tokens * ranks,
        "least_degree": least and next((size for size in divisors(ranks) if size >= least), least),
    }


def _compared(trial: Trial | None) -> dict[str, float] | None:
    return {"step_seconds": trial.seconds, "sent_bytes": round(trial.sent_bytes)} if trial else None


def _changes(config: Config, search: Search, trial: Trial) -> dict[str, Any]:
    """From the user's config, which may differ from the search's own."""
    changes, ranks = replace(search, config=config).changes(trial), search.job.cluster.ranks
    unstated = trial.config.model_copy(update={"global_batch_size": config.global_batch_size})
    if unstated.batch_size(ranks) == trial.config.global_batch_size:
        changes.pop("global_batch_size", None)
    if trial.planner.max_tokens < Trial.of(search.job, trial.config).planner.max_tokens:
        changes["max_tokens_per_rank"] = trial.planner.max_tokens
    return changes


def _recommendation(config: Config, search: Search, best: Trial) -> dict[str, Any]:
    always: dict[str, Any] = {"sequence_parallel_size": best.config.sequence_parallel_size}
    always |= {"expert_parallel_size": best.config.expert_parallel_size} if search.expert_sizes() else {}
    always |= {"max_tokens_per_rank": best.planner.max_tokens, "global_batch_size": best.config.global_batch_size}
    changes = _changes(config, search, best)
    return {"recommended": always | changes, "changes": changes, "with_changes": _needs(best)}


def _otherwise(config: Config, search: Search) -> dict[str, Any]:
    """If nothing fits: without the user's limit of tokens, then in 4 bits, and last what would fit instead."""
    free = replace(search, config=Config.model_validate(search.config.stated() | {"max_tokens_per_rank": None}))
    for other in (free if config.max_tokens_per_rank else None, free.in_4_bits()):
        if other and (best := other.recommend()):
            return _recommendation(config, other, best)
    reach = (trial := free.longest()) and {"tokens": trial.planner.room, "changes": _changes(config, free, trial)}
    return {"recommended": {}, "longest_possible": reach, "ranks_needed": free.ranks_needed()}


def forecast(config: Config, stores_home: Path | None = None) -> Forecast:
    with working("Reading the model's sizes and the data"):
        job = read_job(config, stores_home)
    with working("Planning the config's first steps"):
        own = Trial.of(job, config)
        facts = _as_it_is(config, job, own)
    batch_size = config.batch_size(job.cluster.ranks)
    search = Search(job, Config.model_validate(config.stated() | {"global_batch_size": batch_size}))
    with working("Searching for better settings"):
        return Forecast(facts | _searched(config, search), own)


def _searched(config: Config, search: Search) -> dict[str, Any]:
    """Compares other settings with the config's, and recommends the best."""
    by_size = list(search.fitting({}))
    seconds = {}
    for trial in counting(by_size, "Comparing sequence-parallel sizes", "sizes"):
        seconds[str(trial.config.sequence_parallel_size)] = trial.seconds
    facts: dict[str, Any] = {"step_seconds": seconds}
    if not config.deepspeed and (sizes := search.expert_sizes()):
        facts["expert_parallel"] = {}
        for size in counting(sizes, "Comparing expert-parallel sizes", "sizes"):
            spread = search.fitting({"expert_parallel_size": size})
            quickest = min(spread, key=lambda trial: trial.seconds, default=None)
            facts["expert_parallel"][str(size)] = _compared(quickest)
    candidates = list(by_size)
    facts["shapes"] = []
    for shape in counting(list(search.shapes()), "Comparing tensor- and pipeline-parallel sizes", "combinations"):
        trials = search.best(shape)
        candidates += trials
        facts["shapes"].append(shape | {"best": _compared(search.choose(trials))})
    if best := search.choose(candidates):
        return facts | _recommendation(config, search, best)
    with working("Nothing fits. Searching for what would"):
        return facts | _otherwise(config, search)
