"""Turns a forecast's facts into the text that `mmsp plan` prints."""

import json
from collections.abc import Iterator
from typing import Any

from mmsp.console import counted

Facts = dict[str, Any]


def describe(facts: Facts) -> str:
    gpus = counted(facts["world_size"], "GPU")
    lines = [f"Predicted for {gpus} with cost_profile {facts['profile']}, on {facts['data']}.", _whether_it_fits(facts)]
    if facts["fits"]:
        lines.append(_time(facts, needs=facts))
    stages = facts["stage_layers"]
    if len(stages) > 1:
        lines.append(f"The pipeline's stages have {', '.join(map(str, stages))} layers.")
    lines.append("")
    lines += _device_memory(facts)
    lines += _host_memory(facts)
    lines += _lengths(facts)
    lines += _comparisons(facts)
    lines += _recommendation(facts) if facts["recommended"] else _ways_out(facts)
    return "\n".join(lines)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours:,} h {minutes} min"
    return f"{int(seconds // 60)} min {int(seconds % 60)} s"


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


def _as_yaml(keys: Facts) -> Iterator[str]:
    for key, value in keys.items():
        yield f"  {key}: {value if isinstance(value, str) else json.dumps(value)}"


def _time(facts: Facts, needs: Facts) -> str:
    """Says how long a step and the run take. `needs` holds the times, with or without the recommended changes."""
    step = f"At global batch size {facts['global_batch_size']:,}, a step takes {duration(needs['seconds_per_step'])}."
    if not facts["steps"]:
        return step
    return f"{step} The whole run, {counted(facts['steps'], 'step')}, takes {duration(needs['run_seconds'])}."


def _whether_it_fits(facts: Facts) -> str:
    if facts["fits"]:
        return "This config fits."
    if sum(facts["memory_bytes"].values()) > facts["usable_device_bytes"]:
        return "This config DOES NOT FIT the GPUs."
    if facts["host_memory_bytes"] * facts["node_size"] > facts["usable_node_host_bytes"]:
        return "This config DOES NOT FIT the host memory."
    return f"This config DOES NOT FIT its own max_tokens_per_rank, {facts['max_tokens_per_rank']:,}."


def _device_memory(facts: Facts) -> Iterator[str]:
    parts = facts["memory_bytes"]
    usable = facts["usable_device_bytes"]
    device = facts["device_bytes"]
    tokens = facts["tokens_per_rank"]
    yield f"GPU memory of the fullest rank, which holds {tokens:,} tokens, with engine {facts['engine']}:"
    for name, size in parts.items():
        if size:
            yield f"  {name:22}{_gib(size):>12}"
    yield f"  {'total':22}{_gib(sum(parts.values())):>12} of {_gib(usable)} usable"
    margin = 1 - usable / device
    yield f"A GPU has {_gib(device)}, of which {margin:.0%} is left for fragmentation, NCCL and this forecast's error."


def _host_memory(facts: Facts) -> Iterator[str]:
    gpus = facts["node_size"]
    needed = _gib(facts["host_memory_bytes"] * gpus)
    usable = _gib(facts["usable_node_host_bytes"])
    yield f"Host memory of a node of {counted(gpus, 'GPU')}: {needed} of {usable} usable."
    assumed = "" if facts["is_host_memory_stated"] else ", which is assumed (set host_memory_gib)"
    yield f"A node has {_gib(facts['node_host_bytes'])}{assumed}. The rest is left for the system and its file cache."


def _lengths(facts: Facts) -> Iterator[str]:
    yield f"\nThe longest sample has {facts['longest_sample']:,} tokens."
    yield from facts["frame_rate_notes"]
    longest = facts["longest_that_fits"]
    if not longest:
        yield "With these keys the weights and the optimiser alone do not fit."
        return
    yield f"With these keys, the longest that would fit on all ranks together has {longest:,}."
    if str(facts["least_degree"]) in facts["step_seconds"]:
        yield f"Smallest sequence_parallel_size that fits: {facts['least_degree']}."


def _comparison_row(name: str, trial: Facts | None) -> str:
    if not trial:
        return f"  {name:8}does not fit"
    return f"  {name:8}{duration(trial['step_seconds']):>12}{_gib(trial['sent_bytes']):>14}"


def _comparisons(facts: Facts) -> Iterator[str]:
    if facts["step_seconds"]:
        yield "\nA step's time, by sequence_parallel_size:"
        for size, seconds in facts["step_seconds"].items():
            yield f"  {size:8}{duration(seconds):>12}"

    columns = "a step's time, and a rank's traffic apart from attention"
    by_expert_size = facts.get("expert_parallel", {})
    if any(by_expert_size.values()):
        yield f"\nBy expert_parallel_size: {columns}:"
        for size, trial in by_expert_size.items():
            yield _comparison_row(size, trial)

    shapes = facts["shapes"]
    if len(shapes) > 1 and any(shape["best"] for shape in shapes):
        yield f"\nBy tensor_parallel_size x pipeline_parallel_size, each with its best other keys: {columns}:"
        for shape in shapes:
            yield _comparison_row(f"{shape['tensor_parallel_size']} x {shape['pipeline_parallel_size']}", shape["best"])


def _recommendation(facts: Facts) -> Iterator[str]:
    if not facts["changes"]:
        yield "\nRecommended: keep these keys. No others are clearly faster, or as fast with more room."
        return
    yield "\nRecommended changes:"
    yield from _as_yaml(facts["changes"])
    needs = facts["with_changes"]
    device = sum(needs["memory_bytes"].values())
    host = needs["host_memory_bytes"] * facts["node_size"]
    yield f"With them a rank needs {_gib(device)} of its GPU, and a node {_gib(host)} of host memory."
    yield _time(facts, needs)
    if "quantization_bit" in facts["changes"]:
        yield "Unlike the other keys, quantization_bit changes the result: the frozen weights are rounded."


def _ways_out(facts: Facts) -> Iterator[str]:
    """Says what would fit, where no settings do: shorter samples, or more GPUs."""
    yield f"\nNo settings fit {counted(facts['world_size'], 'GPU')}."
    longest = facts["longest_possible"]
    if longest:
        ending = ", and set:" if longest["changes"] else "."
        yield f"The longest sample that would fit has {longest['tokens']:,} tokens. For that, lower cutoff_len{ending}"
        yield from _as_yaml(longest["changes"])
    ranks = facts["ranks_needed"]
    if ranks:
        yield f"This data fits {ranks} GPUs; to see how, add world_size={ranks}."
    else:
        yield "More GPUs would not help."
