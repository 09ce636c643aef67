"""Reads single rows as a run would: from their dataset's files, or from a store that stands for those."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.data.stores import Preprocessor
from mmsp.errors import UserError
from mmsp_processors.errors import RowError
from mmsp_processors.formats.readers import JsonLine
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.recipe import Recipe


class Row(NamedTuple):
    records: list[Record]  # A long text is cut into several. A row that cannot be used has none.
    fault: str = ""  # Why it cannot be used.
    content: str = ""  # What such a row holds, as far as it can be read.


@dataclass(frozen=True)
class RowReader:
    preprocessor: Preprocessor
    dataset: str
    scratch: Path

    @property
    def is_stored(self) -> bool:
        keys = self.preprocessor.keys
        return bool(keys.tokenized_path) and not keys.dataset and self.dataset not in keys.eval_dataset

    def recipe(self) -> Recipe:
        return self.preprocessor.with_keys(dataset=(self.dataset,), eval_dataset=(), tokenized_path=None).recipe()

    def rows(self, numbers: Collection[int]) -> dict[int, Row]:
        found = self._from_store(numbers) if self.is_stored else self._from_files(numbers)
        for number in numbers:
            if number not in found or not (found[number].records or found[number].fault):
                raise UserError(f"{self.dataset} has no row {number}. Rows count from 0.")
        return found

    def _from_files(self, numbers: Collection[int]) -> dict[int, Row]:
        recipe = self.recipe()
        (dataset,) = recipe.datasets
        parser = recipe.parser(dataset, self.scratch)
        found = {}
        for number, row in enumerate(islice(dataset.rows(), max(numbers) + 1)):
            if number not in numbers:
                continue
            try:
                found[number] = Row(recipe.records(parser, number, row))
            except RowError as error:
                found[number] = Row([], str(error), _as_text(row))
        return found

    def _from_store(self, numbers: Collection[int]) -> dict[int, Row]:
        store = self.preprocessor.standing_store()
        found = {}
        for entry in store.report["skipped"]:
            if entry["dataset"] == self.dataset and entry["row"] in numbers:
                found[entry["row"]] = Row([], entry["reason"])
        places = store.numbers(self.dataset)
        for number in numbers:
            if records := [store[place] for place in places[store.rows[places] == number].tolist()]:
                found[number] = Row(records)
        return found


def _as_text(row: Any) -> str:
    if isinstance(row, RowError):
        return ""
    if isinstance(row, JsonLine):
        return row.text.decode(errors="replace") if isinstance(row.text, bytes) else row.text
    try:
        return json.dumps(row, ensure_ascii=False, indent=1, default=lambda value: f"({type(value).__name__})")
    except RecursionError:
        return ""
