"""One rank's tensors for one round. Here samples, layouts and the tower's input meet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mmsp.assembly import Job
from mmsp.attention.head_by_head import Piecewise
from mmsp.attention.kernels.base import Backend
from mmsp.attention.mixers import Mode
from mmsp.attention.modes.base import Arrangement
from mmsp.attention.modes.routes import Setting
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.frames import Frames, load_frames
from mmsp.data.preprocessing import decoding
from mmsp.distributed.cores import decoding_threads
from mmsp.distributed.device import is_gpu, to_device
from mmsp.distributed.world import World
from mmsp.planning.types import MicroBatch
from mmsp.sharding.selection import Piece, take_piece
from mmsp_processors.samples.sample import NO_TARGET, Sample, pack


@dataclass(frozen=True, eq=False)
class Decoded:
    """A shard on the host, with its frames decoded."""

    sample: Sample
    arrangement: Arrangement
    ranks: range
    piece: Piece
    frames: Frames

    @property
    def encoded_tokens(self) -> int:
        """The rank's media tokens whose features were not cached."""
        fresh = sum(media.frame_pair_tokens * len(frame_pairs) for media, frame_pairs in self.frames.fresh)
        return int((self.frames.rows[self.piece.feature_rows] < fresh).sum())


class Shard:
    """On the device. A plain class, since FSDP takes a dataclass apart and rebuilds it at every module."""

    def __init__(
        self,
        decoded: Decoded,
        modes: Sequence[Mode],
        answer_count: int,
        cache: FeatureCache | None,
        device: torch.device,
    ) -> None:
        def moved(array: np.ndarray) -> torch.Tensor:
            return to_device(torch.from_numpy(array), device)

        sample, piece, frames = decoded.sample, decoded.piece, decoded.frames
        self.mode, self.last_layer_mode = modes
        self.answer_count, self.tokens = answer_count, len(piece.places)
        # A model cannot run on no tokens, so an empty shard holds one of filler, which is never scored.
        self.ids = moved(sample.ids[piece.places] if self.tokens else np.zeros(1, dtype=np.int64))
        self.positions = moved(sample.positions[:, piece.places] if self.tokens else np.zeros((3, 1), dtype=np.int64))
        self.scored_rows, self.answers = moved(piece.scored_rows), moved(piece.answers)
        self.targets = moved(sample.targets[piece.places[piece.scored_rows]])
        self.media_rows, self.feature_rows = moved(piece.media_rows), moved(frames.rows[piece.feature_rows])
        self.frame_pairs, self.patches, self.cache = frames.fresh, to_device(frames.patches, device), cache
        self.cached_features = None if frames.cached is None else to_device(frames.cached, device)


@dataclass(frozen=True)
class Sharder:
    job: Job
    world: World
    backend: Backend
    features: FeatureCache | None
    subgroup: Any = None

    def decode(self, samples: Sequence[Sample], groups: MicroBatch) -> Decoded:
        """Host work only, so it can run ahead in another thread."""
        job, config = self.job, self.job.config
        group = next(group for group in groups if self.world.rank in group.ranks)
        sample = pack([samples[number] for number in group.samples])
        arrangement = job.scheme.arrange(sample.segments, len(group.ranks))
        piece = take_piece(
            sample, arrangement.layout[group.ranks.index(self.world.rank)], config.vision_scope == "replicated"
        )
        threads = decoding_threads(config.dataloader_num_workers, self.world.node_size)
        frames = load_frames(
            piece.frame_pairs, job.rules, self.features, decoding(config), threads, is_gpu(self.world.device)
        )
        for media, _ in frames.fresh:  # Afterwards, so that a file which changed while it was read is noticed too.
            for path in media.sources:
                for rows in (job.training, job.evaluation):
                    rows.store.files.require_unchanged(path)
        return Decoded(sample, arrangement, group.ranks, piece, frames)

    def place(self, decoded: Decoded, answer_count: int) -> Shard:
        settings = [
            Setting(decoded.sample.segments, self.world, self.backend, wanted)
            for wanted in (None, decoded.sample.targets != NO_TARGET)
        ]
        modes = [
            self.job.scheme.build(setting, decoded.arrangement, decoded.ranks, self.subgroup) for setting in settings
        ]
        modes = [Piecewise(mode) for mode in modes] if self.job.config.save_memory else modes
        return Shard(decoded, modes, answer_count, self.features, self.world.device)
