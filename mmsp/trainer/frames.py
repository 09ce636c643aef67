"""The tower's input for a rank's units: features where the cache has them, and decoded frames where not."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from mmsp.trainer.features import FeatureCache, Units
from mmsp_processors.pixels import Decoding, empty_patches, load_patches
from mmsp_processors.vision import VisionRules


@dataclass(frozen=True, eq=False)
class Frames:
    fresh: Units  # The units to encode,
    patches: torch.Tensor  # and their pixels.
    cached: torch.Tensor | None  # The features of the others.
    rows: np.ndarray  # For each token of all units, its row in the fresh features followed by the cached ones.


def load_frames(
    units: Units,
    rules: VisionRules | None,
    cache: FeatureCache | None,
    how: Decoding,
    threads: int,
    pinned: bool = False,
) -> Frames:
    """With `pinned`, the tensors are in pinned memory, from which a GPU copies while the host goes on."""
    fresh, cached, is_cached, sizes = [], [], [], []
    for media, chosen in units:
        found = [cache.read(media, unit) if cache else None for unit in chosen]
        if missing := [unit for unit, features in zip(chosen, found, strict=True) if features is None]:
            fresh.append((media, missing))
        cached += [features for features in found if features is not None]
        is_cached += [features is not None for features in found]
        sizes += [media.unit_tokens] * len(chosen)
    rows = np.argsort(np.argsort(np.repeat(is_cached, sizes) if sizes else [], kind="stable"))
    patches = _decode(fresh, rules, how, threads, pinned) if fresh and rules else torch.empty(0, dtype=torch.uint8)
    return Frames(fresh, patches, _joined(cached, pinned) if cached else None, rows)


def _joined(features: list[torch.Tensor], pinned: bool) -> torch.Tensor:
    out = torch.empty(sum(map(len, features)), features[0].shape[1], dtype=features[0].dtype, pin_memory=pinned)
    return torch.cat(features, out=out)


def _decode(units: Units, rules: VisionRules, how: Decoding, threads: int, pinned: bool) -> torch.Tensor:
    jobs = [
        (media, part.tolist()) for media, chosen in units for part in np.array_split(chosen, min(len(chosen), threads))
    ]
    tokens = [len(chosen) * media.unit_tokens for media, chosen in jobs]
    patches = empty_patches(sum(tokens), rules, pinned)
    parts = patches.split([count * rules.merge_size**2 for count in tokens])
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda job, part: load_patches(job[0], job[1], rules, how, part), jobs, parts))
    return patches
