"""What a config will need and take on a cluster, and what would be better."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, starmap
from statistics import fmean
from typing import Any, NamedTuple

from mmsp import assembly
from mmsp.config import Config
from mmsp.config.keys import EngineKeys, OptimizerKeys
from mmsp.data.batch import workload
from mmsp.distributed.launch import check_divides
from mmsp.engines.schedule import make_schedule
from mmsp.errors import UserError
from mmsp.model.building import Model
from mmsp.planning.hardware import read_profile
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster, Plan, Workload, tokens_per_rank
from mmsp.planning.weight_traffic import step_bytes

_SAMPLED_STEPS = 8


@dataclass(frozen=True)
class Forecast:
    facts: dict[str, Any]  # As written to `plan.json`.
    planner: Planner
    samples: Sequence[Workload]  # Of the first step,
    plan: Plan  # and its plan under the config as it is.


def _planner(config: Config, policy: Model, cluster: Cluster, longest: int) -> Planner:
    arguments = policy, cluster, read_profile(config.cost_profile or "h100"), longest
    return assembly.make_planner(assembly.with_fitting_engine(config, *arguments), *arguments)


def _steps(config: Config, policy: Model, cluster: Cluster) -> tuple[Planner, list[list[Workload]], int]:
    """The planner, the samples of the first steps, and the longest sample of all."""
    if not (config.dataset or config.tokenized_path):
        length, rules = config.cutoff_len, policy.rules
        media = (length, length * config.video_max_pixels // rules.token_side**2) if rules else (0, 0)
        sample = Workload(length, length * (length + 1) // 2, min(length, 256), *media)
        return _planner(config, policy, cluster, length), [[sample] * config.batch_size(cluster.ranks)], length
    assembly.check_setup(config, policy, cluster.ranks)  # What training would refuse is refused here too.
    sampler = assembly.make_sampler(config, policy.source, cluster.ranks)
    make_schedule(config.part(OptimizerKeys), config.part(EngineKeys), max(1, sampler.steps))
    longest, _ = sampler.longest(config.shares)
    planner = _planner(config, policy, cluster, longest)
    training = (records for records, _ in sampler.training_rows() if records)
    batches = training if sampler.steps else sampler.evaluation_rows()
    batcher = assembly.make_batcher(config, policy, planner)
    if not (steps := [list(map(workload, batcher.samples(records))) for records in islice(batches, _SAMPLED_STEPS)]):
        raise UserError("skip_rows and skip_media leave no row to plan for.")
    return planner, steps, longest


class _Trial(NamedTuple):
    planner: Planner
    seconds: float
    sent_bytes: float  # By one rank in one step, for weights, gradients and experts.


def _most_tokens(config: Config, planner: Planner) -> int:
    fitting = planner.memory.most_tokens(planner.profile.memory_bytes)
    return min(config.max_tokens_per_rank or fitting, fitting)


def _trials(config: Config, planner: Planner, steps: list[list[Workload]], longest: int) -> dict[str, _Trial]:
    """For each sequence-parallel size at which the longest sample fits, from the least, and then for `auto`."""
    size, most, trials = planner.cluster.ranks, _most_tokens(config, planner), {}
    auto = [None] if config.mode().adapts else []
    for sp_size in [*(sp_size for sp_size in range(1, size + 1) if size % sp_size == 0), *auto]:
        if (needed := math.ceil(longest / (sp_size or size))) <= most:
            limit = config.max_tokens_per_rank or max(planner.usual_tokens, needed)
            trial = replace(planner, sp_size=sp_size, max_tokens=min(limit, most))
            plans = [(samples, trial(samples)) for samples in steps]
            sent = fmean(step_bytes(trial.sizes, size, len(plan), sum(s.tokens for s in own)) for own, plan in plans)
            trials[str(sp_size or "auto")] = _Trial(trial, fmean(starmap(trial.seconds, plans)), sent)
    return trials


def _best(trials: Iterable[_Trial]) -> _Trial | None:
    """The first of those that are about as quick: the smallest size, and `auto` only if it earns its place."""
    trials = list(trials)
    return next((trial for trial in trials if trial.seconds <= 1.02 * min(t.seconds for t in trials)), None)


def _expert_trials(
    config: Config, policy: Model, cluster: Cluster, steps: list[list[Workload]], longest: int
) -> dict[int, _Trial | None]:
    """For each `expert_parallel_size` that the model and the ranks allow, its best trial, if any fits."""
    common = math.gcd(policy.source.experts, cluster.ranks) if policy.source.experts and not config.deepspeed else 0
    sizes = [size for size in range(1, common + 1) if common % size == 0]
    configs = {size: config.model_copy(update={"expert_parallel_size": size}) for size in sizes}
    planners = {size: _planner(each, policy, cluster, longest) for size, each in configs.items()}
    return {size: _best(_trials(config, planner, steps, longest).values()) for size, planner in planners.items()}


def forecast(config: Config) -> Forecast:
    group = math.lcm(config.sp_size or 1, config.expert_parallel_size)
    size = config.world_size or config.node_size * math.ceil(group / config.node_size)
    check_divides(config.sp_size, config.expert_parallel_size, size)
    policy, cluster = assembly.make_policy(config), Cluster(size, min(size, config.node_size))
    planner, steps, longest = _steps(config, policy, cluster)
    memory, device = planner.memory, planner.profile.memory_bytes
    fitting, most = memory.most_tokens(device), _most_tokens(config, planner)
    trials, by_experts = (
        _trials(config, planner, steps, longest),
        _expert_trials(config, policy, cluster, steps, longest),
    )
    best = _best(filter(None, by_experts.values()) if by_experts else trials.values())
    plan = planner(steps[0])
    held = [tokens_per_rank(groups, [sample.tokens for sample in steps[0]]) for groups in plan]
    tokens = max(*held, math.ceil(longest / planner.largest_group))
    facts = {
        "profile": planner.profile.name,
        "world_size": size,
        "data": "the dataset" if config.dataset or config.tokenized_path else "every row at cutoff_len",
        "engine": _engine(config, planner),
        "longest_sample": longest,
        "tokens_per_rank": tokens,
        "memory_bytes": {name: round(part) for name, part in memory.parts(tokens).items()},
        "host_memory_bytes": round(memory.on_host(tokens)),
        "device_bytes": round(device),
        "fits": tokens <= fitting,
        "longest_that_fits": fitting * size,
        "least_degree": math.ceil(longest / most) if most else None,
        "step_seconds": {name: trial.seconds for name, trial in trials.items()},
        "recommended": _recommend(config, best.planner, bool(by_experts)) if best else {},
    }
    if by_experts:
        facts["expert_parallel"] = {
            str(ep_size): trial and {"step_seconds": trial.seconds, "sent_bytes": round(trial.sent_bytes)}
            for ep_size, trial in by_experts.items()
        }
    return Forecast(facts, planner, steps[0], plan)


def _engine(config: Config, planner: Planner) -> str:
    return "fsdp" if config.engine_name == "replicated" and planner.sizes.zero_stage else config.engine_name


def _recommend(config: Config, best: Planner, with_experts: bool) -> dict[str, Any]:
    return {
        "sequence_parallel_size": best.sp_size or "auto",
        **({"expert_parallel_size": best.sizes.ep_size} if with_experts else {}),
        "max_tokens_per_rank": best.max_tokens,
        "global_batch_size": config.batch_size(best.cluster.ranks),
    }


def describe(facts: dict[str, Any]) -> str:
    def gib(size: float) -> str:
        return f"{size / 2**30:6.1f} GiB"

    parts, verdict = facts["memory_bytes"], "fits" if facts["fits"] else "DOES NOT FIT"
    least = facts["least_degree"] or "none, since the weights alone do not fit"
    lines = [
        f"Predicted for {facts['world_size']} ranks with cost_profile {facts['profile']}, on {facts['data']}.\n",
        f"Memory of one rank that holds {facts['tokens_per_rank']:,} tokens, with engine {facts['engine']}:",
        *(f"  {name:22}{gib(size)}" for name, size in parts.items() if size),
        f"  {'total':22}{gib(sum(parts.values()))} of {gib(facts['device_bytes']).strip()}: {verdict}",
        f"  {'host memory':22}{gib(facts['host_memory_bytes'])}\n",
        f"The longest sample has {facts['longest_sample']:,} tokens.",
        f"The longest that would fit on all ranks together has {facts['longest_that_fits']:,}.",
        f"Smallest sequence_parallel_size that fits: {least}.",
    ]
    if not facts["recommended"]:
        return "\n".join([*lines, "Use more ranks, save_memory, offloading, LoRA with FSDP, or a lower cutoff_len."])
    lines += ["\nSeconds per step, by sequence_parallel_size:"] * bool(facts["step_seconds"])
    lines += [f"  {sp_size:6}{value:10.4g}" for sp_size, value in facts["step_seconds"].items()]
    if by_experts := facts.get("expert_parallel"):
        lines += ["\nBy expert_parallel_size: seconds per step, and what a rank sends in a step apart from attention:"]
        for ep_size, trial in by_experts.items():
            figures = f"{trial['step_seconds']:10.4g}  {gib(trial['sent_bytes'])}" if trial else "does not fit"
            lines.append(f"  {ep_size:6}{figures}")
    return "\n".join([*lines, "\nRecommended:", *(f"  {key}: {value}" for key, value in facts["recommended"].items())])
