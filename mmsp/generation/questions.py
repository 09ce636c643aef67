"""The rows to answer, their texts, and the groups of them that are scored apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmsp.data.datasets import Rows
from mmsp.errors import UserError
from mmsp.generation.prompts import prompt_ids
from mmsp.generation.scores import Texts, mean_scores, read_choices, score_rows, without_thinking
from mmsp.progress import working
from mmsp_processors.formats.catalogue import Dataset
from mmsp_processors.formats.readers import realise
from mmsp_processors.notes import is_filled
from mmsp_processors.samples.stream import BoxScale
from mmsp_processors.text.grounding import in_own_coordinates

_MOST_VALUES = 100
Groups = dict[tuple[str, str], list[int]]  # Places in the rows, by what stands before and after a score's name.


@dataclass(frozen=True)
class Questions:
    rows: Rows
    tokenizer: Any
    stops: frozenset[int]
    groups: Groups
    ids: Mapping[int, Any]  # The values of the column `id`, by place.
    skipped: int  # The rows that were asked for, and are bad or listed to be skipped.
    beyond_limit: int = 0  # The datasets' rows that a limit on their number leaves out.

    def __len__(self) -> int:
        return len(self.rows)

    def _tokens(self, place: int, answer: Sequence[int]) -> dict[str, list[int]]:
        (stream,) = self.rows[place].streams
        label = stream.text_ids[stream.supervised].tolist()
        label = label[: next((at + 1 for at, token in enumerate(label) if token in self.stops), len(label))]
        return {"prompt": prompt_ids(stream).tolist(), "predict": list(answer), "label": label}

    def _labelled(self, answers: Mapping[int, Sequence[int]]) -> dict[int, Texts]:
        """Returns the texts to score, by place. They keep every token but the one that ends an answer."""
        found = {}
        for place, answer in answers.items():
            if self.rows[place].streams[0].targets:
                tokens = self._tokens(place, answer)
                prompt = self.tokenizer.decode(tokens["prompt"], skip_special_tokens=True)
                said, label = (self._without_end(tokens[name]) for name in ("predict", "label"))
                found[place] = Texts(without_thinking(prompt, said), without_thinking(prompt, label), prompt)
        return found

    def _without_end(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.stops])

    def _mapped_back(self, tokens: list[int], scale: BoxScale, is_label: bool) -> list[int]:
        """Gives boxes in the dataset's coordinates. It works on tokens, since special ones may mark the boxes."""
        text = self.tokenizer.decode(tokens)
        mapped = in_own_coordinates(text, scale, is_label)
        return tokens if mapped == text else self.tokenizer.encode(mapped, add_special_tokens=False)

    def lines(self, answers: Mapping[int, Sequence[int]], skip_special_tokens: bool) -> list[dict[str, Any]]:
        """Returns the lines of `generated_predictions.jsonl`. A row without an answer has an empty label."""
        labelled = self._labelled(answers)
        choices = dict(zip(labelled, read_choices(list(labelled.values())), strict=True))
        lines = []
        for place in range(len(self)):
            record = self.rows[place]
            line: dict[str, Any] = {"dataset": record.dataset, "row": record.row}
            if place in self.ids:
                line["id"] = self.ids[place]
            for name, tokens in self._tokens(place, answers[place]).items():
                if record.box_scale and name != "prompt":
                    tokens = self._mapped_back(tokens, record.box_scale, is_label=name == "label")
                line[name] = self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
            if choice := choices.get(place):
                line |= choice._asdict()
            lines.append(line)
        return lines

    def scores(self, answers: Mapping[int, Sequence[int]]) -> dict[str, float]:
        """Returns the means over the rows that have a label."""
        with working("Scoring the answers"):
            labelled = self._labelled(answers)
            by_row = dict(zip(labelled, score_rows(list(labelled.values())), strict=True))
        return {
            f"{before}{score}{after}": value
            for (before, after), places in self.groups.items()
            for score, value in mean_scores([by_row[place] for place in places if place in by_row]).items()
        }


def read_columns(rows: Rows, datasets: Mapping[str, Dataset], columns: Sequence[str]) -> dict[str, dict[int, Any]]:
    """Returns each column's values by the places of the rows that have one. Letter case does not count."""
    found: dict[str, dict[int, Any]] = {column: {} for column in columns}
    first = 0
    for name, numbers in rows.by_dataset().items():
        for place, (_, row) in enumerate(datasets[name].rows_at(numbers), start=first):
            values = {str(key).lower(): value for key, value in realise(row).items()}
            for column in columns:
                if is_filled(value := values.get(column.lower())):
                    found[column][place] = value
        first += len(numbers)
    return found


def find_groups(rows: Rows, columns: Mapping[str, Mapping[int, Any]], each_dataset: bool) -> Groups:
    """Groups all rows together, then each dataset's, then those with each value of each column."""
    numbers = rows.by_dataset()
    groups: Groups = {("", ""): list(range(len(rows)))}
    first = 0
    for name, in_dataset in numbers.items():
        if each_dataset:
            groups[f"{name}_", ""] = list(range(first, first + len(in_dataset)))
        first += len(in_dataset)
    for column, values in columns.items():
        found = defaultdict(list)
        for place, value in values.items():
            found[str(value).strip()].append(place)
        if not found:
            raise UserError(f"score_by names {column}, and no row of {', '.join(numbers)} has a value in that column.")
        if len(found) > _MOST_VALUES:
            raise UserError(f"score_by names {column}, which has {len(found):,} values. The limit is {_MOST_VALUES}.")
        groups |= {("", f"/{column}={value}"): places for value, places in sorted(found.items())}
    return groups
