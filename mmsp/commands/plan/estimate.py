"""Predicts a config's memory and time on a cluster, and recommends better settings."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmsp.commands.plan.advice import search_facts
from mmsp.commands.plan.job import Job, Trial
from mmsp.commands.plan.needs import needs_of
from mmsp.commands.plan.other_data import regrouped, with_grouping, with_lower_frame_rate
from mmsp.commands.plan.reading import read_job
from mmsp.commands.plan.search import Search, divisors
from mmsp.config import Config
from mmsp.planning.memory import HOST_USABLE
from mmsp.progress import working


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
    with working("Searching for better settings"):
        facts |= search_facts(config, Search.of(job, config))
    if facts["recommended"]:
        facts["with_group_by_media"] = with_grouping(config, job, facts, stores_home)
        if config.group_by_media and facts["changes"]:
            facts["with_changes"] = regrouped(config, facts["changes"], stores_home)
    elif facts["longest_possible"]:
        facts["with_lower_video_fps"] = with_lower_frame_rate(config, job, facts["longest_possible"])
    return Forecast(facts, configured)


def _facts_as_configured(config: Config, job: Job, trial: Trial) -> dict[str, Any]:
    return needs_of(trial) | {
        "profile": job.profile.name,
        "world_size": job.cluster.ranks,
        "node_size": job.cluster.node_size,
        "data": "the dataset" if config.dataset or config.tokenized_path else "every row at cutoff_len",
        "global_batch_size": config.batch_size(job.cluster.ranks),
        "longest_sample": job.longest,
        "frame_rate_notes": list(job.frame_rate_notes),
        "device_bytes": round(job.profile.memory_bytes),
        "usable_device_bytes": round(min(trial.usable_bytes + trial.resident_bytes, job.profile.memory_bytes)),
        "node_host_bytes": round(job.host_bytes * job.cluster.node_size),
        "usable_node_host_bytes": round(HOST_USABLE * job.host_bytes * job.cluster.node_size),
        "is_host_memory_stated": bool(config.host_memory_gib),
        "fits": trial.fits and trial.held_tokens <= trial.most_tokens,
        "answers_fit": trial.answering.fits if trial.answering else None,
        "max_tokens_per_rank": trial.planner.max_tokens,
        "longest_that_fits": trial.reach * trial.planner.cluster.ranks,
        "least_degree": _least_sp_size(config, trial),
    }


def _least_sp_size(config: Config, trial: Trial) -> int | None:
    """Returns the smallest sequence-parallel size that holds the longest sample. It may exceed the cluster's ranks."""
    tokens_per_rank = trial.reach
    if config.max_tokens_per_rank:
        tokens_per_rank = min(tokens_per_rank, config.max_tokens_per_rank)
    if not tokens_per_rank:
        return None
    needed_ranks = math.ceil(trial.job.longest / tokens_per_rank)
    large_enough = [size for size in divisors(trial.planner.cluster.ranks) if size >= needed_ranks]
    return min(large_enough, default=needed_ranks)
