"""Defines the common form into which a row of any dataset format is converted."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Role = Literal["system", "user", "assistant"]
MediaKind = Literal["image", "video"]
# What a stage reads from a row: a dialogue (sft), a preference pair (dpo, rm), a labelled answer (kto), or text (pt).
# Generation reads a question: a dialogue whose last answer is only its label, and may be missing.
# The values are a part of each store's fingerprint, so KTO's keeps the name "verdict".
RowKind = Literal["dialogue", "pair", "verdict", "text", "question"]
# What the numbers of a box or a point refer to: the file's pixels, 0 to 1000, 0 to 1, or already the model's own.
BoxUnits = Literal["pixels", "norm1000", "norm1", "as_typed"]
BoxFormat = Literal["legacy", "new"]  # ms-swift's names for a box in Qwen's markers, and for a plain list.
# Where a video's subtitles go: nowhere, in a list after the video, or between its frames.
SubtitleMode = Literal["none", "prompt", "interleaved"]
NAME_TAG = re.compile("<ref-object>")
BOX_TAG = re.compile("<bbox>(?![^<]*</bbox>)")
RESULT_START = "<tool_response>\n"
RESULT_END = "\n</tool_response>"


@dataclass(frozen=True)
class MediaOptions:
    """The options that a row or its dataset states for one image or video, under the names of qwen-vl-utils."""

    video_start: float | None = None
    video_end: float | None = None
    fps: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None
    resized_height: int | None = None
    resized_width: int | None = None

    @property
    def has_range(self) -> bool:
        return self.video_start is not None or self.video_end is not None


class Cue(NamedTuple):
    """One subtitle, with its seconds on the clock of the video's file."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Subtitles:
    """A video's subtitles. Which of them the model sees depends on the frames that are chosen."""

    mode: SubtitleMode
    source: str = ""  # The file and the offset tell two sets of cues apart, so the cues are never compared.
    offset: float = 0.0
    cues: tuple[Cue, ...] = field(default=(), compare=False)
    stand_in: str = ""  # The text in place of a file that is missing.


@dataclass(frozen=True)
class MediaFile:
    """An image file, a video file, or a video given as one image file per frame."""

    kind: MediaKind
    source: str | tuple[str, ...]
    options: MediaOptions = MediaOptions()
    subtitles: Subtitles | None = None


@dataclass(frozen=True)
class Answer:
    """An answer as the fields that the row gave, for a chat template that writes thinking and tool calls itself."""

    text: str
    thought: str = ""
    calls: tuple[str, ...] = ()  # Each call's name and arguments, as JSON.


@dataclass(frozen=True)
class Turn:
    """One message. `parts` hold all of it, with thinking, calls and results in the markup of Qwen2.5 and Qwen3."""

    role: Role
    parts: tuple[str | MediaFile, ...]
    trained: bool = True  # False for an answer that the row itself excludes from the loss.
    answer: Answer | None = None  # Set for an answer that has fields beside its text.
    is_result: bool = False  # True for tools' results, which take the user's turn.

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def files(self) -> list[MediaFile]:
        return [part for part in self.parts if isinstance(part, MediaFile)]


# This turn ends a question that has no answer, so that a template writes the prompt exactly as in training.
NO_ANSWER = Turn("assistant", (".",), trained=False)


@dataclass(frozen=True)
class Box:
    numbers: tuple[float, ...]  # The x and y of a point, or of two corners.
    units: BoxUnits
    image: int  # Its place among the dialogue's images.


@dataclass(frozen=True)
class Objects:
    """The names and boxes that fill each <ref-object> and each <bbox> of a dialogue, in order."""

    names: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.names or self.boxes)


@dataclass(frozen=True)
class Conversation:
    """A row. Each branch is a whole dialogue that ends in an answer to score, and a pair's chosen one comes first."""

    branches: tuple[tuple[Turn, ...], ...] = ()
    tools: tuple[str, ...] = ()  # The description of each tool, as JSON.
    desirable: bool = True  # KTO's label.
    document: tuple[str | MediaFile, ...] = ()  # Text to pre-train on, with any media in it. It has no branches.
    objects: tuple[Objects, ...] = ()  # There is one for each of `dialogues`.

    @property
    def dialogues(self) -> tuple[tuple[Turn, ...], ...]:
        """The branches, or the document as a single turn."""
        return self.branches or ((Turn("user", self.document),),)

    @property
    def has_media(self) -> bool:
        return any(isinstance(part, MediaFile) for turns in self.dialogues for turn in turns for part in turn.parts)
