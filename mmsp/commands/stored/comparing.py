"""Sets runs or predictions side by side: their keys, their scores, and whether a difference is beyond chance."""

import json
import os
from collections.abc import Hashable, Iterator, Sequence
from string import ascii_uppercase
from typing import Any

from mmsp.commands.stored.contenders import Contender
from mmsp.scoring.answers import Answer, Line
from mmsp.scoring.chance import LEVEL, Estimate, p_value
from mmsp.scoring.metrics import groups_of, parts_of, sum_up

LETTERS = ascii_uppercase
Table = list[list[str]]
_SIGNIFICANCE = 1 - LEVEL
_WIDEST_VALUE = 48
_ABSENT = "-"


def comparison(contenders: Sequence[Contender]) -> Iterator[str]:
    """Yields the lines to print."""
    letters = LETTERS[: len(contenders)]
    legend = [[letter, str(each.path), each.description] for letter, each in zip(letters, contenders, strict=True)]
    yield from _aligned(legend)
    yield ""
    if keys := _differing_keys(contenders):
        yield from _aligned([["Keys that differ", *letters], *keys])
    else:
        yield "No recorded key differs."
    yield ""
    yield from _aligned([["Scores", *letters], *_losses(contenders), *_scores(contenders)])
    for letter, other in zip(letters[1:], contenders[1:], strict=True):
        yield ""
        yield from _against_first(contenders[0], other, letter)


def _aligned(table: Table) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _differing_keys(contenders: Sequence[Contender]) -> Table:
    """A key that only one of them records, as a prediction does not record a learning rate, is no difference."""
    table = []
    for key in dict.fromkeys(key for each in contenders for key in each.keys):
        known = [each.keys[key] for each in contenders if key in each.keys]
        if any(value != known[0] for value in known):
            table.append([key, *(_shown(each.keys[key]) if key in each.keys else _ABSENT for each in contenders)])
    return table


def _shown(value: Any) -> str:
    if value in (None, "", [], {}):
        return "unset"
    if isinstance(value, list):
        value = ",".join(map(str, value))
    text = value.removeprefix(os.getcwd() + os.sep) if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _WIDEST_VALUE else f"...{text[3 - _WIDEST_VALUE :]}"


def _losses(contenders: Sequence[Contender]) -> Table:
    table = []
    for name in dict.fromkeys(name for each in contenders for name in each.losses):
        table.append([name, *(f"{each.losses[name]:.4f}" if name in each.losses else _ABSENT for each in contenders)])
    return table


def main_scores(contenders: Sequence[Contender]) -> list[str]:
    return list(dict.fromkeys(name for each in contenders for name in each.main_scores))


def _scores(contenders: Sequence[Contender]) -> Table:
    each_dataset = any(each.each_dataset for each in contenders)
    estimates = [sum_up(each.lines, each_dataset) for each in contenders]
    parts = [part for each in contenders for part in parts_of(each.lines, each_dataset)]
    names = dict.fromkeys(part.name(score) for part in parts for score in main_scores(contenders))
    table = []
    for name in names:
        if any(name in found for found in estimates):
            table.append([name, *(_with_interval(found.get(name)) for found in estimates)])
    return table


def _with_interval(found: Estimate | None) -> str:
    if found is None:
        return _ABSENT
    bounds = f" ({found.interval[0]:.4f} to {found.interval[1]:.4f})" if found.interval else ""
    return f"{found.value:.4f}{bounds}"


def _against_first(first: Contender, other: Contender, letter: str) -> Iterator[str]:
    untested = f"{letter} cannot be tested against A"
    if not (first.lines and other.lines):
        yield f"{untested}, since that needs the answers of both. A run keeps them if predict_with_generate is set."
        return
    pairs = _pairs(first.lines, other.lines)
    if not pairs:
        yield f"{untested}, since they have not answered the same rows."
        return
    groups = groups_of(first.lines)
    table = []
    for score in main_scores([first, other]):
        differences = []
        paired_groups = []
        for place, line in pairs.items():
            if score in line["scores"] and score in first.lines[place]["scores"]:
                differences.append(line["scores"][score] - first.lines[place]["scores"][score])
                paired_groups.append(groups[place])
        if differences:
            table.append([score, *_verdict(differences, paired_groups)])
    if not table:
        yield f"{untested}, since they have no score in common. mmsp score gives both the same eval_metrics."
        return
    yield f"{letter} against A, on the {len(pairs):,} rows that both have answered:"
    yield from _aligned(table)


def _verdict(differences: Sequence[float], groups: Sequence[Hashable]) -> list[str]:
    chance = p_value(differences, groups)
    verdict = "beyond chance" if chance < _SIGNIFICANCE else "within chance"
    shown_chance = f"p = {chance:.3f}" if chance >= 0.001 else "p < 0.001"
    return [f"{sum(differences) / len(differences):+.4f}", f"{verdict} ({shown_chance})"]


def _pairs(first: Sequence[Line], other: Sequence[Line]) -> dict[int, Line]:
    """Returns the other's lines by the places of the same rows among the first's. It is empty if any label differs.

    Two datasets of different names may hold the same rows, such as a benchmark with and without its subtitles.
    """
    by_name = any(len({line.get("dataset") for line in lines}) > 1 for lines in (first, other))

    def by_row(lines: Sequence[Line]) -> dict[Hashable, int]:
        rows = [(line.get("dataset") if by_name else None, line.get("row", place)) for place, line in enumerate(lines)]
        return {row: place for place, row in enumerate(rows)}

    other_places = by_row(other)
    pairs = {place: other[other_places[row]] for row, place in by_row(first).items() if row in other_places}
    for place, line in pairs.items():
        if Answer.of(line, {}).expected != Answer.of(first[place], {}).expected:
            return {}
    return pairs
