"""Finds the column that holds each part of a row. Names from `dataset_info.json` come before the usual ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmsp_processors.conversation import RowKind
from mmsp_processors.errors import RowError
from mmsp_processors.formats.catalogue import USUAL_COLUMNS, Dataset
from mmsp_processors.formats.options import ALL_NAMES
from mmsp_processors.notes import Note, absent_column, is_filled, note_unread

_DOCUMENT_COLUMNS = ("instruction", "text", "prompt", "query", "question")


class ColumnNames:
    """Holds the names under which a dataset's rows are searched for each column, such as "prompt" or "images"."""

    def __init__(self, dataset: Dataset, kind: RowKind) -> None:
        stated = dataset.columns.model_dump(exclude_unset=True)
        self.described = dataset.described
        self.stated = [name for name in stated.values() if name]
        self.messages_stated = bool(stated.get("messages"))

        is_alpaca = dataset.formatting == "alpaca" and not self.messages_stated
        states_alpaca_columns = any(stated.get(column) for column in ("query", "response", "history"))
        self.prompt_first = is_alpaca and ("formatting" in dataset.model_fields_set or states_alpaca_columns)
        self.is_alpaca = is_alpaca and dataset.described  # LLaMA-Factory takes any entry for Alpaca by default.

        usual: dict[str, Sequence[str]] = dict(USUAL_COLUMNS)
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
            self.candidates[column] = [name for name in names if name not in self.stated]
        for column, name in stated.items():
            self.candidates[column] = [name] if name else []

    def is_guess(self, column: str) -> bool:
        """Whether the dataset has an entry, which does not name this column."""
        return self.described and not set(self.candidates[column]) & set(self.stated)


class Row:
    """A row's values, looked up by their meaning. It remembers which columns were read, to report the others."""

    def __init__(self, values: Mapping[str, Any], names: ColumnNames, notes: set[Note]) -> None:
        self.values = values
        self.names = names
        self.notes = notes
        self._read: set[str] = set()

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
        present = ", ".join(map(str, self.values))
        return RowError(f"it has no {what} (looked for in {searched}; its columns are {present})")

    def note_the_rest(self) -> None:
        """Notes the columns that the entry names and the row lacks, and those that nothing has read."""
        self.notes.update(absent_column(name) for name in self.names.stated if name not in self.values)
        if len(self._read) == len(self.values):
            return
        # A CSV gives each cell twice: under its header as written, and in lower case. Only the former is reported.
        read = set(self._read)
        for name, value in self.values.items():
            lower_case = name.lower()
            if name != lower_case and self.values.get(lower_case) is value:
                read.add(lower_case)
                if lower_case in self._read:
                    read.add(name)
        note_unread(self.values, read, "column", self.notes)
