"""The Gradio page: its controls, and which view each one redraws."""

import os
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from mmsp.config import Config
from mmsp.config.keys import ModeName
from mmsp.console import say
from mmsp.errors import UserError
from mmsp.ui.views import NUMBERS, Preview


def build_page(config: Config, preview: Preview) -> Any:
    first = preview.datasets[0]
    with gr.Blocks(title="mmsp preview", analytics_enabled=False, fill_width=True) as page, gr.Row():
        with gr.Column(scale=0, min_width=330):
            dataset = gr.Dropdown(preview.datasets, value=first, label="Dataset")
            with gr.Row():
                row = gr.Number(0, label="Row", precision=0, minimum=0, min_width=100)
                stages = get_args(Config.model_fields["stage"].annotation)
                stage = gr.Dropdown(stages, value=preview.stage_of(first), label="stage", min_width=100)
            with gr.Row():
                mode = gr.Dropdown(
                    get_args(ModeName), value=config.sequence_parallel_mode, label="sequence_parallel_mode"
                )
                start = config.model_dump() | {"sequence_parallel_size": config.sp_size or 1}
                numbers = [gr.Number(start[key], label=key, min_width=130) for key in NUMBERS]
            settings = gr.Textbox(
                label="These settings as YAML", lines=9, interactive=False, buttons=["copy"], elem_id="yaml"
            )
        with gr.Column(), gr.Tabs() as tabs:
            with gr.Tab("Row", id="row"):
                row_view = gr.HTML(elem_classes="view", elem_id="row-view")
            with gr.Tab("Whole dataset", id="dataset") as dataset_tab:
                dataset_view = gr.HTML(elem_classes="view", elem_id="dataset-view")
                noted = gr.Dataframe(
                    headers=["Row", "Outcome", "Reason"],
                    datatype=["number", "str", "str"],
                    column_widths=["10%", "14%", "76%"],
                    label="Skipped and shortened rows. Click one to see it.",
                    interactive=False,
                    wrap=True,
                    elem_id="noted",
                )
            with gr.Tab("A step's plan", id="step") as step_tab:
                with gr.Row():
                    ranks = config.world_size or max(config.node_size, config.sp_size or 1)
                    gpus = gr.Number(ranks, label="GPUs", precision=0, minimum=1, maximum=4096)
                    cluster = [gpus, gr.Checkbox(config.sp_size is None, label="sequence_parallel_size: auto")]
                step_view = gr.HTML(elem_classes="view", elem_id="step-view")
        controls = [dataset, stage, mode, *numbers]
        changes = [control.change for control in controls]
        shown = gr.State("row")

        def open_row(event: gr.SelectData) -> tuple[Any, Any, str]:
            return event.row_value[0] or 0, gr.Tabs(selected="row"), "row"

        def note_tab(event: gr.SelectData) -> str:
            return {"Row": "row", "Whole dataset": "dataset"}.get(event.value, "step")

        def redraw_dataset(tab: str, *values: Any) -> Any:
            return preview.dataset(*values) if tab == "dataset" else gr.skip()

        def redraw_step(tab: str, *values: Any) -> Any:
            return preview.step(*values) if tab == "step" else gr.skip()

        latest = {"trigger_mode": "always_last", "show_progress": "minimal"}
        dataset.input(lambda name: (preview.stage_of(name), 0), dataset, [stage, row])
        gr.on([page.load, row.change, *changes], preview.row, [row, *controls], [row_view, settings], **latest)
        tabs.select(note_tab, None, shown)
        dataset_tab.select(preview.dataset, controls, [dataset_view, noted])
        gr.on(changes, redraw_dataset, [shown, *controls], [dataset_view, noted], **latest)
        step_tab.select(preview.step, [*cluster, *controls], step_view)
        step_changes = [*changes, *(part.change for part in cluster)]
        gr.on(step_changes, redraw_step, [shown, *cluster, *controls], step_view, **latest)
        noted.select(open_row, None, [row, tabs, shown])
    return page


def serve(config: Config, scratch: Path) -> None:
    # Thumbnails travel inside the page, so Gradio has no file to serve: its folder is empty, and it takes no uploads.
    os.environ |= {"GRADIO_TEMP_DIR": str(scratch / "gradio"), "GRADIO_ALLOWED_PATHS": ""}
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    page = build_page(config, Preview(config, scratch))
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    looks = {"theme": gr.themes.Base(**fonts, spacing_size="sm"), "footer_links": []}
    looks["css"] = Path(__file__).with_name("style.css").read_text()
    private = {"server_name": config.server_name, "share": False, "ssr_mode": False, "max_file_size": 1, "quiet": True}
    try:
        _, address, _ = page.launch(server_port=config.server_port, prevent_thread_lock=True, **private, **looks)
    except OSError as error:
        place = f"server_name {config.server_name}, server_port {config.server_port}"
        raise UserError(f"Cannot listen on {place}: {error}") from None
    say(f"The preview is at {address}")
    page.block_thread()
