"""Divides one row among ranks with the trainer's own code, and counts each rank's work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmsp.commands.assembly import make_method, make_mode
from mmsp.config import Config
from mmsp.data.batch import build_sample
from mmsp.data.encoding import vision_rules
from mmsp.sharding.layout import Span, token_places
from mmsp.sharding.selection import Selection, select_tokens
from mmsp_models.families.layer_kinds import WINDOW, Layers
from mmsp_models.weights.source import Source
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.sample import NO_TARGET, Sample
from mmsp_processors.samples.stream import MediaSpan, Record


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
    # Only a row whose answers are sampled has this text. Its sample holds placeholders for the longest completions.
    label: str | None = None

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


def inspect_record(config: Config, source: Source, record: Record) -> Inspection:
    """Divides a record as if it were alone in a group."""
    rules = vision_rules(source)
    method = make_method(config)
    label = None
    if method.samples_answers:
        (question,) = record.streams
        label = source.tokenizer.decode(question.text_ids[question.supervised].tolist())
        longest = [source.tokenizer.eos_token_id] * config.max_completion_length
        record = record.with_answers([longest] * config.num_generations)
    is_reward = config.needs.has_value_head
    sample = build_sample([record], [0], rules, last_token_only=is_reward, share=config.shares)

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
        rules=rules,
        layers=layers,
        label=label,
    )
