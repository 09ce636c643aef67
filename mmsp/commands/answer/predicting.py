"""One rank's part in `mmsp predict`."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import PREDICTION_FILES, locked, write_json
from mmsp.commands import assembly
from mmsp.commands.answer.journal import Journal
from mmsp.commands.answer.loading import AnsweringModel
from mmsp.commands.answer.parts import longest_prompt, make_answerer, questions_to_predict
from mmsp.commands.results.finding import Found, about_inheritance, find_answering
from mmsp.commands.results.held_out import about_seen_rows
from mmsp.config import Config
from mmsp.config.keys import DataKeys, GenerationKeys, MediaKeys
from mmsp.config.notices import answering_notices
from mmsp.console import counted, printable, say
from mmsp.data.skipping import Skips
from mmsp.distributed.watchdog import Watchdog
from mmsp.distributed.world import World, join_world
from mmsp.errors import USER_ERRORS, Interrupted, UserError, writing
from mmsp.generation.coverage import count_rows, describe_coverage
from mmsp.generation.questions import Questions
from mmsp.generation.scores import MISSING_PACKAGES, has_overlap_scores
from mmsp.progress import working
from mmsp.reporting.announcements import about_model, about_stores
from mmsp.signals import catching_signals


def run(config: Config) -> None:
    # Before the ranks meet: preprocessing may outlast their timeout, and it forks.
    found: tuple[Found, Questions] | Exception
    try:
        with working("Reading the model's files and the questions"):
            trained = find_answering(config, refuses_other_base=not config.predict_dir)
            own = trained.config
            assembly.check_installed(own)
            source = assembly.open_source(own)
            questions = questions_to_predict(trained, source)
            preprocessor = assembly.make_preprocessor(own, source)
            warnings = list(about_seen_rows(trained, preprocessor, questions.rows.by_dataset()))
            found = trained, questions
    except USER_ERRORS as error:
        found = error
    with (
        join_world(config.ddp_timeout, config.undivided_sizes) as world,
        Watchdog(world, config.rank_timeout),
    ):
        with world.raising_on_all_ranks():
            if isinstance(found, Exception):
                raise found
        trained, questions = found
        stores = [questions.rows.store]
        notices = *config.foreign_notices, *answering_notices(config, is_chat=False)
        lines = [*notices, *about_inheritance(trained), *about_model(source, stores)]
        lines += about_stores(stores, Skips(own.part(DataKeys), stores), own.part(MediaKeys))
        lines += warnings
        for line in lines:
            say(line)
        predict(trained, questions, world, config.overwrite_output_dir)


def predict(trained: Found, questions: Questions, world: World, may_replace: bool, condition: str = "") -> None:
    """`condition` ends the promise that the same command goes on, where the user must change a key for that."""
    longest, name = longest_prompt(trained.config, questions)
    loading = AnsweringModel.of(trained, world, longest)
    loading.planner.require_room(longest, name)
    config, names = loading.config, [(d, row) for d, rows in questions.rows.by_dataset().items() for row in rows]
    folder, settings, journal = Path(config.predict_dir or config.output_dir), _settings(loading, questions), None
    if any(other != (settings, names) for other in world.all_gather((settings, names))):
        raise UserError("The nodes differ. Each needs the same config, model, datasets and media.")
    with ExitStack() as stack:
        with world.raising_on_all_ranks():
            if world.rank == 0:
                stack.enter_context(
                    locked(folder, "predict_dir" if config.predict_dir else "output_dir", "predict.lock")
                )
                journal = Journal(folder, settings, may_replace)
        earlier = world.all_gather(journal.answers if journal else {})[0]
        answers = {place: earlier[name] for place, name in enumerate(names) if name in earlier}
        how = "sampling" if config.samples else "greedy decoding"
        say(f"Answering {counted(len(names), 'row')} of {', '.join(questions.rows.datasets)} by {how}, with {trained}.")
        if answers:
            say(f"{len(answers):,} of them were answered before, and keep their answers.")
        timing = {}
        if len(answers) < len(names):
            timing = _answer(loading, questions, answers, journal, names, condition)
        with world.raising_on_all_ranks():
            if journal:
                _report(config, questions, answers, folder, timing)


def _settings(loading: AnsweringModel, questions: Questions) -> dict[str, Any]:
    config = loading.config
    idle = {
        "skip_special_tokens",
        "generation_batch_size",
        *(() if config.samples else ("temperature", "top_p", "top_k")),
    }
    keys = config.model_dump(include=set(GenerationKeys.model_fields) - idle | ({"seed"} if config.samples else set()))
    keys["do_sample"] = config.samples
    return loading.identity | keys | {"the data or its preprocessing": questions.rows.store.manifest["identities"]}


def _answer(
    loading: AnsweringModel,
    questions: Questions,
    answers: dict[int, list[int]],
    journal: Journal | None,
    names: list[Any],
    condition: str,
) -> dict[str, float]:
    """Completes `answers`, and returns the time that this took."""
    world, done = loading.world, set(answers)
    answerer = make_answerer(
        loading.config, loading.model, loading.load(), loading.planner, world, [questions.rows.store]
    )
    with world.raising_on_all_ranks():
        if journal:
            journal.begin()
    started = time.monotonic()
    with catching_signals("Stopping after the answers that are under way.") as caught:
        for new in answerer.answers(questions, done):
            answers |= new
            with world.raising_on_all_ranks():
                if journal:
                    journal.add({names[place]: tokens for place, tokens in new.items()})
            progress = f"{len(answers):,} of {len(names):,} rows are answered"
            if (number := int(world.max_over_ranks(caught.number))) and len(answers) < len(names):
                raise Interrupted(number, f"Stopped. {progress}, and the same command goes on from there{condition}.")
    seconds = time.monotonic() - started
    return {"runtime": seconds, "samples_per_second": (len(answers) - len(done)) / seconds}


def _report(
    config: Config, questions: Questions, answers: dict[int, list[int]], folder: Path, timing: dict[str, float]
) -> None:
    predictions, results = (folder / name for name in PREDICTION_FILES)
    lines = questions.lines(answers, config.skip_special_tokens)
    with writing(predictions), predictions.open("w", encoding="utf-8") as file:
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
    if cut := sum(tokens[-1] not in questions.stops for tokens in answers.values()):
        say(f"{counted(cut, 'answer')} reached max_new_tokens, which is {config.max_new_tokens}, without an end.")
    if scores and not has_overlap_scores():
        say(MISSING_PACKAGES)
    say(f"The answers are in {predictions}, and the scores in {results.name}.")
