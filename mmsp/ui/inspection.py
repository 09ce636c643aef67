"""One row, split by the trainer's own code, with each rank's counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from mmsp.attention.modes.base import Arrangement
from mmsp.attention.modes.ulysses import split_heads
from mmsp.config import Config
from mmsp.data.batch import build_sample
from mmsp.data.preprocessing import make_recipe
from mmsp.errors import UserError
from mmsp.objectives.stages import choose_objective
from mmsp.planning.planner import make_scheme
from mmsp.sharding.blocks import own_blocks, remote_blocks, subtree_stops
from mmsp.sharding.layout import Span
from mmsp.sharding.selection import Piece, take_piece
from mmsp_models.weights.source import Source
from mmsp_processors.errors import RowError
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.sample import Sample
from mmsp_processors.samples.stream import Record


@dataclass(frozen=True, eq=False)
class RankView:
    spans: Sequence[Span]
    piece: Piece
    attention: float  # Query-key pairs, weighted by its share of the heads.

    @property
    def tower(self) -> int:
        """The tokens of all units that it encodes."""
        return sum(media.frame_pair_tokens * len(frame_pairs) for media, frame_pairs in self.piece.frame_pairs)


@dataclass(frozen=True, eq=False)
class Inspection:
    record: Record
    sample: Sample
    supervised: np.ndarray  # Per token: whether the model is to predict it.
    arrangement: Arrangement
    ranks: Sequence[RankView]
    rules: VisionRules | None


def inspect_row(config: Config, source: Source, row: int, scratch: Path) -> Inspection:
    """Row `row` of the config's first dataset, alone in a group."""
    recipe = make_recipe(config, source)
    dataset = recipe.datasets[0]
    if not (found := list(islice(dataset.rows(), row, row + 1))):
        raise UserError(f"{dataset.name} has no row {row}. Rows count from 0.")
    try:
        record = recipe.records(recipe.parser(dataset, scratch), row, found[0])[0]
    except RowError as error:
        raise UserError(f"{dataset.name} row {row}: {error}.") from None
    sample = build_sample([record], [0], recipe.rules, choose_objective(config).value_head, config.shares)
    text = source.config.get_text_config()
    arrangement = make_scheme(config, text, config.node_size).arrange(sample.segments, config.sp_size)
    heads, _ = split_heads(text.num_attention_heads, text.num_key_value_heads, arrangement.team_size)
    stops, ring = subtree_stops(sample.segments), arrangement.ring
    pairs = [
        sum(
            b.pairs
            for other in ring
            for b in (own_blocks(spans, stops) if other is spans else remote_blocks(spans, other, stops)[1])
        )
        for spans in ring
    ]
    ranks = []
    for rank, spans in enumerate(arrangement.layout):
        team, member = divmod(rank, arrangement.team_size)
        share = (heads[member].stop - heads[member].start) / text.num_attention_heads
        ranks.append(
            RankView(spans, take_piece(sample, spans, config.vision_scope == "replicated"), pairs[team] * share)
        )
    supervised = np.append(False, sample.targets[:-1] == sample.ids[1:])
    return Inspection(record, sample, supervised, arrangement, ranks, recipe.rules)
