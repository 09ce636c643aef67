"""Shows a row as the model reads it, once and whole, with its supervised tokens marked."""

from collections.abc import Iterator
from typing import Any

from mmsp.commands.preview.charts import segment_name, stretches
from mmsp.commands.preview.elements import folded, section, text
from mmsp.commands.preview.inspection import Inspection
from mmsp.config import Config
from mmsp.config.keys import MediaKeys
from mmsp.console import counted
from mmsp.reporting.frame_rate import about_frame_rate, videos_of_record
from mmsp_processors.samples.sample import Segment
from mmsp_processors.samples.stream import MediaSpan

_SHOWN_NEWLINE = "↵\n"  # A marked newline would have no width.


def conversation(view: Inspection, config: Config, tokenizer: Any, pieces: int) -> str:
    """The row is cut into that many `pieces`, of which `view` has one."""
    segments = view.sample.segments
    parts = []
    for number, segment in enumerate(segments):
        name = f"<small>{segment_name(view, number)}</small>" if len(segments) > 1 else ""
        parts.append(f'<div class="span">{name}<div>{_segment(view, segment, tokenizer)}</div></div>')
    body = f'<div class="conversation">{"".join(parts)}</div>'
    return section(text(view.record.name), body, " ".join(_notes(view, config, pieces)))


def _segment(view: Inspection, segment: Segment, tokenizer: Any) -> str:
    """Shows a segment's text, with a badge in place of each image and video."""
    parts = []
    start = segment.start
    for span in view.media_runs:
        if segment.start <= span.start < segment.stop:
            parts.append(_marked_text(view, start, span.start, tokenizer))
            parts.append(_media_badge(span))
            start = span.stop
    parts.append(_marked_text(view, start, segment.stop, tokenizer))
    return "".join(parts)


def _marked_text(view: Inspection, start: int, stop: int, tokenizer: Any) -> str:
    if start >= stop:
        return ""
    ids = view.sample.ids[start:stop]
    is_supervised = view.supervised[start:stop]
    parts = []
    for run_start, run_stop in stretches(is_supervised):
        if is_supervised[run_start] and view.label is not None:
            words = f"up to {counted(run_stop - run_start, 'sampled token')}"
        else:
            decoded = tokenizer.decode(ids[run_start:run_stop].tolist())
            words = folded(decoded.replace("\n", _SHOWN_NEWLINE) if is_supervised[run_start] else decoded)
        parts.append(f"<mark>{words}</mark>" if is_supervised[run_start] else words)
    return "".join(parts)


def _media_badge(span: MediaSpan) -> str:
    media = span.media
    tokens = media.frame_pairs * media.frame_pair_tokens
    label = f"{tokens:,} {media.kind} tokens"
    if span.stop - span.start > tokens:
        label += f", and the times of its {media.frame_pairs:,} frame pairs"
    return f'<span class="fold {media.kind}">{label}</span>'


def _notes(view: Inspection, config: Config, pieces: int) -> Iterator[str]:
    record = view.record
    if config.needs.has_value_head:
        yield "The reward is read at the <mark>marked</mark> tokens."
    else:
        yield "<mark>Supervised</mark> tokens are marked."
    if config.needs.distils and view.label is not None:
        yield f"The model samples them in {config.lmbda:.0%} of the steps."
        if config.lmbda < 1:
            yield f"The others train on the row's answer: {folded(view.label)}"
    elif view.label:
        yield f"The model samples them, and only the rewards read the row's label: {text(view.label)}"
    elif view.label is not None:
        yield "The model samples them. The row has no label."
    if config.needs.row_kind == "verdict":
        yield f"Its label says that the answer is <b>{'desirable' if record.desirable else 'undesirable'}</b>."
    if pieces > 1:
        yield f"This text is cut into {pieces:,} samples. Piece chooses one of them, from 0."
    if record.shortened:
        yield f"It is shortened: {text(record.shortened)}."
    for line in about_frame_rate(videos_of_record(record), config.part(MediaKeys)):
        yield text(line)
