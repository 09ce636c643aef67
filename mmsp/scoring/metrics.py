"""Gives each answer its scores, and sums those up for all rows, for each dataset and for each value of a column."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mmsp.config.keys.metrics import SCORES_OF_COLUMNS
from mmsp.errors import UserError
from mmsp.scoring.answers import Answer, Line
from mmsp.scoring.built_in import built_in_scores, suiting_scores
from mmsp.scoring.chance import Estimate, estimate
from mmsp.scoring.functions import Metric, MetricFailed, TrainerState, call_metric
from mmsp.scoring.samples import names_for_samples, row_lines, samples_per_row
from mmsp.scoring.texts import OVERLAPS, has_overlap_packages

_ALWAYS_STORED = ("exact_match", "choice_accuracy", *OVERLAPS)  # Without `eval_metrics`, the files have these too.


class Part(NamedTuple):
    """Some of the rows, whose scores have names of their own, such as `videomme_miou` or `miou/duration=long`."""

    prefix: str
    suffix: str
    places: list[int]

    def name(self, score: str) -> str:
        return f"{self.prefix}{score}{self.suffix}"


@dataclass(frozen=True)
class Scores:
    lines: list[Line]  # Each has its own `scores`.
    estimates: dict[str, Estimate]
    main: list[str]  # The scores that were asked for, or that suit the labels.
    own: list[str]  # Those of them that come from the user's functions.
    shown: list[str]  # The names in `estimates` of those scores, for all parts of the rows.
    missing: list[str]  # The names of those scores, and their parts, that no row has a value for.
    failures: dict[str, MetricFailed]
    lacks_packages: bool  # Whether BLEU and ROUGE would suit the labels, and cannot be computed.

    @property
    def values(self) -> dict[str, float]:
        return {name: found.value for name, found in self.estimates.items()}

    @property
    def overall(self) -> list[str]:
        """The names of the main scores of all rows together, with pass@n and the like if rows have several samples."""
        return names_for_samples(self.main, samples_per_row(self.lines))

    def raise_failures(self, advice: str) -> None:
        """Raises one error for all of the user's metrics that have failed, if any has."""
        if failures := list(self.failures.values()):
            raise UserError(" ".join([*map(str, failures), advice])) from failures[0].__cause__


@dataclass(frozen=True)
class Metrics:
    """The scores to compute for a set of answers."""

    asked: Sequence[str] = ()  # The names in `eval_metrics`, which take the place of the usual ones.
    added: Sequence[str] = ()  # These are computed in either case, as the score that chooses a checkpoint is.
    kept: Sequence[str] = ()  # Stored lines have these already. They are shown, and not computed again.
    usual: Mapping[str, Sequence[str]] = field(default_factory=dict)  # The names that each dataset's entry lists.
    # The user's own, by name. Only the rank that scores has loaded them, and the others have None.
    functions: Mapping[str, Metric | None] = field(default_factory=dict)
    each_dataset: bool = False

    @property
    def needs_columns(self) -> bool:
        usual = [] if self.asked else [name for names in self.usual.values() for name in names]
        return bool(self.functions) or not set(SCORES_OF_COLUMNS).isdisjoint([*self.asked, *self.added, *usual])

    def score(self, lines: Sequence[Line], columns: Sequence[Mapping[str, Any]], state: TrainerState) -> Scores:
        """Scores the lines, whose rows have these `columns`. A metric that fails does not stop the others."""
        answers = [Answer.of(line, of_row) for line, of_row in zip(lines, columns, strict=True)]
        main = self._main(lines, answers)
        scored = self._with_built_in_scores(lines, answers, main)
        failures = {}
        for name, metric in self.functions.items():
            assert metric, "Only the first rank scores."
            try:
                values = call_metric(metric, answers, state)
            except MetricFailed as failure:
                failures[name] = failure
                continue
            for line, value in zip(scored, values, strict=True):
                line["scores"].pop(name, None)
                if value is not None:
                    line["scores"][name] = value

        rows = row_lines(scored)
        of_rows = names_for_samples(main, samples_per_row(scored))
        estimates = sum_up(rows, self.each_dataset, first=of_rows)
        names = [part.name(score) for part in parts_of(rows, self.each_dataset) for score in of_rows]
        shown = [name for name in names if name in estimates]
        missing = [name for name in names if name not in estimates]
        lacks_packages = not has_overlap_packages() and any(name in OVERLAPS for name in main)
        return Scores(scored, estimates, main, list(self.functions), shown, missing, failures, lacks_packages)

    def names(
        self, lines: Sequence[Line], columns: Sequence[Mapping[str, Any]], samples: int = 1, with_parts: bool = True
    ) -> list[str]:
        """Returns the names of all that `score` could report for these rows, if each had that many `samples`.

        It calls none of the user's functions.
        """
        answers = [Answer.of(line, of_row) for line, of_row in zip(lines, columns, strict=True)]
        scored = self._with_built_in_scores(lines, answers, self._main(lines, answers))
        names = []
        whole, *others = parts_of(scored, self.each_dataset)
        parts = [whole, *others] if with_parts else [whole]
        for part in parts:
            built_in = dict.fromkeys(score for place in part.places for score in scored[place]["scores"])
            names += [part.name(score) for score in names_for_samples([*built_in, *self.functions], samples)]
        return names

    def _main(self, lines: Sequence[Line], answers: Sequence[Answer]) -> list[str]:
        names = list(self.asked)
        if not self.asked:
            for dataset, places in _places_by_dataset(lines).items():
                names += self.usual.get(dataset) or suiting_scores([answers[place] for place in places])
        if not has_overlap_packages() and any(name in OVERLAPS for name in names):
            names.append("exact_match")
        return list(dict.fromkeys([*names, *self.added, *self.kept]))

    def _with_built_in_scores(self, lines: Sequence[Line], answers: Sequence[Answer], main: list[str]) -> list[Line]:
        """Returns new lines. Any other scores that the given ones have stay."""
        names = main if self.asked else [*main, *_ALWAYS_STORED]
        names = [name for name in names if name not in self.functions and name not in self.kept]
        if not has_overlap_packages():
            names = [name for name in names if name not in OVERLAPS]
        scored = []
        for line, row in zip(lines, built_in_scores(answers, names), strict=True):
            others = {name: value for name, value in line.get("scores", {}).items() if name not in names}
            scored.append(line | row.readings | {"scores": others | row.scores})
        return scored


def _places_by_dataset(lines: Sequence[Line]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, line in enumerate(lines):
        places[line.get("dataset", "")].append(place)
    return places


def parts_of(lines: Sequence[Line], each_dataset: bool) -> Iterator[Part]:
    """Yields all rows together, then each dataset's, then those with each value of each of the lines' `columns`."""
    yield Part("", "", list(range(len(lines))))
    if each_dataset:
        for dataset, places in _places_by_dataset(lines).items():
            yield Part(f"{dataset}_", "", places)
    for column in dict.fromkeys(column for line in lines for column in line.get("columns", {})):
        by_value = defaultdict(list)
        for place, line in enumerate(lines):
            for value in listed(line.get("columns", {}).get(column, [])):
                by_value[value].append(place)
        for value, places in sorted(by_value.items()):
            yield Part("", f"/{column}={value}", places)


def listed(value: str | list[str]) -> list[str]:
    """A row whose column holds a list counts for each of its values."""
    return value if isinstance(value, list) else [value]


def groups_of(lines: Sequence[Line]) -> list[Hashable]:
    """Returns each row's group. A line that mmsp did not give one is a group by itself."""
    return [line.get("group", ("line", place)) for place, line in enumerate(lines)]


def sum_up(lines: Sequence[Line], each_dataset: bool, first: Sequence[str] = ()) -> dict[str, Estimate]:
    """Returns the mean of each score in each part, over the rows that have it. `lines` holds one for each row."""
    groups = groups_of(lines)
    scores = dict.fromkeys([*first, *(score for line in lines for score in line["scores"])])
    estimates = {}
    for part in parts_of(lines, each_dataset):
        for score in scores:
            places = [place for place in part.places if score in lines[place]["scores"]]
            if places:
                values = [lines[place]["scores"][score] for place in places]
                estimates[part.name(score)] = estimate(values, [groups[place] for place in places])
    return estimates
