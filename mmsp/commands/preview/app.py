"""Serves the preview's page."""

import os
from pathlib import Path

import gradio as gr

from mmsp.commands.preview.page import build_page
from mmsp.commands.preview.views import Preview
from mmsp.config import Config
from mmsp.console import say
from mmsp.errors import UserError
from mmsp.progress import working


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
