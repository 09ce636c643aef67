"""Finds the column that holds each part of a row. Names from `dataset_info.json` come before the usual ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmsp_processors.conversation import RowKind
from mmsp_processors.errors import RowError
from mmsp_processors.formats.catalogue import USUAL_COLUMNS, Dataset
from mmsp_processors.formats.options import ALL_NAMES
from mmsp_processors.notes import Note, absent_column, is_filled, note_unread

_DOCUMENT = ("instruction", "text", "prompt", "query", "question")


class ColumnNames:
    def __init__(self, dataset: Dataset, kind: RowKind) -> None:
        stated = dataset.columns.model_dump(exclude_unset=True)
        self.described = dataset.described
        self.stated = [name for name in stated.values() if name]
        usual: dict[str, Sequence[str]] = dict(USUAL_COLUMNS)
        usual |= {name: (name,) for name in ALL_NAMES}
        if kind == "text":
            usual["prompt"] = _DOCUMENT
        self.messages_stated = bool(stated.get("messages"))
        is_alpaca = dataset.formatting == "alpaca" and not self.messages_stated
        if stated.get("prompt"):
            # Nothing joins or replaces a prompt that the entry names, except that Alpaca's instruction has its input.
            if stated["prompt"] != "instruction":
                usual["query"] = ()
            if is_alpaca:
                usual["messages"] = ()
        names_columns = any(map(stated.get, ("query", "response", "history")))
        self.prompt_first = is_alpaca and ("formatting" in dataset.model_fields_set or names_columns)
        self.is_alpaca = is_alpaca and dataset.described  # As LLaMA-Factory takes it.
        self.of = {column: [name for name in names if name not in self.stated] for column, names in usual.items()}
        self.of |= {column: [name] if name else [] for column, name in stated.items()}

    def is_guess(self, column: str) -> bool:
        """Whether the dataset has an entry, which does not name this column."""
        return self.described and not set(self.of[column]) & set(self.stated)


class Row:
    """A row's values, looked up by their meaning. It remembers which columns were read, to report the others."""

    def __init__(self, values: Mapping[str, Any], names: ColumnNames, notes: set[Note]) -> None:
        self.values, self.names, self.notes = values, names, notes
        self._read: set[str] = set()

    def has(self, column: str) -> bool:
        return any(is_filled(self.values.get(name)) for name in self.names.of[column])

    def prefers_prompt(self) -> bool:
        """Whether its prompt is read even if it has messages too."""
        is_alpaca = self.names.is_alpaca and all(is_filled(self.values.get(name)) for name in ("instruction", "output"))
        return (self.names.prompt_first or is_alpaca) and self.has("prompt")

    def is_blank(self, column: str) -> bool:
        """Whether it holds an empty text, and is not just absent."""
        return any(self.values.get(name) == "" for name in self.names.of[column])

    def get(self, column: str) -> Any:
        for name in self.names.of[column]:
            if (value := self.values.get(name)) == [] or is_filled(value):
                self._read.add(name)
                return value
        return None

    def lacks(self, what: str, *columns: str) -> RowError:
        names = ", ".join(name for column in columns for name in self.names.of[column]) or "no column"
        return RowError(f"it has no {what} (looked for in {names}; its columns are {', '.join(map(str, self.values))})")

    def note_the_rest(self) -> None:
        self.notes.update(absent_column(name) for name in self.names.stated if name not in self.values)
        if len(self._read) < len(self.values):
            # A CSV gives each cell under its header as written, and in lower case.
            cased = [name for name in self.values if name != name.lower()]
            twins = {name: name.lower() for name in cased if self.values.get(name.lower()) is self.values[name]}
            read = {*self._read, *twins.values(), *(name for name, twin in twins.items() if twin in self._read)}
            note_unread(self.values, read, "column", self.notes)
