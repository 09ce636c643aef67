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
) -> Iterator[torch.Tensor]:
    """For each of `units`, which ascend: uint8 [frames in a unit, 3, height, width] at the model's size."""
    size = [media.rows * rules.token_side, media.columns * rules.token_side]
    frames = (
        resize(torch.from_numpy(picture).permute(2, 0, 1), size, InterpolationMode.BICUBIC, antialias=True)
        for picture in _pictures(media, units, how)
    )
    for first in frames:
        yield torch.stack([first, first if media.kind == "image" else next(frames)])


def _pictures(media: Media, units: Sequence[int], how: Decoding) -> Iterator[np.ndarray]:
    if media.kind == "image":
        return map(decode_image, media.sources)
    places = [unit * FRAMES_PER_UNIT + offset for unit in units for offset in range(FRAMES_PER_UNIT)]
    if media.from_video_file:
        decode = decode_with_decord if how.backend == "decord" and media.plain else decode_video
        return decode(media.sources[0], [media.frames[place] for place in places], how.seconds)
    return (decode_image(media.sources[place]) for place in places)


def empty_patches(tokens: int, rules: VisionRules, pinned: bool = False) -> torch.Tensor:
    return torch.empty(tokens * rules.merge_size**2, rules.patch_values, dtype=torch.uint8, pin_memory=pinned)


def load_patches(
    media: Media,
    units: Sequence[int],
    rules: VisionRules,
    how: Decoding = DEFAULT_DECODING,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """uint8 [patches, values of one], with each token's patches next to each other. No second copy is ever held."""
    merge, patch = rules.merge_size, rules.patch_size
    out = empty_patches(len(units) * media.unit_tokens, rules) if out is None else out
    for frames, part in zip(decode_units(media, units, rules, how), out.chunk(len(units)), strict=True):
        frames = frames.unflatten(3, (media.columns, merge, patch)).unflatten(2, (media.rows, merge, patch))
        frames = frames.permute(2, 5, 3, 6, 1, 0, 4, 7)
        part.view(frames.shape).copy_(frames)
    return out


def normalise(patches: torch.Tensor, rules: VisionRules, dtype: torch.dtype) -> torch.Tensor:
    """The tower's input. Done on the device, so that a quarter of the bytes travel there."""
    mean, std = (
        torch.tensor(values).to(patches.device, non_blocking=True)[:, None] * 255 for values in (rules.mean, rules.std)
    )
    return patches.view(len(patches), 3, -1).float().sub_(mean).div_(std).flatten(1).to(dtype)
