"""Writes the best samples of a prediction as datasets for SFT and DPO, with the very prompts that it had."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsp.config import Config
from mmsp.config.keys.metrics import REWARD
from mmsp.console import counted, say
from mmsp.data.conversations import ReadRow, read_again
from mmsp.errors import UserError, writing
from mmsp.files import replacing, write_json
from mmsp.generation.questions import Questions
from mmsp.progress import working
from mmsp.scoring.answers import Answer, Line
from mmsp.scoring.best_of_n import Candidate, LeftOut, Ranking
from mmsp.scoring.metrics import Scores
from mmsp.scoring.samples import samples_by_row
from mmsp_processors.conversation import RowKind, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.catalogue import find_dataset, read_entries
from mmsp_processors.formats.writing import prompt_columns, subtitle_options
from mmsp_processors.samples.stream import Record, Stream
from mmsp_processors.text.pinning import pinned_prompt
from mmsp_processors.text.templates import can_think
from mmsp_processors.text.tokenizer import Tokenizer

_KINDS: dict[str, RowKind] = {"sft": "dialogue", "dpo": "pair"}  # There is a dataset for each of these stages.
_NO_CUTOFF = 2**31
_SOURCE_COLUMN = "sampled"


def _name_of(stage: str) -> str:
    return f"best_of_n_{stage}"


def check_best_of_n(config: Config, questions: Questions) -> None:
    """Refuses a score that the answers will not have, or a folder with other data, before anything is generated."""
    folder = Path(config.best_of_n_dir or "")
    own_names = [_name_of(stage) for stage in _KINDS]
    entries = read_entries(folder)
    has_our_files = any((folder / f"{name}.jsonl").exists() for name in own_names)
    if folder.is_file() or ((entries or has_our_files) and list(entries) != own_names):
        raise UserError(f"best_of_n_dir {folder} holds other data, which mmsp would replace. Choose a new folder.")
    sources = [Path(questions.preprocessor.dataset(name).file_name) for name in questions.rows.datasets]
    if any(source.parent == folder.resolve() and source.stem in own_names for source in sources):
        raise UserError(f"best_of_n_dir {folder} holds the rows that are answered. Choose a new folder.")
    names = questions.metrics.names(questions.unanswered_lines(), questions.columns, with_parts=False)
    if config.reward_model:
        names.append(REWARD)
    if not names:
        raise UserError("best_of_n_dir needs a score, and no row has a label. Set eval_metrics or reward_model.")
    if config.best_of_n_score and config.best_of_n_score not in names:
        raise UserError(
            f"best_of_n_metric is {config.best_of_n_metric}, and the answers get the scores {', '.join(names)}. More "
            "come with eval_metrics and reward_model."
        )


class _Row(NamedTuple):
    """A row of the prediction, ready to be written."""

    record: Record
    columns: dict[str, Any]  # They hold the prompt.
    candidates: list[Candidate]


@dataclass
class _Written:
    """One stage's dataset."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    longest: int = 0


def write_best_of_n(config: Config, questions: Questions, scores: Scores) -> None:
    """`config` has the settings that the model answered with. Only the first rank calls it."""
    folder = Path(config.best_of_n_dir or "")
    metric = _metric(config, scores)
    ranking = Ranking(config.best_of_n_prefers_greater, config.best_of_n_threshold)
    media_folder = folder.resolve() / "media"
    with writing(folder):
        media_folder.mkdir(parents=True, exist_ok=True)
    with working("Choosing the best samples"), writing(folder):
        rows, options = _read_rows(config, questions, scores.lines, metric, media_folder)
        _write_entries(folder, options)
        datasets = {stage: _choose(stage, rows, ranking, questions, folder) for stage in _KINDS}
    if not any(media_folder.iterdir()):
        media_folder.rmdir()
    for stage, dataset in datasets.items():
        with replacing(folder / f"{_name_of(stage)}.jsonl") as partial:
            text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in dataset.rows)
            partial.write_text(text, encoding="utf-8")

    say(f"Choosing each row's best sample by its {'highest' if ranking.greater_is_better else 'lowest'} {metric}.")
    if unusable := sum(not each.is_usable for row in rows for each in row.candidates):
        say(f"Passing over {counted(unusable, 'answer')} without an end, without a reply or with a control token.")
    for stage, dataset in datasets.items():
        for sentence in _describe(stage, dataset, config, questions):
            say(sentence)


def _metric(config: Config, scores: Scores) -> str:
    if config.best_of_n_score:
        return config.best_of_n_score
    if config.reward_model:
        return REWARD
    with_values = [name for name in scores.main if name in scores.estimates]
    if not with_values:
        raise UserError("No answer has a score, so none is the best. The answers are kept. Set eval_metrics.")
    return with_values[0]


def _read_rows(
    config: Config, questions: Questions, lines: Sequence[Line], metric: str, media_folder: Path
) -> tuple[list[_Row], dict[str, str]]:
    """Returns the rows, and the options that their datasets' entries need."""
    control_ids = set(Tokenizer(questions.tokenizer).control_ids) - questions.stops
    read = read_again(questions.preprocessor, questions.rows, media_folder)
    rows = []
    options: dict[str, str] = {}
    for place, (row, samples) in enumerate(zip(read, samples_by_row(lines), strict=True)):
        candidates = []
        for line in samples:
            if metric in line["scores"]:
                answer = Answer.of(line, {})
                has_ended = not questions.is_unfinished(place, line["tokens"])
                is_usable = has_ended and bool(answer.reply) and control_ids.isdisjoint(line["tokens"])
                text = answer.model_text or answer.text
                candidates.append(Candidate(line["sample"], text, line["scores"][metric], is_usable))
        record = questions.rows[place]
        prompt = _prompt(row, record, questions, config.default_system)
        options = subtitle_options(prompt) | options
        rows.append(_Row(record, prompt_columns(prompt, row.question.tools), candidates))
    return rows, options


def _prompt(row: ReadRow, record: Record, questions: Questions, default_system: str | None) -> list[Turn]:
    preprocessor = questions.preprocessor
    limits = preprocessor.settings().limits
    turns = pinned_prompt(row.question, record.streams[0], row.boxes, preprocessor.rules, limits)
    if default_system and turns[0].role != "system":
        return [Turn("system", (default_system,)), *turns]
    return turns


def _write_entries(folder: Path, options: dict[str, str]) -> None:
    """Makes a folder of two empty datasets, so that a stop never leaves earlier rows under the new entries."""
    entries = {}
    for stage in _KINDS:
        entries[_name_of(stage)] = {
            "file_name": f"{_name_of(stage)}.jsonl",
            "formatting": "openai",
            "ranking": stage == "dpo",
            "boxes": "as_typed",
            "ignored_columns": [_SOURCE_COLUMN],
            **options,
        }
    write_json(folder / "dataset_info.json", entries)
    for name in entries:
        (folder / f"{name}.jsonl").write_text("")


def _choose(stage: str, rows: Sequence[_Row], ranking: Ranking, questions: Questions, folder: Path) -> _Written:
    """Each row is read back as training will read it, and is left out unless that gives the prediction's prompt."""
    preprocessor = questions.preprocessor
    dataset = find_dataset(_name_of(stage), folder)
    settings = replace(
        preprocessor.settings(), kind=_KINDS[stage], cutoff_len=_NO_CUTOFF, mask_history=True, train_on_prompt=False
    )
    recipe = replace(preprocessor.recipe(), datasets=(dataset,), settings=settings, check=None)
    parser = recipe.parser(dataset, folder)
    written = _Written()
    for row in rows:
        try:
            chosen = [ranking.best(row.candidates)] if stage == "sft" else list(ranking.pair(row.candidates))
            values = _values(row, chosen)
            (record,) = recipe.records(parser, len(written.rows), values)
            if not all(_has_same_prompt(stream, row.record.streams[0]) for stream in record.streams):
                raise LeftOut("whose prompt would be another in training, as after a cut to cutoff_len")
        except LeftOut as reason:
            written.left_out[str(reason)] += 1
        except RowError as error:
            written.left_out[f"that training would refuse ({error})"] += 1
        else:
            written.rows.append(values)
            written.longest = max(written.longest, *map(len, record.streams))
    return written


def _values(row: _Row, chosen: Sequence[Candidate]) -> dict[str, Any]:
    """Returns the columns of a row with one answer, or with a chosen and a rejected one."""
    answers = [{"role": "assistant", "content": each.text} for each in chosen]
    values = dict(row.columns)
    if len(answers) == 1:
        values["messages"] = [*values["messages"], *answers]
    else:
        values["chosen"], values["rejected"] = answers
    values[_SOURCE_COLUMN] = {
        "dataset": row.record.dataset,
        "row": row.record.row,
        "samples": [each.sample for each in chosen],
        "scores": [each.score for each in chosen],
    }
    return values


def _has_same_prompt(trained: Stream, question: Stream) -> bool:
    trained_ids = trained.text_ids[~trained.supervised]
    question_ids = question.text_ids[~question.supervised]
    return np.array_equal(trained_ids, question_ids) and _layout(trained) == _layout(question)


def _layout(stream: Stream) -> list[Any]:
    """Returns a stream's media without their paths, since a picture that a row holds as bytes gets a new file."""
    return [replace(span, media=replace(span.media, sources=())) for span in stream.media_spans]


def _describe(stage: str, dataset: _Written, config: Config, questions: Questions) -> Iterator[str]:
    file = Path(config.best_of_n_dir or "") / f"{_name_of(stage)}.jsonl"
    reasons = [f"{counted(count, 'row')} {reason}" for reason, count in dataset.left_out.most_common()]
    left_out = f" It leaves out {', and '.join(reasons)}." if reasons else ""
    yield f"{file} has {len(dataset.rows):,} of {counted(len(questions), 'row')}.{left_out}"
    if not dataset.rows:
        return
    keys: dict[str, Any] = {"stage": stage, "dataset_dir": config.best_of_n_dir, "dataset": _name_of(stage)}
    if config.template:
        keys["template"] = config.template
    if can_think(questions.tokenizer, config.template):
        keys["enable_thinking"] = json.dumps(config.enable_thinking)
    has_history = any("loss" in message for row in dataset.rows for message in row["messages"])
    if has_history and stage == "sft":
        keys["mask_history"] = "true"
    keys["cutoff_len"] = max(config.cutoff_len, dataset.longest)
    yield f"To train on it with the same prompts, set {shlex.join(f'{key}={value}' for key, value in keys.items())}"
