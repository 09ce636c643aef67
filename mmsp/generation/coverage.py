"""Counts the rows that a set of scores covers, and those that it leaves out."""

from collections.abc import Iterator, Sequence
from typing import Any

from mmsp.console import counted
from mmsp.generation.questions import Questions


def count_rows(questions: Questions, lines: Sequence[dict[str, Any]]) -> dict[str, int]:
    """Returns the counts that are reported beside the scores. `lines` come from `Questions.lines`."""
    labelled = [place for place in range(len(lines)) if questions.has_label(place)]
    counts = {
        "samples": len(lines),
        "skipped_samples": questions.skipped,
        "labelled_samples": len(labelled),
    }
    if questions.beyond_limit:
        counts["samples_beyond_limit"] = questions.beyond_limit
    options = [line["option"] for line in lines if "option" in line]
    if options:
        counts["choice_samples"] = len(options)
        counts["answers_without_option"] = options.count(None)
    return counts


def describe_coverage(counts: dict[str, int]) -> Iterator[str]:
    answered = counts["samples"]
    labelled = counts["labelled_samples"]
    skipped = counts["skipped_samples"]
    beyond_limit = counts.get("samples_beyond_limit", 0)
    left_out = []
    if beyond_limit:
        left_out.append(f"{counted(beyond_limit, 'row')} beyond max_samples or max_predict_samples")
    if skipped:
        left_out.append(counted(skipped, "skipped row"))
    if labelled < answered:
        left_out.append(f"{counted(answered - labelled, 'row')} without a label")
    rest = f", and leave out {' and '.join(left_out)}" if left_out else ""
    yield f"The scores cover {labelled:,} of {counted(answered + skipped + beyond_limit, 'row')}{rest}."
    if "choice_samples" in counts:
        yield (
            f"choice_accuracy covers the {counted(counts['choice_samples'], 'row')} whose label is an option. "
            f"The answers that name no single option count as wrong: {counts['answers_without_option']:,}."
        )
