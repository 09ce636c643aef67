"""The rows to answer, their texts, and the groups of them that are scored apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmsp.data.datasets import Rows
from mmsp.errors import UserError
from mmsp.generation.prompts import prompt_ids
from mmsp.generation.scores import mean_scores, score_rows, without_thinking
from mmsp.progress import working
from mmsp_processors.formats.catalogue import Dataset
from mmsp_processors.formats.readers import realise
from mmsp_processors.notes import is_filled

_MOST_VALUES = 100
Groups = dict[tuple[str, str], list[int]]  # Places in the rows, by what stands before and after a score's name.


@dataclass(frozen=True)
class Questions:
    rows: Rows
    tokenizer: Any
    stops: frozenset[int]
    groups: Groups

    def __len__(self) -> int:
        return len(self.rows)

    def texts(self, place: int, answer: Sequence[int], skip_special_tokens: bool = True) -> dict[str, str]:
        """A line of `generated_predictions.jsonl`. A row without an answer has an empty label."""
        (stream,) = self.rows[place].streams
        label = stream.text_ids[stream.supervised].tolist()
        label = label[: next((at + 1 for at, token in enumerate(label) if token in self.stops), len(label))]
        parts = {"prompt": prompt_ids(stream).tolist(), "predict": list(answer), "label": label}
        return {
            name: self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens) for name, ids in parts.items()
        }

    def scores(self, answers: Mapping[int, Sequence[int]]) -> dict[str, float]:
        """Over the rows that have a label."""
        pairs = {}
        for place, answer in answers.items():
            if self.rows[place].streams[0].targets:
                texts = self.texts(place, answer)
                pairs[place] = tuple(without_thinking(texts["prompt"], texts[name]) for name in ("predict", "label"))
        with working("Scoring the answers"):
            by_row = dict(zip(pairs, score_rows(list(pairs.values())), strict=True))
        return {
            f"{before}{score}{after}": value
            for (before, after), places in self.groups.items()
            for score, value in mean_scores([by_row[place] for place in places if place in by_row]).items()
        }


def find_groups(rows: Rows, datasets: Mapping[str, Dataset], columns: Sequence[str], each_dataset: bool) -> Groups:
    """All rows together, then each dataset's, then those with each value of each column."""
    numbers, first = rows.by_dataset(), 0
    groups: Groups = {("", ""): list(range(len(rows)))}
    by_value: dict[str, dict[str, list[int]]] = {column: defaultdict(list) for column in columns}
    for name, own in numbers.items():
        groups |= {(f"{name}_", ""): list(range(first, first + len(own)))} if each_dataset else {}
        for place, (_, row) in enumerate(datasets[name].rows_at(own) if columns else (), start=first):
            values = {str(key).lower(): value for key, value in realise(row).items()}
            for column in columns:
                if is_filled(value := values.get(column.lower())):
                    by_value[column][str(value).strip()].append(place)
        first += len(own)
    for column, found in by_value.items():
        if not found:
            raise UserError(f"score_by names {column}, and no row of {', '.join(numbers)} has a value in that column.")
        if len(found) > _MOST_VALUES:
            raise UserError(f"score_by names {column}, which has {len(found):,} values. The limit is {_MOST_VALUES}.")
        groups |= {("", f"/{column}={value}"): places for value, places in sorted(found.items())}
    return groups
