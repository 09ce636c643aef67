"""Keeps a step's frames on the host between its passes, so that they are decoded and encoded only once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from mmsp.data.feature_cache import FramePairs
from mmsp.data.frames import Frames
from mmsp.distributed.device import is_gpu
from mmsp.distributed.world import PeerTensor, World

_Name = tuple[str, int]  # The key of an image or a video, and the number of a frame pair.


def _names(frame_pairs: FramePairs) -> Iterator[_Name]:
    return ((media.key, number) for media, numbers in frame_pairs for number in numbers)


def _token_counts(frame_pairs: FramePairs) -> list[int]:
    return [media.frame_pair_tokens for media, numbers in frame_pairs for _ in numbers]


class KeptFrames:
    """Holds either a frozen tower's features or pixels, for the frame pairs that this rank has met or will need."""

    def __init__(self, world: World, are_features: bool) -> None:
        self.are_features = are_features
        self._world = world
        self._kept: dict[_Name, Tensor] = {}

    def clear(self) -> None:
        self._kept.clear()

    def keep(self, frame_pairs: FramePairs, values: Tensor) -> None:
        """`values` has the rows of the frame pairs end to end, and equally many for each token."""
        counts = _token_counts(frame_pairs)
        if not counts:
            return
        rows_per_token = len(values) // sum(counts)
        on_host = torch.empty(values.shape, dtype=values.dtype).copy_(values)  # Pinned memory is too scarce to keep.
        parts = on_host.split([count * rows_per_token for count in counts])
        self._kept.update(zip(_names(frame_pairs), parts, strict=True))

    def fetch(self, needs: Iterable[FramePairs]) -> None:
        """Gets from other ranks what this one needs and lacks, as when a later pass is laid out otherwise.

        All ranks call it.
        """
        world = self._world
        lacking = sorted({name for frame_pairs in needs for name in _names(frame_pairs)} - self._kept.keys())
        lacking_by_rank = world.all_gather(lacking)
        wanted = {name for names in lacking_by_rank for name in names}
        if not wanted:
            return
        offered = {name: (self._kept[name].shape, self._kept[name].dtype) for name in wanted & self._kept.keys()}
        offers_by_rank = world.all_gather(offered)
        holders = defaultdict(list)
        for rank, offers in enumerate(offers_by_rank):
            for name in offers:
                holders[name].append(rank)

        sends: list[PeerTensor] = []
        receives: dict[_Name, PeerTensor] = {}
        for rank, names in enumerate(lacking_by_rank):
            for name in filter(holders.__contains__, names):
                source = holders[name][0]
                if source == world.rank:
                    sends.append((rank, self._kept[name]))
                if rank == world.rank:
                    shape, dtype = offers_by_rank[source][name]
                    receives[name] = source, torch.empty(shape, dtype=dtype)
        received = world.exchange_on_host(sends, list(receives.values())).wait()
        self._kept.update(zip(receives, received, strict=True))

    def load(self, frame_pairs: FramePairs, otherwise: Callable[[FramePairs], Frames]) -> Frames:
        """Returns the frames from here if all are kept. They are not where a run has resumed in their middle."""
        names = list(_names(frame_pairs))
        if not names or not all(name in self._kept for name in names):
            return otherwise(frame_pairs)
        parts = [self._kept[name] for name in names]
        shape = sum(map(len, parts)), *parts[0].shape[1:]
        joined = torch.cat(parts, out=torch.empty(shape, dtype=parts[0].dtype, pin_memory=is_gpu(self._world.device)))
        rows = np.arange(sum(_token_counts(frame_pairs)))
        if self.are_features:
            return Frames(fresh=(), patches=torch.empty(0, dtype=torch.uint8), cached=joined, rows=rows)
        return Frames(fresh=frame_pairs, patches=joined, cached=None, rows=rows)
