"""Open a page that shows how your data is read, and what each rank will get. It loads no weights.

usage: mmsp preview [CONFIG.yaml] [key=value | --key value ...]

With no config it shows the demo's data. It listens on server_name (127.0.0.1) and server_port.

example: mmsp preview examples/qwen3_5_sft.yaml dataset=my/videos.jsonl server_port=7860
"""

import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from mmsp.commands.entry import importing, run_command
from mmsp.config import Config
from mmsp.errors import require_extra
from mmsp.progress import working


def _preview(config: Config) -> int:
    require_extra("gradio", "preview", "The preview")
    with importing("torch, transformers and Gradio"):
        from mmsp.commands.preview.app import serve
        from mmsp.commands.results.finding import find_start

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then removes the folder too.
    with tempfile.TemporaryDirectory() as scratch:
        if not (config.model_name_or_path or config.adapters or config.dataset):
            from mmsp.demo.task import make_demo

            with working("Making the demo's clips and model"):
                make_demo(Path(scratch), training_clips=12, held_out_clips=4)
            demo = {"model_name_or_path": f"{scratch}/model", "dataset_dir": f"{scratch}/data"}
            demo |= {"dataset": "colour_pairs", "stage": "dpo", "sequence_parallel_size": "3"}
            config = Config.model_validate(demo | config.stated())
        serve(find_start(config).config, Path(scratch))
    return 0


main = partial(run_command, _preview, __doc__, command="preview")

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
