"""A whole dataset: its lengths, the rows that did not go in as they were, and a step's plan."""

import base64
import io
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


_OUTCOMES = "skipped", "shortened"


def summary(store: Store, keys: DataKeys, media: MediaKeys) -> str:
    report = store.report
    most = max((entry["count"] for entry in report["histogram"]), default=0)
    rows = "".join(
        f"<tr><th>{entry['from']:,} to {entry['to']:,}</th>"
        f"<td>{bar(entry['count'], most, colour(0), str(entry['count']))}</td></tr>"
        for entry in report["histogram"]
    )
    kept, skipped = report["kept"], len(report["skipped"])
    shortened = len({(entry["dataset"], entry["row"]) for entry in report["shortened"]})
    title = (
        f"{counted(kept + skipped, 'row')}: {kept - shortened:,} whole, {shortened:,} shortened, {skipped:,} skipped"
    )
    note = f"The samples of {text(', '.join(store.manifest['datasets']))}, by length. "
    note += f"{report['tokens']:,} tokens, of which {report['supervised_tokens']:,} are supervised."
    lines = [*report.get("notices", []), *about_frame_rate(videos_of_stores([store]), media)]
    lines += [
        f"The list has only {_LISTED_ROWS:,} of the {len(report[kind]):,} {kind} rows. mmsp preprocess reports all."
        for kind in _OUTCOMES
        if len(report[kind]) > _LISTED_ROWS
    ]
    notices, refusal = "".join(f'<p class="note">{text(line)}</p>' for line in lines), ""
    try:
        check_skipped(keys, store)
    except UserError as error:
        refusal = problem(f"Training would refuse this data. {str(error).partition(f' {store.folder}')[0]}")
    return refusal + section(title, f'<table class="loads lengths">{rows}</table>{notices}', note)


def noted_rows(report: dict[str, Any]) -> list[list[Any]]:
    listed = ((kind, entry) for kind in _OUTCOMES for entry in report[kind][:_LISTED_ROWS])
    return [[entry["dataset"], entry["row"], kind, entry["reason"]] for kind, entry in listed]


def step_plan(forecast: Forecast) -> str:
    data = io.BytesIO()
    draw_plan(forecast).savefig(data, format="png", dpi=110)
    picture = f'<img class="plan" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'
    return f"<pre>{text(describe(forecast.facts))}</pre>" + section("The first step", picture)
