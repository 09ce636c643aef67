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
        lines += _parts_of_step(facts)
    stages = facts["stage_layers"]
    if len(stages) > 1:
        lines.append(f"The pipeline's stages have {', '.join(map(str, stages))} layers.")
    lines.append("")
    lines += _device_memory(facts)
    lines += _host_memory(facts)
    lines += _lengths(facts)
    lines += _comparisons(facts)
    lines += _recommendation(facts) if facts["recommended"] else _ways_out(facts)
    lines += _grouping(facts)
    return "\n".join(lines)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours:,} h {minutes} min"
    return f"{int(seconds // 60)} min {int(seconds % 60)} s"


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


def _as_yaml(keys: Facts) -> Iterator[str]:
    for key, value in keys.items():
        yield f"  {key}: {value if isinstance(value, str) else json.dumps(value)}"


def _time(facts: Facts, needs: Facts) -> str:
    """Says how long a step and the run take. `needs` holds the times, with or without the recommended changes."""
    step = f"At global batch size {facts['global_batch_size']:,}, a step takes {duration(needs['seconds_per_step'])}."
    if not needs["steps"]:
        return step
    return f"{step} The whole run, {counted(needs['steps'], 'step')}, takes {duration(needs['run_seconds'])}."


def _parts_of_step(needs: Facts) -> Iterator[str]:
    seconds = needs.get("seconds_by_part", {})
    for name in ("prefill", "decoding", "scoring", "teacher", "update"):
        if seconds.get(name):
            yield f"  {name:22}{duration(seconds[name]):>12}"
    if "teacher" in needs and not needs["teacher"]["stays"]:
        yield "The teacher reads each row once before training, and that time is divided among the steps."
    if "rollouts" not in needs:
        return
    rollouts = needs["rollouts"]
    if rollouts["sampled_share"] < 1:
        yield f"Those are means, since {rollouts['sampled_share']:.0%} of the steps sample completions."
    yield f"That is if each row has an update, on completions of all {rollouts['max_completion_length']:,} tokens."
    if rollouts["num_iterations"] > 1:
        yield f"The time before the update is divided among the {rollouts['num_iterations']} steps that share them."
    if rollouts["gathers_for_each_token"]:
        yield "The gathered weights do not fit beside the caches, so every new token gathers them, which is slow."
    if rollouts["answers_at_once"] < rollouts["num_generations"]:
        yield f"Only {rollouts['answers_at_once']} of a row's completions are sampled at a time."


def peak_bytes(needs: Facts) -> int:
    """Returns the device memory of the update, or of the rollouts if they need more."""
    phases = [needs, needs["rollouts"]] if "rollouts" in needs else [needs]
    return max(sum(phase["memory_bytes"].values()) for phase in phases)


def _whether_it_fits(facts: Facts) -> str:
    if facts["fits"]:
        return "This config fits."
    if peak_bytes(facts) > facts["usable_device_bytes"]:
        return "This config DOES NOT FIT the GPUs."
    if facts["host_memory_bytes"] * facts["node_size"] > facts["usable_node_host_bytes"]:
        return "This config DOES NOT FIT the host memory."
    if "teacher" in facts and not facts["teacher"]["fits"]:
        return "This config's teacher DOES NOT FIT. Try offload_teacher_model or teacher_quantization_bit."
    if facts["answers_fit"] is False:
        return "The answers of this config's evaluations DO NOT FIT the GPUs. Try a lower max_new_tokens."
    return f"This config DOES NOT FIT its own max_tokens_per_rank, {facts['max_tokens_per_rank']:,}."


def _device_memory(facts: Facts) -> Iterator[str]:
    tokens = facts["tokens_per_rank"]
    if rollouts := facts.get("rollouts"):
        yield f"GPU memory of the fullest rank while it samples, when it holds {rollouts['tokens_per_rank']:,} tokens:"
        yield from _parts_of_memory(rollouts["memory_bytes"], facts["usable_device_bytes"])
        yield f"And in the update, when it holds {tokens:,} tokens, with engine {facts['engine']}:"
    else:
        yield f"GPU memory of the fullest rank, which holds {tokens:,} tokens, with engine {facts['engine']}:"
    yield from memory_table(facts)


def _parts_of_memory(parts: dict[str, int], usable: int) -> Iterator[str]:
    for name, size in parts.items():
        if size:
            yield f"  {name:22}{gib(size):>12}"
    yield f"  {'total':22}{gib(sum(parts.values())):>12} of {gib(usable)} usable"


def memory_table(facts: Facts) -> Iterator[str]:
    usable = facts["usable_device_bytes"]
    device = facts["device_bytes"]
    yield from _parts_of_memory(facts["memory_bytes"], usable)
    margin = 1 - usable / device
    yield f"A GPU has {gib(device)}, of which {margin:.0%} is left for fragmentation, NCCL and this forecast's error."


def _host_memory(facts: Facts) -> Iterator[str]:
    gpus = facts["node_size"]
    needed = gib(facts["host_memory_bytes"] * gpus)
    usable = gib(facts["usable_node_host_bytes"])
    yield f"Host memory of a node of {counted(gpus, 'GPU')}: {needed} of {usable} usable."
    if kept := facts.get("rollouts", {}).get("kept_frames_bytes"):
        yield f"Of that, up to {gib(kept * gpus)} keep a step's frames between its passes."
    if kept := facts.get("rollouts", {}).get("kept_attention_bytes"):
        yield f"Another {gib(kept * gpus)} keep the prefill's attention for the update (reuse_prefill)."
    assumed = "" if facts["is_host_memory_stated"] else ", which is assumed (set host_memory_gib)"
    yield f"A node has {gib(facts['node_host_bytes'])}{assumed}. The rest is left for the system and its file cache."


def _lengths(facts: Facts) -> Iterator[str]:
    yield f"\nThe longest sample has {facts['longest_sample']:,} tokens."
    rollouts = facts.get("rollouts")
    if rollouts:
        yield f"It is a prompt of {rollouts['longest_prompt']:,} with its {rollouts['num_generations']} completions."
    if teacher := facts.get("teacher"):
        yield f"The teacher's has {teacher['longest_sample']:,}, and its group holds {teacher['longest_that_fits']:,}."
    yield from facts["frame_rate_notes"]
    longest = facts["longest_that_fits"]
    if not longest:
        fixed = "the weights, the optimiser and the completions" if rollouts else "the weights and the optimiser"
        yield f"With these keys {fixed} alone do not fit."
        return
    if rollouts:
        prompt = rollouts["longest_prompt_that_fits"]
        yield f"With these keys, the longest prompt that would fit on all ranks together has {prompt:,}."
    else:
        yield f"With these keys, the longest that would fit on all ranks together has {longest:,}."
    if str(facts["least_degree"]) in facts["step_seconds"]:
        yield f"Smallest sequence_parallel_size that fits: {facts['least_degree']}."


def _comparison_row(name: str, trial: Facts | None) -> str:
    if not trial:
        return f"  {name:8}does not fit"
    return f"  {name:8}{duration(trial['step_seconds']):>12}{gib(trial['sent_bytes']):>14}"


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
    device = peak_bytes(needs)
    host = needs["host_memory_bytes"] * facts["node_size"]
    yield f"With them a rank needs {gib(device)} of its GPU, and a node {gib(host)} of host memory."
    yield _time(facts, needs)
    yield from _parts_of_step(needs)
    if "quantization_bit" in facts["changes"]:
        yield "Unlike the other keys, quantization_bit changes the result: the frozen weights are rounded."


def _grouping(facts: Facts) -> Iterator[str]:
    grouped = facts.get("with_group_by_media")
    if not grouped:
        return
    yield f"\nSeveral rows have the same media, so these changes train on them {grouped['speed_up']:.1f} times as fast:"
    yield from _as_yaml(grouped["changes"])
    yield _time(facts, grouped["with_changes"])
    yield "group_by_media computes a video once for its rows. It changes which rows share a step, and so the result."


def _ways_out(facts: Facts) -> Iterator[str]:
    """Says what would fit, where no settings do: shorter samples, or more GPUs."""
    yield f"\nNo settings fit {counted(facts['world_size'], 'GPU')}."
    longest = facts["longest_possible"]
    if longest:
        ending = ", and set:" if longest["changes"] else "."
        name = "prompt" if "prompt_tokens" in longest else "sample"
        tokens = longest.get("prompt_tokens", longest["tokens"])
        yield f"The longest {name} that would fit has {tokens:,} tokens. For that, lower cutoff_len{ending}"
        yield from _as_yaml(longest["changes"])
    if slower := facts.get("with_lower_video_fps"):
        yield "Or keep cutoff_len, and take fewer frames from every video:"
        yield from _as_yaml(slower["changes"])
        yield _time(facts, slower["with_changes"])
    ranks = facts["ranks_needed"]
    if ranks:
        yield f"This data fits {ranks} GPUs; to see how, add world_size={ranks}."
    else:
        yield "More GPUs would not help."
