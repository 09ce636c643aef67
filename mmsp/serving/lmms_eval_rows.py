"""Turns the messages of lmms-eval's requests into those of mmsp's rows."""

import hashlib
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from mmsp.errors import UserError
from mmsp.files import replacing

# The dataset's entry for such rows. What a template takes from a row is plain text, so that a <video> in a question
# stands for no file. lmms-eval's tasks read an answer's boxes themselves.
ENTRY = {"formatting": "openai", "templates": {"messages": "{{ dialogue }}"}, "boxes": "as_typed"}
_FILE_FIELDS = ("url", "path", "bytes", "video", "image")
# These are the names that lmms-eval's tasks give a video's time range, each with mmsp's name.
_RANGE_FIELDS = {
    "start_time": "video_start",
    "end_time": "video_end",
    "video_start": "video_start",
    "video_end": "video_end",
}
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


@dataclass(frozen=True)
class Request:
    task: str
    doc_id: int
    messages: Any  # What the task's `doc_to_messages` has returned.
    generation_kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class MessageReader:
    """Reads messages in lmms-eval's form. Pictures that are no files yet become files in `media_folder`."""

    media_folder: Path
    video_options: Mapping[str, Any]

    def dialogue(self, request: Request) -> list[dict[str, Any]]:
        """Returns the request's messages as a row holds them."""
        try:
            return self._messages(request.messages)
        except UserError as error:
            raise UserError(f"Document {request.doc_id} of {request.task} cannot be answered: {error}.") from None

    def _messages(self, messages: Any) -> list[dict[str, Any]]:
        is_list = isinstance(messages, list | tuple) and all(isinstance(message, Mapping) for message in messages)
        if not (is_list and messages):
            raise UserError("its doc_to_messages gives no list of messages")
        if messages[-1].get("role") != "user":  # A row's last answer would be taken for its label, and be hidden.
            raise UserError("its last message is not the user's, and mmsp does not continue a given answer")
        return [{"role": message.get("role"), "content": self._content(message.get("content"))} for message in messages]

    def _content(self, content: Any) -> list[dict[str, Any]]:
        parts = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
        return [self._part(part) for part in parts]

    def _part(self, part: Any) -> dict[str, Any]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text" and isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
        if kind == "image":
            return {"type": "image", "image": self._file(part)}
        if kind == "video":
            return {"type": "video", "video": self._file(part), **self.video_options, **_time_range(part)}
        if kind == "audio":
            raise UserError("it has audio, and mmsp reads text, images and videos")
        raise UserError("a message has a part that is no text, image or video")

    def _file(self, value: Any) -> Any:
        """Returns the path or URL of an image or a video, or a list of them for a video that is given as frames."""
        if isinstance(value, Mapping):
            given = [value[name] for name in _FILE_FIELDS if value.get(name) is not None]
            if not given:
                raise UserError("an image or a video names no file")
            contents = [file for file in given if isinstance(file, bytes)]  # Beside these, a path is only a name.
            return self._file((contents or given)[0])
        if isinstance(value, list | tuple):
            return [self._file(frame) for frame in value]
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if isinstance(value, Image.Image):
            return self._saved(_as_png(value))
        if isinstance(value, bytes):
            return self._saved(value)
        raise UserError(f"an image or a video is a {type(value).__name__}, and must be a path, bytes or a PIL image")

    def _saved(self, content: bytes) -> str:
        """Returns a file that is named by its content, so that the questions on one picture share it."""
        path = self.media_folder / hashlib.sha256(content).hexdigest()
        if not path.exists():
            self.media_folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                partial.write_bytes(content)
        return str(path)


def _time_range(part: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a video's time range. A task's `doc_to_visual` may have put it into an object in place of the path."""
    fields = {**part["url"], **part} if isinstance(part.get("url"), Mapping) else part
    return {option: str(fields[name]) for name, option in _RANGE_FIELDS.items() if fields.get(name) is not None}


def _as_png(picture: Image.Image) -> bytes:
    if picture.mode not in _PNG_MODES:
        picture = picture.convert("RGB")
    file = io.BytesIO()
    # A photo's orientation stands in its EXIF data.
    picture.save(file, "PNG", compress_level=1, exif=picture.getexif())
    return file.getvalue()
