"""Finds a run's teacher and reads the rows as it sees them, before the ranks meet."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsp.commands import assembly
from mmsp.commands.results.finding import Found
from mmsp.commands.results.teacher import common_words, find_teacher
from mmsp.config import Config
from mmsp.console import counted
from mmsp.data.datasets import Rows
from mmsp.data.skipping import Skips
from mmsp.data.stores import check_skipped, describe_row
from mmsp.data.teacher_rows import TeacherRows
from mmsp.errors import USER_ERRORS, UserError
from mmsp_models.weights.source import Source
from mmsp_processors.store.reading import REPORT


class TeacherInputs(NamedTuple):
    found: Found
    words: int  # The first so many words of the vocabulary mean the same to both models.
    rows: TeacherRows


def read_teacher(start: Found, student: Source, run: Path | None = None, home: Path | None = None) -> TeacherInputs:
    """`Preprocessor` explains `run` and `home`."""
    config = start.config
    if not config.dataset and config.tokenized_path:
        raise UserError("The teacher reads each row itself, so set dataset and dataset_dir beside tokenized_path.")
    found = find_teacher(start)
    source = assembly.open_source(found.config)
    words = common_words(student, source)
    preprocessor = replace(assembly.make_preprocessor(found.config, source), for_teacher=True, home=home)
    try:
        store = preprocessor.store(preprocessor.recipe(), run)
        check_skipped(preprocessor.keys, store)
        assembly.check_vocabulary(source, [store])
    except USER_ERRORS as error:
        raise UserError(f"For the teacher {found}: {error}") from None
    return TeacherInputs(found, words, TeacherRows(store, source.config.get_text_config().vocab_size))


def rows_to_teach(config: Config, teacher: TeacherInputs, rows: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
    """Returns the rows of training and of evaluation that the teacher can read too."""
    training, evaluation = (teacher.rows.readable(part) for part in rows)
    if config.distils and config.lmbda < 1:
        for part in (training, evaluation):
            _require_answers(config, part)
    return training, evaluation


def _require_answers(config: Config, rows: Rows) -> None:
    skips = Skips(config, [rows.store])
    for number in rows.numbers[~rows.store.has_label[rows.numbers]].tolist():
        record = rows.store[number]
        if record not in skips:
            raise UserError(
                f"{record.name} has no answer, and with lmbda {config.lmbda:g} steps train on the dataset's answers. "
                "Set lmbda to 1, so that all are on the student's own, or list the row in skip_rows."
            )


def about_teacher(config: Config, teacher: TeacherInputs, training: Rows) -> Iterator[str]:
    """Says who the teacher is, and how what it sees differs from what the student sees."""
    yield f"The teacher is {teacher.found}."
    store = teacher.rows.store
    own_store = training.store
    for outcome in ("shortened", "skipped"):
        of_student = {(entry["dataset"], entry["row"]) for entry in own_store.report[outcome]}
        entries = [entry for entry in store.report[outcome] if (entry["dataset"], entry["row"]) not in of_student]
        if entries:
            advice = "Raise teacher_cutoff_len" if outcome == "shortened" else f"See {store.folder / REPORT}"
            rows = counted(len(entries), "row")
            yield f"Warning: {rows} had to be {outcome} for the teacher, such as {describe_row(entries[0])}. {advice}."
    known = own_store.report.get("notices", [])
    yield from (f"For the teacher: {notice}" for notice in store.report.get("notices", []) if notice not in known)
    if not len(training):
        return
    ours = replace(training, numbers=np.unique(training.numbers))
    theirs = teacher.rows.counterparts(training)
    has_same_text = store.manifest["content"] == own_store.manifest["content"]
    if not (has_same_text and sorted(ours.prefix_keys) == sorted(theirs.prefix_keys)):
        means = f"{theirs.lengths.mean():,.0f} tokens on average for the teacher, and {ours.lengths.mean():,.0f}"
        yield f"A row has {means} for the student."
    elif config.distils and not config.names_a_teacher and not config.sft_alpha:
        yield (
            "Warning: the teacher is the starting model and sees what the student sees, so there is nothing to learn. "
            "Set teacher_model, or give the teacher another view, as with teacher_video_fps or teacher_prompt."
        )
