"""Divides one row among ranks with the trainer's own code, and counts each rank's work."""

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
from mmsp_processors.store.recipe import Recipe


@dataclass(frozen=True, eq=False)
class RankView:
    spans: Sequence[Span]
    selection: Selection
    attention: float  # It counts query-key pairs, weighted by the rank's share of the heads.

    @property
    def tower(self) -> int:
        """The tokens of all frames that it encodes."""
        return sum(media.frame_pair_tokens * len(frame_pairs) for media, frame_pairs in self.selection.frame_pairs)


@dataclass(frozen=True, eq=False)
class Inspection:
    record: Record
    sample: Sample
    supervised: np.ndarray  # It says for each token whether the model is to predict it, or reads a reward there.
    ulysses_size: int
    ranks: Sequence[RankView]
    rules: VisionRules | None
    layers: Layers
    pieces: int  # The row is cut into this many samples.
    unused: str  # Why a run leaves the row out, if it does.

    @property
    def media_runs(self) -> list[MediaSpan]:
        """The span of each image or video, including the times that stand between Qwen3-VL's frame pairs."""
        runs: list[MediaSpan] = []
        for span in self.sample.media_spans:
            continues_a_video = span.offset > 0 and runs
            if continues_a_video:
                runs[-1] = replace(runs[-1], stop=span.stop)
            else:
                runs.append(span)
        return runs


def _depths(sample: Sample) -> np.ndarray:
    """Returns for each token how many tokens its path has, up to and including itself."""
    depths = np.empty(len(sample), dtype=np.int64)
    for segment in sample.segments:
        before = 0 if segment.parent is None else depths[sample.segments[segment.parent].stop - 1]
        depths[segment.start : segment.stop] = before + 1 + np.arange(len(segment))
    return depths


def _read_row(recipe: Recipe, row: int, scratch: Path) -> list[Record]:
    dataset = recipe.datasets[0]
    found = list(islice(dataset.rows(), row, row + 1))
    if not found:
        raise UserError(f"{dataset.name} has no row {row}. Rows count from 0.")
    try:
        return recipe.records(recipe.parser(dataset, scratch), row, found[0])
    except RowError as error:
        raise UserError(f"{dataset.name} row {row}: {error}.") from None


def _why_unused(config: Config, recipe: Recipe, record: Record) -> str:
    if config.max_samples and record.row >= config.max_samples and not recipe.is_drawn(recipe.datasets[0]):
        return f"max_samples is {config.max_samples}"
    if f"{record.dataset}:{record.row}" in config.skip_rows:
        return "skip_rows lists it"
    if any(recipe.unwatched.intersection(media.sources) for media in record.media):
        return "skip_media lists one of its files"
    return ""


def inspect_row(config: Config, source: Source, row: int, scratch: Path, piece: int = 0) -> Inspection:
    """Divides a row of the config's first dataset as if it were alone in a group."""
    recipe = make_preprocessor(config, source).recipe()
    records = _read_row(recipe, row, scratch)
    if piece >= len(records):
        name = recipe.datasets[0].name
        raise UserError(f"Piece is {piece}, and {name} row {row} has {len(records)}. Pieces count from 0.")
    record = records[piece]
    is_reward = make_method(config).has_value_head
    sample = build_sample([record], [0], recipe.rules, last_token_only=is_reward, share=config.shares)

    text_config = source.config.get_text_config()
    mode = make_mode(config, source, config.node_size)
    sp_size = config.sp_size or 1
    layout = mode.deal(sample.segments, sp_size, source.family.token_cost(text_config))
    layers = Layers.of(text_config)
    pairs = mode.pairs(sample.segments, layout, text_config.num_attention_heads)
    if layers.widest == WINDOW:
        keys_seen = np.minimum(_depths(sample), layers.window)
        pairs = [float(keys_seen[token_places(spans)].sum()) for spans in layout]
    ranks = []
    for spans, local_pairs in zip(layout, pairs, strict=True):
        selection = select_tokens(sample, spans, config.vision_scope == "replicated")
        ranks.append(RankView(spans, selection, local_pairs))

    if is_reward:
        supervised = sample.targets != NO_TARGET
    else:  # A target stands one place before the token that it is.
        supervised = np.append(False, sample.targets[:-1] == sample.ids[1:])
    return Inspection(
        record=record,
        sample=sample,
        supervised=supervised,
        ulysses_size=mode.ulysses_size(sp_size),
        ranks=ranks,
        rules=recipe.rules,
        layers=layers,
        pieces=len(records),
        unused=_why_unused(config, recipe, record),
    )
