"""A whole dataset: its lengths, the rows that did not go in as they were, and a step's plan."""

import base64
import io
from typing import Any

from mmsp.forecast.estimate import Forecast, describe
from mmsp.forecast.picture import draw_plan
from mmsp.ui.elements import bar, colour, section, text

_LISTED_ROWS = 1000


def histogram(report: dict[str, Any]) -> str:
    most = max((entry["count"] for entry in report["histogram"]), default=0)
    rows = "".join(
        f"<tr><th>{entry['from']:,} to {entry['to']:,}</th>"
        f"<td>{bar(entry['count'], most, colour(0), str(entry['count']))}</td></tr>"
        for entry in report["histogram"]
    )
    title = f"{report['kept']:,} rows kept, {len(report['shortened']):,} shortened, {len(report['skipped']):,} skipped"
    note = f"Samples by length. {report['tokens']:,} tokens, of which {report['supervised_tokens']:,} are supervised."
    notices = "".join(f'<p class="note">{text(notice)}</p>' for notice in report.get("notices", []))
    return section(title, f'<table class="loads lengths">{rows}</table>{notices}', note)


def noted_rows(report: dict[str, Any]) -> list[list[Any]]:
    kinds = "skipped", "shortened"
    return [[entry["row"], kind, entry["reason"]] for kind in kinds for entry in report[kind][:_LISTED_ROWS]]


def step_plan(forecast: Forecast) -> str:
    data = io.BytesIO()
    draw_plan(forecast).savefig(data, format="png", dpi=110)
    picture = f'<img class="plan" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'
    return section("The first step", f"{picture}<pre>{text(describe(forecast.facts))}</pre>")
