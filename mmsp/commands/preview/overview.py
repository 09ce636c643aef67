"""Draws the Whole dataset tab: the samples' lengths, and the rows that do not go in as they are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mmsp.commands.preview.elements import bar, colour, note, problem, section, text
from mmsp.commands.preview.omissions import Omissions
from mmsp.config import Config
from mmsp.config.keys import DataKeys, MediaKeys
from mmsp.console import counted
from mmsp.data.stores import check_skipped
from mmsp.errors import UserError
from mmsp.reporting.frame_rate import about_frame_rate, videos_of_stores
from mmsp_processors.notes import beside_metrics
from mmsp_processors.store.reading import Store
from mmsp_processors.store.report import bin_of, histogram

_LISTED_ROWS = 1000
_Reasons = dict[tuple[str, int], str]  # By dataset and row number.


@dataclass
class _Tally:
    """Describes what a run would take of some stores."""

    lengths: list[int] = field(default_factory=list)  # The tokens that are computed of each sample.
    supervised: int = 0
    rows: int = 0
    skipped: _Reasons = field(default_factory=dict)
    shortened: _Reasons = field(default_factory=dict)

    def add(self, store: Store, config: Config) -> None:
        report = store.report
        self.rows += report["kept"] + len(report["skipped"])
        self.supervised += report["supervised_tokens"]
        self.skipped |= _by_row(report["skipped"])
        self.lengths += self._used_lengths(store, config)
        self.shortened |= {row: why for row, why in _by_row(report["shortened"]).items() if row not in self.skipped}

    def _used_lengths(self, store: Store, config: Config) -> list[int]:
        omissions = Omissions(config, [store])
        shares_prompts = _shares_prompts(config)
        if not (omissions.are_possible or shares_prompts):
            return store.lengths.tolist()
        lengths = []
        for place in range(len(store)):
            record = store[place]
            if reason := omissions.reason(record):
                self.skipped[record.dataset, record.row] = reason
                self.supervised -= sum(stream.targets for stream in record.streams)
            else:
                lengths.append(record.shared_length if shares_prompts else int(store.lengths[place]))
        return lengths


def _shares_prompts(config: Config) -> bool:
    return config.shares and config.needs.row_kind == "pair"


def _by_row(entries: Sequence[dict]) -> _Reasons:
    return {(entry["dataset"], entry["row"]): entry["reason"] for entry in entries}


def dataset_view(stores: Sequence[Store], config: Config) -> str:
    tally = _Tally()
    for store in stores:
        tally.add(store, config)
    has_rewards = config.needs.has_rewards
    role = "in labels, which only rewards read" if has_rewards else "supervised"
    names = ", ".join(name for store in stores for name in store.manifest["datasets"])
    totals = f"The samples of {text(names)}, by length. "
    totals += f"{sum(tally.lengths):,} tokens, of which {tally.supervised:,} are {role}."
    if _shares_prompts(config):
        totals += " A pair is one sample, in which the prompt counts once."
    lines = [beside_metrics(line) if has_rewards else line for line in _notices(stores, config)]
    lengths = section(_title(tally), _histogram(tally.lengths) + "".join(map(note, lines)), totals)
    return _refusal(stores, config) + lengths + _noted_rows(tally)


def _title(tally: _Tally) -> str:
    skipped = len(tally.skipped)
    shortened = len(tally.shortened)
    whole = tally.rows - skipped - shortened
    return f"{counted(tally.rows, 'row')}: {whole:,} whole, {shortened:,} shortened, {skipped:,} skipped"


def _histogram(lengths: Sequence[int]) -> str:
    bins = histogram(Counter(map(bin_of, lengths)))
    most = max((entry["count"] for entry in bins), default=0)
    rows = []
    for entry in bins:
        drawn = bar(entry["count"], most, colour(0), str(entry["count"]))
        rows.append(f"<tr><th>{entry['from']:,} to {entry['to']:,}</th><td>{drawn}</td></tr>")
    return f'<table class="loads lengths">{"".join(rows)}</table>'


def _notices(stores: Sequence[Store], config: Config) -> Iterator[str]:
    for store in stores:
        yield from store.report.get("notices", [])
    yield from about_frame_rate(videos_of_stores(stores), config.part(MediaKeys))


def _refusal(stores: Sequence[Store], config: Config) -> str:
    """Says why training would refuse the data, if it would."""
    for store in stores:
        try:
            check_skipped(config.part(DataKeys), store)
        except UserError as error:
            reason, _, _ = str(error).partition(f" {store.folder}")  # The rest names a file that may not stay.
            return problem(f"Training would refuse this data. {reason}")
    return ""


def _noted_rows(tally: _Tally) -> str:
    items = []
    notes = ["Click one to see it."]
    for outcome, reasons in (("skipped", tally.skipped), ("shortened", tally.shortened)):
        for (dataset, row), reason in sorted(reasons.items())[:_LISTED_ROWS]:
            name = f"<b>{text(dataset)} row {row}</b> <i>{outcome}</i>"
            items.append(f'<button data-dataset="{text(dataset)}" data-row="{row}">{name} {text(reason)}</button>')
        if len(reasons) > _LISTED_ROWS:
            notes.append(f"The list has only {_LISTED_ROWS:,} of the {len(reasons):,} {outcome} rows.")
    if not items:
        return ""
    return section("Skipped and shortened rows", f'<div id="noted">{"".join(items)}</div>', " ".join(notes))
