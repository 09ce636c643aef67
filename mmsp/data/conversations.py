"""Reads stored questions again from their datasets' files, for what their tokens do not tell."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmsp.data.datasets import Rows
from mmsp.data.stores import Preprocessor
from mmsp.errors import UserError
from mmsp_processors.conversation import Conversation
from mmsp_processors.errors import RowError
from mmsp_processors.formats.readers import realise
from mmsp_processors.formats.rows import RowParser, has_rejected_answer
from mmsp_processors.store.reading import MEDIA
from mmsp_processors.text.grounding import BoxStyle


class ReadRow(NamedTuple):
    number: int  # Its place in its dataset's files.
    values: dict[str, object]
    parser: RowParser
    question: Conversation
    boxes: BoxStyle | None

    @property
    def dataset(self) -> str:
        return self.parser.dataset.name

    def as_pair(self) -> Conversation | None:
        """Returns the row with both its answers if it is a preference pair. It raises `RowError` for a bad pair."""
        if not has_rejected_answer(self.parser.dataset, self.values):
            return None
        return replace(self.parser, kind="pair").parse(self.values)


def read_again(preprocessor: Preprocessor, rows: Rows, media_folder: Path | None = None) -> Iterator[ReadRow]:
    """Yields each of the rows that the preprocessor has made, in their order.

    The media that they hold as bytes become files in `media_folder`, or else are those of their store.
    """
    recipe = preprocessor.recipe()
    datasets = {dataset.name: dataset for dataset in recipe.datasets}
    for name, numbers in rows.by_dataset().items():
        parser = recipe.parser(datasets[name], media_folder or rows.store.home / MEDIA)
        for number, stored in datasets[name].rows_at(numbers):
            try:
                values = realise(stored)
                question = parser.parse(values)
            except RowError as error:
                raise UserError(f"{name} row {number} has changed since this command began: {error}.") from None
            yield ReadRow(number, values, parser, question, recipe.surveys.style(parser, question))
