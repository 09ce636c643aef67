"""Holds the rows to answer, and turns the tokens of their answers into the lines that are stored and scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from mmsp.data.datasets import Rows
from mmsp.data.stores import Preprocessor
from mmsp.generation.answers import Answer, AnswerId
from mmsp.generation.prompts import prompt_ids
from mmsp.generation.settings import AnswerSettings, before_stop_string, ends_at_stop_string
from mmsp.progress import working
from mmsp.scoring.answers import Line, Message, split_messages
from mmsp.scoring.coverage import count_rows
from mmsp.scoring.folder import write_lines, write_origin, write_scores
from mmsp.scoring.functions import TrainerState
from mmsp.scoring.metrics import Metrics, Scores
from mmsp_processors.samples.stream import BoxScale
from mmsp_processors.text.grounding import in_dataset_coordinates

Answers = Mapping[AnswerId, Answer]


@dataclass(frozen=True)
class Questions:
    rows: Rows
    preprocessor: Preprocessor  # It has made those rows.
    tokenizer: Any
    stops: frozenset[int]
    settings: Sequence[AnswerSettings]  # There is one for each row.
    fields: Sequence[Line]  # What each row's line says beside its texts: its `id`, its `columns` and its `group`.
    columns: Sequence[Mapping[str, Any]]  # Each row's columns, as far as the metrics need them.
    metrics: Metrics
    data: dict[str, Any]  # It describes the datasets in the file of scores.
    skipped: int  # The rows that were asked for, and are bad or listed to be skipped.
    beyond_limit: int = 0  # The datasets' rows that a limit on their number leaves out.
    samples_per_row: int = 1
    writes_logprobs: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def answer_ids(self) -> list[AnswerId]:
        """Returns the names of all answers, in the order of their lines."""
        return [AnswerId(place, sample) for place in range(len(self)) for sample in range(self.samples_per_row)]

    def lines(self, answers: Answers, skip_special_tokens: bool) -> list[Line]:
        """Returns the lines of `generated_predictions.jsonl` without their scores. A missing label is empty."""
        lines = []
        for name in self.answer_ids():
            answer = answers[name]
            line = self.line(name, answer.tokens, skip_special_tokens)
            if self.writes_logprobs:
                line["logprobs"] = answer.log_probabilities or None  # Release 0.1 did not keep them.
            lines.append(line)
        return lines

    def unanswered_lines(self) -> list[Line]:
        """Returns a line for each row, with an empty answer."""
        return [self.line(AnswerId(place, 0), [], skip_special_tokens=True) for place in range(len(self))]

    def is_unfinished(self, place: int, answer: Sequence[int]) -> bool:
        """Returns whether only `max_new_tokens` has ended the answer."""
        if answer[-1] in self.stops:
            return False
        return not ends_at_stop_string(answer, self.settings[place].stop_strings, self.tokenizer)

    def score_names(self) -> list[str]:
        """Returns the names of all scores that answers to these rows could get."""
        return self.metrics.names(self.unanswered_lines(), self.columns, self.samples_per_row)

    def keep(self, lines: Sequence[Line], folder: Path, origin: Mapping[str, Any]) -> None:
        """Writes the answers. Call it before `score`, since a metric may never end."""
        write_origin(folder, {**origin, "data": self.data})
        write_lines(folder, lines)

    def score(self, lines: Sequence[Line], folder: Path, state: TrainerState) -> tuple[Scores, dict[str, int]]:
        """Returns the scores and the counts of rows, and adds them to the folder. The lines keep any that they have."""
        given = dict.fromkeys(name for line in lines for name in line.get("scores", ()))
        columns = [self.columns[name.place] for name in self.answer_ids()]
        with working("Scoring the answers"):
            scores = replace(self.metrics, kept=list(given)).score(lines, columns, state)
        counts = count_rows(scores.lines, self.skipped, self.beyond_limit)
        write_scores(folder, scores, counts)
        return scores, counts

    def line(self, answer_id: AnswerId, answer: list[int], skip_special_tokens: bool) -> Line:
        place, sample = answer_id
        record = self.rows[place]
        (stream,) = record.streams
        prompt = prompt_ids(stream).tolist()
        label = self._to_first_stop(stream.text_ids[stream.supervised].tolist())
        line = {"dataset": record.dataset, "row": record.row, "sample": sample, **self.fields[place]}
        line["prompt"] = self.tokenizer.decode(prompt, skip_special_tokens=skip_special_tokens)

        scored: dict[str, Any] = {}
        for name, tokens in {"predict": answer, "label": label}.items():
            mapped = self._in_dataset_coordinates(tokens, record.box_scale, is_label=name == "label")
            stop_strings = self.settings[place].stop_strings if name == "predict" else ()
            text = self.tokenizer.decode(mapped, skip_special_tokens=skip_special_tokens)
            line[name] = before_stop_string(text, stop_strings)
            whole = self._decode_without_stops(mapped, stop_strings)
            if whole != line[name]:
                scored[name] = whole
            if mapped != tokens:
                scored[f"model_{name}"] = self._decode_without_stops(tokens, stop_strings)
        messages = self._messages(prompt)
        if messages != split_messages(line["prompt"]):
            scored["messages"] = messages
        if scored:
            line["scored"] = scored
        return line | {"tokens": answer}

    def _to_first_stop(self, tokens: list[int]) -> list[int]:
        """Like an answer, a label ends with its first stop token."""
        stops = [place for place, token in enumerate(tokens) if token in self.stops]
        return tokens[: stops[0] + 1] if stops else tokens

    def _decode_without_stops(self, tokens: list[int], stop_strings: Sequence[str]) -> str:
        text = self.tokenizer.decode([token for token in tokens if token not in self.stops])
        return before_stop_string(text, stop_strings)

    def _messages(self, prompt: list[int]) -> list[Message]:
        """Divides a prompt at the tokens that open a turn, which no text of a row can hold."""
        turn_start = self.tokenizer.convert_tokens_to_ids("<|im_start|>")
        if prompt[0] != turn_start:
            return [{"role": "user", "content": self.tokenizer.decode(prompt, skip_special_tokens=True)}]
        starts = [place for place, token in enumerate(prompt) if token == turn_start]
        messages = []
        for start, end in pairwise([*starts, len(prompt)]):
            role, _, content = self.tokenizer.decode(prompt[start:end], skip_special_tokens=True).partition("\n")
            messages.append({"role": role, "content": content if end == len(prompt) else content.removesuffix("\n")})
        return messages

    def _in_dataset_coordinates(self, tokens: list[int], scale: BoxScale | None, is_label: bool) -> list[int]:
        """Maps boxes back to the dataset's coordinates. It works on tokens, since special ones may mark the boxes."""
        if not scale:
            return tokens
        text = self.tokenizer.decode(tokens)
        mapped = in_dataset_coordinates(text, scale, is_label)
        return tokens if mapped == text else self.tokenizer.encode(mapped, add_special_tokens=False)
