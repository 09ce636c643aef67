"""Decodes chosen units of an image or video into the tower's patches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

from mmsp_processors.images import decode_image
from mmsp_processors.media import Media
from mmsp_processors.video import decode_video, decode_with_decord
from mmsp_processors.vision import FRAMES_PER_UNIT, VisionRules


class Decoding(NamedTuple):
    backend: str = "pyav"
    seconds: float = 600  # The most that one frame may take.


DEFAULT_DECODING = Decoding()


def decode_units(
    media: Media, units: Sequence[int], rules: VisionRules, how: Decoding = DEFAULT_DECODING
) -> torch.Tensor:
    """uint8 [units, frames in a unit, 3, height, width] at the model's size. `units` ascend."""
    size = [media.rows * rules.token_side, media.columns * rules.token_side]
    frames = [
        resize(torch.from_numpy(picture).permute(2, 0, 1), size, InterpolationMode.BICUBIC, antialias=True)
        for picture in _pictures(media, units, how)
    ]
    return torch.stack(frames).view(len(units), -1, 3, *size).expand(-1, FRAMES_PER_UNIT, -1, -1, -1)


def _pictures(media: Media, units: Sequence[int], how: Decoding) -> Iterator[np.ndarray]:
    if media.kind == "image":
        return map(decode_image, media.sources)
    places = [unit * FRAMES_PER_UNIT + offset for unit in units for offset in range(FRAMES_PER_UNIT)]
    if media.from_video_file:
        decode = decode_with_decord if how.backend == "decord" and media.plain else decode_video
        return decode(media.sources[0], [media.frames[place] for place in places], how.seconds)
    return (decode_image(media.sources[place]) for place in places)


def load_patches(
    media: Media, units: Sequence[int], rules: VisionRules, how: Decoding = DEFAULT_DECODING
) -> torch.Tensor:
    """uint8 [patches, 3 * 2 * patch * patch], with each token's patches next to each other."""
    merge, patch = rules.merge_size, rules.patch_size
    frames = decode_units(media, units, rules, how)
    frames = frames.unflatten(4, (media.columns, merge, patch)).unflatten(3, (media.rows, merge, patch))
    return frames.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 3 * FRAMES_PER_UNIT * patch * patch)


def normalise(patches: torch.Tensor, rules: VisionRules, dtype: torch.dtype) -> torch.Tensor:
    """The tower's input. Done on the device, so that a quarter of the bytes travel there."""
    mean, std = (
        torch.tensor(values).to(patches.device, non_blocking=True)[:, None] * 255 for values in (rules.mean, rules.std)
    )
    return patches.view(len(patches), 3, -1).float().sub_(mean).div_(std).flatten(1).to(dtype)
