"""Turns the messages of a request into the prompt that the same messages would be as a dataset's row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from mmsp_processors.conversation import NO_ANSWER, MediaFile
from mmsp_processors.errors import RowError
from mmsp_processors.formats.dataset import Dataset
from mmsp_processors.formats.locating import Locator
from mmsp_processors.formats.markup import Verbatim
from mmsp_processors.formats.rows import RowParser
from mmsp_processors.media.description import Media, Probe, probe
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.sample import Sample, make_sample
from mmsp_processors.text.encoder import Encoder, EncodingSettings

_REQUEST = Dataset(name="the request", described=False)
_LONGEST_TEXT = 2**22  # No model takes this many tokens, so no text that could be answered is cut.


class PlacedMedia(NamedTuple):
    """An image or a video of a prompt. Its tokens lie in [start, stop), with any times of its frames between them."""

    media: Media
    start: int
    stop: int


class Prompter:
    """Writes a model's prompts. `cutoff_len` limits their frames as it does in training, and text is never cut."""

    def __init__(
        self,
        tokenizer: Any,
        rules: VisionRules | None,
        settings: EncodingSettings,
        read_headers: Callable[[MediaFile], Probe] = probe,
    ) -> None:
        """The files may change between two prompts, so `read_headers` must not remember them by their paths alone."""
        self.rules = rules
        self.settings = replace(settings, kind="question")

        @cache  # Making one copies the tokenizer.
        def encoder(settings: EncodingSettings) -> Encoder:
            return Encoder(tokenizer, rules, settings, read_headers)

        self._encoder = encoder

    def prompt(
        self, messages: Sequence[Any], tools: Sequence[Any] | None, locate: Locator, thinks: bool | None = None
    ) -> Sample:
        """`thinks` takes the place of the model's `enable_thinking`. It raises a `RowError` for bad messages."""
        parser = RowParser(_REQUEST, "question", locate, sees_media=self.rules is not None)
        conversation = parser.parse({"messages": [_as_typed(message) for message in messages], "tools": tools})
        (turns,) = conversation.branches
        if turns[-1] != NO_ANSWER:
            raise RowError("its last message is an answer, and it must be the user's or a tool's")
        settings = self.settings
        if thinks is not None:
            settings = replace(settings, enable_thinking=thinks)
        if not conversation.has_media:
            settings = replace(settings, cutoff_len=_LONGEST_TEXT)
        (record,) = self._encoder(settings).encode(conversation, _REQUEST.name, row=0)
        (stream,) = record.streams
        return make_sample(stream, answer=0, rules=self.rules)


def _as_typed(message: Any) -> Any:
    """Marks a message's texts, so that a <video> in them stays text."""
    if not isinstance(message, dict):
        return message
    content = message.get("content")
    if isinstance(content, list):
        return message | {"content": [_part_as_typed(part) for part in content]}
    return message | {"content": _part_as_typed(content)}


def _part_as_typed(part: Any) -> Any:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part | {"text": Verbatim(part["text"])}
    return Verbatim(part) if isinstance(part, str) else part


def placed_media(prompt: Sample) -> list[PlacedMedia]:
    """Returns the prompt's images and videos in order. One that stands there twice is listed twice."""
    placed: list[PlacedMedia] = []
    for span in prompt.media_spans:
        if span.offset == 0:
            placed.append(PlacedMedia(span.media, span.start, span.stop))
        else:
            placed[-1] = placed[-1]._replace(stop=span.stop)
    return placed
