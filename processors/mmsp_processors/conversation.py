"""One row of any dataset format, normalised."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["system", "user", "assistant"]
MediaKind = Literal["image", "video"]


@dataclass(frozen=True)
class MediaFile:
    """An image file, a video file, or a video given as one image file per frame."""

    kind: MediaKind
    source: str | tuple[str, ...]


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[str | MediaFile, ...]


@dataclass(frozen=True)
class Conversation:
    """Each branch is a whole dialogue that ends in an answer to score."""

    branches: tuple[tuple[Turn, ...], ...]
