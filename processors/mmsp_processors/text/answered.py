"""Encodes a prompt with each of several answers, for a model that is to judge them."""

from dataclasses import replace
from typing import Any

from mmsp_processors.conversation import BOX_TAG, Conversation, Objects, Turn
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.stream import Record
from mmsp_processors.text.encoder import Encoder, EncodingSettings
from mmsp_processors.text.grounding import BoxStyle


class AnswerEncoder:
    """`cutoff_len` limits the prompt alone. So no answer is cut, and none changes the frames that another gets."""

    def __init__(self, tokenizer: Any, rules: VisionRules | None, settings: EncodingSettings) -> None:
        settings = replace(settings, kind="question")
        self._encoder = Encoder(tokenizer, rules, settings)
        self._encoder_of_thoughts = self._encoder
        if settings.enable_thinking is None:  # Each answer then decides whether its prompt closes the thinking.
            self._encoder_of_thoughts = Encoder(tokenizer, rules, replace(settings, enable_thinking=True))

    def encode(self, answered: Conversation, dataset: str, row: int, boxes: BoxStyle | None) -> Record:
        """Returns a record of one stream, which ends with the conversation's answer and the end of that turn."""
        ((*prompt, answer),) = answered.branches
        thinks = any("</think>" in text for text in answer.texts)
        encoder = self._encoder_of_thoughts if thinks else self._encoder
        # Only a desirable answer must keep its boxes within the picture.
        judged = replace(answered, branches=((*prompt, replace(answer, trained=True)),), desirable=False)
        (record,) = encoder.encode(judged, dataset, row, boxes=boxes)
        return record


def each_branch(conversation: Conversation) -> list[Conversation]:
    """Returns a conversation for each answer of a row."""
    pairs = zip(conversation.branches, conversation.objects, strict=True)
    return [replace(conversation, branches=(turns,), objects=(objects,)) for turns, objects in pairs]


def with_answer(question: Conversation, text: str) -> Conversation:
    """Returns the question with this answer in place of its label, and without the label's boxes."""
    ((*prompt, _),) = question.branches
    (objects,) = question.objects
    box_count = sum(len(BOX_TAG.findall(text)) for turn in prompt for text in turn.texts)
    return replace(
        question,
        branches=((*prompt, Turn("assistant", (text,))),),
        objects=(Objects(objects.names, objects.boxes[:box_count]),),
    )


def style_of_answers(style: BoxStyle, question: Conversation, pixel_boxes: bool) -> BoxStyle:
    """Returns the style in which to read the boxes of a prediction's answers, which are all typed.

    `pixel_boxes` says whether the model that gave the answers counts pixels. The units are those of `Branch.way_back`.
    """
    (objects,) = question.objects
    units = style.units or style.object_units or ("pixels" if pixel_boxes else "norm1000")
    if objects.boxes:
        units = objects.boxes[-1].units
    writes_plain_lists = style.format == "new" and bool(objects or style.object_units)
    return replace(style, units=units, is_stated=style.is_stated or writes_plain_lists)
