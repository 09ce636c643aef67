"""Makes one rank's tensors for one micro-batch, from its samples, their layout and the tower's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from mmsp.data.feature_cache import FramePairs
from mmsp.data.frames import Frames
from mmsp.distributed.device import to_device
from mmsp.distributed.world import World
from mmsp.planning.types import MicroBatch
from mmsp.sharding.layout import Layout, SegmentLike
from mmsp.sharding.selection import Selection, select_tokens
from mmsp_processors.samples.sample import NO_TARGET, Sample, pack
from mmsp_processors.store.reading import Store


class Part(NamedTuple):
    sample: Sample
    layout: Layout
    ranks: Sequence[int]
    selection: Selection


@dataclass(frozen=True, eq=False)
class HostShard:
    """A shard that is still on the host, with its frames decoded. `ranks[i]` holds `layout[i]` of the sample."""

    sample: Sample
    layout: Layout
    ranks: Sequence[int]
    selection: Selection
    frames: Frames
    error: Exception | None = None  # Why the shard has no frames.

    @property
    def fresh_tokens(self) -> int:
        """The tokens that this rank's tower makes, some of which may belong to other ranks."""
        return sum(media.frame_pair_tokens * len(frame_pairs) for media, frame_pairs in self.frames.fresh)

    @property
    def encoded_tokens(self) -> int:
        """The rank's media tokens whose features were not cached."""
        return int((self.frames.rows[self.selection.feature_rows] < self.fresh_tokens).sum())


class Shard:
    """One rank's tensors on the device. It is a plain class, since FSDP takes a dataclass apart at every module."""

    def __init__(self, host: HostShard, answer_count: int, device: torch.device) -> None:
        def moved(array: np.ndarray) -> torch.Tensor:
            return to_device(torch.from_numpy(array), device)

        sample = host.sample
        selection = host.selection
        frames = host.frames
        self.answer_count = answer_count  # The answers of the whole batch.

        # These describe all of the group's tokens, and stay on the host.
        self.sample = sample
        self.segments = sample.segments
        self.layout = host.layout
        self.ranks = host.ranks
        self.is_scored = sample.targets != NO_TARGET

        self.selection = selection
        self.tokens = len(selection.places)
        if self.tokens:
            self.ids = moved(sample.ids[selection.places])
            self.positions = moved(sample.positions[:, selection.places])
        else:  # A model cannot run on no tokens, so an empty shard holds one filler token, which is never scored.
            self.ids = moved(np.zeros(1, dtype=np.int64))
            self.positions = moved(np.zeros((3, 1), dtype=np.int64))

        self.scored_rows = moved(selection.scored_rows)
        self.targets = moved(sample.targets[selection.places[selection.scored_rows]])
        self.answers = moved(selection.answers)
        self.places = moved(selection.answer_places)

        self.media_rows = moved(selection.media_rows)
        self.feature_rows = moved(frames.rows[selection.feature_rows])
        self.filled_rows = None if selection.filled_rows is None else moved(selection.filled_rows)
        self.frame_pairs = frames.fresh
        self.patches = to_device(frames.patches, device)
        self.cached_features = None if frames.cached is None else to_device(frames.cached, device)


@dataclass(frozen=True)
class Sharder:
    world: World
    deal: Callable[[Sequence[SegmentLike], int], Layout]  # It deals the segments to a group of that size.
    load_frames: Callable[[FramePairs], Frames]
    stores: Sequence[Store]  # They know each media file as it was when its row was preprocessed.
    all_media: bool  # Whether a rank encodes all frames of its group, and not just its own.

    def select(self, samples: Sequence[Sample], groups: MicroBatch) -> Part:
        """Returns this rank's part of a micro-batch."""
        rank = self.world.rank
        planned_ranks = self.world.ranks  # A plan numbers them from 0.
        group = next(group for group in groups if planned_ranks.index(rank) in group.ranks)
        ranks = [planned_ranks[place] for place in group.ranks]
        sample = pack([samples[number] for number in group.samples])
        layout = self.deal(sample.segments, len(ranks))
        selection = select_tokens(sample, layout[ranks.index(rank)], self.all_media)
        return Part(sample, layout, ranks, selection)

    def decode(self, samples: Sequence[Sample], groups: MicroBatch, without_frames: bool = False) -> HostShard:
        """Does the host's part of the work, so it can run ahead in another thread."""
        sample, layout, ranks, selection = self.select(samples, groups)
        tensor_group = self.world.tensor_group
        if self.world.stage or without_frames:
            selection = selection.without_frames()
        elif tensor_group.size > 1:
            selection = selection.with_frames_of(tensor_group.place, tensor_group.size)
        frames = self.load_frames(selection.frame_pairs)
        # The check comes afterwards, so that it also notices a file that changed while it was read.
        paths = [path for media, _ in frames.fresh for path in media.sources]
        for path in paths:
            for store in self.stores:
                store.files.require_unchanged(path)
        return HostShard(sample, layout, ranks, selection, frames)
