"""Reads video files with PyAV. It indexes the packets once, and then decodes only the wanted frames."""

import io
import struct
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, dropwhile, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from mmsp_processors.errors import RowError
from mmsp_processors.media.timing import find_jumps, read_timing
from mmsp_processors.notes import Note

_PROBE_SECONDS = 120  # The time limit for any one read.
# H.264 never keeps a non-reference frame, so nothing can depend on one. In HEVC a higher temporal layer may, and from
# FFmpeg 8 on the decoder withholds a frame whose reference is missing, or marks it corrupt.
_SKIPPING_CODECS = ("h264", "hevc") if av.library_versions["libavcodec"][0] >= 62 else ("h264",)
# PyAV 18 fails on a title that is not UTF-8 unless it is told otherwise. PyAV 19 never does, and has no such argument.
_LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_MOST_CODEC_THREADS = 8  # Frames wait for their references, so more threads only hold more memory.
_BROADCAST_FORMATS = ("mpegts", "mpeg")  # They have no index to seek by, and their clock may jump.
# Colour matrices, by their numbers in H.273.
_CONVERTED_COLOURS = (0, 1, 2, 4, 5, 6, 7, 9)
_OTHER_COLOURS = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp"}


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
    times: np.ndarray | None = None  # Each frame's time in seconds, or None if the rate is constant.
    notes: tuple[Note, ...] = ()

    def frames(self, numbers: Sequence[int]) -> tuple[Frame, ...]:
        return tuple(self._frame(number) for number in numbers)

    def _frame(self, number: int) -> Frame:
        pts = keyframe = None
        if self.pts is not None:
            pts = int(self.pts[number])
            if self.keyframes is not None:
                keyframe = int(self.keyframes[np.searchsorted(self.keyframes, pts, side="right") - 1])
        return Frame(number, number / self.rate if self.times is None else float(self.times[number]), pts, keyframe)


@contextmanager
def _opened(
    path: str, seconds: float = _PROBE_SECONDS, **options: str
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        # A path is only ever a local file, also when it looks like a URL or names a playlist.
        options = {"protocol_whitelist": "file", **options}
        with av.open(f"file:{path}", options=options, timeout=seconds, **_LENIENT) as container:
            streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
            if not streams or streams[0].codec_context is None:
                raise RowError(f"the video {path} holds no video stream that can be decoded")
            yield container, streams[0]
    except FileNotFoundError:
        raise RowError(f"the video {path} does not exist") from None
    except (av.FFmpegError, OSError) as error:
        raise RowError(f"the video {path} cannot be read: {error.strerror}") from None


@contextmanager
def _opened_quickly(path: str, seconds: float) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """FFmpeg decodes a few frames to learn about a file. This skips that where the headers say enough."""
    with _opened(path, seconds, skip_frame="all") as (container, stream):
        if container.format.name.startswith(("mov", "matroska")) and stream.codec_context.name in _SKIPPING_CODECS:
            stream.codec_context.options = {}
            yield container, stream
            return
    with _opened(path, seconds) as opened:
        yield opened


def _display_matrix(stream: av.VideoStream) -> tuple[int, int, int, int]:
    """The rotation and mirroring that a player applies, as the entries a, b, c, d of MP4's matrix.

    PyAV reports it only on decoded frames, but copies it into the header of an MP4 made from the stream.
    """
    header = io.BytesIO()
    for container_format in ("mp4", "mov"):
        try:
            with av.open(header, "w", format=container_format, options={"movflags": "empty_moov"}) as output:
                output.add_stream_from_template(stream, opaque=True)
                output.start_encoding()
        except (av.FFmpegError, ValueError):
            continue
        data = header.getvalue()
        box = data.find(b"tkhd") + 4
        a, b, _, c, d = struct.unpack_from(">5i", data, box + (52 if data[box] else 40))
        return a, b, c, d
    return 1, 0, 0, 1


def _upright(picture: np.ndarray, matrix: tuple[int, int, int, int]) -> np.ndarray:
    a, b, c, d = matrix
    if abs(b) > abs(a):
        picture, a, d = picture.swapaxes(0, 1), c, b
    pixels = picture.view("V3")  # A pixel moves as one item, which is twice as fast.
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]).view(np.uint8)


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
    with _opened(path) as (container, stream):
        a, b, _, d = _display_matrix(stream)
        codec, tick, kind = stream.codec_context, stream.time_base, container.format.name
        height, width = (codec.width, codec.height) if abs(b) > abs(a) else (codec.height, codec.width)
        demuxed = (packet for packet in container.demux(stream) if packet.size)
        every = [_Packet(p.pts, p.dts, p.is_keyframe, p.is_corrupt, p.is_discard) for p in demuxed]
        seekable = kind not in _BROADCAST_FORMATS
        jumps = [] if seekable or not tick else find_jumps([packet.dts for packet in every], tick)
        runs = [[packet.pts for packet in run] for run in _shown(every, jumps)]
        shown = list(chain.from_iterable(runs))
        if not shown or not height or not width:
            raise RowError(f"the video {path} holds no frames")
        if (colours := codec.colorspace) not in _CONVERTED_COLOURS:
            problem = f"the video {path} stores its colours as {_OTHER_COLOURS.get(colours, f'matrix {colours}')}"
            raise RowError(f"{problem}, which PyAV cannot turn into RGB; convert it to BT.709")
        stated_rate, notes = float(stream.average_rate or stream.guessed_rate or 25), _notes(stream, len(runs) > 1)
        keyframes = [p.pts for p in every if p.is_keyframe and (jumps or not p.is_corrupt)]
        # AVI stores no display times, so FFmpeg's are guesses once frames are reordered.
        if (kind == "avi" and codec.has_b_frames) or None in shown or None in keyframes or not tick:
            return VideoIndex(height, width, len(shown), stated_rate, None, None, notes=notes)
        ordered = [np.sort(np.array(run)) for run in runs]
        ascends = bool((np.diff(np.concatenate(ordered)) > 0).all())
        if ascends or len(runs) > 1:
            # Earlier frames refer to a part of the stream that was cut off.
            ordered[0] = ordered[0][ordered[0] >= (min(keyframes) if ascends else keyframes[0])]
        pts, timing = np.concatenate(ordered), read_timing(ordered, tick, stated_rate)
        if not ascends:
            return VideoIndex(height, width, len(pts), timing.rate, None, None, False, timing.times, notes)
        # decord is silently wrong on HEVC, MPEG-TS and edit lists, which hide packets, and it cannot read AV1.
        plain = seekable and len(every) == len(pts) and a > 0 and d > 0 and codec.name in ("h264", "mpeg4", "vp9")
        starts = np.sort(np.array(keyframes)) if seekable else None
        plain = plain and timing.is_stated
        return VideoIndex(height, width, len(pts), timing.rate, pts, starts, plain, timing.times, notes)


def _notes(stream: av.VideoStream, is_joined: bool) -> tuple[Note, ...]:
    notes = []
    if is_joined:
        advice = "Its parts follow each other without a gap, as they do in a player."
        notes.append(Note("{} is read as several joined recordings", "a video whose timestamps jump", advice))
    if abs(float(stream.sample_aspect_ratio or 1) - 1) > 0.02:
        advice = "The model sees it squeezed, so scale the file to square pixels."
        notes.append(Note("{} is not stretched as a player would", "a video whose pixels are not square", advice))
    return tuple(notes)


def decode_video(path: str, frames: Sequence[Frame], seconds: float, threads: int = 1) -> Iterator[np.ndarray]:
    """uint8 [height, width, 3] for each of `frames`, which ascend and may repeat. Each may take `seconds`."""
    done, reformatter = 0, VideoReformatter()
    # Each attempt goes on where the one before missed a frame. The first takes shortcuts and gives up at anything
    # unusual. The last reads from the start, since a file with a poor index can land a seek beyond the frame.
    for quick, seek in [(True, True), (False, True), (False, False)][: 2 if frames[0].keyframe is None else 3]:
        opened = (_opened_quickly if quick else _opened)(path, seconds)
        with opened as (container, stream), suppress(av.FFmpegError) if quick else nullcontext():
            matrix = _display_matrix(stream)
            stream.codec_context.thread_type = "AUTO"
            stream.codec_context.thread_count = min(threads, _MOST_CODEC_THREADS) if quick else 1
            for frame in _find(container, stream, frames[done:], quick, seek, seconds):
                # One thread: more deadlock in a forked worker, and callers decode several clips at once.
                yield _upright(reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray(), matrix)
                done += 1
        if done == len(frames):
            return
    raise RowError(f"frame {frames[done].number} of the video {path} cannot be decoded: the file is damaged or changed")


def _find(
    container: InputContainer, stream: av.VideoStream, frames: Sequence[Frame], quick: bool, seek: bool, seconds: float
) -> Iterator[av.VideoFrame]:
    """Yields the frames in order, and ends early at one that it does not find."""
    # Frames that are known by their count must all come out of the decoder.
    skips = quick and frames[0].pts is not None and stream.codec_context.name in _SKIPPING_CODECS
    needed = {key: {frame.pts for frame in run} for key, run in groupby(frames, attrgetter("keyframe")) if skips}
    decoded = enumerate(_decoded(container, stream, needed.get(None)))
    place, current = None, None
    for wanted in frames:
        deadline = time.monotonic() + seconds
        goal = wanted.number if wanted.pts is None else wanted.pts
        if seek and wanted.keyframe is not None and (place is None or place < wanted.keyframe):
            container.seek(wanted.keyframe, stream=stream)
            start = wanted.keyframe if quick else None
            decoded = enumerate(_decoded(container, stream, needed.get(wanted.keyframe), start))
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
    container: InputContainer, stream: av.VideoStream, needed: set[int | None] | None, keyframe: int | None = None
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
        stream.codec_context.skip_frame = "NONREF" if needed and packet.pts not in needed else "DEFAULT"
        yield from stream.decode(packet)
        missing.discard(packet.pts)
        if needed and not missing:
            yield from stream.decode(None)  # The decoder would hold the last frames back until it had decoded more.
            return


def decode_with_decord(path: str, frames: Sequence[Frame], seconds: float) -> Iterator[np.ndarray]:
    """Like `decode_video`, for files marked `plain`. decord cannot be interrupted, so a timeout is noticed late."""
    import decord

    try:
        reader = decord.VideoReader(path, num_threads=1)
        for frame in frames:
            deadline, picture = time.monotonic() + seconds, reader.get_batch([frame.number]).asnumpy()[0]
            if time.monotonic() > deadline:
                raise RowError(f"frame {frame.number} of the video {path} took longer than decode_timeout, {seconds} s")
            yield picture
    except (decord.DECORDError, RuntimeError, IndexError) as error:
        raise RowError(f"decord cannot read the video {path}: {error}") from None
