"""Generates the answers of a prediction, and goes on from those that its folder already has."""

import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.commands.answer.answerer import make_answerer
from mmsp.commands.answer.describing import decoding_settings, describe_model, describe_settings
from mmsp.commands.answer.journal import DATA_SETTING, AnswerName, Journal
from mmsp.commands.answer.loading import AnsweringModel
from mmsp.commands.answer.parts import demand_of
from mmsp.commands.joining import require_same_on_all_nodes
from mmsp.commands.results.finding import Found
from mmsp.config import Config
from mmsp.config.keys import GenerationKeys
from mmsp.console import counted, say
from mmsp.data.stores import GENERATION_COLUMN
from mmsp.distributed.world import World
from mmsp.errors import Interrupted, UserError
from mmsp.generation.answers import Answer, AnswerId
from mmsp.generation.questions import Answers, Questions
from mmsp.generation.settings import AnswerSettings
from mmsp.scoring.answers import Line
from mmsp.signals import catching_signals
from mmsp_processors.store.recipe import digest


class Answered(NamedTuple):
    questions: Questions
    lines: list[Line]  # All ranks have them, and the first has written them.
    timing: dict[str, float]
    remarks: list[str]  # They are said after the scores.


def generate(
    trained: Found, questions: Questions, folder: Path, world: World, may_replace: bool, condition: str
) -> Answered:
    """Generates the answers that the folder's journal lacks. The model loads only if there are any."""
    answering = AnsweringModel.of(trained, world, demand_of(trained.config, questions))
    config = answering.config
    settings = _settings(answering, questions)
    names = _answer_names(questions)
    require_same_on_all_nodes((settings, list(names.values())), world)
    journal = None  # Only the first rank has one.
    with world.raising_on_all_ranks():
        if world.rank == 0:
            journal = Journal(folder, settings)
            _check_changes(journal, folder, config, questions, may_replace)
    earlier = world.all_gather(journal.answers if journal else {})[0]
    answers = {answer_id: earlier[name] for answer_id, name in names.items() if name in earlier}
    _announce(trained, questions, kept=len(answers))
    timing = {}
    if len(answers) < len(names):
        timing = _answer(answering, questions, answers, journal, condition)
    with world.raising_on_all_ranks():
        lines = questions.lines(answers, config.skip_special_tokens)
        if world.rank == 0:
            origin = {"model": describe_model(config, answering.identity), "settings": describe_settings(config)}
            questions.keep(lines, folder, origin)
    return Answered(questions, lines, timing, list(_remarks(questions, answers)))


def _announce(trained: Found, questions: Questions, kept: int) -> None:
    count = questions.samples_per_row
    rows = f"{counted(len(questions), 'row')} of {', '.join(questions.rows.datasets)}"
    if count > 1:
        say(f"Sampling {count} answers for each of {rows}, with {trained}.")
        if kept:
            say(f"{kept:,} of those {count * len(questions):,} answers were given before, and are kept.")
        return
    ways = {"sampling" if each.samples else "greedy decoding" for each in questions.settings}
    say(f"Answering {rows} by {' and '.join(sorted(ways))}, with {trained}.")
    if kept:
        say(f"{kept:,} of them were answered before, and keep their answers.")


def _answer_names(questions: Questions) -> dict[AnswerId, AnswerName]:
    rows = [(dataset, row) for dataset, numbers in questions.rows.by_dataset().items() for row in numbers]
    return {answer_id: (*rows[answer_id.place], answer_id.sample) for answer_id in questions.answer_ids()}


def _check_changes(journal: Journal, folder: Path, config: Config, questions: Questions, may_replace: bool) -> None:
    """Refuses to replace answers that were given with other settings, unless the user has asked for that."""
    is_greedy_by_default = not config.samples and not config.states("do_sample") and not config.states("temperature")
    if journal.changed == ["do_sample"] and journal.has_several_samples and is_greedy_by_default:
        raise UserError(
            f"{folder} holds several samples for each row, and with num_return_sequences 1 decoding is greedy. Set "
            "do_sample: true to take each row's first sample, or set predict_dir to another folder."
        )
    if not journal.changed or may_replace:
        return
    message = (
        f"{folder} holds earlier answers, and {' and '.join(journal.changed)} changed since. Set predict_dir to "
        "another folder, or set overwrite_output_dir to replace the answers."
    )
    if "do_sample" in journal.changed and config.num_return_sequences > 1:
        message += " Those answers are greedy, and num_return_sequences above 1 samples."
    if DATA_SETTING in journal.changed and journal.version == 1 and _is_recognised(questions):
        message += " If mmsp 0.1 began them, it read the rows without a preset: set recognize_datasets: false to go on."
    raise UserError(message)


def _is_recognised(questions: Questions) -> bool:
    """Whether the columns of any of the datasets have chosen a preset."""
    preprocessor = questions.preprocessor
    plain = preprocessor.with_keys(recognize_datasets=False)
    return any(preprocessor.dataset(name).preset != plain.dataset(name).preset for name in questions.rows.datasets)


def _settings(answering: AnsweringModel, questions: Questions) -> dict[str, Any]:
    """Returns all that the answers depend on."""
    settings = answering.identity | decoding_settings(answering.config)
    settings[DATA_SETTING] = questions.rows.store.manifest["identities"]
    settings[f"the column {GENERATION_COLUMN}"] = _digest_of_row_keys(answering.config, questions)
    return settings


def _digest_of_row_keys(config: Config, questions: Questions) -> str | None:
    """Returns a digest of how each row is decoded, or None if all rows follow the config."""
    if set(questions.settings) == {AnswerSettings.of(config.part(GenerationKeys))}:
        return None
    seed = config.seed if any(settings.samples for settings in questions.settings) else None
    return digest([seed, [astuple(settings) for settings in questions.settings]])


def _answer(
    answering: AnsweringModel,
    questions: Questions,
    answers: dict[AnswerId, Answer],
    journal: Journal | None,
    condition: str,
) -> dict[str, float]:
    """Completes `answers`, and returns the time that this took."""
    world = answering.world
    names = _answer_names(questions)
    answered_before = set(answers)
    answerer = make_answerer(
        answering.config, answering.model, answering.load(), answering.planner, world, [questions.rows.store]
    )
    with world.raising_on_all_ranks():
        if journal:
            journal.begin()
    started = time.monotonic()
    with catching_signals("Stopping once the next answers are saved.") as caught:
        for new in answerer.answers(questions, answered_before):
            answers |= new
            with world.raising_on_all_ranks():
                if journal:
                    journal.add({names[answer_id]: answer for answer_id, answer in new.items()})
            signal = int(world.max_over_ranks(caught.number))
            if signal and len(answers) < len(names):
                done = "rows are answered" if questions.samples_per_row == 1 else "samples are written"
                progress = f"{len(answers):,} of {len(names):,} {done}"
                raise Interrupted(signal, f"Stopped. {progress}, and the same command goes on from there{condition}.")
    seconds = time.monotonic() - started
    rows = (len(answers) - len(answered_before)) / questions.samples_per_row
    return {"runtime": seconds, "samples_per_second": rows / seconds}


def _remarks(questions: Questions, answers: Answers) -> Iterator[str]:
    cut = [place for (place, _), answer in answers.items() if questions.is_unfinished(place, answer.tokens)]
    if cut:
        limits = sorted({questions.settings[place].max_new_tokens for place in cut})
        listed = " or ".join(map(str, limits))
        yield f"{counted(len(cut), 'answer')} reached max_new_tokens, which is {listed}, without an end."
    without = sum(not answer.log_probabilities for answer in answers.values())
    if questions.writes_logprobs and without:
        yield f"logprobs is null for {counted(without, 'answer')} from an earlier mmsp. Another predict_dir gets all."
