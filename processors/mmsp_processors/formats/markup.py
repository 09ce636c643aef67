"""Checks a row's text for markup, such as <audio> or <bbox>, that LLaMA-Factory or ms-swift would replace."""

import re

from mmsp_processors.errors import RowError
from mmsp_processors.notes import Note

PLACEHOLDER = re.compile(r"<(image|video)>")
_MARKUP = re.compile(
    r"<(?:image|video|audio|bbox|ref-object|cot-process|start-image)>"
    r"|<img>(?=\s*(?:https?://[^<>]{1,4096}|[^<>]{1,4096}\.\w{3,4}\s*)</img>)"
)
_REFUSED = {
    "<img>": "names an image in Qwen-VL's old way; write <image>, and list the file in the column images",
    "<ref-object>": "stands for a name in the column objects, and the row has none; add it, or write the name",
    "<audio>": "stands for audio, and mmsp does not train on audio",
    "<cot-process>": "marks a step for a process reward model, and mmsp does not train those",
    "<start-image>": "asks for a generated image, and mmsp does not train that",
}


class Verbatim(str):
    """A text in which nothing is a placeholder."""


class Written(str):
    """A text that a template wrote. Its `pieces` are the template's own placeholders, and `Verbatim` texts."""

    pieces: tuple[str, ...]


def check_markup(text: str, stands_for_media: bool, has_objects: bool, has_entry: bool, notes: set[Note]) -> None:
    """Checks text whose media placeholders are already cut out. `stands_for_media` is true where media may occur.

    Elsewhere <image>, <video> and <audio> may well be HTML or SVG, and <bbox> is also a tag that people write by hand.
    In a dataset that `has_entry`, the tags that LLaMA-Factory does not know are text, as they are there.
    """
    if isinstance(text, Verbatim):
        advice = "A template writes the row's text as it is. To let its placeholders count, write {{ COLUMN | safe }}."
        notes.update(Note("the tag {} is plain text", match[0], advice) for match in PLACEHOLDER.finditer(text))
        return
    for tag in dict.fromkeys(_MARKUP.findall(text)):
        if tag in ("<bbox>", "<ref-object>") and has_objects:
            continue
        if tag == "<bbox>" and "</bbox>" in text:
            continue
        if tag == "<bbox>":
            advice = "Give its box in the column objects, or write it there."
        elif tag in ("<image>", "<video>", "<audio>") and not stands_for_media:
            advice = "The row has no file for it, or the model reads only text."
        elif has_entry and not has_objects and tag != "<audio>":
            advice = "If it is ms-swift's or Qwen-VL's markup, write what it stands for in its place."
        else:
            raise RowError(f"its text holds {tag}, which {_REFUSED[tag]}")
        notes.add(Note("the tag {} is plain text", tag, advice))
