"""Turns the facts of a prediction's forecast into the text that `mmsp plan` prints."""

from collections.abc import Iterator

from mmsp.commands.plan.describing import Facts, duration, gib, memory_table
from mmsp.console import counted


def describe_prediction(facts: Facts) -> str:
    gpus = counted(facts["world_size"], "GPU")
    lines = [
        f"Predicted, not measured: mmsp predict on {gpus} with cost_profile {facts['profile']}, on {facts['data']}.",
        _whether_it_fits(facts),
    ]
    if facts["fits"]:
        lines += _times(facts)
    lines += _memory(facts)
    lines += _lengths(facts)
    lines += _comparison(facts)
    return "\n".join(lines)


def _whether_it_fits(facts: Facts) -> str:
    if facts["fits"]:
        return "This config fits."
    if facts["longest_prompt"] > facts["longest_that_fits"]:
        return "This config DOES NOT FIT the GPUs."
    return f"This config DOES NOT FIT its own max_tokens_per_rank, {facts['max_tokens_per_rank']:,}."


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"


def _times(facts: Facts) -> Iterator[str]:
    answers = f"{counted(facts['answers_per_row'], 'answer')} of {counted(facts['max_new_tokens'], 'token')}"
    prefill = facts["prefill_seconds_per_row"]
    if facts["rows"]:
        job = f"The whole job, {counted(facts['rows'], 'row')} with {answers} each,"
        yield f"{job} takes {duration(facts['run_seconds'])}, of which prefill is {duration(prefill * facts['rows'])}."
    else:
        row = f"A row with {answers} adds {duration(facts['seconds_per_row'])} to the job"
        yield f"{row}, of which prefill is {duration(prefill)}."
    yield "Answers that end before max_new_tokens take less."

    token = facts["new_token"]
    at_once = counted(facts["answers_at_once"], "answer")
    yield f"A new token takes {_milliseconds(token['seconds'])}, for up to {at_once} at once."
    yield (
        f"For it a GPU reads {gib(token['read_bytes'])} in {_milliseconds(token['device_seconds'])}, while its host "
        f"launches the kernels in {_milliseconds(token['launch_seconds'])}."
    )
    if token["gather_seconds"]:
        gathering = _milliseconds(token["gather_seconds"])
        yield f"The weights do not fit when they are gathered, so each new token gathers them again, in {gathering}."


def _memory(facts: Facts) -> Iterator[str]:
    held = f"{facts['tokens_per_rank']:,} tokens of prompts and {counted(facts['slots_per_rank'], 'answer')}"
    yield f"\nPeak GPU memory of the fullest rank, which holds {held}, with engine {facts['engine']}:"
    yield from memory_table(facts)


def _lengths(facts: Facts) -> Iterator[str]:
    yield f"\nThe longest prompt has {facts['longest_prompt']:,} tokens."
    longest = facts["longest_that_fits"]
    if longest:
        group = counted(facts["group_size"], "rank")
        yield f"With these keys, the longest that would fit a group of {group} has {longest:,}."
    else:
        yield "With these keys the weights and one answer alone do not fit."


def _comparison(facts: Facts) -> Iterator[str]:
    by_size = facts["seconds_per_row_by_size"]
    if any(by_size.values()):
        yield f"\nThe time of {'the whole job' if facts['rows'] else 'a row'}, by sequence_parallel_size:"
        for size, seconds in by_size.items():
            time = duration(seconds * (facts["rows"] or 1)) if seconds else "does not fit"
            yield f"  {size:8}{time:>12}"
    elif not facts["fits"]:
        yield f"\nNo sequence_parallel_size fits {counted(facts['world_size'], 'GPU')}."
        ranks = facts["ranks_needed"]
        if ranks:
            yield f"This data fits {ranks} GPUs; to see how, add world_size={ranks}."
        else:
            yield "More GPUs would not help. Lower cutoff_len or max_new_tokens."
