"""A forecast's facts as the text that `mmsp plan` prints."""

import json
from collections.abc import Iterator
from typing import Any

from mmsp.console import counted

Facts = dict[str, Any]


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{int(seconds // 60)} min {int(seconds % 60)} s"


def _as_yaml(keys: Facts) -> Iterator[str]:
    return (f"  {key}: {value if isinstance(value, str) else json.dumps(value)}" for key, value in keys.items())


def _time(facts: Facts, needs: Facts) -> str:
    step = f"At global batch size {facts['global_batch_size']:,}, a step takes {duration(needs['seconds_per_step'])}."
    if not facts["steps"]:
        return step
    return f"{step} The whole run, {counted(facts['steps'], 'step')}, takes {duration(needs['run_seconds'])}."


def _verdict(facts: Facts) -> str:
    if facts["fits"]:
        return "This config fits."
    if sum(facts["memory_bytes"].values()) > facts["usable_device_bytes"]:
        return "This config DOES NOT FIT the GPUs."
    if facts["host_memory_bytes"] * facts["node_size"] > facts["usable_node_host_bytes"]:
        return "This config DOES NOT FIT the host memory."
    return f"This config DOES NOT FIT its own max_tokens_per_rank, {facts['max_tokens_per_rank']:,}."


def _memory(facts: Facts) -> Iterator[str]:
    parts, usable, device = facts["memory_bytes"], facts["usable_device_bytes"], facts["device_bytes"]
    tokens, margin = facts["tokens_per_rank"], 1 - usable / device
    yield f"GPU memory of the fullest rank, which holds {tokens:,} tokens, with engine {facts['engine']}:"
    yield from (f"  {name:22}{_gib(size):>12}" for name, size in parts.items() if size)
    yield f"  {'total':22}{_gib(sum(parts.values())):>12} of {_gib(usable)} usable"
    yield f"A GPU has {_gib(device)}, of which {margin:.0%} is left for fragmentation, NCCL and this forecast's error."
    gpus = facts["node_size"]
    host = f"Host memory of a node of {counted(gpus, 'GPU')}: {_gib(facts['host_memory_bytes'] * gpus)}"
    assumed = ", which is assumed (set host_memory_gib)" * (not facts["is_host_memory_stated"])
    yield f"{host} of {_gib(facts['usable_node_host_bytes'])} usable."
    yield f"A node has {_gib(facts['node_host_bytes'])}{assumed}. The rest is left for the system and its file cache."
    yield f"\nThe longest sample has {facts['longest_sample']:,} tokens."
    yield from facts["frame_rate_notes"]
    if not (longest := facts["longest_that_fits"]):
        yield "With these keys the weights and the optimiser alone do not fit."
        return
    yield f"With these keys, the longest that would fit on all ranks together has {longest:,}."
    if str(facts["least_degree"]) in facts["step_seconds"]:
        yield f"Smallest sequence_parallel_size that fits: {facts['least_degree']}."


def _comparisons(facts: Facts) -> Iterator[str]:
    def row(name: str, trial: Facts | None) -> str:
        return f"  {name:8}" + (
            f"{duration(trial['step_seconds']):>12}{_gib(trial['sent_bytes']):>14}" if trial else "does not fit"
        )

    columns = "a step's time, and a rank's traffic apart from attention"
    if facts["step_seconds"]:
        yield "\nA step's time, by sequence_parallel_size:"
        yield from (f"  {size:8}{duration(seconds):>12}" for size, seconds in facts["step_seconds"].items())
    if any((by_experts := facts.get("expert_parallel", {})).values()):
        yield f"\nBy expert_parallel_size: {columns}:"
        yield from (row(size, trial) for size, trial in by_experts.items())
    if facts["shapes"][1:] and any(shape["best"] for shape in facts["shapes"]):
        yield f"\nBy tensor_parallel_size x pipeline_parallel_size, each with its best other keys: {columns}:"
        for shape in facts["shapes"]:
            yield row(f"{shape['tensor_parallel_size']} x {shape['pipeline_parallel_size']}", shape["best"])


def _advice(facts: Facts) -> Iterator[str]:
    if not facts["recommended"]:
        yield f"\nNo settings fit {counted(facts['world_size'], 'GPU')}."
        if reach := facts["longest_possible"]:
            yield f"The longest sample that would fit has {reach['tokens']:,} tokens. For that, lower cutoff_len" + (
                ", and set:" if reach["changes"] else "."
            )
            yield from _as_yaml(reach["changes"])
        ranks = facts["ranks_needed"]
        yield (
            f"This data fits {ranks} GPUs; to see how, add world_size={ranks}."
            if ranks
            else "More GPUs would not help."
        )
    elif not facts["changes"]:
        yield "\nRecommended: keep these keys. No others are clearly faster, or as fast with more room."
    else:
        needs = facts["with_changes"]
        yield "\nRecommended changes:"
        yield from _as_yaml(facts["changes"])
        device, host = sum(needs["memory_bytes"].values()), needs["host_memory_bytes"] * facts["node_size"]
        yield f"With them a rank needs {_gib(device)} of its GPU, and a node {_gib(host)} of host memory."
        yield _time(facts, needs)
        if "quantization_bit" in facts["changes"]:
            yield "Unlike the other keys, quantization_bit changes the result: the frozen weights are rounded."


def describe(facts: Facts) -> str:
    ranks, stages = counted(facts["world_size"], "GPU"), facts["stage_layers"]
    lines = [f"Predicted for {ranks} with cost_profile {facts['profile']}, on {facts['data']}.", _verdict(facts)]
    lines += [_time(facts, facts)] * facts["fits"]
    lines += [f"The pipeline's stages have {', '.join(map(str, stages))} layers."] * bool(stages[1:])
    return "\n".join([*lines, "", *_memory(facts), *_comparisons(facts), *_advice(facts)])
