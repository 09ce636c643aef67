"""Reads the columns of stored answers' rows again, and makes sure that the rows are still those that were answered."""

from pathlib import Path
from typing import Any

from mmsp.commands.stored.finding import StoredAnswers
from mmsp.config import Config
from mmsp.errors import UserError
from mmsp.scoring.columns import read_columns
from mmsp_processors.errors import DataError
from mmsp_processors.formats.catalogue import find_dataset
from mmsp_processors.formats.dataset import Dataset


def columns_of(stored: StoredAnswers, config: Config) -> list[dict[str, Any]]:
    """Returns the columns of each line's row."""
    lines = stored.lines
    if "row" not in lines[0]:
        return _by_position(stored, config)
    names = list(dict.fromkeys(line["dataset"] for line in lines))
    # `eval_dataset` may say where the datasets are now.
    moved = dict(zip(names, config.eval_dataset, strict=True)) if len(config.eval_dataset) == len(names) else {}
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for name in names:
        recorded = stored.results.get("data", {}).get(name, {})
        dataset = _find(name, recorded, moved.get(name, name), config)
        numbers = sorted({line["row"] for line in lines if line["dataset"] == name})
        columns = read_columns(dataset, numbers, only=None)
        digests = recorded.get("column_digests", {})
        changed = [column for column, digest in digests.items() if columns.digests.get(column) != digest]
        if changed or len(columns.rows) < len(numbers):
            what = f"its columns {', '.join(changed)} differ" if changed else "it has fewer rows"
            raise UserError(
                f"The dataset {name} has changed since the answers in {stored.folder} were given: {what}. "
                "Its rows may no longer be theirs. Restore it, or predict again."
            )
        rows |= {(name, number): row for number, row in zip(numbers, columns.rows, strict=True)}
    return [rows[line["dataset"], line["row"]] for line in lines]


def _find(name: str, recorded: dict[str, Any], new_name: str, config: Config) -> Dataset:
    """Looks where the dataset was when it was answered, and then where the config says."""
    if recorded:
        earlier_name = name if recorded["dataset_dir"] else recorded["source"]
        try:
            return find_dataset(earlier_name, Path(recorded["dataset_dir"] or "."), config.cache_dir)
        except DataError:
            pass
    try:
        return find_dataset(new_name, Path(config.dataset_dir), config.cache_dir)
    except DataError as error:
        advice = "These scores need its columns, so say where it is with dataset_dir or eval_dataset."
        raise UserError(f"{error} {advice}") from None


def _by_position(stored: StoredAnswers, config: Config) -> list[dict[str, Any]]:
    """LLaMA-Factory's lines do not name their rows, so they have columns only if `eval_dataset` matches them."""
    if not config.eval_dataset:
        return [{} for _ in stored.lines]
    rows = []
    for name in config.eval_dataset:
        dataset = find_dataset(name, Path(config.dataset_dir), config.cache_dir)
        rows += read_columns(dataset, range(sum(1 for _ in dataset.rows())), only=None).rows
    if len(rows) != len(stored.lines):
        raise UserError(
            f"{stored.file} has {len(stored.lines):,} answers that do not name their rows, and eval_dataset has "
            f"{len(rows):,} rows, so mmsp cannot tell which belong together."
        )
    return rows
