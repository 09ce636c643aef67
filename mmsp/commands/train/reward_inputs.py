"""Chooses a run's rewards and reads the rows' columns for them, before the ranks meet."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmsp.commands.train.reward_model import RewardModelInputs, read_reward_model
from mmsp.commands.train.reward_names import about_rewards, reward_names
from mmsp.commands.train.rollout_keys import rollout_settings
from mmsp.config import Config
from mmsp.config.keys.metrics import BUILT_IN_SCORES, REWARD_MODEL, REWARDS, SCORES_OF_COLUMNS, metric_name
from mmsp.console import counted
from mmsp.data.datasets import Rows
from mmsp.data.stores import Preprocessor
from mmsp.errors import UserError
from mmsp.generation.answers import AnswerId
from mmsp.generation.prompts import stop_tokens
from mmsp.generation.questions import Questions
from mmsp.scoring.answers import Answer
from mmsp.scoring.built_in import built_in_scores
from mmsp.scoring.choosing import load_function, require_packages
from mmsp.scoring.columns import read_columns
from mmsp.scoring.metrics import Metrics
from mmsp.scoring.reward_functions import RewardFunctions
from mmsp_models.weights.source import Source
from mmsp_processors.errors import DataError
from mmsp_processors.formats.dataset import Dataset


class RewardInputs(NamedTuple):
    functions: RewardFunctions
    reward_model: RewardModelInputs | None
    names: list[str]  # The reward model's comes last.
    weights: list[float]
    questions: list[Questions]
    notices: list[str]


def read_rewards(config: Config, source: Source, preprocessor: Preprocessor, parts: Sequence[Rows]) -> RewardInputs:
    """`parts` are the rows of training and of evaluation."""
    parts = [replace(rows, numbers=np.unique(rows.numbers)) for rows in parts if len(rows)]
    datasets = {name: _dataset(preprocessor, rows, name) for rows in parts for name in rows.by_dataset()}
    absent = [name for name, dataset in datasets.items() if not dataset]
    by_dataset = {name: reward_names(config, name, dataset) for name, dataset in datasets.items()}
    own = [reward for reward in config.reward_funcs if reward not in BUILT_IN_SCORES]
    is_first_rank = os.environ.get("RANK", "0") == "0"  # The user's code may load a model of its own.
    loaded = {metric_name(reward): load_function(reward, REWARDS) for reward in own} if is_first_rank else {}
    functions = RewardFunctions(by_dataset, loaded, config.reward_timeout)
    require_packages(functions.names)
    names = [*functions.names, REWARD_MODEL] if config.reward_model else functions.names
    weights = _weights(config, names)

    needs_columns = bool(own) or not set(SCORES_OF_COLUMNS).isdisjoint(names)
    questions = [_questions(config, source, preprocessor, rows, datasets, needs_columns) for rows in parts]
    columns = dict.fromkeys(name for part in questions for row in part.columns for name in row)
    for function in loaded.values():
        try:
            function.check_arguments(columns)
        except UserError as error:
            raise UserError(" ".join([str(error), *map(_about_absent, absent)])) from None
    reward_model = None
    if config.reward_model:
        if absent:
            raise UserError(f"reward_model reads each row with its own template. {_about_absent(absent[0])}")
        reward_model = read_reward_model(config, preprocessor, parts)

    notices = [f"The rewards get no columns of {name}. {_about_absent(name)}" for name in absent if needs_columns]
    if not config.reward_funcs and not config.reward_model:
        notices += about_rewards(config, list(filter(None, datasets.values())))
    if is_first_rank:
        notices += _about_idle_rewards(functions, questions, has_others=bool(own or reward_model))
    return RewardInputs(functions, reward_model, names, weights, questions, notices)


def _dataset(preprocessor: Preprocessor, rows: Rows, name: str) -> Dataset | None:
    """Returns None for one that only `tokenized_path` holds, if its files are gone or no longer have these rows."""
    manifest = rows.store.manifest
    try:
        if preprocessor.keys.dataset or name in preprocessor.keys.eval_dataset:
            return preprocessor.dataset(name)
        media_dir = next(iter(manifest["media_roots"]), None)
        as_built = preprocessor.with_keys(
            dataset=(name,), eval_dataset=(), max_samples=manifest["max_samples"], media_dir=media_dir
        )
        recipe = as_built.recipe()
        (dataset,) = recipe.datasets
        is_unchanged = recipe.digest_input(dataset) == manifest["inputs"].get(name)
    except DataError:
        return None
    return dataset if is_unchanged else None


def _about_absent(name: str) -> str:
    return (
        f"tokenized_path holds only the tokens of {name}, and its files are missing or have changed. Set dataset and "
        "dataset_dir as for mmsp preprocess."
    )


def _weights(config: Config, names: Sequence[str]) -> list[float]:
    weights = list(config.reward_weights) or [1.0] * len(names)
    if len(weights) != len(names):
        raise UserError(
            f"reward_weights has {counted(len(weights), 'number')}, and needs one for each of the run's rewards, in "
            f"this order: {', '.join(names)}."
        )
    return weights


def _questions(
    config: Config,
    source: Source,
    preprocessor: Preprocessor,
    rows: Rows,
    datasets: Mapping[str, Dataset | None],
    needs_columns: bool,
) -> Questions:
    columns: list[Mapping[str, Any]] = []
    for name, numbers in rows.by_dataset().items():
        dataset = datasets[name]
        if dataset and needs_columns:
            columns += read_columns(dataset, numbers, only=None).rows
        else:
            columns += [{}] * len(numbers)
    return Questions(
        rows=rows,
        preprocessor=preprocessor,
        tokenizer=source.tokenizer,
        stops=stop_tokens(source),
        settings=[rollout_settings(config)] * len(rows),
        fields=[{}] * len(rows),
        columns=columns,
        metrics=Metrics(),
        data={},
        skipped=0,
    )


def _about_idle_rewards(functions: RewardFunctions, parts: Sequence[Questions], has_others: bool) -> Iterator[str]:
    """Names the built-in rewards that apply to no row, and refuses a run that is left without any reward."""
    built_in = [name for name in functions.names if name in BUILT_IN_SCORES and name not in functions.own]
    idle = _idle_rewards(built_in, functions.by_dataset, parts)
    if not idle:
        return
    finding = f"no row has a label or columns of the kind that the reward {' or '.join(idle)} needs"
    if idle == built_in and not has_others:
        raise UserError(f"Nothing would be rewarded, since {finding}. Choose other reward_funcs.")
    yield f"Warning: {finding}, so that adds nothing."


def _idle_rewards(names: list[str], by_dataset: Mapping[str, Sequence[str]], parts: Sequence[Questions]) -> list[str]:
    """Scores an empty answer to rows until each reward has applied once.

    It also scores the first row of each `problem_type`, so that a package that one needs is missed at the start.
    """
    idle = names
    seen_types = set()
    for questions in parts:
        datasets = [dataset for dataset, rows in questions.rows.by_dataset().items() for _ in rows]
        for place, (dataset, columns) in enumerate(zip(datasets, questions.columns, strict=True)):
            problem_type = str(columns.get("problem_type"))
            to_try = [name for name in (idle if problem_type in seen_types else names) if name in by_dataset[dataset]]
            seen_types.add(problem_type)
            if to_try:
                line = questions.line(AnswerId(place, 0), [], skip_special_tokens=True)
                (found,) = built_in_scores([Answer.of(line, columns)], to_try)
                idle = [name for name in idle if name not in found.scores]
    return idle
