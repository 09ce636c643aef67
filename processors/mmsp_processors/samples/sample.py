"""Makes the samples that the model trains on: ids, targets and rope positions, in a tree of segments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.rope import rope_index
from mmsp_processors.samples.stream import MediaSpan, Stream

NO_TARGET = -100


@dataclass(frozen=True)
class Segment:
    """The tokens [start, stop), which attend to earlier ones among themselves and to all of their ancestors."""

    start: int
    stop: int
    parent: int | None = None  # An index into the sample's segments.
    answer: int | None = None  # The answer that its targets belong to. A shared prefix has none, and no targets.

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, eq=False)
class Sample:
    """The tokens to train on, without pixels.

    Its segments tile the tokens in depth-first order, so a segment's descendants directly follow it.
    """

    ids: np.ndarray  # [tokens]
    targets: np.ndarray  # [tokens]: the next token where that is supervised, else NO_TARGET.
    positions: np.ndarray  # [3, tokens]
    media_spans: tuple[MediaSpan, ...]
    segments: tuple[Segment, ...]

    def __len__(self) -> int:
        return len(self.ids)


def make_sample(stream: Stream, answer: int, rules: VisionRules | None, last_token_only: bool = False) -> Sample:
    """Expands a stream into a sample of one segment. `last_token_only` is for reward models, which score that one."""
    length = len(stream)
    ids = np.empty(length, dtype=np.int64)
    is_text = np.ones(length, dtype=bool)
    for span in stream.media_spans:
        assert rules is not None
        is_text[span.start : span.stop] = False
        ids[span.start : span.stop] = rules.image_token_id if span.media.kind == "image" else rules.video_token_id
    ids[is_text] = stream.text_ids
    # A token's target is the label of the token after it, so there is one label beyond the end.
    labels = np.full(length + 1, NO_TARGET)
    if last_token_only:
        labels[-1] = 0
    else:
        labels[:-1][is_text] = np.where(stream.supervised, stream.text_ids, NO_TARGET)
    positions = rope_index(length, stream.media_spans, rules.steps_per_second if rules else None)
    segment = Segment(0, length, answer=answer)
    return Sample(ids, targets=labels[1:], positions=positions, media_spans=stream.media_spans, segments=(segment,))


def pack(samples: Sequence[Sample]) -> Sample:
    """Concatenates samples. Each keeps its own root segments and positions, so none attends to another."""
    spans: list[MediaSpan] = []
    segments: list[Segment] = []
    start = 0
    for sample in samples:
        first_segment = len(segments)
        spans += [span.moved(start) for span in sample.media_spans]
        for segment in sample.segments:
            parent = None if segment.parent is None else segment.parent + first_segment
            segments.append(replace(segment, start=segment.start + start, stop=segment.stop + start, parent=parent))
        start += len(sample)
    empty = np.empty(0, dtype=np.int64)  # There may be no samples at all.
    return Sample(
        ids=np.concatenate([empty, *(sample.ids for sample in samples)]),
        targets=np.concatenate([empty, *(sample.targets for sample in samples)]),
        positions=np.concatenate([empty.reshape(3, 0), *(sample.positions for sample in samples)], axis=1),
        media_spans=tuple(spans),
        segments=tuple(segments),
    )
