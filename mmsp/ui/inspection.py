"""One row, split by the trainer's own code, with each rank's counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from mmsp.assembly import make_mode, make_objective, make_preprocessor
from mmsp.config import Config
from mmsp.data.batch import build_sample
from mmsp.errors import UserError
from mmsp.sharding.layout import Span
from mmsp.sharding.selection import Selection, select_tokens
from mmsp_models.weights.source import Source
from mmsp_processors.errors import RowError
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.sample import Sample
from mmsp_processors.samples.stream import Record


@dataclass(frozen=True, eq=False)
class RankView:
    spans: Sequence[Span]
    selection: Selection
    attention: float  # Query-key pairs, weighted by its share of the heads.

    @property
    def tower(self) -> int:
        """The tokens of all frames that it encodes."""
        return sum(media.frame_pair_tokens * len(frame_pairs) for media, frame_pairs in self.selection.frame_pairs)


@dataclass(frozen=True, eq=False)
class Inspection:
    record: Record
    sample: Sample
    supervised: np.ndarray  # Per token: whether the model is to predict it.
    ulysses_size: int
    ranks: Sequence[RankView]
    rules: VisionRules | None


def inspect_row(config: Config, source: Source, row: int, scratch: Path) -> Inspection:
    """Row `row` of the config's first dataset, alone in a group."""
    recipe = make_preprocessor(config, source).recipe()
    dataset = recipe.datasets[0]
    if not (found := list(islice(dataset.rows(), row, row + 1))):
        raise UserError(f"{dataset.name} has no row {row}. Rows count from 0.")
    try:
        record = recipe.records(recipe.parser(dataset, scratch), row, found[0])[0]
    except RowError as error:
        raise UserError(f"{dataset.name} row {row}: {error}.") from None
    sample = build_sample([record], [0], recipe.rules, make_objective(config).value_head, config.shares)
    text, mode, sp_size = (
        source.config.get_text_config(),
        make_mode(config, source, config.node_size),
        config.sp_size or 1,
    )
    layout = mode.deal(sample.segments, sp_size, source.family.token_cost(text))
    ranks = [
        RankView(spans, select_tokens(sample, spans, config.vision_scope == "replicated"), pairs)
        for spans, pairs in zip(layout, mode.pairs(sample.segments, layout, text.num_attention_heads), strict=True)
    ]
    supervised = np.append(False, sample.targets[:-1] == sample.ids[1:])
    return Inspection(record, sample, supervised, mode.ulysses_size(sp_size), ranks, recipe.rules)
