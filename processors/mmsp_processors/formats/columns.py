"""Finds the column that holds each part of a row. Names from `dataset_info.json` come before the usual ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmsp_processors.conversation import RowKind
from mmsp_processors.errors import RowError
from mmsp_processors.formats.cells import cells_for, column_of
from mmsp_processors.formats.dataset import SUBTITLE_COLUMNS, USUAL_COLUMNS, Dataset
from mmsp_processors.formats.options import ALL_NAMES
from mmsp_processors.formats.templates import Template
from mmsp_processors.notes import Note, absent_column, is_filled, note_unread

_DOCUMENT_COLUMNS = ("instruction", "text", "prompt", "query", "question")
_TEXT_COLUMNS = ("prompt", "query", "response", "system", "chosen", "rejected", "teacher_prompt")
_DIALOGUE_COLUMNS = ("messages", "history")
_MEDIA_COLUMNS = ("images", "videos", "teacher_images", "teacher_videos")


class ColumnNames:
    """Holds the names under which a dataset's rows are searched for each column, such as "prompt" or "images"."""

    def __init__(self, dataset: Dataset, kind: RowKind) -> None:
        self.templates = dataset.column_templates()
        self.folders = dataset.folder_templates()
        self.subtitle_mode = dataset.subtitles
        if dataset.subtitles == "none":
            self.templates = {column: each for column, each in self.templates.items() if column not in SUBTITLE_COLUMNS}
        self.in_templates = {name for each in (*self.templates.values(), *self.folders) for name in each.names}
        self.ignored = {name.lower() for name in dataset.ignored_columns}

        # A template's result stands in the row under a name that no file has. An empty template leaves its column out.
        stated = dataset.columns.model_dump(exclude_unset=True) | dict.fromkeys(dataset.templates)
        stated |= {column: template.key for column, template in self.templates.items()}
        self.described = dataset.described
        self.stated = [name for name in stated.values() if name]
        self.messages_stated = bool(stated.get("messages"))

        is_alpaca = dataset.formatting == "alpaca" and not self.messages_stated
        states_alpaca_columns = any(stated.get(column) for column in ("query", "response", "history"))
        self.prompt_first = is_alpaca and ("formatting" in dataset.model_fields_set or states_alpaca_columns)
        self.is_alpaca = is_alpaca and dataset.described  # LLaMA-Factory takes any entry for Alpaca by default.

        usual: dict[str, Sequence[str]] = {**USUAL_COLUMNS, **SUBTITLE_COLUMNS}
        usual |= {name: (name,) for name in ALL_NAMES}
        if kind == "text":
            usual["prompt"] = _DOCUMENT_COLUMNS
        if stated.get("prompt"):
            # Nothing joins or replaces a prompt that the entry names, except that Alpaca's instruction has its input.
            if stated["prompt"] != "instruction":
                usual["query"] = ()
            if is_alpaca:
                usual["messages"] = ()

        self.candidates: dict[str, list[str]] = {}
        for column, names in usual.items():
            # A prompt may well look at a media column, to write a placeholder for each file.
            taken = self.stated if column in _MEDIA_COLUMNS else {*self.stated, *self.in_templates}
            self.candidates[column] = [name for name in names if name not in taken and name not in self.ignored]
        for column, name in stated.items():
            self.candidates[column] = [name] if name else []

    def is_guess(self, column: str) -> bool:
        """Whether the dataset has an entry, which does not name this column."""
        return self.described and not set(self.candidates[column]) & set(self.stated)


class Row:
    """A row's values, looked up by their meaning. It remembers which columns were read, to report the others."""

    def __init__(self, values: Mapping[str, Any], names: ColumnNames, notes: set[Note]) -> None:
        self.published = values
        self.values = values
        self.names = names
        self.notes = notes
        self._read = {column_of(name, values) for name in names.in_templates} & values.keys()
        if names.templates:
            results = {template.key: self._result(column, template) for column, template in names.templates.items()}
            self.values = {**values, **results}

    def _cells(self, template: Template) -> dict[str, Any]:
        return {"subtitle_mode": self.names.subtitle_mode} | cells_for(template.names, self.published)

    def _result(self, column: str, template: Template) -> Any:
        cells = self._cells(template)
        if column in _TEXT_COLUMNS:
            return template.text(cells, self.published)
        if column in _DIALOGUE_COLUMNS:
            return template.dialogue(cells, self.published)
        value = template.value(cells, self.published)
        if column in _MEDIA_COLUMNS and isinstance(value, list):
            return [file for file in value if is_filled(file)]
        return value

    def media_folders(self) -> list[str]:
        """Returns the folders in which the entry says that this row's files may lie."""
        folders = []
        for template in self.names.folders:
            value = template.value(self._cells(template), self.published)
            folders += value if isinstance(value, list) else [value]
        return [str(folder) for folder in folders if is_filled(folder)]

    def has(self, column: str) -> bool:
        return any(is_filled(self.values.get(name)) for name in self.names.candidates[column])

    def is_blank(self, column: str) -> bool:
        """Whether the column holds an empty text, and is not just absent."""
        return any(self.values.get(name) == "" for name in self.names.candidates[column])

    def get(self, column: str) -> Any:
        """Returns the column's value, or None, and marks the column as read. An empty list counts as a value."""
        for name in self.names.candidates[column]:
            value = self.values.get(name)
            if value == [] or is_filled(value):
                self._read.add(name)
                return value
        return None

    def preferred_column(self, column: str, prefix: str) -> str:
        """Returns the column with the prefix, such as rejected_images, if the row has it, and else the plain one."""
        return prefix + column if prefix and self.has(prefix + column) else column

    def prefers_prompt(self) -> bool:
        """Whether the row's prompt is read even if it has messages too."""
        is_alpaca = self.names.is_alpaca and all(is_filled(self.values.get(name)) for name in ("instruction", "output"))
        return (self.names.prompt_first or is_alpaca) and self.has("prompt")

    def lacks(self, what: str, *columns: str) -> RowError:
        """Returns the error for a row that has `what` in none of these columns."""
        searched = ", ".join(name for column in columns for name in self.names.candidates[column]) or "no column"
        present = ", ".join(map(str, self.published))
        return RowError(f"it has no {what} (looked for in {searched}; its columns are {present})")

    def note_the_rest(self) -> None:
        """Notes the columns that the entry names and the row lacks, and those that nothing has read."""
        self.notes.update(absent_column(name) for name in self.names.stated if name not in self.values)
        note_unread(self.unread(), (), "column", self.notes)

    def unread(self) -> dict[str, Any]:
        """Returns the filled columns that nothing has read so far, except those that the entry ignores."""
        if len(self._read) == len(self.values):
            return {}
        # A CSV gives each cell twice: under its header as written, and in lower case. Only the former is reported.
        read = set(self._read)
        for name, value in self.values.items():
            lower_case = name.lower()
            if name != lower_case and self.values.get(lower_case) is value:
                read.add(lower_case)
                if lower_case in self._read:
                    read.add(name)
        others = {name: value for name, value in self.values.items() if name not in read and is_filled(value)}
        return {name: value for name, value in others.items() if name.lower() not in self.names.ignored}
