"""Chooses the value of `enable_thinking: auto`, so that data without thoughts never teaches a model not to think."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mmsp.progress import working
from mmsp_models.weights.digests import remembered
from mmsp_processors.conversation import Turn
from mmsp_processors.errors import RowError
from mmsp_processors.formats.dataset import Dataset
from mmsp_processors.formats.readers import realise
from mmsp_processors.store.reading import read_manifest
from mmsp_processors.store.recipe import Recipe, digest

_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SIGNS = ("</think>", *(f"{name}{quote}:" for name in _FIELDS for quote in "\"'"))  # A cell may hold messages as text.


def data_has_thoughts(recipe: Recipe, names: Sequence[str]) -> bool:
    """Whether any answer in the named datasets thinks. Each dataset is read for that once."""
    named = [dataset for dataset in recipe.datasets if dataset.name in names]
    return any(_dataset_has_thoughts(recipe, dataset) for dataset in named)


def _dataset_has_thoughts(recipe: Recipe, dataset: Dataset) -> bool:
    limit = None if recipe.is_drawn(dataset) else recipe.max_samples

    def search() -> str:
        with tempfile.TemporaryDirectory() as scratch, working(f"Looking for thoughts in {dataset.name}"):
            parser = recipe.parser(dataset, Path(scratch))
            templates_think = _mentions_thinking(list(dataset.templates.values()))
            for stored in islice(dataset.rows(), limit):
                with suppress(RowError):  # Preprocessing reports a bad row.
                    row = realise(stored)
                    branches = parser.parse(row).branches if templates_think or _mentions_thinking(row) else ()
                    if any(_has_thought(turn) for turn in chain.from_iterable(branches)):
                        return "yes"
        return "no"

    key = digest([dataset.stamp(), limit, recipe.settings.kind, recipe.media_dir])
    return remembered("thoughts", key, search) == "yes"


def _mentions_thinking(value: Any) -> bool:
    """This quick test spares most rows their parsing, which looks for their media."""
    if isinstance(value, dict):
        return any(value.get(name) for name in _FIELDS) or any(map(_mentions_thinking, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_mentions_thinking, value))
    return isinstance(value, str) and any(sign in value for sign in _SIGNS)


def _has_thought(turn: Turn) -> bool:
    if turn.role != "assistant":
        return False
    text = "".join(part for part in turn.parts if isinstance(part, str))
    thought = text.rpartition("</think>")[0]
    return bool(thought.replace("<think>", "").replace("</think>", "").strip())


def stored_thinking(recipe: Recipe, folder: Path) -> bool:
    """Returns the value that the store in `folder` was built with, for a run that has the store and no dataset."""
    with suppress(OSError, ValueError, KeyError):  # Opening the store says what is wrong with it.
        without = replace(recipe, settings=replace(recipe.settings, enable_thinking=False))
        return without.fingerprints()["settings"] != read_manifest(folder)["fingerprints"]["settings"]
    return True
