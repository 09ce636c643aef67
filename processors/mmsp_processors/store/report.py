"""Adds up the statistics, bad rows and notices of preprocessing, for `report.json`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mmsp_processors.media.rules import FRAMES_PER_PAIR
from mmsp_processors.media.secrets import without_nested_secrets
from mmsp_processors.notes import Note, sentences
from mmsp_processors.samples.rope import highest_position
from mmsp_processors.samples.stream import Record

_BINS_PER_DOUBLING = 2
_MOST_NOTES = 1000  # A limit for each dataset, since every row could have a column of its own.


@dataclass
class Report:
    """The statistics of some preprocessed rows. Each chunk has its own, and `add` sums them."""

    counts: Counter[str] = field(default_factory=Counter)
    bins: Counter[int] = field(default_factory=Counter)  # The records in each bin of the histogram of lengths.
    skipped: list[dict[str, Any]] = field(default_factory=list)
    shortened: list[dict[str, Any]] = field(default_factory=list)
    longest: int = 0
    video_seconds: float = 0.0
    lowest_fps: float = math.inf
    highest_position: int = 0
    rows: Counter[str] = field(default_factory=Counter)  # The number of kept rows of each dataset.
    notes: dict[str, Counter[Note]] = field(default_factory=dict)  # By dataset, how many kept rows have each note.
    notices: list[str] = field(default_factory=list)  # Notices about a dataset as a whole.

    def keep(self, dataset: str, records: Sequence[Record], notes: set[Note], steps_per_second: float | None) -> None:
        """Counts the records and the notes of one row that is kept."""
        self.rows[dataset] += 1
        if notes:
            self.notes.setdefault(dataset, Counter()).update(notes)
        self.counts["kept"] += 1
        for record in records:
            self._count_record(record, steps_per_second)

    def _count_record(self, record: Record, steps_per_second: float | None) -> None:
        if record.shortened:
            self.shortened.append({"dataset": record.dataset, "row": record.row, "reason": record.shortened})
        length = max(map(len, record.streams))
        self.longest = max(self.longest, length)
        self.bins[bin_of(length)] += 1
        for stream in record.streams:
            highest = highest_position(len(stream), stream.media_spans, steps_per_second)
            self.highest_position = max(self.highest_position, highest)
            self.counts["text"] += len(stream.text_ids)
            self.counts["supervised"] += stream.targets
            for span in stream.media_spans:
                self.counts[span.media.kind] += span.stop - span.start
        for media in record.media:
            self.counts[f"{media.kind}s"] += 1  # The plural counts files, and the singular their tokens.
            if media.frames:
                self.counts["frames"] += len(media.frames)
                self.video_seconds += media.frame_pairs * media.seconds_per_unit
                self.lowest_fps = min(self.lowest_fps, FRAMES_PER_PAIR / media.seconds_per_unit)

    def add(self, other: "Report") -> None:
        self.counts.update(other.counts)
        self.bins.update(other.bins)
        self.rows.update(other.rows)
        self.skipped += other.skipped
        self.shortened += other.shortened
        self.video_seconds += other.video_seconds
        self.longest = max(self.longest, other.longest)
        self.lowest_fps = min(self.lowest_fps, other.lowest_fps)
        self.highest_position = max(self.highest_position, other.highest_position)
        self.notices += [notice for notice in other.notices if notice not in self.notices]
        for dataset, added in other.notes.items():
            notes = self.notes.setdefault(dataset, Counter())
            has_room = len(notes) < _MOST_NOTES
            notes.update({note: count for note, count in added.items() if has_room or note in notes})

    def as_json(self) -> dict[str, Any]:
        counts = self.counts
        tokens_by_kind = {kind: counts[kind] for kind in ("text", "image", "video")}
        achieved_fps = None
        if counts["frames"]:
            achieved_fps = {"mean": counts["frames"] / self.video_seconds, "lowest": self.lowest_fps}
        notices = list(self.notices)
        for name, notes in self.notes.items():
            notices += sentences(name, notes, self.rows[name])
        return {
            "kept": counts["kept"],
            "tokens": sum(tokens_by_kind.values()),
            "supervised_tokens": counts["supervised"],
            "tokens_by_kind": tokens_by_kind,
            "longest": self.longest,
            "highest_position": self.highest_position,
            "histogram": histogram(self.bins),
            "images": counts["images"],
            "videos": counts["videos"],
            "frames": counts["frames"],
            "achieved_fps": achieved_fps,
            "notices": without_nested_secrets(notices),
            "shortened": self.shortened,
            "skipped": without_nested_secrets(self.skipped),
        }


def bin_of(length: int) -> int:
    return int(math.log2(length) * _BINS_PER_DOUBLING)


def histogram(bins: Counter[int]) -> list[dict[str, int]]:
    """Lists every bin from the shortest record's to the longest one's."""
    if not bins:
        return []
    return [
        {"from": _bin_start(number), "to": _bin_start(number + 1) - 1, "count": bins[number]}
        for number in range(min(bins), max(bins) + 1)
    ]


def _bin_start(number: int) -> int:
    return math.ceil(2 ** (number / _BINS_PER_DOUBLING))


def draw_histogram(report: dict[str, Any]) -> Any:
    """Returns a matplotlib figure of the lengths, from the report's JSON form."""
    from matplotlib.figure import Figure

    bins = report["histogram"]
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(bins)), [entry["count"] for entry in bins], align="edge", width=0.94)
    axes.set_xticks(range(len(bins)), [f"{entry['from']:,}" for entry in bins], rotation=45 if len(bins) > 8 else 0)
    axes.set(xlabel="tokens", ylabel="samples")
    return figure
