"""What a config will need and take on a cluster, and what would be better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any

from mmsp import assembly
from mmsp.config import Config
from mmsp.config.keys import EngineKeys, OptimizerKeys
from mmsp.data.batch import workload
from mmsp.distributed.launch import check_divides
from mmsp.engines.optimizer import make_schedule
from mmsp.errors import UserError
from mmsp.planning.hardware import read_profile
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster, Plan, Workload

_SAMPLED_STEPS = 8


@dataclass(frozen=True)
class Forecast:
    facts: dict[str, Any]  # As written to `plan.json`.
    planner: Planner
    samples: Sequence[Workload]  # Of the first step,
    plan: Plan  # and its plan under the config as it is.


def _steps(config: Config, cluster: Cluster) -> tuple[Planner, list[list[Workload]], int]:
    """The planner, the samples of the first steps, and the longest sample of all."""
    profile, policy = read_profile(config.cost_profile or "h100"), assembly.make_policy(config)
    if not (config.dataset or config.tokenized_path):
        length, rules = config.cutoff_len, policy.rules
        media = (length, length * config.video_max_pixels // rules.token_side**2) if rules else (0, 0)
        sample = Workload(length, length * (length + 1) // 2, min(length, 256), *media)
        samples = [sample] * config.batch_size(cluster.ranks)
        return assembly.make_planner(config, policy, cluster, profile, length), [samples], length
    assembly.check_setup(config, policy, cluster.ranks)  # What training would refuse is refused here too.
    sampler = assembly.make_sampler(config, policy.source, cluster.ranks)
    make_schedule(config.part(OptimizerKeys), config.part(EngineKeys), max(1, sampler.steps))
    longest, _ = sampler.longest(config.shares)
    planner = assembly.make_planner(config, policy, cluster, profile, longest)
    training = (records for records, _ in sampler.training_rows() if records)
    batches = training if sampler.steps else sampler.evaluation_rows()
    batcher = assembly.make_batcher(config, policy, planner)
    if not (steps := [list(map(workload, batcher.samples(records))) for records in islice(batches, _SAMPLED_STEPS)]):
        raise UserError("skip_rows and skip_media leave no row to plan for.")
    return planner, steps, longest


def _trials(config: Config, planner: Planner, longest: int, most: int) -> dict[str, Planner]:
    """For each size at which the longest sample fits `most` tokens a rank, from the least, and then for `auto`."""
    size, trials = planner.cluster.ranks, {}
    auto = [None] if config.mode().adapts else []
    for sp_size in [*(sp_size for sp_size in range(1, size + 1) if size % sp_size == 0), *auto]:
        if (needed := math.ceil(longest / (sp_size or size))) <= most:
            limit = config.max_tokens_per_rank or max(planner.usual_tokens, needed)
            trials[str(sp_size or "auto")] = replace(planner, sp_size=sp_size, max_tokens=min(limit, most))
    return trials


def forecast(config: Config) -> Forecast:
    size = config.world_size or config.node_size * math.ceil((config.sp_size or 1) / config.node_size)
    check_divides(config.sp_size, size)
    planner, steps, longest = _steps(config, Cluster(size, min(size, config.node_size)))
    memory, device = planner.memory, planner.profile.memory_bytes
    fitting = memory.most_tokens(device)
    most = min(config.max_tokens_per_rank or fitting, fitting)
    least = math.ceil(longest / most) if most else None
    trials = _trials(config, planner, longest, most)
    seconds = {name: fmean(t.prices(samples).of_plan(t(samples)) for samples in steps) for name, t in trials.items()}
    plan = planner(steps[0])
    groups = [group for micro_batch in plan for group in micro_batch]
    held = [math.ceil(sum(steps[0][n].tokens for n in group.samples) / len(group.ranks)) for group in groups]
    tokens = max(*held, math.ceil(longest / planner.largest_group))
    facts = {
        "profile": planner.profile.name,
        "world_size": size,
        "data": "the dataset" if config.dataset or config.tokenized_path else "every row at cutoff_len",
        "longest_sample": longest,
        "tokens_per_rank": tokens,
        "memory_bytes": {name: round(part) for name, part in memory.parts(tokens).items()},
        "host_memory_bytes": round(memory.on_host(tokens)),
        "device_bytes": round(device),
        "fits": tokens <= fitting,
        "longest_that_fits": fitting * size,
        "least_degree": least,
        "step_seconds": seconds,
        "recommended": _recommend(config, seconds, trials),
    }
    return Forecast(facts, planner, steps[0], plan)


def _recommend(config: Config, seconds: dict[str, float], trials: dict[str, Planner]) -> dict[str, Any]:
    if not seconds:
        return {}
    # The smallest size of those that are about as quick, and `auto` only if it earns its place.
    best = next(sp_size for sp_size, value in seconds.items() if value <= 1.02 * min(seconds.values()))
    return {
        "sequence_parallel_size": trials[best].sp_size or "auto",
        "max_tokens_per_rank": trials[best].max_tokens,
        "global_batch_size": config.batch_size(trials[best].cluster.ranks),
    }


def describe(facts: dict[str, Any]) -> str:
    def gib(size: float) -> str:
        return f"{size / 2**30:6.1f} GiB"

    parts, verdict = facts["memory_bytes"], "fits" if facts["fits"] else "DOES NOT FIT"
    least = facts["least_degree"] or "none, since the weights alone do not fit"
    lines = [
        f"Predicted for {facts['world_size']} ranks with cost_profile {facts['profile']}, on {facts['data']}.\n",
        f"Memory of one rank that holds {facts['tokens_per_rank']:,} tokens:",
        *(f"  {name:20}{gib(size)}" for name, size in parts.items() if size),
        f"  {'total':20}{gib(sum(parts.values()))} of {gib(facts['device_bytes']).strip()}: {verdict}",
        f"  {'host memory':20}{gib(facts['host_memory_bytes'])}\n",
        f"The longest sample has {facts['longest_sample']:,} tokens.",
        f"The longest that would fit on all ranks together has {facts['longest_that_fits']:,}.",
        f"Smallest sequence_parallel_size that fits: {least}.",
    ]
    if not facts["recommended"]:
        return "\n".join([*lines, "Use more ranks, save_memory, offloading, LoRA with FSDP, or a lower cutoff_len."])
    lines += ["\nSeconds per step, by sequence_parallel_size:"]
    lines += [f"  {sp_size:6}{value:10.4g}" for sp_size, value in facts["step_seconds"].items()]
    return "\n".join([*lines, "\nRecommended:", *(f"  {key}: {value}" for key, value in facts["recommended"].items())])
