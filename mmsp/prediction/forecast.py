"""What a config will need and take on a cluster, and what would be better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any

from mmsp.config import Config
from mmsp.engines.deepspeed_config import read_json
from mmsp.planning.hardware import read_profile
from mmsp.planning.plan import Cluster, Plan, Workload
from mmsp.trainer.batch import workload
from mmsp.trainer.job import choose_precision, prepare_job
from mmsp.trainer.policy import design_policy, open_source
from mmsp.trainer.sizing import Planner, make_planner, measure
from mmsp_processors.vision import read_vision_rules

_SAMPLED_STEPS = 8


@dataclass(frozen=True)
class Forecast:
    facts: dict[str, Any]  # As written to `plan.json`.
    planner: Planner
    samples: Sequence[Workload]  # Of the first step,
    plan: Plan  # and its plan under the config as it is.


def _steps(config: Config, cluster: Cluster) -> tuple[Planner, list[list[Workload]], int]:
    """The planner, the samples of the first steps, and the longest sample of all."""
    profile = read_profile(config.cost_profile or "h100")
    if config.dataset or config.tokenized_path:
        job = prepare_job(config, cluster, profile, strict=False)
        steps = [
            [workload(s) for s in job.batcher.samples(records)]
            for records, _ in islice(job.training_rows(), _SAMPLED_STEPS)
        ]
        return job.planner, steps, job.longest
    source, length = open_source(config), config.cutoff_len
    rules = read_vision_rules(source.folder, source.config)
    zero = (
        {"zero_optimization": {"stage": 1} | read_json(config.deepspeed).get("zero_optimization", {})}
        if config.deepspeed
        else None
    )
    sizes = measure(config, design_policy(config, source).adapter, rules, choose_precision(config), zero)
    media = (length, length * config.video_max_pixels // rules.token_side**2) if rules else (0, 0)
    sample = Workload(length, length * (length + 1) // 2, min(length, 256), *media)
    return make_planner(config, sizes, cluster, profile, length), [[sample] * config.batch_size(cluster.ranks)], length


def forecast(config: Config) -> Forecast:
    size = config.world_size or config.node_size * math.ceil(config.degree / config.node_size)
    config.check_world(size)
    planner, steps, longest = _steps(config, Cluster(size, min(size, config.node_size)))
    memory, device = planner.memory, planner.profile.memory_bytes
    fitting = memory.most_tokens(device)
    limit = config.max_tokens_per_rank or fitting
    least = math.ceil(longest / limit) if limit else None
    seconds = {}
    for degree in [*(d for d in range(1, size + 1) if size % d == 0), None] if least else []:
        if (degree or size) * limit >= longest and not (
            degree is None and config.sequence_parallel_mode == "ring-flash-attn"
        ):
            trial = replace(planner, degree=degree, max_tokens=limit)
            seconds[str(degree or "auto")] = fmean(trial.prices(samples).of_plan(trial(samples)) for samples in steps)
    plan = planner(steps[0])
    held = [
        math.ceil(sum(steps[0][n].tokens for n in group.samples) / len(group.ranks))
        for groups in plan
        for group in groups
    ]
    tokens = max(*held, math.ceil(longest / (planner.degree or size)))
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
        "recommended": _recommend(config, seconds, limit, size),
    }
    return Forecast(facts, planner, steps[0], plan)


def _recommend(config: Config, seconds: dict[str, float], limit: int, size: int) -> dict[str, Any]:
    if not seconds:
        return {}
    # The least degree of those that are about as quick, and `auto` only if it earns its place.
    best = next(degree for degree, value in seconds.items() if value <= 1.02 * min(seconds.values()))
    degree = best if best == "auto" else int(best)
    return {
        "sequence_parallel_size": degree,
        "max_tokens_per_rank": limit,
        "global_batch_size": config.batch_size(size),
    }


def describe(facts: dict[str, Any]) -> str:
    def gib(size: float) -> str:
        return f"{size / 2**30:6.1f} GiB"

    parts = facts["memory_bytes"]
    lines = [f"Predicted for {facts['world_size']} ranks of the profile {facts['profile']}, on {facts['data']}.", ""]
    lines += [f"Memory of a rank with {facts['tokens_per_rank']:,} tokens:"]
    lines += [f"  {name:20}{gib(size)}" for name, size in parts.items() if size]
    verdict = "fits" if facts["fits"] else "DOES NOT FIT"
    lines += [f"  {'total':20}{gib(sum(parts.values()))} of {gib(facts['device_bytes']).strip()}: {verdict}"]
    lines += [f"  {'on the host':20}{gib(facts['host_memory_bytes'])}", ""]
    lines += [
        f"Longest sample: {facts['longest_sample']:,} tokens. All ranks together hold {facts['longest_that_fits']:,}."
    ]
    lines += [f"Least degree: {facts['least_degree'] or 'none, since the weights alone do not fit'}."]
    if not facts["recommended"]:
        return "\n".join(
            [*lines, "Use more ranks, save_memory, offloading, LoRA with engine fsdp, or a lower cutoff_len."]
        )
    lines += [
        "",
        "Seconds a step:",
        *(f"  degree {degree:6}{value:10.4g}" for degree, value in facts["step_seconds"].items()),
    ]
    return "\n".join(
        [*lines, "", "Recommended:", *(f"  {key}: {value}" for key, value in facts["recommended"].items())]
    )
