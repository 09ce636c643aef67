"""Does one rank's part in `mmsp predict`."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mmsp.checkpoints.output_dir import ANSWERS_FILE, locked
from mmsp.commands import assembly
from mmsp.commands.answer.best_of_n import check_best_of_n, write_best_of_n
from mmsp.commands.answer.describing import describe_model, describe_settings
from mmsp.commands.answer.generating import Answered, generate
from mmsp.commands.answer.journal import check_own_predictions
from mmsp.commands.answer.loading import answering_sizes
from mmsp.commands.answer.parts import questions_to_predict
from mmsp.commands.answer.reward_model import check_reward_model, find_reward_model, require_value_head
from mmsp.commands.answer.rewarding import rewarded_rows, with_rewards
from mmsp.commands.joining import agree_on, attempt, joining
from mmsp.commands.results.finding import Found, about_inheritance, find_answering
from mmsp.commands.results.held_out import about_seen_rows
from mmsp.config import Config
from mmsp.config.keys import DataKeys, MediaKeys, ParallelKeys
from mmsp.config.notices import answering_notices, rewarding_notices
from mmsp.console import printable, say
from mmsp.data.skipping import Skips
from mmsp.distributed.device import release_cached_memory
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.events import PredictResult
from mmsp.files import write_json
from mmsp.generation.questions import Questions
from mmsp.progress import working
from mmsp.reporting.announcements import about_model, about_stores
from mmsp.scoring.coverage import describe_coverage, score_table
from mmsp.scoring.folder import ANSWERS, PREDICT_RESULTS, SCORES
from mmsp.scoring.functions import TrainerState
from mmsp.scoring.metrics import Metrics


class _Task(NamedTuple):
    trained: Found
    questions: Questions
    notices: list[str]


def run(config: Config) -> PredictResult:
    read = attempt(partial(_read_inputs, config))
    with joining(config.part(ParallelKeys), answering_sizes(config)) as (world, _):
        inputs = agree_on(read, world)
        for line in inputs.notices:
            say(line)
        return predict(inputs.trained, inputs.questions, world, config.overwrite_output_dir)


def _read_inputs(stated: Config) -> _Task:
    with working("Reading the model's files and the questions"):
        trained = find_answering(stated, refuses_other_base=not stated.predict_dir, takes_reward_model=True)
        config = trained.config
        assembly.check_installed(config)
        source = assembly.open_source(config)
        questions = questions_to_predict(trained, source)
        as_divided = config.with_values({"tensor_parallel_size": stated.tensor_parallel_size})
        check_after_answering(as_divided, questions)
        stores = [questions.rows.store]
        notices = [
            *stated.foreign_notices,
            *answering_notices(stated, is_chat=False),
            *(() if config.answers else rewarding_notices(stated)),
            *about_inheritance(trained),
            *about_model(source, stores),
            *about_stores(
                stores,
                Skips(config.part(DataKeys), stores),
                config.part(MediaKeys),
                has_own_metrics=bool(config.own_metrics),
            ),
            *about_seen_rows(trained, assembly.make_preprocessor(config, source), questions.rows.by_dataset()),
        ]
    return _Task(trained, questions, notices)


def check_after_answering(config: Config, questions: Questions) -> None:
    """Names a mistake in the keys for rewards and for the best samples, before any answer is generated."""
    if config.answers and config.reward_model:
        check_reward_model(config)
    if config.answers and config.best_of_n_dir:
        check_best_of_n(config, questions)


def predict(
    trained: Found, questions: Questions, world: World, may_replace: bool, condition: str = ""
) -> PredictResult:
    """`condition` ends the promise that the same command goes on, where the user must change a key for that."""
    config = trained.config
    folder = Path(config.predict_dir or config.output_dir)
    with ExitStack() as stack:
        with world.raising_on_all_ranks():
            if world.rank == 0:
                folder_key = "predict_dir" if config.predict_dir else "output_dir"
                stack.enter_context(locked(folder, folder_key, "predict.lock"))
        if config.answers:
            answered = generate(trained, questions, folder, world, may_replace, condition)
            answered = _with_rewards(answered, config, folder, world)
        else:
            answered = _reward_own_answers(trained, questions, folder, world)
        result = None
        with world.raising_on_all_ranks():
            if world.rank == 0:
                result = _score(answered, config, folder)
    return next(filter(None, world.all_gather(result)))


def _with_rewards(answered: Answered, config: Config, folder: Path, world: World) -> Answered:
    """Loads the model in `reward_model`, if there is one, once the memory of the model that answered is free."""
    if not config.reward_model:
        return answered
    gc.collect()
    release_cached_memory(world.device)
    with world.raising_on_all_ranks():
        reward_model = find_reward_model(config)
    return answered._replace(lines=with_rewards(reward_model, answered.questions, answered.lines, folder, world))


def _reward_own_answers(trained: Found, questions: Questions, folder: Path, world: World) -> Answered:
    config = trained.config
    with world.raising_on_all_ranks():
        require_value_head(trained)
        if world.rank == 0:
            _check_no_answers_in(folder, trained)
    metrics = Metrics(each_dataset=config.eval_on_each_dataset)
    questions = replace(questions, metrics=metrics, samples_per_row=1)
    lines = rewarded_rows(trained, questions, folder, world)
    with world.raising_on_all_ranks():
        if world.rank == 0:
            origin = {"model": describe_model(config, identity={}), "settings": describe_settings(config)}
            questions.keep(lines, folder, origin)
    return Answered(questions, lines, timing={}, remarks=[])


def _check_no_answers_in(folder: Path, reward_model: Found) -> None:
    """Samples are costly, so not even `overwrite_output_dir` lets a reward model's own lines replace them."""
    check_own_predictions(folder)
    if (folder / ANSWERS_FILE).exists():
        raise UserError(
            f"{folder} holds generated answers. To give them rewards, repeat the command that made them with "
            f"reward_model={reward_model.folder}. To score the rows' own answers, set predict_dir to another folder."
        )


def _score(answered: Answered, config: Config, folder: Path) -> PredictResult:
    scores, counts = answered.questions.score(answered.lines, folder, TrainerState())
    metrics = {f"predict_{name}": value for name, value in (scores.values | answered.timing | counts).items()}
    write_json(folder / PREDICT_RESULTS, metrics)

    for line in score_table(scores, "predict_"):
        print(printable(line), flush=True)
    for sentence in (*describe_coverage(scores, counts), *answered.remarks):
        say(sentence)
    say(f"The answers are in {folder / ANSWERS}, and the scores in {PREDICT_RESULTS} and {SCORES}.")
    scores.raise_failures("The answers are kept, and the same command scores them again without the model's work.")
    if config.answers and config.best_of_n_dir:
        write_best_of_n(config, answered.questions, scores)
    return PredictResult(folder, metrics)
