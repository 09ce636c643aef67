"""Shows a whole dataset: its lengths, the rows that did not go in as they were, and a step's plan."""

import base64
import io
from collections.abc import Iterator
from typing import Any

from mmsp.commands.plan.describing import describe
from mmsp.commands.plan.estimate import Forecast
from mmsp.commands.plan.picture import draw_plan
from mmsp.commands.preview.elements import bar, colour, problem, section, text
from mmsp.config.keys import DataKeys, MediaKeys
from mmsp.console import counted
from mmsp.data.stores import check_skipped
from mmsp.errors import UserError
from mmsp.reporting.frame_rate import about_frame_rate, videos_of_stores
from mmsp_processors.store.reading import Store

_LISTED_ROWS = 1000
_OUTCOMES = ("skipped", "shortened")


def summary(store: Store, keys: DataKeys, media: MediaKeys) -> str:
    report = store.report
    note = (
        f"The samples of {text(', '.join(store.manifest['datasets']))}, by length. "
        f"{report['tokens']:,} tokens, of which {report['supervised_tokens']:,} are supervised."
    )
    notices = "".join(f'<p class="note">{text(line)}</p>' for line in _notices(store, media))
    return _refusal(store, keys) + section(_title(report), _histogram(report["histogram"]) + notices, note)


def _title(report: dict[str, Any]) -> str:
    skipped = len(report["skipped"])
    shortened = len({(entry["dataset"], entry["row"]) for entry in report["shortened"]})
    whole = report["kept"] - shortened
    rows = counted(whole + shortened + skipped, "row")
    return f"{rows}: {whole:,} whole, {shortened:,} shortened, {skipped:,} skipped"


def _histogram(bins: list[dict[str, int]]) -> str:
    most = max((entry["count"] for entry in bins), default=0)
    rows = []
    for entry in bins:
        drawn = bar(entry["count"], most, colour(0), str(entry["count"]))
        rows.append(f"<tr><th>{entry['from']:,} to {entry['to']:,}</th><td>{drawn}</td></tr>")
    return f'<table class="loads lengths">{"".join(rows)}</table>'


def _notices(store: Store, media: MediaKeys) -> Iterator[str]:
    yield from store.report.get("notices", [])
    yield from about_frame_rate(videos_of_stores([store]), media)
    for outcome in _OUTCOMES:
        count = len(store.report[outcome])
        if count > _LISTED_ROWS:
            yield f"The list has only {_LISTED_ROWS:,} of the {count:,} {outcome} rows. mmsp preprocess reports all."


def _refusal(store: Store, keys: DataKeys) -> str:
    """Says why training would refuse the data, if it would."""
    try:
        check_skipped(keys, store)
    except UserError as error:
        reason, _, _ = str(error).partition(f" {store.folder}")  # The rest names a file that may not stay.
        return problem(f"Training would refuse this data. {reason}")
    return ""


def noted_rows(report: dict[str, Any]) -> list[list[Any]]:
    """Returns the dataset, row number, outcome and reason of each row that was skipped or shortened."""
    rows = []
    for outcome in _OUTCOMES:
        for entry in report[outcome][:_LISTED_ROWS]:
            rows.append([entry["dataset"], entry["row"], outcome, entry["reason"]])
    return rows


def step_plan(forecast: Forecast) -> str:
    data = io.BytesIO()
    draw_plan(forecast).savefig(data, format="png", dpi=110)
    picture = f'<img class="plan" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'
    return f"<pre>{text(describe(forecast.facts))}</pre>" + section("The first step", picture)
