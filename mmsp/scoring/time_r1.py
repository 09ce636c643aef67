"""Time-R1's two rewards, which read a time range only in the form that its prompt asks for."""

import re

from mmsp.scoring.answers import Answer
from mmsp.scoring.time_ranges import TimeRange, read_ranges, temporal_iou

_ANSWER_BLOCK = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_SECONDS = r"\d{1,9}(?:\.\d*)?"
_RANGE = re.compile(rf"({_SECONDS}) (?:to|and) ({_SECONDS})", re.IGNORECASE)


def _last_range(text: str) -> TimeRange | None:
    blocks = _ANSWER_BLOCK.findall(text)
    ranges = _RANGE.findall(blocks[-1]) if blocks else []
    if not ranges:
        return None
    start, end = ranges[-1]
    return TimeRange(float(start), float(end))


def _duration(answer: Answer) -> float | None:
    try:
        seconds = float(answer.columns["duration"])
    except (KeyError, TypeError, ValueError):
        return None
    return seconds if seconds > 0 else None


def time_r1_scores(answer: Answer) -> dict[str, float]:
    """The label must be one time range. The second score also needs the video's seconds in the column `duration`."""
    labels = read_ranges(answer.expected)
    if len(labels) != 1:
        return {}
    (label,) = labels
    given = _last_range(answer.text)
    iou = temporal_iou([given], [label]) if given else 0.0
    scores = {"time_r1_iou": iou}
    if duration := _duration(answer):
        scores["time_r1_iou_v2"] = 0.0
        if given and iou:
            start_error = abs(given.start - label.start) / duration
            end_error = abs(given.end - label.end) / duration
            scores["time_r1_iou_v2"] = iou * (1 - start_error) * (1 - end_error)
    return scores
