"""Chooses the subtitles that go with a video's chosen frames, and writes them after the video or between its frames."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence

from mmsp_processors.conversation import Cue, Subtitles
from mmsp_processors.media.description import Media
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.stream import MediaSpan
from mmsp_processors.text.streams import pair_seconds, spell_media

_HEADING = "This video's subtitles are listed below: \n"  # These are Video-MME's words.
_LEAST_SECONDS = 1.0  # LongVideoBench takes a shorter subtitle to last this long.


def spell_with_subtitles(
    video: Media, rules: VisionRules, subtitles: Subtitles, escape: Callable[[str], str]
) -> tuple[str, list[MediaSpan]]:
    """Returns what `spell_media` does, with the subtitles in the text. That ends with a line break."""
    if subtitles.mode == "interleaved":
        return _interleaved(video, rules, subtitles.cues, escape)
    frame_seconds = [frame.seconds for frame in video.frames]
    lines = [cue.text for cue in subtitles.cues if _is_on_screen(cue, frame_seconds)]
    listed = escape(subtitles.stand_in or "\n".join(lines))
    mark, spans = spell_media(video, rules)
    return f"{mark}{_HEADING}{listed}\n", spans


def _is_on_screen(cue: Cue, frame_seconds: Sequence[float]) -> bool:
    """Whether one of the frames lies in [start, end), which is Video-MME's rule."""
    return bisect_left(frame_seconds, cue.start) < bisect_left(frame_seconds, cue.end)


def _interleaved(
    video: Media, rules: VisionRules, cues: Sequence[Cue], escape: Callable[[str], str]
) -> tuple[str, list[MediaSpan]]:
    """Cuts the video into clips at its subtitles. Each clip and each subtitle is a line."""
    lines_by_place = _lines_by_place(video, cues)
    lines = []
    spans = []
    first_pair = 0
    for place in sorted({*lines_by_place, video.frame_pairs}):
        if place > first_pair:
            mark, clip_spans = spell_media(video, rules, range(first_pair, place))
            lines.append(mark)
            spans += clip_spans
        lines += map(escape, lines_by_place.get(place, ()))
        first_pair = place
    return "\n".join(lines) + "\n", spans


def _lines_by_place(video: Media, cues: Sequence[Cue]) -> dict[int, list[str]]:
    """Returns the subtitles' texts by the number of frame pairs before them.

    As in LongVideoBench, a subtitle is kept if a frame lies within it, and it follows the frames up to its middle.
    """
    frame_seconds = [frame.seconds for frame in video.frames]
    pair_times = pair_seconds(video)
    lines_by_place = defaultdict(list)
    place = 0
    for cue in cues:
        stated_end = max(cue.start, frame_seconds[-1]) if math.isinf(cue.end) else cue.end
        middle = (cue.start + stated_end) / 2
        start = min(cue.start, middle - _LEAST_SECONDS / 2)
        end = max(cue.end, middle + _LEAST_SECONDS / 2)
        if bisect_right(frame_seconds, start) < bisect_left(frame_seconds, end):
            place = max(place, bisect_right(pair_times, middle))  # Subtitles that overlap keep their order.
            lines_by_place[place].append(cue.text)
    return lines_by_place
