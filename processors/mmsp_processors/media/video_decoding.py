"""Decodes the wanted frames of a video file, and as few others as it can."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import dropwhile, groupby
from operator import attrgetter
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from mmsp_processors.errors import RowError
from mmsp_processors.media.rendering import render
from mmsp_processors.media.video import Frame, open_video
from mmsp_processors.media.view import ALPHA_DECODERS, ORDINARY, View, display_matrix, video_streams

# H.264 never keeps a non-reference frame, so nothing can depend on one. In HEVC a higher temporal layer may, and from
# FFmpeg 8 on the decoder withholds a frame whose reference is missing, or marks it corrupt.
_SKIPPING_CODECS = ("h264", "hevc") if av.library_versions["libavcodec"][0] >= 62 else ("h264",)
_MOST_CODEC_THREADS = 8  # Frames wait for their references, so more threads only hold more memory.


class _Attempt(NamedTuple):
    is_quick: bool  # Whether it takes shortcuts, and gives up at anything unusual.
    seeks: bool


def decode_video(
    path: str, frames: Sequence[Frame], seconds: float, threads: int = 1, view: View = ORDINARY
) -> Iterator[np.ndarray]:
    """Yields uint8 [height, width, 3] for each of `frames`, which ascend and may repeat. Each may take `seconds`.

    `view` must be that of the index which the frames came from.
    """
    attempts = [_Attempt(is_quick=True, seeks=True), _Attempt(is_quick=False, seeks=True)]
    if frames[0].keyframe is not None:
        # The last attempt reads from the start, since a file with a poor index can land a seek beyond the frame.
        attempts.append(_Attempt(is_quick=False, seeks=False))
    reformatter = VideoReformatter()
    done = 0
    for attempt in attempts:  # Each goes on where the one before missed a frame.
        tolerating_errors = suppress(av.FFmpegError) if attempt.is_quick else nullcontext()
        with _open_stream(path, seconds, view, attempt.is_quick) as (container, stream), tolerating_errors:
            matrix = display_matrix(stream)
            decoder = _decoder(stream, view)
            decoder.thread_type = "AUTO"
            decoder.thread_count = min(threads, _MOST_CODEC_THREADS) if attempt.is_quick else 1
            for frame in _find_frames(container, stream, decoder, frames[done:], attempt, seconds):
                yield render(frame, view, matrix, reformatter)
                done += 1
        if done == len(frames):
            return
    raise RowError(f"frame {frames[done].number} of the video {path} cannot be decoded: the file is damaged or changed")


@contextmanager
def _open_stream(
    path: str, seconds: float, view: View, is_quick: bool
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Opens the stream that `view` names.

    FFmpeg decodes a few frames to learn about a file. With `is_quick`, it skips that where the headers say enough.
    """
    if is_quick:
        with open_video(path, seconds, skip_frame="all") as container:
            stream = _stream_of(path, container, view)
            has_full_header = container.format.name.startswith(("mov", "matroska"))
            if has_full_header and stream.codec_context.name in _SKIPPING_CODECS:
                stream.codec_context.options = {}
                yield container, stream
                return
    with open_video(path, seconds) as container:
        yield container, _stream_of(path, container, view)


def _stream_of(path: str, container: InputContainer, view: View) -> av.VideoStream:
    streams = [stream for stream in video_streams(container) if view.stream in (None, stream.index)]
    if not streams or streams[0].codec_context is None:
        raise RowError(f"the video {path} holds no video stream that can be decoded")
    return streams[0]


def _decoder(stream: av.VideoStream, view: View) -> av.VideoCodecContext:
    codec = stream.codec_context
    if not view.has_alpha or codec.name not in ALPHA_DECODERS:
        return codec
    decoder = av.CodecContext.create(ALPHA_DECODERS[codec.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    return decoder


def _find_frames(
    container: InputContainer,
    stream: av.VideoStream,
    decoder: av.VideoCodecContext,
    frames: Sequence[Frame],
    attempt: _Attempt,
    seconds: float,
) -> Iterator[av.VideoFrame]:
    """Yields the frames in order, and ends early at one that it does not find.

    A frame's position is its timestamp, or its number in a file whose timestamps do not identify frames.
    """
    # Frames that are known by their number must all come out of the decoder.
    skips_frames = attempt.is_quick and frames[0].pts is not None and decoder.name in _SKIPPING_CODECS
    needed_by_keyframe = {}
    if skips_frames:
        for keyframe, run in groupby(frames, attrgetter("keyframe")):
            needed_by_keyframe[keyframe] = {frame.pts for frame in run}

    decoded = enumerate(_decoded(container, stream, decoder, needed_by_keyframe.get(None)))
    position = None
    current = None
    for wanted in frames:
        deadline = time.monotonic() + seconds
        goal = wanted.number if wanted.pts is None else wanted.pts
        if attempt.seeks and wanted.keyframe is not None and (position is None or position < wanted.keyframe):
            container.seek(wanted.keyframe, stream=stream)
            decoder.flush_buffers()  # Seeking flushes only the stream's own decoder.
            start = wanted.keyframe if attempt.is_quick else None
            decoded = enumerate(_decoded(container, stream, decoder, needed_by_keyframe.get(wanted.keyframe), start))
        while position is None or position < goal:
            number, current = next(decoded, (0, None))
            if time.monotonic() > deadline:
                raise TimeoutError(0, f"frame {wanted.number} took longer than decode_timeout, {seconds} s")
            if current is None:
                return
            if attempt.is_quick and current.is_corrupt:
                return  # It may lack a reference that was skipped.
            if skips_frames and current.interlaced_frame:
                return  # Its second field may be a packet of its own, with a timestamp that is not needed.
            position = number if wanted.pts is None else current.pts
        if position != goal or current is None:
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
    """Does what `decode_video` does, for a file that is marked `plain`.

    decord cannot be interrupted, so a timeout is noticed late.
    """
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
