"""What a config will need and take on a cluster, and what would be better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any

from mmsp.assembly import choose_precision, prepare_job
from mmsp.config import Config
from mmsp.data.batch import workload
from mmsp.engines.deepspeed_config import read_json
from mmsp.errors import UserError
from mmsp.model.building import design_policy, open_source
from mmsp.planning.hardware import read_profile
from mmsp.planning.planner import Planner, default_tokens, make_planner, measure
from mmsp.planning.types import Cluster, Plan, Workload
from mmsp_processors.media.rules import read_vision_rules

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
        batches = (records for records, _ in job.training_rows() if records) if job.steps else job.evaluation_rows()
        steps = [list(map(workload, job.batcher.samples(records))) for records in islice(batches, _SAMPLED_STEPS)]
        if not steps:
            raise UserError("skip_rows and skip_media leave no row to plan for.")
        return job.planner, steps, job.longest
    source, length = open_source(config), config.cutoff_len
    rules = read_vision_rules(source.folder, source.config)
    zero = read_json(config.deepspeed) if config.deepspeed else None
    sizes = measure(config, design_policy(config, source).adapter, rules, choose_precision(config), zero)
    media = (length, length * config.video_max_pixels // rules.token_side**2) if rules else (0, 0)
    sample = Workload(length, length * (length + 1) // 2, min(length, 256), *media)
    return make_planner(config, sizes, cluster, profile, length), [[sample] * config.batch_size(cluster.ranks)], length


def _trials(config: Config, planner: Planner, longest: int, most: int) -> dict[str, Planner]:
    """For each degree at which the longest sample fits `most` tokens a rank, from the least, and then for `auto`."""
    size, trials = planner.cluster.ranks, {}
    auto = [] if config.sequence_parallel_mode == "ring-flash-attn" else [None]
    for sp_size in [*(sp_size for sp_size in range(1, size + 1) if size % sp_size == 0), *auto]:
        if (needed := math.ceil(longest / (sp_size or size))) <= most:
            limit = config.max_tokens_per_rank or default_tokens(
                planner.sizes, planner.cluster, planner.profile, needed
            )
            trials[str(sp_size or "auto")] = replace(planner, sp_size=sp_size, max_tokens=min(limit, most))
    return trials


def forecast(config: Config) -> Forecast:
    size = config.world_size or config.node_size * math.ceil(config.sp_size / config.node_size)
    config.check_world(size)
    planner, steps, longest = _steps(config, Cluster(size, min(size, config.node_size)))
    memory, device = planner.memory, planner.profile.memory_bytes
    fitting = memory.most_tokens(device)
    most = min(config.max_tokens_per_rank or fitting, fitting)
    least = math.ceil(longest / most) if most else None
    trials = _trials(config, planner, longest, most)
    seconds = {name: fmean(t.prices(samples).of_plan(t(samples)) for samples in steps) for name, t in trials.items()}
    plan = planner(steps[0])
    held = [
        math.ceil(sum(steps[0][n].tokens for n in group.samples) / len(group.ranks))
        for groups in plan
        for group in groups
    ]
    tokens = max(*held, math.ceil(longest / (planner.sp_size or size)))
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
    # The least degree of those that are about as quick, and `auto` only if it earns its place.
    best = next(sp_size for sp_size, value in seconds.items() if value <= 1.02 * min(seconds.values()))
    return {
        "sequence_parallel_size": trials[best].sp_size or "auto",
        "max_tokens_per_rank": trials[best].max_tokens,
        "global_batch_size": config.batch_size(trials[best].cluster.ranks),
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
        *(f"  degree {sp_size:6}{value:10.4g}" for sp_size, value in facts["step_seconds"].items()),
    ]
    return "\n".join(
        [*lines, "", "Recommended:", *(f"  {key}: {value}" for key, value in facts["recommended"].items())]
    )
