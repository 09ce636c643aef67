"""Lays out the Gradio page, connects its controls to its views, and serves it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from mmsp.commands.preview.controls import LIMITS, SIZES, Controls
from mmsp.commands.preview.views import Preview
from mmsp.config import Config
from mmsp.console import say
from mmsp.errors import UserError
from mmsp.planning.hardware import PROFILES
from mmsp.progress import working

_NOTED_HEADERS = ["Dataset", "Row", "Outcome", "Reason"]
_WORKING = json.dumps('<p class="note working">Working…</p>')
# With these options, an event that fires while its handler runs replaces any that is waiting.
_ONLY_LATEST: dict[str, Any] = {"trigger_mode": "always_last", "show_progress": "hidden"}


@dataclass(frozen=True)
class _Components:
    """The parts of the page that events read or write."""

    fields: dict[str, Any]  # The controls, by their keys.
    yaml: Any
    tab_bar: Any
    tabs: dict[str, Any]
    views: dict[str, Any]  # The HTML of each tab.
    noted_rows: Any
    open_tab: Any  # A hidden box with the name of the tab that is shown.
    last_dataset: Any  # A hidden box, by which a new choice of dataset is told from the same one again.

    @property
    def inputs(self) -> list[Any]:
        return list(self.fields.values())

    @property
    def changes(self) -> list[Any]:
        """The events after which the views are drawn again."""
        return [self.open_tab.change, *(field.change for field in self.inputs)]

    def by_key(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.fields, values, strict=True))


def serve(config: Config, scratch: Path) -> None:
    # Thumbnails travel inside the page, so Gradio has no file to serve: its folder is empty, and it takes no uploads.
    os.environ["GRADIO_TEMP_DIR"] = str(scratch / "gradio")
    os.environ["GRADIO_ALLOWED_PATHS"] = ""
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    with working("Reading the tokenizer and the list of datasets"):
        page = build_page(Preview(config, scratch))
    theme = gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"], spacing_size="sm")
    css = Path(__file__).with_name("style.css").read_text()
    try:
        with working("Starting the server"):
            _, address, _ = page.launch(
                server_name=config.server_name,
                server_port=config.server_port,
                share=False,
                ssr_mode=False,
                max_file_size=1,
                quiet=True,
                prevent_thread_lock=True,
                theme=theme,
                css=css,
                footer_links=[],
                _frontend=False,  # Or Gradio would give up on a busy machine, where its page takes 3 seconds to answer.
            )
    except OSError as error:
        place = f"server_name {config.server_name}, server_port {config.server_port}"
        raise UserError(f"Cannot listen on {place}: {error}") from None
    say(f"The preview is at {address}")
    page.block_thread()


def build_page(preview: Preview) -> Any:
    with gr.Blocks(title="mmsp preview", analytics_enabled=False, fill_width=True) as page, gr.Row():
        components = _lay_out(preview.controls)
        script = _script(preview.controls, list(components.fields))
        _connect_address(page, components, script)
        _connect_views(preview, components, script)
        _connect_choice_of_row(components, script)
    return page


def _lay_out(controls: Controls) -> _Components:
    start = controls.start
    tabs = {}
    views = {}
    with gr.Column(scale=1, min_width=330, elem_id="sidebar"):
        fields = _sidebar(controls)
        yaml = gr.Textbox(label="Your changes, as YAML", lines=4, interactive=False, buttons=["copy"], elem_id="yaml")
    with gr.Column(scale=3, min_width=330), gr.Tabs() as tab_bar:
        with gr.Tab("Row", id="row") as tabs["row"]:
            views["row"] = gr.HTML(elem_classes="view", elem_id="row-view")
        with gr.Tab("Whole dataset", id="dataset") as tabs["dataset"]:
            views["dataset"] = gr.HTML(elem_classes="view", elem_id="dataset-view")
            noted_rows = gr.Dataframe(
                headers=_NOTED_HEADERS,
                column_widths=["18%", "10%", "14%", "58%"],
                label="Skipped and shortened rows. Click one to see it.",
                interactive=False,
                wrap=True,
                elem_id="noted",
            )
        with gr.Tab("Plan", id="plan") as tabs["plan"]:
            with gr.Row():
                profiles = list(dict.fromkeys([*PROFILES, start["cost_profile"]]))
                fields["world_size"] = gr.Textbox(start["world_size"], label="world_size (GPUs)", max_lines=1)
                fields["cost_profile"] = gr.Dropdown(profiles, value=start["cost_profile"], label="cost_profile")
            views["plan"] = gr.HTML(elem_classes="view", elem_id="plan-view")
    return _Components(
        fields=fields,
        yaml=yaml,
        tab_bar=tab_bar,
        tabs=tabs,
        views=views,
        noted_rows=noted_rows,
        open_tab=gr.Textbox("", visible="hidden"),
        last_dataset=gr.Textbox(start["dataset"], visible="hidden"),
    )


def _sidebar(controls: Controls) -> dict[str, Any]:
    """Adds the sidebar's controls to the page, and returns them by their keys."""
    start = controls.start
    fields: dict[str, Any] = {}

    def add_text(key: str, label: str, visible: bool = True) -> None:
        fields[key] = gr.Textbox(start[key], label=label, max_lines=1, min_width=_width(label), visible=visible)

    def add_dropdown(key: str, label: str, choices: Sequence[str] = ()) -> None:
        choices = choices or get_args(Config.model_fields[key].annotation)
        listed = list(dict.fromkeys([*choices, start[key]]))
        fields[key] = gr.Dropdown(listed, value=start[key], label=label, min_width=_width(label))

    add_dropdown("dataset", "Dataset", controls.datasets)
    with gr.Row():
        add_text("row", "Row")
        add_text("piece", "Piece", visible=start["stage"] == "pt")
        add_dropdown("stage", "stage")
    with gr.Row():
        add_dropdown("sequence_parallel_mode", "sequence_parallel_mode")
        for key in (*SIZES, *LIMITS):
            add_text(key, label=key)
    return fields


def _width(label: str) -> int:
    """Returns the pixels that a control needs to show its label."""
    return 9 * max(8, len(label))


def _script(controls: Controls, keys: list[str]) -> str:
    """Returns a JavaScript expression for the object that `page.js` defines."""
    stages = {name: controls.stage_of(name) for name in controls.datasets}
    arguments = json.dumps({"names": keys, "start": controls.start, "stages": stages})
    return f"({Path(__file__).with_name('page.js').read_text()})({arguments})"


def _connect_address(page: Any, components: _Components, script: str) -> None:
    """Keeps the controls' values in the page's address, and marks the views as outdated when a value changes."""
    page.load(
        fn=None,
        outputs=[*components.inputs, components.last_dataset, components.open_tab],
        js=f"() => {{ const values = {script}.recall(); return [...values, values[0], 'row']; }}",
    )
    gr.on(
        components.changes,
        fn=None,
        inputs=components.inputs,
        outputs=list(components.views.values()),
        js=f"(...values) => ({script}.remember(values), Array({len(components.views)}).fill({_WORKING}))",
        trigger_mode="multiple",
    )


def _connect_views(preview: Preview, components: _Components, script: str) -> None:
    """Redraws the YAML and the open tab's view whenever a control or the tab changes."""
    inputs = components.inputs

    def settings(*values: Any) -> str:
        return preview.settings(components.by_key(values))

    def draw(tab: str, open_tab: str, *values: Any) -> Any:
        view = preview.view(tab, components.by_key(values)) if tab == open_tab else {}
        return view | {"asked": values}

    gr.on(components.changes, settings, inputs, components.yaml, **_ONLY_LATEST)
    for name, view in components.views.items():
        components.tabs[name].select(fn=None, outputs=components.open_tab, js=f"() => '{name}'")
        outputs = view
        shown = f"view.html ?? {_WORKING}"
        if name == "dataset":
            outputs = [view, components.noted_rows]
            shown = f"[{shown}, {{headers: {json.dumps(_NOTED_HEADERS)}, data: view.noted ?? []}}]"
        # The result goes through the browser, which drops it if the controls have changed meanwhile.
        result = gr.JSON(visible="hidden")
        drawn = gr.on(components.changes, partial(draw, name), [components.open_tab, *inputs], result, **_ONLY_LATEST)
        drawn.then(
            fn=None,
            inputs=[result, *inputs],
            outputs=outputs,
            js=f"(result, ...values) => {{ const view = {script}.current(result, values); return {shown}; }}",
        )


def _connect_choice_of_row(components: _Components, script: str) -> None:
    """Resets the row for a new dataset, shows Piece only for stage pt, and opens a noted row that is clicked."""
    fields = components.fields
    reset = [components.last_dataset, fields["stage"], fields["row"], fields["piece"]]
    fields["dataset"].input(
        fn=None, inputs=[fields["dataset"], *reset], outputs=reset, js=f"(...values) => {script}.choose(...values)"
    )
    fields["stage"].change(
        lambda stage: gr.update(visible=stage == "pt"), inputs=fields["stage"], outputs=fields["piece"], **_ONLY_LATEST
    )
    opened = [fields["dataset"], components.last_dataset, fields["row"], components.tab_bar, components.open_tab]

    def open_row(event: gr.SelectData) -> tuple[Any, ...]:
        dataset, row, *_ = event.row_value
        if not dataset:
            return (gr.skip(),) * len(opened)
        return dataset, dataset, str(row), gr.Tabs(selected="row"), "row"

    components.noted_rows.select(open_row, outputs=opened)
