"""Defines a dataset: the options of its entry in `dataset_info.json`, and the way to its rows."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator

from mmsp_processors.conversation import BoxFormat, BoxUnits, RowKind, SubtitleMode
from mmsp_processors.formats.hub import HubCopy
from mmsp_processors.formats.layouts import Layout, unfolded
from mmsp_processors.formats.readers import csv_title, data_files, folder_entries, read_file
from mmsp_processors.formats.templates import Template, compiled

# The usual names of each column, tried where `dataset_info.json` names none.
USUAL_COLUMNS = {
    "messages": ("conversations", "messages"),
    "prompt": ("instruction", "prompt", "query", "question", "text"),
    "query": ("input",),
    "response": ("output", "response", "completion", "answer"),
    "chosen": ("chosen",),
    "rejected": ("rejected", "rejected_response"),
    "kto_tag": ("kto_tag", "label"),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "rejected_messages": ("rejected_messages",),
    "rejected_images": ("rejected_images",),
    "rejected_videos": ("rejected_videos",),
    "rejected_tools": ("rejected_tools",),
    "rejected_objects": ("rejected_objects",),
    "teacher_prompt": ("teacher_prompt",),
    "teacher_images": ("teacher_images",),
    "teacher_videos": ("teacher_videos",),
    "system": ("system",),
    "history": ("history",),
    "tools": ("tools",),
    "objects": ("objects",),
}
TEACHER_COLUMNS = ("teacher_prompt", "teacher_images", "teacher_videos")
SUBTITLE_COLUMNS = {"subtitles": ("subtitles", "subtitle", "subtitle_path"), "subtitle_offset": ("subtitle_offset",)}
# These fields change no stored row. What a preset says about reading stands in the other fields.
_UNSTAMPED = {"num_samples", "preset", "eval_metrics", "reward_funcs", "score_by"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Columns(_Strict):
    """The columns that an entry names. Any other is looked for under its usual names."""

    prompt: str | None = None
    query: str | None = None
    response: str | None = None
    messages: str | None = None
    history: str | None = None
    system: str | None = None
    tools: str | None = None
    images: str | None = None
    videos: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    kto_tag: str | None = None
    objects: str | None = None
    video_start: str | None = None
    video_end: str | None = None
    fps: str | None = None
    nframes: str | None = None
    subtitles: str | None = None
    subtitle_offset: str | None = None
    teacher_prompt: str | None = None
    teacher_images: str | None = None
    teacher_videos: str | None = None


class Tags(_Strict):
    role_tag: str | None = "from"
    content_tag: str | None = "value"
    user_tag: str | None = "human"
    assistant_tag: str | None = "gpt"
    observation_tag: str | None = "observation"
    function_tag: str | None = "function_call"
    system_tag: str | None = "system"


class Dataset(_Strict):
    """A dataset's entry. The names of its fields are a part of each store's fingerprint."""

    name: str
    described: bool = True  # False for a file or folder that has no entry in dataset_info.json.
    file_name: str = ""
    hf_hub_url: str = ""
    ms_hub_url: str = ""  # Set only if the rows are read from there.
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: int | None = Field(default=None, ge=1)
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    ranking: bool = False
    boxes: BoxUnits | None = None
    bbox_format: BoxFormat | None = None
    columns: Columns = Columns()
    tags: Tags = Tags()
    preset: str | None = None
    layout: Layout | None = None
    templates: dict[str, str | None] = {}  # The keys are the fields of `Columns`.
    ignored_columns: tuple[str, ...] = ()
    media_folders: tuple[str, ...] = ()  # Each is a template.
    video_extensions: tuple[str, ...] = ()
    subtitles: SubtitleMode = "none"
    missing_subtitles: str | None = None  # The text in place of a subtitle file that does not exist.
    eval_metrics: tuple[str, ...] = ()
    reward_funcs: tuple[str, ...] = ()
    score_by: tuple[str, ...] = ()
    media_options: dict[str, dict[str, Any]] = {}  # For each kind of media.
    _remarks: tuple[str, ...] = PrivateAttr(())  # Remarks on the entry's ignored and repeated options.
    _recognition: str = PrivateAttr("")  # It tells the user of a preset that was chosen by the file's columns.
    _hub: HubCopy | None = PrivateAttr(None)

    @field_validator(
        "ignored_columns",
        "media_folders",
        "video_extensions",
        "eval_metrics",
        "reward_funcs",
        "score_by",
        mode="before",
    )
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        """A list may also be written with commas, as in a config, and null is an empty one."""
        if isinstance(value, str):
            return [name.strip() for name in value.split(",") if name.strip()]
        return () if value is None else value

    @property
    def hub(self) -> HubCopy | None:
        return self._hub

    def column_templates(self) -> dict[str, Template]:
        return {column: compiled(text, f"templates.{column}") for column, text in self.templates.items() if text}

    def folder_templates(self) -> list[Template]:
        return [compiled(text, "media_folders") for text in self.media_folders]

    @cached_property
    def _column_names(self) -> set[str]:
        stated = self.columns.model_dump(exclude_none=True).values()
        in_templates = (name for template in self.column_templates().values() for name in template.names)
        names = chain(*USUAL_COLUMNS.values(), stated, in_templates)
        return {name.lower() for name in names if name}

    def stamp(self) -> list[Any]:
        """Returns a value that changes whenever the dataset's entry does, or the size or time of one of its files."""
        entry = self.model_dump(exclude_unset=True, exclude=_UNSTAMPED)
        if self.subtitles == "none":
            entry.pop("subtitles", None)
        if self.hub:
            return [entry, self.hub.stamp()]
        stamps: list[Any] = [entry]
        for file in data_files(Path(self.file_name)):
            status = file.stat()
            stamps.append([str(file), status.st_size, status.st_mtime_ns])
        return stamps

    def notices(self, kind: RowKind) -> list[str]:
        """Returns a sentence for each part of the entry, or of its folder, that has no effect."""
        remarks = list(self._remarks)
        if not self.hub:
            remarks += self._remarks_on_files()
        elif self.file_name:
            remarks.append(f"file_name is not read, since the rows come from {self.hub.repository}")
        reads_pairs = kind == "pair"
        if "ranking" in self.model_fields_set and kind != "question" and self.ranking != reads_pairs:
            remarks.append("ranking is not followed: the stages dpo and rm read pairs, and the others do not")
        lines = [f"In the dataset {self.name}, {remark}." for remark in remarks]
        return [self._recognition, *lines] if self._recognition else lines

    def _remarks_on_files(self) -> Iterator[str]:
        for key in ("subset", "split", "folder"):
            if key in self.model_fields_set and getattr(self, key):
                yield f"{key} is not read, since it applies only to a hub's dataset"
        path = Path(self.file_name)
        files = data_files(path)
        unread = sorted(set(folder_entries(path)) - set(files))
        if unread:
            yield f"no rows are read from {len(unread):,} of the files in its folder, such as {unread[0]}"
        for file in files:
            if title := csv_title(file, self._column_names):
                yield f"the title above the header of {file.name} is not read: {title[0][:60]!r}"

    def rows(self) -> Iterator[Any]:
        """Yields the rows as they are published, without the templates' results."""
        if self.hub:
            rows = self.hub.rows()
        else:
            rows = chain.from_iterable(read_file(file, self._column_names) for file in data_files(Path(self.file_name)))
        return unfolded(rows, self.layout) if self.layout else rows

    def rows_at(self, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Yields the number and the row for each of `numbers`, in the order of the files."""
        wanted = set(numbers)
        numbered = islice(enumerate(self.rows()), max(wanted, default=-1) + 1)
        return ((number, row) for number, row in numbered if number in wanted)
