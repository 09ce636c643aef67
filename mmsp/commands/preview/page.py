"""Lays out the Gradio page, and connects its controls to its views.

The browser joins the values that a view needs into one text, and only a change of that text draws the view again. So
the server checks every value itself, whether it was typed, chosen, or part of the address.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from mmsp.commands.preview.controls import CONTROLS_OF_VIEWS, LIMITS, SIZES, Controls, Values
from mmsp.commands.preview.views import Preview
from mmsp.config import Config

_TITLES = {"row": "Row", "dataset": "Whole dataset", "plan": "Plan", "answers": "Answers"}
_WORKING = json.dumps('<p class="note working">Working…</p>')
# With these options, an event that fires while its handler runs replaces any that is waiting.
_ONLY_LATEST: dict[str, Any] = {"trigger_mode": "always_last", "show_progress": "hidden"}
_REPORT_CLICKED_ROW = """element.addEventListener("click", (event) => {
  const clicked = event.target.closest("[data-row]");
  if (clicked) trigger("click", { ...clicked.dataset });
});"""


@dataclass(frozen=True)
class _Components:
    """The parts of the page that events read or write."""

    fields: dict[str, Any]  # The controls, by their keys.
    yaml: Any
    tab_bar: Any
    tabs: dict[str, Any]
    views: dict[str, Any]  # The HTML of each tab.
    open_tab: Any  # A hidden box with the name of the tab that is shown.
    last_dataset: Any  # A hidden box, by which a new choice of dataset is told from the same one again.


def build_page(preview: Preview) -> Any:
    with gr.Blocks(title="mmsp preview", analytics_enabled=False, fill_width=True) as page, gr.Row():
        components = _lay_out(preview)
        script = _script(preview.controls, list(components.fields))
        recalled = [*components.fields.values(), components.last_dataset, components.open_tab, components.tab_bar]
        page.load(fn=None, outputs=recalled, js=f"() => {script}.recall()")
        _connect_views(preview, components, script)
        _connect_choice_of_row(components, script)
        # A run that is under way keeps adding answers.
        components.tabs["answers"].select(
            lambda: gr.update(choices=_answer_choices(preview)), outputs=components.fields["answers"], **_ONLY_LATEST
        )
    return page


def _answer_choices(preview: Preview) -> list[tuple[str, str]]:
    """The empty value stands for the first set."""
    return [(name, name if number else "") for number, name in enumerate(preview.answer_sets() or ["None yet"])]


def _lay_out(preview: Preview) -> _Components:
    controls = preview.controls
    start = controls.start
    tabs = {}
    views = {}
    with gr.Column(scale=1, min_width=330, elem_id="sidebar"):
        fields = _sidebar(controls)
        yaml = gr.Textbox(label="Your changes, as YAML", lines=4, interactive=False, buttons=["copy"], elem_id="yaml")
    with gr.Column(scale=3, min_width=330), gr.Tabs() as tab_bar:
        for name, title in _TITLES.items():
            with gr.Tab(title, id=name) as tabs[name]:
                if name == "plan":
                    with gr.Row():
                        fields["world_size"] = gr.Textbox(start["world_size"], label="world_size (GPUs)", max_lines=1)
                        fields["cost_profile"] = gr.Dropdown(
                            controls.profiles, value=start["cost_profile"], label="cost_profile"
                        )
                if name == "answers":
                    with gr.Row():
                        fields["answers"] = gr.Dropdown(_answer_choices(preview), value="", label="Show", scale=4)
                        fields["page"] = gr.Textbox(start["page"], label="Page", max_lines=1, min_width=80)
                views[name] = gr.HTML(elem_classes="view", elem_id=f"{name}-view", js_on_load=_REPORT_CLICKED_ROW)
    return _Components(
        fields=fields,
        yaml=yaml,
        tab_bar=tab_bar,
        tabs=tabs,
        views=views,
        open_tab=gr.Textbox("", visible="hidden"),
        last_dataset=gr.Textbox(start["dataset"], visible="hidden"),
    )


def _sidebar(controls: Controls) -> dict[str, Any]:
    """Adds the sidebar's controls to the page, and returns them by their keys."""
    start = controls.start
    fields: dict[str, Any] = {}

    def add_text(key: str, label: str, visible: bool = True) -> None:
        fields[key] = gr.Textbox(start[key], label=label, max_lines=1, visible=visible, elem_classes="control")

    def add_dropdown(key: str, label: str, choices: Sequence[str] = ()) -> None:
        choices = choices or get_args(Config.model_fields[key].annotation)
        listed = list(dict.fromkeys([*choices, start[key]]))
        fields[key] = gr.Dropdown(listed, value=start[key], label=label, elem_id=key, elem_classes="control")

    add_dropdown("dataset", "Dataset", controls.datasets)
    add_text("row", "Row")
    add_text("piece", "Piece", visible=start["stage"] == "pt")
    for key in ("stage", "sequence_parallel_mode"):
        add_dropdown(key, label=key)
    for key in (*SIZES, *LIMITS):
        add_text(key, label=key)
    return fields


def _script(controls: Controls, keys: list[str]) -> str:
    """Returns a JavaScript expression for the object that `page.js` defines."""
    arguments = {
        "names": keys,
        "start": controls.start,
        "stages": {name: controls.stage_of(name) for name in controls.datasets},
        "own": controls.own_datasets,
        "controlsOfViews": CONTROLS_OF_VIEWS,
    }
    return f"({Path(__file__).with_name('page.js').read_text()})({json.dumps(arguments)})"


def _connect_views(preview: Preview, components: _Components, script: str) -> None:
    """Draws the YAML and the open tab's view again whenever one of their controls changes."""
    wanted = {name: gr.Textbox("", visible="hidden") for name in CONTROLS_OF_VIEWS}
    all_values = gr.Textbox("", visible="hidden")
    inputs = [components.open_tab, *components.fields.values()]
    gr.on(
        [each.change for each in inputs],
        fn=None,
        inputs=inputs,
        outputs=[*wanted.values(), all_values],
        js=f"(tab, ...values) => {script}.wanted(tab, values)",
        trigger_mode="multiple",
    )

    def values_in(asked: str) -> Values:
        return preview.controls.start | json.loads(asked)

    def draw(tab: str, asked: str) -> dict[str, str]:
        return {"asked": asked, "html": preview.view(tab, values_in(asked))}

    all_values.change(lambda asked: preview.settings(values_in(asked)), all_values, components.yaml, **_ONLY_LATEST)
    all_values.change(
        lambda asked: gr.update(visible=values_in(asked)["stage"] == "pt"),
        inputs=all_values,
        outputs=components.fields["piece"],
        **_ONLY_LATEST,
    )
    for name, view in components.views.items():
        components.tabs[name].select(fn=None, outputs=components.open_tab, js=f"() => '{name}'")
        wanted[name].change(fn=None, outputs=view, js=f"() => {_WORKING}", trigger_mode="multiple")
        # The result goes through the browser, which drops it if the controls have changed meanwhile.
        result = gr.JSON(visible="hidden")
        drawn = wanted[name].change(partial(draw, name), wanted[name], result, **_ONLY_LATEST)
        drawn.then(
            fn=None,
            inputs=[result, wanted[name]],
            outputs=view,
            js=f"(result, asked) => result?.asked === asked ? result.html : {_WORKING}",
        )


def _connect_choice_of_row(components: _Components, script: str) -> None:
    """Resets the row for a new dataset, and opens a noted row that is clicked."""
    fields = components.fields
    reset = [components.last_dataset, fields["stage"], fields["row"], fields["piece"]]
    fields["dataset"].input(
        fn=None, inputs=[fields["dataset"], *reset], outputs=reset, js=f"(...values) => {script}.choose(...values)"
    )

    def open_row(event: gr.EventData) -> tuple[Any, ...]:
        return event.dataset, event.dataset, event.row, gr.Tabs(selected="row"), "row"

    opened = [fields["dataset"], components.last_dataset, fields["row"], components.tab_bar, components.open_tab]
    components.views["dataset"].click(open_row, outputs=opened, show_progress="hidden")
