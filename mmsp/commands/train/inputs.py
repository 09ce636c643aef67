"""Finds a run's model and reads its data. This happens before the ranks meet, since it is slow and may fork."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.checkpoints.model_record import HeldOut
from mmsp.commands import assembly
from mmsp.commands.answer.parts import load_questions, load_test_set
from mmsp.commands.answer.predicting import check_after_answering
from mmsp.commands.frozen.teacher_inputs import TeacherInputs, about_teacher, read_teacher, rows_to_teach
from mmsp.commands.results.finding import Found, with_settled_thinking
from mmsp.commands.results.held_out import about_seen_rows, describe_held_out, unseen_rows
from mmsp.commands.train.resuming import find_run
from mmsp.commands.train.reward_inputs import RewardInputs, read_rewards
from mmsp.config import Config
from mmsp.console import counted
from mmsp.data.datasets import Rows
from mmsp.data.question_rows import count_beyond
from mmsp.generation.questions import Questions
from mmsp_processors.errors import DataError


class Inputs(NamedTuple):
    start: Found  # The model that the run starts from, and the config with that model's settings.
    earlier: dict[str, Any]  # The record of the run that is resumed, if any.
    training: Rows
    evaluation: Rows
    scored: Questions | None  # Each evaluation answers these.
    test_set: Questions | None  # The prediction after training answers these.
    beyond_limit: int  # `max_samples` leaves this many rows of `eval_dataset` out.
    warnings: list[str]
    held_out: list[HeldOut]  # The trained model's record gets these entries.
    rewards: RewardInputs | None
    teacher: TeacherInputs | None


def read_inputs(stated: Config) -> Inputs:
    start, earlier = find_run(stated)
    assembly.check_installed(start.config)
    source = assembly.open_source(start.config)
    start = with_settled_thinking(start, source)
    preprocessor = assembly.make_preprocessor(start.config, source)
    # The store in tokenized_path may have decided this key, and the run's record must have its value.
    config = start.config.with_values({"recognize_datasets": preprocessor.keys.recognize_datasets})
    start = replace(start, config=config)
    run_folder = Path(config.output_dir).resolve()
    unseen = None
    if config.val_size and config.inherit_settings and start.record:
        unseen = unseen_rows(start, preprocessor)
    training, evaluation = assembly.load_rows(config, source, run_folder, earlier, held_out=unseen)
    teacher = read_teacher(start, source, run_folder) if config.has_teacher else None
    if teacher:
        training, evaluation = rows_to_teach(config, teacher, (training, evaluation))
    evaluated = evaluation.by_dataset()
    scored = test_set = None
    if config.evaluates_answers and len(evaluation):
        scored = load_questions(config, source, evaluated)
    if config.do_predict:
        test_set = load_test_set(config, source, None if config.eval_dataset else evaluated)
        check_after_answering(config, test_set)
    beyond_limit = 0
    if config.max_samples:
        with suppress(DataError):  # The files of `eval_dataset` may be gone, if a store holds their rows.
            beyond_limit = count_beyond(preprocessor, config.eval_dataset, config.max_samples)
    warnings = list(about_seen_rows(start, preprocessor, evaluated))
    if beyond_limit:
        warnings.append(f"max_samples leaves {counted(beyond_limit, 'row')} of eval_dataset out of each evaluation.")
    held_out = describe_held_out(start, preprocessor, training, evaluated if config.val_size else {})
    rewards = None
    if config.has_rewards:
        rewards = read_rewards(config, source, preprocessor, (training, evaluation))
        warnings += rewards.notices
    if teacher:
        warnings += about_teacher(config, teacher, training)
    return Inputs(
        start, earlier, training, evaluation, scored, test_set, beyond_limit, warnings, held_out, rewards, teacher
    )
