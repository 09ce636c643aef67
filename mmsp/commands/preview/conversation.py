"""A row as the model reads it: once and whole, with what is supervised marked."""

from typing import Any

from mmsp.commands.inspection import Inspection
from mmsp.commands.preview.charts import segment_name, stretches
from mmsp.commands.preview.elements import problem, section, text
from mmsp.config import Config
from mmsp.config.keys import MediaKeys
from mmsp.reporting.frame_rate import about_frame_rate, videos_of_record


def _tokens(view: Inspection, start: int, stop: int, tokenizer: Any) -> str:
    parts = []
    for span in [*(span for span in view.media_runs if start <= span.start < stop), None]:
        end = span.start if span else stop
        for first, last in stretches(view.supervised[start:end]) if start < end else ():
            words = text(tokenizer.decode(view.sample.ids[start + first : start + last].tolist()))
            parts.append(f"<mark>{words}</mark>" if view.supervised[start + first] else words)
        if span:
            media, start = span.media, span.stop
            tokens = media.frame_pairs * media.frame_pair_tokens
            times = f", and the times of its {media.frame_pairs:,} frame pairs" * (span.stop - span.start > tokens)
            parts.append(f'<span class="fold {media.kind}">{tokens:,} {media.kind} tokens{times}</span>')
    return "".join(parts)


def conversation(view: Inspection, config: Config, tokenizer: Any) -> str:
    record, parts = view.record, []
    for number, segment in enumerate(view.sample.segments):
        name = f"<small>{segment_name(view, number)}</small>" * (len(view.sample.segments) > 1)
        parts.append(
            f'<div class="span">{name}<div>{_tokens(view, segment.start, segment.stop, tokenizer)}</div></div>'
        )
    notes = [
        "The reward is read at the <mark>marked</mark> tokens."
        if config.stage == "rm"
        else "<mark>Supervised</mark> tokens are marked."
    ]
    notes += [f"Its label says that the answer is <b>{'' if record.desirable else 'un'}desirable</b>."] * (
        config.stage == "kto"
    )
    notes += [f"This text is cut into {view.pieces:,} samples. Piece chooses one of them, from 0."] * (view.pieces > 1)
    notes += [f"It is shortened: {text(record.shortened)}."] * bool(record.shortened)
    notes += [text(line) for line in about_frame_rate(videos_of_record(record), config.part(MediaKeys))]
    warning = problem(f"A run does not use this row, since {view.unused}.") if view.unused else ""
    return warning + section(text(record.name), f'<div class="conversation">{"".join(parts)}</div>', " ".join(notes))
