"""Counts the rows that a set of scores covers, and tells the user the scores and what they leave out."""

from collections.abc import Iterator, Mapping, Sequence

from mmsp.console import counted
from mmsp.scoring.answers import Line
from mmsp.scoring.chance import LEVEL
from mmsp.scoring.metrics import Scores
from mmsp.scoring.samples import row_lines

MISSING_PACKAGES = 'BLEU and ROUGE are left out. For those, run in a clone of mmsp: pip install ".[metrics]"'


def count_rows(lines: Sequence[Line], skipped: int, beyond_limit: int) -> dict[str, int]:
    """Returns the counts that are reported beside the scores of these lines. `samples` counts rows."""
    rows = row_lines(lines)
    labelled = [line for line in rows if line.get("scored", {}).get("label", line["label"])]
    counts = {"samples": len(rows), "skipped_samples": skipped, "labelled_samples": len(labelled)}
    if len(lines) > len(rows):
        counts["answers"] = len(lines)
    if beyond_limit:
        counts["samples_beyond_limit"] = beyond_limit
    if options := [line["option"] for line in lines if "option" in line]:
        counts["choice_samples"] = sum("option" in line for line in rows)
        counts["answers_without_option"] = options.count(None)
    if ranges := [line["time_ranges"] for line in lines if "time_ranges" in line]:
        counts["time_range_samples"] = sum("time_ranges" in line for line in rows)
        counts["answers_without_time_range"] = ranges.count([])
    return counts


def score_table(scores: Scores, prefix: str) -> Iterator[str]:
    """Yields a line for each score that is shown, with its interval and its rows."""
    width = max(map(len, scores.shown), default=0)
    for name in scores.shown:
        value, interval, rows, _ = scores.estimates[name]
        bounds = f"{LEVEL:.0%} interval {interval[0]:.4f} to {interval[1]:.4f}, " if interval else ""
        yield f"{prefix}{name:{width}}  {value:8.4f}  ({bounds}{counted(rows, 'row')})"


def describe_coverage(scores: Scores, counts: Mapping[str, int]) -> Iterator[str]:
    answered = counts["samples"]
    skipped = counts["skipped_samples"]
    beyond_limit = counts.get("samples_beyond_limit", 0)
    covered = sum(1 for line in row_lines(scores.lines) if line["scores"])
    unlabelled = min(answered - covered, answered - counts["labelled_samples"])
    left_out = []
    if beyond_limit:
        left_out.append(f"{counted(beyond_limit, 'row')} beyond max_samples or max_predict_samples")
    if skipped:
        left_out.append(counted(skipped, "skipped row"))
    if unlabelled:
        left_out.append(f"{counted(unlabelled, 'row')} without a label")
    if others := answered - covered - unlabelled:
        left_out.append(f"{counted(others, 'row')} to which no score applies")
    rest = f", and leave out {' and '.join(left_out)}" if left_out else ""
    yield f"The scores cover {covered:,} of {counted(answered + skipped + beyond_limit, 'row')}{rest}."
    if counts.get("answers_without_option"):
        yield f"{counted(counts['answers_without_option'], 'answer')} named no single option, which counts as wrong."
    if counts.get("answers_without_time_range"):
        yield f"{counted(counts['answers_without_time_range'], 'answer')} named no time range, which counts as 0."
    yield from describe_gaps(scores)


def describe_gaps(scores: Scores) -> Iterator[str]:
    """Yields a sentence for each score that is missing although it was asked for, and has not failed."""
    absent = [name for name in scores.main if name in scores.missing and name not in scores.failures]
    built_in = [name for name in absent if name not in scores.own]
    if scores.lacks_packages:
        yield MISSING_PACKAGES
    elif built_in:
        yield f"There is no value for {', '.join(built_in)}, since no row has a label or columns of the right kind."
    for name in absent:
        if name in scores.own:
            yield f"The metric {name} has no value, since it returned None or NaN for every answer."
