"""Holds the rows to answer, and turns their answers into lines of text and into scores for each group of rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mmsp.data.datasets import Rows
from mmsp.errors import UserError
from mmsp.generation.prompts import prompt_ids
from mmsp.generation.scores import Texts, mean_scores, read_choices, score_rows, without_thinking
from mmsp.progress import working
from mmsp_processors.formats.catalogue import Dataset
from mmsp_processors.formats.readers import realise
from mmsp_processors.notes import is_filled
from mmsp_processors.samples.stream import BoxScale
from mmsp_processors.text.grounding import in_dataset_coordinates

_MOST_VALUES = 100  # A column in `score_by` may have this many different values.
Groups = dict[tuple[str, str], list[int]]  # Places in the rows, by the prefix and the suffix of their scores' names.
Answers = Mapping[int, Sequence[int]]  # The generated tokens, by place in the rows.


class _RowTokens(NamedTuple):
    prompt: list[int]
    answer: list[int]
    label: list[int]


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

    def has_label(self, place: int) -> bool:
        return bool(self.rows[place].streams[0].targets)

    def lines(self, answers: Answers, skip_special_tokens: bool) -> list[dict[str, Any]]:
        """Returns the lines of `generated_predictions.jsonl`. A row without an answer has an empty label."""
        texts = self._texts_to_score(answers)
        choices = dict(zip(texts, read_choices(list(texts.values())), strict=True))
        lines = []
        for place in range(len(self)):
            line = self._line(place, answers[place], skip_special_tokens)
            if choice := choices.get(place):
                line |= choice._asdict()
            lines.append(line)
        return lines

    def scores(self, answers: Answers) -> dict[str, float]:
        """Returns each group's mean scores over its rows that have a label."""
        with working("Scoring the answers"):
            texts = self._texts_to_score(answers)
            by_place = dict(zip(texts, score_rows(list(texts.values())), strict=True))
        scores = {}
        for (prefix, suffix), places in self.groups.items():
            means = mean_scores([by_place[place] for place in places if place in by_place])
            for name, value in means.items():
                scores[f"{prefix}{name}{suffix}"] = value
        return scores

    def _row_tokens(self, place: int, answer: Sequence[int]) -> _RowTokens:
        """Returns a row's tokens. Like an answer, the label ends with its first stop token."""
        (stream,) = self.rows[place].streams
        label = []
        for token in stream.text_ids[stream.supervised].tolist():
            label.append(token)
            if token in self.stops:
                break
        return _RowTokens(prompt_ids(stream).tolist(), list(answer), label)

    def _texts_to_score(self, answers: Answers) -> dict[int, Texts]:
        """Returns the texts of the labelled rows, by place. They keep every token but the one that ends an answer."""
        texts = {}
        for place, generated in answers.items():
            if not self.has_label(place):
                continue
            tokens = self._row_tokens(place, generated)
            prompt = self.tokenizer.decode(tokens.prompt, skip_special_tokens=True)
            answer = without_thinking(prompt, self._decode_without_stops(tokens.answer))
            label = without_thinking(prompt, self._decode_without_stops(tokens.label))
            texts[place] = Texts(answer, label, prompt)
        return texts

    def _decode_without_stops(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.stops])

    def _line(self, place: int, generated: Sequence[int], skip_special_tokens: bool) -> dict[str, Any]:
        record = self.rows[place]
        prompt, answer, label = self._row_tokens(place, generated)
        if record.box_scale:
            answer = self._in_dataset_coordinates(answer, record.box_scale, is_label=False)
            label = self._in_dataset_coordinates(label, record.box_scale, is_label=True)
        line: dict[str, Any] = {"dataset": record.dataset, "row": record.row}
        if place in self.ids:
            line["id"] = self.ids[place]
        for name, tokens in {"prompt": prompt, "predict": answer, "label": label}.items():
            line[name] = self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
        return line

    def _in_dataset_coordinates(self, tokens: list[int], scale: BoxScale, is_label: bool) -> list[int]:
        """Maps boxes back to the dataset's coordinates. It works on tokens, since special ones may mark the boxes."""
        text = self.tokenizer.decode(tokens)
        mapped = in_dataset_coordinates(text, scale, is_label)
        return tokens if mapped == text else self.tokenizer.encode(mapped, add_special_tokens=False)


def read_columns(rows: Rows, datasets: Mapping[str, Dataset], columns: Sequence[str]) -> dict[str, dict[int, Any]]:
    """Returns each column's values by the places of the rows that have one. Letter case does not count."""
    by_column: dict[str, dict[int, Any]] = {column: {} for column in columns}
    first_place = 0
    for name, numbers in rows.by_dataset().items():
        for place, (_, row) in enumerate(datasets[name].rows_at(numbers), start=first_place):
            values = {str(key).lower(): value for key, value in realise(row).items()}
            for column in columns:
                value = values.get(column.lower())
                if is_filled(value):
                    by_column[column][place] = value
        first_place += len(numbers)
    return by_column


def find_groups(rows: Rows, columns: Mapping[str, Mapping[int, Any]], each_dataset: bool) -> Groups:
    """Groups all rows together, then each dataset's, then those with each value of each column."""
    by_dataset = rows.by_dataset()
    groups: Groups = {("", ""): list(range(len(rows)))}
    if each_dataset:
        first_place = 0
        for name, numbers in by_dataset.items():
            groups[f"{name}_", ""] = list(range(first_place, first_place + len(numbers)))
            first_place += len(numbers)
    for column, values in columns.items():
        by_value = defaultdict(list)
        for place, value in values.items():
            by_value[str(value).strip()].append(place)
        if not by_value:
            names = ", ".join(by_dataset)
            raise UserError(f"score_by names {column}, and no row of {names} has a value in that column.")
        if len(by_value) > _MOST_VALUES:
            problem = f"score_by names {column}, which has {len(by_value):,} values"
            raise UserError(f"{problem}. The limit is {_MOST_VALUES}.")
        for value, places in sorted(by_value.items()):
            groups["", f"/{column}={value}"] = places
    return groups
