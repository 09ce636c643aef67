"""One row, split by the trainer's own code, with each rank's counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from mmsp.commands.assembly import make_method, make_mode, make_preprocessor
from mmsp.config import Config
from mmsp.data.batch import build_sample
from mmsp.errors import UserError
from mmsp.sharding.layout import Span, token_places
from mmsp.sharding.selection import Selection, select_tokens
from mmsp_models.families.layer_kinds import WINDOW, Layers
from mmsp_models.weights.source import Source
from mmsp_processors.errors import RowError
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.sample import NO_TARGET, Sample
from mmsp_processors.samples.stream import MediaSpan, Record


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
    supervised: np.ndarray  # Per token: whether the model is to predict it, or reads a reward there.
    ulysses_size: int
    ranks: Sequence[RankView]
    rules: VisionRules | None
    layers: Layers
    pieces: int  # The samples that the row is cut into.
    unused: str  # Why a run leaves the row out, if it does.

    @property
    def media_runs(self) -> list[MediaSpan]:
        """One for each image or video, with the times that stand between Qwen3-VL's frame pairs."""
        runs: list[MediaSpan] = []
        for span in self.sample.media_spans:
            runs.append(replace(runs.pop(), stop=span.stop) if span.offset and runs else span)
        return runs


def _depths(sample: Sample) -> np.ndarray:
    """For each token, those on its path up to itself."""
    depths = np.empty(len(sample), dtype=np.int64)
    for segment in sample.segments:
        before = 0 if segment.parent is None else depths[sample.segments[segment.parent].stop - 1]
        depths[segment.start : segment.stop] = before + 1 + np.arange(len(segment))
    return depths


def inspect_row(config: Config, source: Source, row: int, scratch: Path, piece: int = 0) -> Inspection:
    """Row `row` of the config's first dataset, alone in a group."""
    recipe = make_preprocessor(config, source).recipe()
    dataset = recipe.datasets[0]
    if not (found := list(islice(dataset.rows(), row, row + 1))):
        raise UserError(f"{dataset.name} has no row {row}. Rows count from 0.")
    try:
        records = recipe.records(recipe.parser(dataset, scratch), row, found[0])
    except RowError as error:
        raise UserError(f"{dataset.name} row {row}: {error}.") from None
    if piece >= len(records):
        raise UserError(f"Piece is {piece}, and {dataset.name} row {row} has {len(records)}. Pieces count from 0.")
    record, is_reward = records[piece], make_method(config).has_value_head
    sample = build_sample([record], [0], recipe.rules, is_reward, config.shares)
    text, mode, sp_size = (
        source.config.get_text_config(),
        make_mode(config, source, config.node_size),
        config.sp_size or 1,
    )
    layout = mode.deal(sample.segments, sp_size, source.family.token_cost(text))
    layers, pairs = Layers.of(text), mode.pairs(sample.segments, layout, text.num_attention_heads)
    if layers.widest == WINDOW:
        seen = np.minimum(_depths(sample), layers.window)
        pairs = [float(seen[token_places(spans)].sum()) for spans in layout]
    ranks = [
        RankView(spans, select_tokens(sample, spans, config.vision_scope == "replicated"), own)
        for spans, own in zip(layout, pairs, strict=True)
    ]
    supervised = sample.targets != NO_TARGET if is_reward else np.append(False, sample.targets[:-1] == sample.ids[1:])
    is_beyond = config.max_samples and row >= config.max_samples and not recipe.is_drawn(dataset)
    reasons = {
        f"max_samples is {config.max_samples}": is_beyond,
        "skip_rows lists it": f"{dataset.name}:{row}" in config.skip_rows,
        "skip_media lists one of its files": any(recipe.unwatched.intersection(own.sources) for own in record.media),
    }
    unused = next((reason for reason, holds in reasons.items() if holds), "")
    size = mode.ulysses_size(sp_size)
    return Inspection(record, sample, supervised, size, ranks, recipe.rules, layers, len(records), unused)
