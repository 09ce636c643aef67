"""The Gradio page: its controls, and which view each one redraws."""

import json
import os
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

_TABS = {"row": "Row", "dataset": "Whole dataset", "plan": "Plan"}
_NOTED = ["Dataset", "Row", "Outcome", "Reason"]
_WORKING = json.dumps('<p class="note working">Working…</p>')


def _sidebar(controls: Controls) -> dict[str, Any]:
    start = controls.start

    def field(key: str, label: str = "", **options: Any) -> dict[str, Any]:
        width = 9 * max(8, len(label or key))
        return {key: gr.Textbox(start[key], label=label or key, max_lines=1, min_width=width, **options)}

    def choice(key: str, choices: Any = (), label: str = "") -> dict[str, Any]:
        listed = list(dict.fromkeys([*(choices or get_args(Config.model_fields[key].annotation)), start[key]]))
        return {key: gr.Dropdown(listed, value=start[key], label=label or key, min_width=9 * max(8, len(key)))}

    made = choice("dataset", controls.datasets, "Dataset")
    with gr.Row():
        made |= field("row", "Row") | field("piece", "Piece", visible=start["stage"] == "pt") | choice("stage")
    with gr.Row():
        made |= choice("sequence_parallel_mode")
        for key in (*SIZES, *LIMITS):
            made |= field(key)
    return made


def build_page(preview: Preview) -> Any:
    controls, start = preview.controls, preview.controls.start
    with gr.Blocks(title="mmsp preview", analytics_enabled=False, fill_width=True) as page, gr.Row():
        with gr.Column(scale=1, min_width=330, elem_id="sidebar"):
            fields = _sidebar(controls)
            settings = gr.Textbox(
                label="Your changes, as YAML", lines=4, interactive=False, buttons=["copy"], elem_id="yaml"
            )
        with gr.Column(scale=3, min_width=330), gr.Tabs() as tabs:
            tab_of, views = {}, {}
            for name, title in _TABS.items():
                with gr.Tab(title, id=name) as tab_of[name]:
                    if name == "plan":
                        with gr.Row():
                            fields["world_size"] = gr.Textbox(
                                start["world_size"], label="world_size (GPUs)", max_lines=1
                            )
                            profiles = list(dict.fromkeys([*PROFILES, start["cost_profile"]]))
                            fields["cost_profile"] = gr.Dropdown(
                                profiles, value=start["cost_profile"], label="cost_profile"
                            )
                    views[name] = gr.HTML(elem_classes="view", elem_id=f"{name}-view")
                    if name == "dataset":
                        noted = gr.Dataframe(
                            headers=_NOTED,
                            column_widths=["18%", "10%", "14%", "58%"],
                            label="Skipped and shortened rows. Click one to see it.",
                            interactive=False,
                            wrap=True,
                            elem_id="noted",
                        )
        _connect(page, preview, fields, tab_of, views, noted, settings, tabs)
    return page


def _connect(
    page: Any, preview: Preview, fields: dict[str, Any], tab_of: Any, views: Any, noted: Any, settings: Any, tabs: Any
) -> None:
    controls, inputs = preview.controls, list(fields.values())
    given = {"names": list(fields), "start": controls.start}
    given["stages"] = {name: controls.stage_of(name) for name in controls.datasets}
    script = f"({Path(__file__).with_name('page.js').read_text()})({json.dumps(given)})"
    shown, chosen = (gr.Textbox(value, visible="hidden") for value in ("", controls.start["dataset"]))
    changes = [shown.change, *(field.change for field in inputs)]
    latest: dict[str, Any] = {"trigger_mode": "always_last", "show_progress": "hidden"}

    def draw(tab: str, shown_tab: str, *values: Any) -> Any:
        view = preview.view(tab, dict(zip(fields, values, strict=True))) if tab == shown_tab else {}
        return view | {"asked": values}

    def open_row(event: gr.SelectData) -> tuple[Any, ...]:
        dataset, row, *_ = event.row_value
        return (dataset, dataset, str(row), gr.Tabs(selected="row"), "row") if dataset else (gr.skip(),) * 5

    page.load(
        None, None, [*inputs, chosen, shown], js=f"() => {{ const v = {script}.recall(); return [...v, v[0], 'row']; }}"
    )
    waiting = f"(...values) => ({script}.remember(values), Array({len(views)}).fill({_WORKING}))"
    gr.on(changes, None, inputs, list(views.values()), js=waiting, trigger_mode="multiple")
    gr.on(changes, lambda *values: preview.settings(dict(zip(fields, values, strict=True))), inputs, settings, **latest)
    for name, view in views.items():
        tab_of[name].select(None, None, shown, js=f"() => '{name}'")
        result, table = gr.JSON(visible="hidden"), f"{{headers: {json.dumps(_NOTED)}, data: own.noted ?? []}}"
        outputs = f"[own.html ?? {_WORKING}, {table}]" if name == "dataset" else f"own.html ?? {_WORKING}"
        gr.on(changes, partial(draw, name), [shown, *inputs], result, **latest).then(
            None,
            [result, *inputs],
            [view, noted] if name == "dataset" else view,
            js=f"(result, ...values) => {{ const own = {script}.current(result, values); return {outputs}; }}",
        )
    reset = [chosen, fields["stage"], fields["row"], fields["piece"]]
    fields["dataset"].input(None, [fields["dataset"], *reset], reset, js=f"(...values) => {script}.choose(...values)")
    fields["stage"].change(lambda stage: gr.update(visible=stage == "pt"), fields["stage"], fields["piece"], **latest)
    noted.select(open_row, None, [fields["dataset"], chosen, fields["row"], tabs, shown])


def serve(config: Config, scratch: Path) -> None:
    # Thumbnails travel inside the page, so Gradio has no file to serve: its folder is empty, and it takes no uploads.
    os.environ |= {"GRADIO_TEMP_DIR": str(scratch / "gradio"), "GRADIO_ALLOWED_PATHS": ""}
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    with working("Reading the tokenizer and the list of datasets"):
        page = build_page(Preview(config, scratch))
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    looks = {"theme": gr.themes.Base(**fonts, spacing_size="sm"), "footer_links": []}
    looks["css"] = Path(__file__).with_name("style.css").read_text()
    private = {"server_name": config.server_name, "share": False, "ssr_mode": False, "max_file_size": 1, "quiet": True}
    private["_frontend"] = False  # Or Gradio would give up on a busy machine, where its page takes 3 seconds to answer.
    try:
        with working("Starting the server"):
            _, address, _ = page.launch(server_port=config.server_port, prevent_thread_lock=True, **private, **looks)
    except OSError as error:
        place = f"server_name {config.server_name}, server_port {config.server_port}"
        raise UserError(f"Cannot listen on {place}: {error}") from None
    say(f"The preview is at {address}")
    page.block_thread()
