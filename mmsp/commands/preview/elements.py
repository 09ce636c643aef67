"""Makes the few pieces of HTML that all views share. Whatever comes from a dataset passes through `text`."""

import html
import re

from mmsp_processors.media.secrets import without_secrets

_COLOURS = ("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#3fa7a3", "#c9a400", "#9c755f")
_CHARACTER_WIDTH = 0.007  # As a share of a lane's width.
# A long text shows at most this much of its start, and of its end.
_UNFOLDED_CHARACTERS = 300
_UNFOLDED_LINES = 4


def text(value: object) -> str:
    """Escapes a value for HTML, and also the characters that Gradio's own templates would act on."""
    escaped = html.escape(str(value).encode(errors="replace").decode())
    return re.sub(r"[${}`]", lambda match: f"&#{ord(match[0])};", escaped)


def folded(words: str) -> str:
    """Escapes a text, and hides the middle of a long one until it is clicked, so that what follows stays in view."""
    if len(words) <= 3 * _UNFOLDED_CHARACTERS and words.count("\n") <= 3 * _UNFOLDED_LINES:
        return text(words)
    start = "".join(words[:_UNFOLDED_CHARACTERS].splitlines(keepends=True)[:_UNFOLDED_LINES])
    end = "".join(words[-_UNFOLDED_CHARACTERS:].splitlines(keepends=True)[-_UNFOLDED_LINES:])
    middle = words[len(start) : len(words) - len(end)]
    hidden = f"<details><summary>{len(middle):,} more characters</summary>{text(middle)}</details>"
    return text(start) + hidden + text(end)


def note(sentence: object) -> str:
    return f'<p class="note">{text(sentence)}</p>'


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def section(title: str, body: str, note: str = "") -> str:
    return f'<section><h3>{title}</h3><p class="note">{note}</p>{body}</section>'


def problem(error: object) -> str:
    return f'<div class="problem">{text(without_secrets(str(error)))}</div>'


def box(start: float, stop: float, total: float, kind: str = "", label: str = "", fill: str = "") -> str:
    """Draws a stretch of a lane with a tooltip. Its label is shown only if it fits."""
    style = f"left:{100 * start / total:.3f}%;width:{100 * (stop - start) / total:.3f}%"
    if fill:
        style += f";background:{fill}"
    shown = label if (stop - start) / total > _CHARACTER_WIDTH * len(label) else ""
    return f'<span class="box {kind}" style="{style}" title="{label or kind}">{shown}</span>'


def lane(name: str, boxes: list[str]) -> str:
    return f'<div class="lane"><b>{name}</b><div>{"".join(boxes)}</div></div>'


def bar(value: float, most: float, fill: str, label: str) -> str:
    style = f"width:{100 * value / (most or 1):.1f}%;background:{fill}"
    return f'<div class="bar"><i style="{style}"></i><span>{label}</span></div>'
