"""Opens video files with PyAV, and indexes their frames from the packets without decoding any."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer

from mmsp_processors.errors import RowError
from mmsp_processors.media.timing import find_jumps, read_start, read_timing
from mmsp_processors.media.view import (
    ORDINARY,
    View,
    choose_stream,
    display_matrix,
    read_view,
    shown_size,
    video_streams,
)
from mmsp_processors.notes import Note

_PROBE_SECONDS = 120  # The time limit for any one read.
_DEFAULT_RATE = 25
# PyAV 18 fails on a title that is not UTF-8 unless it is told otherwise. PyAV 19 never does, and has no such argument.
_LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_UNINDEXED_FORMATS = ("mpegts", "mpeg", "jpeg_pipe")  # They have no index to seek by, and their clock may jump.
# Colour matrices, by their numbers in H.273.
_CONVERTED_COLOURS = (0, 1, 2, 4, 5, 6, 7, 9)
_OTHER_COLOURS = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp"}
_JOINED = Note(
    "{} is read as several joined recordings",
    "a video whose timestamps jump",
    "Its parts follow each other without a gap, as they do in a player.",
)


class Frame(NamedTuple):
    """Says which frame of a video is meant, and how to find it. The fields are stored in this order."""

    number: int  # In display order, from 0.
    seconds: float
    pts: int | None = None  # None where timestamps do not identify frames, which are then counted.
    keyframe: int | None = None  # The timestamp to seek to; None where seeking is not exact.


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """A video's size and frames. It is built from packets, since headers omit or misstate the count and the rate."""

    height: int
    width: int
    count: int
    rate: float
    pts: np.ndarray | None = None  # The frames' sorted timestamps, where those identify them.
    keyframes: np.ndarray | None = None  # The keyframes' sorted timestamps, where seeking is exact.
    plain: bool = False  # Whether decord decodes the same frames from this file as PyAV.
    times: np.ndarray | None = None  # Each frame's seconds after the first, or None if the rate is constant.
    notes: tuple[Note, ...] = ()
    start: float = 0.0  # The seconds on a player's clock at which the first frame appears.
    view: View = ORDINARY

    @property
    def end(self) -> float:
        return self.start + self.count / self.rate

    def frames(self, numbers: Sequence[int]) -> tuple[Frame, ...]:
        return tuple(self._frame(number) for number in numbers)

    def _frame(self, number: int) -> Frame:
        pts = None
        keyframe = None
        if self.pts is not None:
            pts = int(self.pts[number])
            if self.keyframes is not None:
                keyframes_so_far = np.searchsorted(self.keyframes, pts, side="right")
                keyframe = int(self.keyframes[keyframes_so_far - 1])
        seconds = number / self.rate if self.times is None else float(self.times[number])
        return Frame(number, self.start + seconds, pts, keyframe)


@contextmanager
def open_video(path: str, seconds: float = _PROBE_SECONDS, **options: str) -> Iterator[InputContainer]:
    try:
        # A path is only ever a local file, also when it looks like a URL or names a playlist.
        options = {"protocol_whitelist": "file", **options}
        with av.open(f"file:{path}", options=options, timeout=seconds, **_LENIENT) as container:
            yield container
    except FileNotFoundError:
        raise RowError(f"the video {path} does not exist") from None
    except av.error.ExitError:  # PyAV interrupts FFmpeg this way at the timeout.
        limit = f"{seconds} s" if seconds == _PROBE_SECONDS else f"decode_timeout, {seconds} s"
        raise RowError(f"reading the video {path} took longer than {limit}") from None
    except (av.FFmpegError, OSError) as error:
        raise RowError(f"the video {path} cannot be read: {error.strerror}") from None


class _Packet(NamedTuple):
    pts: Any  # None where the file has no timestamps.
    dts: int | None
    is_keyframe: bool
    is_corrupt: bool
    is_discard: bool


def probe_video(path: str) -> VideoIndex:
    """Indexes a video from its headers and packets, and decodes nothing."""
    with open_video(path) as container:
        stream, packets = _read_shown_stream(path, container)
        colours = stream.codec_context.colorspace
        if colours not in _CONVERTED_COLOURS:
            name = _OTHER_COLOURS.get(colours, f"matrix {colours}")
            problem = f"the video {path} stores its colours as {name}"
            raise RowError(f"{problem}, which PyAV cannot turn into RGB; convert it to BT.709")
        return _index(path, container, stream, packets)


def _read_shown_stream(path: str, container: InputContainer) -> tuple[av.VideoStream, list[_Packet]]:
    """Returns the stream that a player shows and its packets, whose number tells an unmarked cover from a video."""
    streams = [stream for stream in video_streams(container) if stream.codec_context is not None]
    if not streams:
        raise RowError(f"the video {path} holds no video stream that can be decoded")
    packets: dict[int, list[_Packet]] = {stream.index: [] for stream in streams}
    for packet in container.demux(streams):
        if packet.size:
            facts = _Packet(packet.pts, packet.dts, packet.is_keyframe, packet.is_corrupt, packet.is_discard)
            packets[packet.stream_index].append(facts)
    shown = choose_stream({stream: len(packets[stream.index]) for stream in streams})
    return shown, packets[shown.index]


def _shown_runs(packets: Sequence[_Packet], jumps: Sequence[int]) -> list[list[_Packet]]:
    """Returns the packets whose frames a player shows, in one list for each joined recording."""
    # A join breaks the stream's own count of its packets, which marks a whole frame beside it as corrupt.
    beside_a_join = {index + offset for index in jumps for offset in (-2, -1, 0)}
    runs: dict[int, list[_Packet]] = {}
    has_met_keyframe = False
    for index, packet in enumerate(packets):
        if packet.is_corrupt and index not in beside_a_join:
            continue
        has_met_keyframe = has_met_keyframe or packet.is_keyframe
        if has_met_keyframe and not packet.is_discard:
            runs.setdefault(bisect_right(jumps, index), []).append(packet)
    return list(runs.values())


def _index(path: str, container: InputContainer, stream: av.VideoStream, packets: Sequence[_Packet]) -> VideoIndex:
    """Returns as much as the packets tell for sure: the frames' count, then their times, and then their timestamps."""
    tick = stream.time_base
    view = read_view(container, stream)
    matrix = display_matrix(stream)
    height, width = shown_size(stream, view, matrix)
    is_seekable = container.format.name not in _UNINDEXED_FORMATS
    jumps = [] if is_seekable or not tick else find_jumps([packet.dts for packet in packets], tick)
    runs = _shown_runs(packets, jumps)
    shown = list(chain.from_iterable(runs))
    if not shown or height < 1 or width < 1:
        raise RowError(f"the video {path} holds no frames")
    stated_rate = _stated_rate(container, stream)
    notes = (_JOINED,) if len(runs) > 1 else ()
    counted = VideoIndex(height, width, len(shown), stated_rate, notes=notes, view=view)

    # AVI stores no display times, so FFmpeg's are guesses once frames are reordered. Its packets keep the pace.
    if tick and container.format.name == "avi" and stream.codec_context.has_b_frames:
        timing = read_timing([np.array([packet.dts for packet in shown])], tick, stated_rate)
        start = read_start(shown[0].dts, tick, container.start_time)
        return replace(counted, rate=timing.rate, times=timing.times, start=start)
    keyframes = [packet.pts for packet in packets if packet.is_keyframe and (jumps or not packet.is_corrupt)]
    if not tick or None in keyframes or any(packet.pts is None for packet in shown):
        return replace(counted, start=read_start(shown[0].pts, tick, container.start_time))

    pts_by_run = [np.sort([packet.pts for packet in run]) for run in runs]
    ascends = bool((np.diff(np.concatenate(pts_by_run)) > 0).all())
    if ascends or len(runs) > 1:
        # Frames before the first keyframe refer to a part of the stream that was cut off.
        first_keyframe = min(keyframes) if ascends else keyframes[0]
        pts_by_run[0] = pts_by_run[0][pts_by_run[0] >= first_keyframe]
    pts = np.concatenate(pts_by_run)
    timing = read_timing(pts_by_run, tick, stated_rate)
    start = read_start(int(pts[0]), tick, container.start_time)
    timed = replace(counted, count=len(pts), rate=timing.rate, times=timing.times, start=start)
    if not ascends:
        return timed

    # decord is silently wrong on HEVC, MPEG-TS and edit lists, which hide packets, and it cannot read AV1.
    suits_decord = is_seekable and len(packets) == len(pts) and stream.codec_context.name in ("h264", "mpeg4", "vp9")
    is_upright = matrix[0] > 0 and matrix[3] > 0
    # It also chooses among streams by a rule of its own.
    is_ordinary = view == ORDINARY and len(video_streams(container)) == 1 and not start
    plain = suits_decord and is_upright and is_ordinary and timing.is_stated
    return replace(timed, pts=pts, keyframes=np.sort(keyframes) if is_seekable else None, plain=plain)


def _stated_rate(container: InputContainer, stream: av.VideoStream) -> float:
    """Returns the frame rate in the headers."""
    is_raw = container.format.flags & cast(int, av.format.Flags.no_timestamps.value)
    if is_raw:
        # A raw stream has only the rate that its codec states. FFmpeg gives 25 as its average, whatever that is.
        return float(stream.guessed_rate or _DEFAULT_RATE)
    return float(stream.average_rate or stream.guessed_rate or _DEFAULT_RATE)
