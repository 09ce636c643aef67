"""Makes the parts of `mmsp/generation` from a config."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmsp.commands import assembly
from mmsp.commands.answer.describing import describe_dataset
from mmsp.commands.results.finding import Found
from mmsp.commands.results.held_out import training_datasets, unseen_rows
from mmsp.config import Config
from mmsp.config.keys import DataKeys, GenerationKeys, ScoreKeys
from mmsp.console import say
from mmsp.data.datasets import RowNumbers, Rows, select_rows
from mmsp.data.question_rows import count_beyond, for_questions, read_questions, reading_rejected, without_undesirable
from mmsp.data.skipping import Skips
from mmsp.data.splitting import content_groups
from mmsp.data.stores import GENERATION_COLUMN, Preprocessor
from mmsp.errors import UserError
from mmsp.generation.prompts import stop_tokens
from mmsp.generation.questions import Questions
from mmsp.generation.settings import AnswerSettings, with_row_keys
from mmsp.planning.generation_planner import Demand
from mmsp.scoring.choosing import check_arguments, choose_metrics
from mmsp.scoring.columns import breakdown, read_columns, require_columns, value_in
from mmsp_models.weights.source import Source


def questions_to_predict(found: Found, source: Source) -> Questions:
    """Returns the rows that a prediction with this model answers. It may fork."""
    config = found.config
    held_out = _held_out(found, source) if config.val_size else None
    return load_test_set(config, source, held_out)


def _held_out(found: Found, source: Source) -> RowNumbers:
    """Returns the rows that the model's run held out, and of other datasets those that a run of this config would."""
    config = found.config
    preprocessor = assembly.make_preprocessor(config, source)
    unseen = unseen_rows(found, preprocessor)
    held_out = {name: rows for name, rows in unseen.items() if rows}
    new = [name for name in training_datasets(preprocessor) if name not in unseen]
    if unseen and not new:
        return held_out
    say(f"{found.folder} records no training on {', '.join(new) or 'these rows'}, so val_size makes a new split.")
    if "stage" in found.inherited:  # The rows need not suit the stage that the model came from.
        preprocessor = replace(preprocessor.with_keys(tokenized_path=None), kind="question")
    stores = preprocessor.stores(trains=False, run=None, earlier=None)
    _, evaluation = select_rows(preprocessor.keys, *stores, config.seed, unseen)
    return evaluation.by_dataset() | held_out


def load_test_set(config: Config, source: Source, held_out: RowNumbers | None) -> Questions:
    """Returns the `held_out` rows, or else those of the config's evaluation data, up to a prediction's own limit."""
    limit = config.max_predict_samples or (None if config.has_separate_test_data else config.max_samples)
    questions = load_questions(config, source, held_out, limit)
    if not limit:
        return questions
    if held_out:
        beyond_limit = sum(len(rows[limit:]) for rows in held_out.values())
    else:
        beyond_limit = count_beyond(assembly.make_preprocessor(config, source), questions.rows.datasets, limit)
    return replace(questions, beyond_limit=beyond_limit)


def load_questions(config: Config, source: Source, only: RowNumbers | None, limit: int | None = None) -> Questions:
    """Returns `only` these rows, or else those of `eval_dataset` or `dataset`, up to `limit` of each. It may fork."""
    if only is not None and not only:
        raise UserError("There are no rows to answer. Set eval_dataset or val_size.")
    of_training = assembly.make_preprocessor(config, source)
    preprocessor = for_questions(of_training, only, limit)
    if config.needs.has_value_head:
        preprocessor = reading_rejected(preprocessor)
    rows = read_questions(preprocessor)
    asked_for = len(rows) + len(rows.store.report["skipped"])
    rows = without_undesirable(rows, of_training)
    if config.skip_rows or config.skip_media:
        skips = Skips(config.part(DataKeys), [rows.store])
        is_kept = [rows[place] not in skips for place in range(len(rows))]
        rows = replace(rows, numbers=rows.numbers[is_kept])
        if not len(rows):
            raise UserError("skip_rows and skip_media leave no row to answer.")
    assembly.check_vocabulary(source, [rows.store])
    return with_columns(config, source, rows, preprocessor, skipped=asked_for - len(rows))


def with_columns(config: Config, source: Source, rows: Rows, preprocessor: Preprocessor, skipped: int) -> Questions:
    """Reads what the scores need from the rows' own files, and loads the user's metrics."""
    datasets = {name: preprocessor.dataset(name) for name in rows.by_dataset()}
    usual = {name: dataset.eval_metrics for name, dataset in datasets.items()}
    is_first_rank = os.environ.get("RANK", "0") == "0"
    metrics = choose_metrics(config.part(ScoreKeys), usual, config.metric_for_best_model, is_first_rank)
    columns = []
    breakdowns = []
    settings = []
    data = {}
    for name, numbers in rows.by_dataset().items():
        score_by = config.score_by if config.states("score_by") else datasets[name].score_by
        only = None if metrics.needs_columns else [*score_by, "id", GENERATION_COLUMN]
        read = read_columns(datasets[name], numbers, only)
        settings += _settings_of_rows(config.part(GenerationKeys), name, numbers, read.rows)
        columns += read.rows
        breakdowns += breakdown(read.rows, score_by)
        data[name] = describe_dataset(config, datasets[name], read)
    require_columns(breakdowns, config.score_by, list(datasets))
    check_arguments(metrics, dict.fromkeys(name for row in columns for name in row))

    fields = []
    for row, values, group in zip(columns, breakdowns, content_groups(rows.store, rows.numbers), strict=True):
        of_row = {"id": value_in(row, "id"), "columns": values or None, "group": group}
        fields.append({name: value for name, value in of_row.items() if value is not None})
    return Questions(
        rows=rows,
        preprocessor=preprocessor,
        tokenizer=source.tokenizer,
        stops=stop_tokens(source),
        settings=settings,
        fields=fields,
        columns=columns,
        metrics=metrics,
        data=data,
        skipped=skipped,
        samples_per_row=config.num_return_sequences,
        writes_logprobs=config.logprobs,
    )


def _settings_of_rows(
    keys: GenerationKeys, dataset: str, numbers: Sequence[int], rows: Sequence[Mapping[str, Any]]
) -> list[AnswerSettings]:
    settings = []
    for number, row in zip(numbers, rows, strict=True):
        stated = value_in(row, GENERATION_COLUMN) or {}
        own_keys = with_row_keys(keys, stated, f"The column {GENERATION_COLUMN} in {dataset} row {number}")
        settings.append(AnswerSettings.of(own_keys))
    return settings


def longest_prompt(config: Config, questions: Questions) -> tuple[int, str]:
    tokens, name = questions.rows.longest(share=False)
    return min(tokens, config.cutoff_len), name


def demand_of(config: Config, questions: Questions) -> Demand:
    """Returns what the planner must make room for, to answer these questions."""
    tokens, name = longest_prompt(config, questions)
    return Demand(
        longest=tokens,
        longest_name=name,
        new_tokens=max(settings.max_new_tokens for settings in questions.settings),
        answers_per_prompt=questions.samples_per_row,
        answers_at_once=config.generation_batch_size,
    )
