"""Does one rank's part in `mmsp predict`."""

import json
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.checkpoints.output_dir import PREDICTION_FILES, locked
from mmsp.commands import assembly
from mmsp.commands.answer.journal import Journal, RowName
from mmsp.commands.answer.loading import AnsweringModel
from mmsp.commands.answer.parts import longest_prompt, make_answerer, questions_to_predict
from mmsp.commands.joining import agree_on, attempt, joining, require_same_on_all_nodes
from mmsp.commands.results.finding import Found, about_inheritance, find_answering
from mmsp.commands.results.held_out import about_seen_rows
from mmsp.config import Config
from mmsp.config.keys import DataKeys, GenerationKeys, MediaKeys, ParallelKeys
from mmsp.config.notices import answering_notices
from mmsp.console import counted, printable, say
from mmsp.data.skipping import Skips
from mmsp.distributed.world import World
from mmsp.errors import Interrupted
from mmsp.files import replacing, write_json
from mmsp.generation.coverage import count_rows, describe_coverage
from mmsp.generation.questions import Questions
from mmsp.generation.scores import MISSING_PACKAGES, has_overlap_scores
from mmsp.progress import working
from mmsp.reporting.announcements import about_model, about_stores
from mmsp.signals import catching_signals


class _Task(NamedTuple):
    trained: Found
    questions: Questions
    notices: list[str]


def run(config: Config) -> None:
    read = attempt(partial(_read_inputs, config))
    with joining(config.part(ParallelKeys), config.undivided_sizes) as (world, _):
        inputs = agree_on(read, world)
        for line in inputs.notices:
            say(line)
        predict(inputs.trained, inputs.questions, world, config.overwrite_output_dir)


def _read_inputs(stated: Config) -> _Task:
    with working("Reading the model's files and the questions"):
        trained = find_answering(stated, refuses_other_base=not stated.predict_dir)
        config = trained.config
        assembly.check_installed(config)
        source = assembly.open_source(config)
        questions = questions_to_predict(trained, source)
        stores = [questions.rows.store]
        notices = [
            *stated.foreign_notices,
            *answering_notices(stated, is_chat=False),
            *about_inheritance(trained),
            *about_model(source, stores),
            *about_stores(stores, Skips(config.part(DataKeys), stores), config.part(MediaKeys)),
            *about_seen_rows(trained, assembly.make_preprocessor(config, source), questions.rows.by_dataset()),
        ]
    return _Task(trained, questions, notices)


def predict(trained: Found, questions: Questions, world: World, may_replace: bool, condition: str = "") -> None:
    """`condition` ends the promise that the same command goes on, where the user must change a key for that."""
    longest, longest_name = longest_prompt(trained.config, questions)
    answering = AnsweringModel.of(trained, world, longest)
    answering.planner.require_room(longest, longest_name)
    config = answering.config
    folder = Path(config.predict_dir or config.output_dir)
    settings = _settings(answering, questions)
    names = _row_names(questions)
    require_same_on_all_nodes((settings, names), world)
    with ExitStack() as stack:
        journal = None  # Only the first rank has one.
        with world.raising_on_all_ranks():
            if world.rank == 0:
                folder_key = "predict_dir" if config.predict_dir else "output_dir"
                stack.enter_context(locked(folder, folder_key, "predict.lock"))
                journal = Journal(folder, settings, may_replace)
        earlier = world.all_gather(journal.answers if journal else {})[0]
        answers = {place: earlier[name] for place, name in enumerate(names) if name in earlier}
        how = "sampling" if config.samples else "greedy decoding"
        say(f"Answering {counted(len(names), 'row')} of {', '.join(questions.rows.datasets)} by {how}, with {trained}.")
        if answers:
            say(f"{len(answers):,} of them were answered before, and keep their answers.")
        timing = {}
        if len(answers) < len(names):
            timing = _answer(answering, questions, answers, journal, condition)
        with world.raising_on_all_ranks():
            if journal:
                _report(config, questions, answers, folder, timing)


def _row_names(questions: Questions) -> list[RowName]:
    return [(dataset, row) for dataset, rows in questions.rows.by_dataset().items() for row in rows]


def _settings(answering: AnsweringModel, questions: Questions) -> dict[str, Any]:
    """Returns all that the answers depend on."""
    config = answering.config
    keys = set(GenerationKeys.model_fields) - {"skip_special_tokens", "generation_batch_size"}
    if config.samples:
        keys.add("seed")
    else:
        keys -= {"temperature", "top_p", "top_k"}
    settings = answering.identity | config.model_dump(include=keys)
    settings["do_sample"] = config.samples
    settings["the data or its preprocessing"] = questions.rows.store.manifest["identities"]
    return settings


def _answer(
    answering: AnsweringModel,
    questions: Questions,
    answers: dict[int, list[int]],
    journal: Journal | None,
    condition: str,
) -> dict[str, float]:
    """Completes `answers`, and returns the time that this took."""
    world = answering.world
    names = _row_names(questions)
    answered_before = set(answers)
    answerer = make_answerer(
        answering.config, answering.model, answering.load(), answering.planner, world, [questions.rows.store]
    )
    with world.raising_on_all_ranks():
        if journal:
            journal.begin()
    started = time.monotonic()
    with catching_signals("Stopping after the answers that are under way.") as caught:
        for new in answerer.answers(questions, answered_before):
            answers |= new
            with world.raising_on_all_ranks():
                if journal:
                    journal.add({names[place]: tokens for place, tokens in new.items()})
            signal = int(world.max_over_ranks(caught.number))
            if signal and len(answers) < len(names):
                progress = f"{len(answers):,} of {len(names):,} rows are answered"
                raise Interrupted(signal, f"Stopped. {progress}, and the same command goes on from there{condition}.")
    seconds = time.monotonic() - started
    return {"runtime": seconds, "samples_per_second": (len(answers) - len(answered_before)) / seconds}


def _report(
    config: Config, questions: Questions, answers: dict[int, list[int]], folder: Path, timing: dict[str, float]
) -> None:
    predictions, results = (folder / name for name in PREDICTION_FILES)
    lines = questions.lines(answers, config.skip_special_tokens)
    with replacing(predictions) as unfinished, unfinished.open("w", encoding="utf-8") as file:
        for line in lines:
            print(json.dumps(line, ensure_ascii=False, default=str), file=file)
    scores = {f"predict_{name}": value for name, value in questions.scores(answers).items()}
    counts = count_rows(questions, lines)
    write_json(results, scores | {f"predict_{name}": value for name, value in (timing | counts).items()})
    width = max(map(len, scores), default=0)
    for name, value in scores.items():
        print(printable(f"{name:{width}}  {value:8.4f}"))
    for sentence in describe_coverage(counts):
        say(sentence)
    cut = [tokens for tokens in answers.values() if tokens[-1] not in questions.stops]
    if cut:
        say(f"{counted(len(cut), 'answer')} reached max_new_tokens, which is {config.max_new_tokens}, without an end.")
    if scores and not has_overlap_scores():
        say(MISSING_PACKAGES)
    say(f"The answers are in {predictions}, and the scores in {results.name}.")
