"""Reads video files with PyAV. It indexes the packets once, and then decodes only the wanted frames."""

import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, dropwhile, groupby
from operator import attrgetter
from typing import Any, NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from mmsp_processors.errors import RowError
from mmsp_processors.media.rendering import render
from mmsp_processors.media.timing import find_jumps, read_start, read_timing
from mmsp_processors.media.view import (
    ALPHA_DECODERS,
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
# H.264 never keeps a non-reference frame, so nothing can depend on one. In HEVC a higher temporal layer may, and from
# FFmpeg 8 on the decoder withholds a frame whose reference is missing, or marks it corrupt.
_SKIPPING_CODECS = ("h264", "hevc") if av.library_versions["libavcodec"][0] >= 62 else ("h264",)
# PyAV 18 fails on a title that is not UTF-8 unless it is told otherwise. PyAV 19 never does, and has no such argument.
_LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_MOST_CODEC_THREADS = 8  # Frames wait for their references, so more threads only hold more memory.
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
    number: int  # In display order, from 0.
    seconds: float
    pts: int | None = None  # None where timestamps do not identify frames, which are then counted.
    keyframe: int | None = None  # The timestamp to seek to; None where seeking is not exact.


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """Built from packets, since headers omit or misstate both the frame count and the rate."""

    height: int
    width: int
    count: int
    rate: float
    pts: np.ndarray | None  # Sorted.
    keyframes: np.ndarray | None  # Sorted.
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
        pts = keyframe = None
        if self.pts is not None:
            pts = int(self.pts[number])
            if self.keyframes is not None:
                keyframe = int(self.keyframes[np.searchsorted(self.keyframes, pts, side="right") - 1])
        seconds = number / self.rate if self.times is None else float(self.times[number])
        return Frame(number, self.start + seconds, pts, keyframe)


@contextmanager
def _opened(path: str, seconds: float = _PROBE_SECONDS, **options: str) -> Iterator[InputContainer]:
    try:
        # A path is only ever a local file, also when it looks like a URL or names a playlist.
        options = {"protocol_whitelist": "file", **options}
        with av.open(f"file:{path}", options=options, timeout=seconds, **_LENIENT) as container:
            yield container
    except FileNotFoundError:
        raise RowError(f"the video {path} does not exist") from None
    except (av.FFmpegError, OSError) as error:
        raise RowError(f"the video {path} cannot be read: {error.strerror}") from None


@contextmanager
def _opened_stream(
    path: str, seconds: float, view: View, quick: bool
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """FFmpeg decodes a few frames to learn about a file. With `quick`, this skips that where the headers say enough."""
    if quick:
        with _opened(path, seconds, skip_frame="all") as container:
            stream = _stream_of(path, container, view)
            has_full_header = container.format.name.startswith(("mov", "matroska"))
            if has_full_header and stream.codec_context.name in _SKIPPING_CODECS:
                stream.codec_context.options = {}
                yield container, stream
                return
    with _opened(path, seconds) as container:
        yield container, _stream_of(path, container, view)


def _stream_of(path: str, container: InputContainer, view: View) -> av.VideoStream:
    streams = [stream for stream in video_streams(container) if view.stream in (None, stream.index)]
    if not streams or streams[0].codec_context is None:
        raise RowError(f"the video {path} holds no video stream that can be decoded")
    return streams[0]


class _Packet(NamedTuple):
    pts: Any  # None where the file has no timestamps.
    dts: int | None
    is_keyframe: bool
    is_corrupt: bool
    is_discard: bool


def _shown(packets: Sequence[_Packet], jumps: Sequence[int]) -> list[list[_Packet]]:
    """The packets whose frames a player shows, in one list for each joined recording."""
    # A join breaks the stream's own count of its packets, which marks a whole frame beside it as corrupt.
    joined = {place + offset for place in jumps for offset in (-2, -1, 0)}
    sound = [place for place, packet in enumerate(packets) if not packet.is_corrupt or place in joined]
    decodable = dropwhile(lambda place: not packets[place].is_keyframe, sound)
    shown = (place for place in decodable if not packets[place].is_discard)
    return [[packets[place] for place in run] for _, run in groupby(shown, partial(bisect_right, jumps))]


def probe_video(path: str) -> VideoIndex:
    """Reads headers and packets, and decodes nothing."""
    with _opened(path) as container:
        stream, packets = _read_shown_stream(path, container)
        if (colours := stream.codec_context.colorspace) not in _CONVERTED_COLOURS:
            problem = f"the video {path} stores its colours as {_OTHER_COLOURS.get(colours, f'matrix {colours}')}"
            raise RowError(f"{problem}, which PyAV cannot turn into RGB; convert it to BT.709")
        return _index(path, container, stream, packets)


def _read_shown_stream(path: str, container: InputContainer) -> tuple[av.VideoStream, list[_Packet]]:
    """The stream that a player shows, and its packets. Only their number tells an unmarked cover from a video."""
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


def _index(path: str, container: InputContainer, stream: av.VideoStream, packets: Sequence[_Packet]) -> VideoIndex:
    codec = stream.codec_context
    tick = stream.time_base
    view = read_view(container, stream)
    matrix = display_matrix(stream)
    height, width = shown_size(stream, view, matrix)
    seekable = container.format.name not in _UNINDEXED_FORMATS
    jumps = [] if seekable or not tick else find_jumps([packet.dts for packet in packets], tick)
    runs = _shown(packets, jumps)
    shown = list(chain.from_iterable(runs))
    if not shown or height < 1 or width < 1:
        raise RowError(f"the video {path} holds no frames")
    stated_rate = _stated_rate(container, stream)
    notes = (_JOINED,) if len(runs) > 1 else ()
    counted = VideoIndex(height, width, len(shown), stated_rate, None, None, notes=notes, view=view)

    keyframes = [packet.pts for packet in packets if packet.is_keyframe and (jumps or not packet.is_corrupt)]
    # AVI stores no display times, so FFmpeg's are guesses once frames are reordered. Its packets keep the pace.
    if tick and container.format.name == "avi" and codec.has_b_frames:
        timing = read_timing([np.array([packet.dts for packet in shown])], tick, stated_rate)
        start = read_start(shown[0].dts, tick, container.start_time)
        return replace(counted, rate=timing.rate, times=timing.times, start=start)
    if not tick or None in keyframes or any(packet.pts is None for packet in shown):
        return replace(counted, start=read_start(shown[0].pts, tick, container.start_time))

    ordered = [np.sort([packet.pts for packet in run]) for run in runs]
    ascends = bool((np.diff(np.concatenate(ordered)) > 0).all())
    if ascends or len(runs) > 1:
        # Earlier frames refer to a part of the stream that was cut off.
        ordered[0] = ordered[0][ordered[0] >= (min(keyframes) if ascends else keyframes[0])]
    pts = np.concatenate(ordered)
    timing = read_timing(ordered, tick, stated_rate)
    start = read_start(int(pts[0]), tick, container.start_time)
    timed = replace(counted, count=len(pts), rate=timing.rate, times=timing.times, start=start)
    if not ascends:
        return timed

    # decord is silently wrong on HEVC, MPEG-TS and edit lists, which hide packets, and it cannot read AV1.
    suits_decord = seekable and len(packets) == len(pts) and codec.name in ("h264", "mpeg4", "vp9")
    is_upright = matrix[0] > 0 and matrix[3] > 0
    # It also chooses among streams by a rule of its own.
    is_ordinary = view == ORDINARY and len(video_streams(container)) == 1 and not start
    plain = suits_decord and is_upright and is_ordinary and timing.is_stated
    return replace(timed, pts=pts, keyframes=np.sort(keyframes) if seekable else None, plain=plain)


def _stated_rate(container: InputContainer, stream: av.VideoStream) -> float:
    """A raw stream has only the rate that its codec states. FFmpeg gives 25 as its average, whatever that is."""
    is_raw = container.format.flags & cast(int, av.format.Flags.no_timestamps.value)
    rate = stream.guessed_rate if is_raw else stream.average_rate or stream.guessed_rate
    return float(rate or 25)


def decode_video(
    path: str, frames: Sequence[Frame], seconds: float, threads: int = 1, view: View = ORDINARY
) -> Iterator[np.ndarray]:
    """Yields uint8 [height, width, 3] for each of `frames`, which ascend and may repeat. Each may take `seconds`.

    `view` must be that of the index which the frames came from.
    """
    done = 0
    reformatter = VideoReformatter()
    # Each attempt goes on where the one before missed a frame. The first takes shortcuts and gives up at anything
    # unusual. The last reads from the start, since a file with a poor index can land a seek beyond the frame.
    for quick, seek in [(True, True), (False, True), (False, False)][: 2 if frames[0].keyframe is None else 3]:
        opened = _opened_stream(path, seconds, view, quick)
        with opened as (container, stream), suppress(av.FFmpegError) if quick else nullcontext():
            matrix = display_matrix(stream)
            decoder = _decoder(stream, view)
            decoder.thread_type = "AUTO"
            decoder.thread_count = min(threads, _MOST_CODEC_THREADS) if quick else 1
            for frame in _find(container, stream, decoder, frames[done:], quick, seek, seconds):
                yield render(frame, view, matrix, reformatter)
                done += 1
        if done == len(frames):
            return
    raise RowError(f"frame {frames[done].number} of the video {path} cannot be decoded: the file is damaged or changed")


def _decoder(stream: av.VideoStream, view: View) -> av.VideoCodecContext:
    codec = stream.codec_context
    if not view.has_alpha or codec.name not in ALPHA_DECODERS:
        return codec
    decoder = av.CodecContext.create(ALPHA_DECODERS[codec.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    return decoder


def _find(
    container: InputContainer,
    stream: av.VideoStream,
    decoder: av.VideoCodecContext,
    frames: Sequence[Frame],
    quick: bool,
    seek: bool,
    seconds: float,
) -> Iterator[av.VideoFrame]:
    """Yields the frames in order, and ends early at one that it does not find."""
    # Frames that are known by their count must all come out of the decoder.
    skips = quick and frames[0].pts is not None and decoder.name in _SKIPPING_CODECS
    needed = {key: {frame.pts for frame in run} for key, run in groupby(frames, attrgetter("keyframe")) if skips}
    decoded = enumerate(_decoded(container, stream, decoder, needed.get(None)))
    place, current = None, None
    for wanted in frames:
        deadline = time.monotonic() + seconds
        goal = wanted.number if wanted.pts is None else wanted.pts
        if seek and wanted.keyframe is not None and (place is None or place < wanted.keyframe):
            container.seek(wanted.keyframe, stream=stream)
            decoder.flush_buffers()  # Seeking flushes only the stream's own decoder.
            start = wanted.keyframe if quick else None
            decoded = enumerate(_decoded(container, stream, decoder, needed.get(wanted.keyframe), start))
        while place is None or place < goal:
            number, current = next(decoded, (0, None))
            if time.monotonic() > deadline:
                raise TimeoutError(0, f"frame {wanted.number} took longer than decode_timeout, {seconds} s")
            # A corrupt frame may lack a reference that was skipped. An interlaced frame's second field may be a packet
            # of its own, with a timestamp that is not needed.
            if current is None or (quick and current.is_corrupt) or (skips and current.interlaced_frame):
                return
            place = number if wanted.pts is None else current.pts
        if place != goal or current is None:
            return
        yield current


def _decoded(
    container: InputContainer,
    stream: av.VideoStream,
    decoder: av.VideoCodecContext,
    needed: set[int | None] | None,
    keyframe: int | None = None,
) -> Iterator[av.VideoFrame]:
    """Decodes from the file's current position, or from the `keyframe` that lies ahead of it.

    Given `needed` timestamps, it leaves out other frames that nothing refers to, and ends with the last needed packet.
    """
    packets = container.demux(stream)
    if keyframe is not None:
        # With an edit list, a seek lands one keyframe early.
        packets = dropwhile(lambda packet: not packet.is_keyframe or (packet.pts or 0) < keyframe, packets)
    missing = set(needed or ())
    for packet in packets:
        decoder.skip_frame = "NONREF" if needed and packet.pts not in needed else "DEFAULT"
        yield from decoder.decode(packet)
        missing.discard(packet.pts)
        if needed and not missing:
            yield from decoder.decode(None)  # The decoder would hold the last frames back until it had decoded more.
            return


def decode_with_decord(path: str, frames: Sequence[Frame], seconds: float) -> Iterator[np.ndarray]:
    """Like `decode_video`, for files marked `plain`. decord cannot be interrupted, so a timeout is noticed late."""
    import decord

    try:
        reader = decord.VideoReader(path, num_threads=1)
        for frame in frames:
            deadline = time.monotonic() + seconds
            picture = reader.get_batch([frame.number]).asnumpy()[0]
            if time.monotonic() > deadline:
                raise RowError(f"frame {frame.number} of the video {path} took longer than decode_timeout, {seconds} s")
            yield picture
    except (decord.DECORDError, RuntimeError, IndexError) as error:
        raise RowError(f"decord cannot read the video {path}: {error}") from None
