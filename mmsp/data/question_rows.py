"""Reads a config's rows again as questions, whose answers a model is to generate."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from mmsp.console import counted, say
from mmsp.data.datasets import RowNumbers, Rows, records_of, select_rows
from mmsp.data.stores import Preprocessor, check_skipped
from mmsp.errors import UserError
from mmsp_processors.formats.dataset import USUAL_COLUMNS
from mmsp_processors.formats.readers import realise
from mmsp_processors.formats.rows import is_marked_undesirable
from mmsp_processors.store.reading import stated_sizes


def for_questions(training: Preprocessor, only: RowNumbers | None, limit: int | None) -> Preprocessor:
    """Returns a preprocessor that reads `only` these rows, or else those of `eval_dataset` or `dataset`, as questions.

    It takes at most `limit` rows of each dataset.
    """
    keys = training.keys
    names = keys.eval_dataset or keys.dataset
    if only is not None:
        only = {name: rows[:limit] for name, rows in only.items()}
        names = tuple(only)
    streamed_rows = None if keys.eval_dataset else training.streamed_rows
    if streamed_rows and only:  # A resumed run may have read more than its keys now ask for.
        streamed_rows = 1 + max(max(rows) for rows in only.values())
    labels = USUAL_COLUMNS["kto_tag"] if training.kind == "verdict" else ()
    reading = training.with_keys(
        dataset=names, eval_dataset=(), tokenized_path=None, max_samples=limit, val_size=0, mix_strategy="concat"
    )
    return replace(
        reading,
        kind="question",
        only_rows=only,
        is_held_out=only is not None and not keys.eval_dataset,
        streamed_rows=streamed_rows,
        read_elsewhere=(*training.read_elsewhere, *labels),
    )


def reading_rejected(preprocessor: Preprocessor) -> Preprocessor:
    """Returns the preprocessor without its notices about rejected answers, which a reward model reads later."""
    usual = [name for column, names in USUAL_COLUMNS.items() if column.startswith("rejected") for name in names]
    stated = [preprocessor.dataset(name).columns.rejected for name in preprocessor.keys.dataset]
    return replace(preprocessor, read_elsewhere=(*preprocessor.read_elsewhere, *usual, *filter(None, stated)))


def read_questions(preprocessor: Preprocessor) -> Rows:
    """Returns the rows of a preprocessor that `for_questions` has made, each once."""
    recipe = preprocessor.recipe()
    store = preprocessor.store(recipe)
    check_skipped(preprocessor.keys, store)
    sizes = {} if preprocessor.only_rows else stated_sizes(recipe)
    drawn, _ = select_rows(preprocessor.keys, store, store, sizes, seed=0)
    return replace(drawn, numbers=np.unique(drawn.numbers))


def without_undesirable(questions: Rows, training: Preprocessor) -> Rows:
    """Leaves out the questions whose answer is labelled as bad, since that is nothing to score against."""
    if training.kind != "verdict":
        return questions
    undesirable: RowNumbers = {}
    for name, numbers in questions.by_dataset().items():
        dataset = training.dataset(name)
        rows = dataset.rows_at(numbers)
        undesirable[name] = [number for number, row in rows if is_marked_undesirable(dataset, realise(row))]
    kept = np.setdiff1d(questions.numbers, records_of(questions.store, undesirable))
    if not len(kept):
        raise UserError("The KTO label of every row is false, so there is no answer to score against.")
    if len(kept) < len(questions):
        say(f"Leaving out {counted(len(questions) - len(kept), 'row')} whose KTO label is false.")
    return replace(questions, numbers=kept)


def count_beyond(preprocessor: Preprocessor, names: Iterable[str], limit: int) -> int:
    """Returns how many rows of the named datasets come after the first `limit` of each."""
    count = 0
    for name in names:
        count += sum(1 for _ in islice(preprocessor.dataset(name).rows(), limit, None))
    return count
