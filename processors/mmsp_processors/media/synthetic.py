"""Writes video files, for the demo, tests and benchmarks."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps


def write_video(
    path: Path,
    pictures: Iterable[np.ndarray],
    rate: int = 10,
    codec: str = "libx264",
    options: dict[str, str] | None = None,
    container_options: dict[str, str] | None = None,
    rotation: int = 0,
    ticks: list[int] | None = None,
) -> Path:
    """`pictures` are uint8 [height, width, 3]. `ticks` are their times in steps of 1 / rate, for a variable rate."""
    with av.open(f"file:{path}", "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, rate, options)
        assert isinstance(stream, av.VideoStream)
        for number, picture in enumerate(pictures):
            if number == 0:
                encoder = stream.codec_context
                encoder.height, encoder.width, encoder.pix_fmt = *picture.shape[:2], "yuv420p"
                if rotation:
                    stream.set_display_rotation(rotation)
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24").reformat(format="yuv420p", threads=1)
            frame.pts, frame.time_base = ticks[number] if ticks else number, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def footage(count: int, height: int, width: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Frames that are as hard to decode as a camera's: a pan and zoom over a scene, moving objects, and grain."""
    random = np.random.default_rng(seed)
    scene = _texture(random, height * 3 // 2, width * 3 // 2)
    things = [_texture(random, side, side) for side in random.integers(height // 8, height // 2, 6)]
    discs = [ImageOps.invert(Image.radial_gradient("L")).point(lambda v: 255 * (v > 75)).resize(t.size) for t in things]
    places, speeds = random.random((len(things), 2)), random.uniform(-0.005, 0.005, (len(things), 2))
    grain = random.normal(0, 2, (2 * height, width, 1)).round().astype(np.int16)
    for number in range(count):
        zoom = 1 + 0.1 * np.sin(number / 170)
        left, top = width * 0.2 * (1 + np.sin(number / 110)), height * 0.2 * (1 + np.sin(number / 190))
        box = left, top, left + zoom * width, top + zoom * height
        picture = scene.resize((width, height), Image.Resampling.BILINEAR, box)
        for thing, disc, (x, y) in zip(things, discs, abs((places + number * speeds) % 2 - 1), strict=True):
            turned = thing.rotate(number / 3, Image.Resampling.BILINEAR)
            picture.paste(turned, (int(x * width) - thing.width // 2, int(y * height) - thing.height // 2), disc)
        row = random.integers(height)
        yield (np.asarray(picture) + grain[row : row + height]).clip(0, 255).astype(np.uint8)


def _texture(random: np.random.Generator, height: int, width: int) -> Image.Image:
    """Noise whose amplitude falls with frequency, as in photographs, where light has finer detail than hue."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 2 / height
    light, *hues = (
        np.fft.irfft2(np.fft.rfft2(random.normal(size=(height, width))) / frequency**power, (height, width))
        for power in (1.2, 2, 2, 2)
    )
    colours = 120 + 45 * light[..., None] / light.std() + 20 * np.stack(hues, -1) / np.std(hues)
    return Image.fromarray(colours.clip(0, 255).astype(np.uint8))
