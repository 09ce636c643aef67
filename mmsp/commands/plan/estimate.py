"""Predicts a config's memory and time on a cluster, and recommends better settings."""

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
    facts: dict[str, Any]  # The content of `plan.json`.
    configured: Trial  # The trial of the config as it is.


def forecast(config: Config, stores_home: Path | None = None) -> Forecast:
    """Predicts a run. `stores_home` takes the preprocessed rows, if they are not to stay in the cache."""
    with working("Reading the model's sizes and the data"):
        job = read_job(config, stores_home)
    with working("Planning the config's first steps"):
        configured = Trial.of(job, config)
        facts = _facts_as_configured(config, job, configured)
    batch_size = config.batch_size(job.cluster.ranks)
    search = Search(job, Config.model_validate(config.stated() | {"global_batch_size": batch_size}))
    with working("Searching for better settings"):
        return Forecast(facts | _search_facts(config, search), configured)


def _needs(trial: Trial) -> dict[str, Any]:
    """Returns the memory and the time that a trial's settings need."""
    job = trial.job
    tokens = trial.held_tokens
    return {
        "engine": trial.config.engine_name,
        "tokens_per_rank": tokens,
        "memory_bytes": {name: round(part) for name, part in trial.planner.memory.parts(tokens).items()},
        "host_memory_bytes": round(trial.host_bytes(tokens)),
        "stage_layers": list(trial.planner.cost.stages),
        "seconds_per_step": trial.seconds,
        "run_seconds": trial.seconds * job.run_in_steps if job.step_count else None,
    }


def _facts_as_configured(config: Config, job: Job, trial: Trial) -> dict[str, Any]:
    return _needs(trial) | {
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
        "fits": trial.fits and trial.held_tokens <= trial.most_tokens,
        "max_tokens_per_rank": trial.planner.max_tokens,
        "longest_that_fits": trial.most_tokens * trial.planner.cluster.ranks,
        "least_degree": _least_sp_size(config, trial),
    }


def _least_sp_size(config: Config, trial: Trial) -> int | None:
    """Returns the smallest sequence-parallel size that holds the longest sample. It may exceed the cluster's ranks."""
    tokens_per_rank = trial.most_tokens
    if config.max_tokens_per_rank:
        tokens_per_rank = min(tokens_per_rank, config.max_tokens_per_rank)
    if not tokens_per_rank:
        return None
    needed_ranks = math.ceil(trial.job.longest / tokens_per_rank)
    large_enough = [size for size in divisors(trial.planner.cluster.ranks) if size >= needed_ranks]
    return min(large_enough, default=needed_ranks)


def _search_facts(config: Config, search: Search) -> dict[str, Any]:
    """Compares other settings with the config's, and recommends the best."""
    candidates = list(search.fitting({}))
    step_seconds = {}
    for trial in counting(candidates, "Comparing sequence-parallel sizes", "sizes"):
        step_seconds[str(trial.config.sequence_parallel_size)] = trial.seconds
    facts: dict[str, Any] = {"step_seconds": step_seconds}
    if not config.deepspeed and search.expert_sizes():
        facts["expert_parallel"] = _compare_expert_sizes(search)

    facts["shapes"] = []
    for shape in counting(list(search.shapes()), "Comparing tensor- and pipeline-parallel sizes", "combinations"):
        trials = search.best(shape)
        candidates += trials
        facts["shapes"].append(shape | {"best": _time_and_traffic(search.choose(trials))})

    best = search.choose(candidates)
    if best:
        return facts | _recommendation(config, search, best)
    with working("Nothing fits. Searching for what would"):
        return facts | _when_nothing_fits(config, search)


def _compare_expert_sizes(search: Search) -> dict[str, Any]:
    by_size = {}
    for size in counting(search.expert_sizes(), "Comparing expert-parallel sizes", "sizes"):
        trials = search.fitting({"expert_parallel_size": size})
        quickest = min(trials, key=lambda trial: trial.seconds, default=None)
        by_size[str(size)] = _time_and_traffic(quickest)
    return by_size


def _time_and_traffic(trial: Trial | None) -> dict[str, float] | None:
    return {"step_seconds": trial.seconds, "sent_bytes": round(trial.sent_bytes)} if trial else None


def _changes(config: Config, search: Search, trial: Trial) -> dict[str, Any]:
    """Returns the keys that turn the user's config, which may differ from the search's, into the trial's."""
    changes = replace(search, config=config).changes(trial)
    with_users_batch_size = trial.config.stating({"global_batch_size": config.global_batch_size})
    if with_users_batch_size.batch_size(search.job.cluster.ranks) == trial.config.global_batch_size:
        changes.pop("global_batch_size", None)
    unlimited = Trial.of(search.job, trial.config)
    if trial.planner.max_tokens < unlimited.planner.max_tokens:
        changes["max_tokens_per_rank"] = trial.planner.max_tokens
    return changes


def _recommendation(config: Config, search: Search, best: Trial) -> dict[str, Any]:
    always_listed: dict[str, Any] = {"sequence_parallel_size": best.config.sequence_parallel_size}
    if search.expert_sizes():
        always_listed["expert_parallel_size"] = best.config.expert_parallel_size
    always_listed["max_tokens_per_rank"] = best.planner.max_tokens
    always_listed["global_batch_size"] = best.config.global_batch_size
    changes = _changes(config, search, best)
    return {"recommended": always_listed | changes, "changes": changes, "with_changes": _needs(best)}


def _when_nothing_fits(config: Config, search: Search) -> dict[str, Any]:
    """Searches without the user's limit of tokens, and then in 4 bits. If that fails, it says what would fit."""
    without_limit = Config.model_validate(search.config.stated() | {"max_tokens_per_rank": None})
    unlimited = replace(search, config=without_limit)
    wider_searches = [unlimited] if config.max_tokens_per_rank else []
    if quantised := unlimited.in_4_bits():
        wider_searches.append(quantised)
    for wider in wider_searches:
        if best := wider.recommend():
            return _recommendation(config, wider, best)

    longest_possible = None
    if roomiest := unlimited.longest():
        longest_possible = {"tokens": roomiest.planner.room, "changes": _changes(config, unlimited, roomiest)}
    return {"recommended": {}, "longest_possible": longest_possible, "ranks_needed": unlimited.ranks_needed()}
