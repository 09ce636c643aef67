"""Made-up pictures that cost a codec about what real footage does."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps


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
