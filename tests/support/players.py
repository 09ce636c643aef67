"""Writes media files that a player shows differently from how they are stored, and reads them as a model sees them."""

import struct
from dataclasses import dataclass, field
from fractions import Fraction

import av
import numpy as np
import torch

from mmsp_processors.conversation import MediaFile, MediaOptions
from mmsp_processors.media.description import MediaLimits, lay_out, probe
from mmsp_processors.media.pixels import Decoding, decode_frame_pairs
from mmsp_processors.media.rules import VisionRules

RULES = VisionRules(0, 1, patch_size=8)  # A picture whose sides are multiples of 16 is not resized.
RATE = 10
_SAMPLE_RATE = 11025
_AAC_DELAY = 1024  # The samples that the encoder puts before the first.


@dataclass
class Track:
    frames: list[av.VideoFrame]
    codec: str = "libx264"
    options: dict[str, str] = field(default_factory=lambda: {"qp": "4", "g": "8", "preset": "veryfast"})
    settings: dict = field(default_factory=dict)  # Attributes of the codec's context.
    disposition: av.stream.Disposition | None = None
    ticks: range | list[int] | None = None  # The frames' times, in steps of 1 / RATE.
    rotation: tuple = ()  # Degrees anticlockwise, and whether to mirror.


def flat(colour, height=32, width=48):
    return np.full((height, width, len(colour)), colour, np.uint8)


def greys(count, height=32, width=48):
    """Pictures whose level tells their number."""
    return [flat([8 * number] * 3, height, width) for number in range(count)]


def frames_of(pictures, pixel_format="yuv420p", **conversion):
    frames = [av.VideoFrame.from_ndarray(each, "rgba" if each.shape[2] == 4 else "rgb24") for each in pictures]
    return [frame.reformat(format=pixel_format, threads=1, **conversion) for frame in frames]


def write_tracks(path, *tracks, sound_seconds=0):
    with av.open(str(path), "w") as container:
        streams = [_add_track(container, track) for track in tracks]
        if sound_seconds:
            sound = container.add_stream("aac" if path.suffix == ".ts" else "pcm_s16le", _SAMPLE_RATE, layout="mono")
            silence = np.zeros((1, sound_seconds * _SAMPLE_RATE), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            frame.sample_rate = _SAMPLE_RATE
            frame.pts = _AAC_DELAY if sound.name == "aac" else 0
            container.mux(sound.encode(frame) + sound.encode())
        for track, stream in zip(tracks, streams, strict=True):
            for tick, frame in zip(track.ticks or range(len(track.frames)), track.frames, strict=True):
                frame.pts = tick
                frame.time_base = Fraction(1, RATE)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    return path


def _add_track(container, track):
    first = track.frames[0]
    stream = container.add_stream(track.codec, RATE, track.options, width=first.width, height=first.height)
    stream.pix_fmt = first.format.name
    for name, value in track.settings.items():
        setattr(stream.codec_context, name, value)
    if track.disposition is not None:
        stream.disposition = track.disposition
    if track.rotation:
        stream.set_display_rotation(*track.rotation)
    return stream


def insert_box(path, parents, box):
    """Adds `box` to the end of the last of `parents`, in an MP4 whose header follows its packets."""
    data = bytearray(path.read_bytes())
    place = data.rindex(b"moov")
    for name in parents:
        place = data.index(name, place)
        (size,) = struct.unpack_from(">I", data, place - 4)
        struct.pack_into(">I", data, place - 4, size + len(box))
    end = place - 4 + size
    path.write_bytes(data[:end] + box + data[end:])


def remux(source, target):
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                packet.stream = stream
                new.mux(packet)
    return target


def media_of(path, kind="video", **options):
    return lay_out(probe(MediaFile(kind, str(path), MediaOptions(**options))), MediaLimits(), RULES)


def seen(media, backend="pyav"):
    """Returns int [frames, height, width, 3]."""
    pairs = decode_frame_pairs(media, range(media.frame_pairs), RULES, Decoding(backend))
    return torch.cat(list(pairs)).permute(0, 2, 3, 1).numpy().astype(int)
