"""One rank's tensors for one round. Here samples, layouts and the tower's input meet."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from mmsp.parallel.attention import Mode
from mmsp.parallel.kernels import Kernel
from mmsp.parallel.layout import Layout, deal
from mmsp.parallel.ring import Ring
from mmsp.parallel.world import World
from mmsp.planning.plan import Round
from mmsp.trainer.pieces import Piece, take_piece
from mmsp_processors.pixels import load_patches
from mmsp_processors.sample import NO_TARGET, Sample, pack
from mmsp_processors.vision import VisionRules


@dataclass(frozen=True, eq=False)
class Decoded:
    """A shard on the host, with its frames decoded."""

    sample: Sample
    layout: Layout
    ranks: range
    piece: Piece
    patches: torch.Tensor


class Shard:
    """On the device. A plain class, since FSDP takes a dataclass apart and rebuilds it at every module."""

    def __init__(
        self, decoded: Decoded, modes: Sequence[Mode], answer_count: int, merge_size: int, device: torch.device
    ) -> None:
        def moved(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        sample, piece = decoded.sample, decoded.piece
        self.mode, self.last_layer_mode = modes
        self.answer_count, self.tokens = answer_count, len(piece.places)
        # A model cannot run on no tokens, so an empty shard holds one of filler, which is never scored.
        self.ids = moved(sample.ids[piece.places] if self.tokens else np.zeros(1, dtype=np.int64))
        self.positions = moved(sample.positions[:, piece.places] if self.tokens else np.zeros((3, 1), dtype=np.int64))
        self.scored_rows, self.answers = moved(piece.scored_rows), moved(piece.answers)
        self.targets = moved(sample.targets[piece.places[piece.scored_rows]])
        self.media_rows, self.feature_rows = moved(piece.media_rows), moved(piece.feature_rows)
        self.patches = decoded.patches.to(device, non_blocking=True)
        self.grids = [(len(units), media.rows * merge_size, media.columns * merge_size) for media, units in piece.units]


@dataclass(frozen=True)
class Sharder:
    world: World
    kernel: Kernel
    rules: VisionRules | None
    token_cost: float
    max_tokens: int
    all_media: bool
    decoders: int

    def decode(self, samples: Sequence[Sample], groups: Round) -> Decoded:
        """Host work only, so it can run ahead in another thread."""
        group = next(group for group in groups if self.world.rank in group.ranks)
        sample = pack([samples[number] for number in group.samples])
        layout = deal(sample.segments, len(group.ranks), token_cost=self.token_cost, limit=self.max_tokens)
        piece = take_piece(sample, layout[group.ranks.index(self.world.rank)], self.all_media)
        return Decoded(sample, layout, group.ranks, piece, self._patches(piece))

    def _patches(self, piece: Piece) -> torch.Tensor:
        rules = self.rules
        if rules is None or not piece.units:
            return torch.empty(0, dtype=torch.uint8)
        jobs = [
            (media, part.tolist())
            for media, units in piece.units
            for part in np.array_split(units, min(len(units), self.decoders))
        ]
        with ThreadPoolExecutor(self.decoders) as pool:
            return torch.cat(list(pool.map(lambda job: load_patches(job[0], job[1], rules), jobs)))

    def place(self, decoded: Decoded, answer_count: int) -> Shard:
        modes = [
            Ring(decoded.sample.segments, decoded.layout, decoded.ranks, self.world, self.kernel, wanted)
            for wanted in (None, decoded.sample.targets != NO_TARGET)
        ]
        return Shard(decoded, modes, answer_count, self.rules.merge_size if self.rules else 0, self.world.device)
