"""Decodes chosen frame pairs of an image or a video into the vision tower's patches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

from mmsp_processors.media.animation import decode_animation
from mmsp_processors.media.description import Media
from mmsp_processors.media.images import decode_image
from mmsp_processors.media.rules import FRAMES_PER_PAIR, VisionRules
from mmsp_processors.media.video_decoding import decode_video, decode_with_decord
from mmsp_processors.media.view import ORDINARY


class Decoding(NamedTuple):
    """Says how videos are decoded."""

    backend: str = "pyav"
    seconds: float = 600  # The time limit for decoding one frame.


DEFAULT_DECODING = Decoding()


def decode_frame_pairs(
    media: Media, frame_pairs: Sequence[int], rules: VisionRules, how: Decoding = DEFAULT_DECODING, threads: int = 1
) -> Iterator[torch.Tensor]:
    """Yields uint8 [2, 3, height, width], resized for the model, for each of `frame_pairs`, which must ascend."""
    size = [media.rows * rules.token_side, media.columns * rules.token_side]
    frames = (_resized(picture, size) for picture in _pictures(media, frame_pairs, size, how, threads))
    for first in frames:
        second = first if media.kind == "image" else next(frames)
        # numpy copies here and below, since torch would start a pool of threads for each thread that decodes.
        pair = np.empty((FRAMES_PER_PAIR, *first.shape), np.uint8)
        pair[0] = first.numpy()
        pair[1] = second.numpy()
        yield torch.from_numpy(pair)


def _resized(picture: np.ndarray, size: list[int]) -> torch.Tensor:
    """Turns [height, width, 3] into [3, *size]."""
    channels_first = torch.from_numpy(picture).permute(2, 0, 1)
    return resize(channels_first, size, InterpolationMode.BICUBIC, antialias=True)


def _pictures(
    media: Media, frame_pairs: Sequence[int], size: Sequence[int], how: Decoding, threads: int
) -> Iterator[np.ndarray]:
    """Yields uint8 [height, width, 3] for an image, or for each frame of a video's `frame_pairs`."""
    if media.kind == "image":
        return (decode_image(source, size) for source in media.sources)
    indices = [pair * FRAMES_PER_PAIR + offset for pair in frame_pairs for offset in range(FRAMES_PER_PAIR)]
    if not media.from_video_file:
        return (decode_image(media.sources[index], size) for index in indices)
    path = media.sources[0]
    frames = [media.frames[index] for index in indices]
    view = media.view or ORDINARY
    if view.is_animation:
        return decode_animation(path, frames)
    if how.backend == "decord" and media.plain:
        return decode_with_decord(path, frames, how.seconds)
    return decode_video(path, frames, how.seconds, threads, view)


def empty_patches(tokens: int, rules: VisionRules, pinned: bool = False) -> torch.Tensor:
    return torch.empty(tokens * rules.merge_size**2, rules.patch_values, dtype=torch.uint8, pin_memory=pinned)


def load_patches(
    media: Media, frame_pairs: Sequence[int], rules: VisionRules, how: Decoding = DEFAULT_DECODING
) -> torch.Tensor:
    """Returns uint8 [patches, values per patch], with each token's patches next to each other."""
    out = empty_patches(len(frame_pairs) * media.frame_pair_tokens, rules)
    for _ in fill_patches(out, media, frame_pairs, rules, how):
        pass
    return out


def fill_patches(
    out: torch.Tensor, media: Media, frame_pairs: Sequence[int], rules: VisionRules, how: Decoding, threads: int = 1
) -> Iterator[None]:
    """Writes what `load_patches` returns into `out`, and yields after each frame pair. The codec may use `threads`."""
    merge = rules.merge_size
    patch = rules.patch_size
    line = np.dtype((np.void, patch))  # A patch's row of pixels moves as one item, which is several times faster.
    decoded = decode_frame_pairs(media, frame_pairs, rules, how, threads)
    for frames, part in zip(decoded, out.chunk(len(frame_pairs)), strict=True):
        lines = frames.numpy().view(line).reshape(FRAMES_PER_PAIR, 3, media.rows, merge, patch, media.columns, merge)
        # The tower's order is: token row, token column, patch row, patch column, channel, frame, row of pixels.
        lines = lines.transpose(2, 5, 3, 6, 1, 0, 4)
        part.numpy().view(line).reshape(lines.shape)[...] = lines
        yield


def normalise(patches: torch.Tensor, rules: VisionRules, dtype: torch.dtype) -> torch.Tensor:
    """Turns uint8 patches into the tower's input. It runs on the GPU, so only a quarter of the bytes is copied."""
    mean = torch.tensor(rules.mean).to(patches.device, non_blocking=True)[:, None] * 255
    std = torch.tensor(rules.std).to(patches.device, non_blocking=True)[:, None] * 255
    by_channel = patches.view(len(patches), 3, -1).float()
    return by_channel.sub_(mean).div_(std).flatten(1).to(dtype)
