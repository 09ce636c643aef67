"""Make a plain Hugging Face folder from a checkpoint, a LoRA adapter or a finished run. It needs no GPU.

usage: mmsp export [CONFIG.yaml] export_dir=FOLDER [key=value | --key value ...]

It finds the model as mmsp predict does: the checkpoint in resume_from_checkpoint, the config's own run in output_dir,
or model_name_or_path with adapter_name_or_path.

LoRA is merged into the model, unless export_adapter=true asks for the adapter alone.

example: mmsp export examples/qwen3_5_dpo.yaml export_dir=saves/merged
"""

import signal
import sys
from functools import partial
from pathlib import Path
from typing import NoReturn

from mmsp.commands.entry import importing, run_command
from mmsp.config import Config
from mmsp.config.keys import ParallelKeys
from mmsp.console import say
from mmsp.distributed.sizes import ParallelSizes
from mmsp.errors import Interrupted


def export(config: Config) -> Path:
    """Returns the folder that it read."""
    from mmsp.checkpoints.export_dir import filling_export_dir

    with filling_export_dir(Path(config.export_dir or "")) as made:
        with importing():
            from mmsp.commands.results.exporting import export_into

        return export_into(config, made)


def export_on_first_rank(config: Config) -> None:
    """Serves a program that a launcher runs on every rank. All return when the export is complete."""
    from mmsp.commands.joining import joining

    with joining(config.part(ParallelKeys), ParallelSizes()) as (world, _), world.raising_on_all_ranks():
        if world.rank == 0:
            export(config)


def _stop(number: int, _: object) -> NoReturn:
    raise Interrupted(number, "Stopped. The unfinished export is removed.")


def _export(config: Config) -> int:
    config.require("export_dir")
    for notice in config.foreign_notices:
        say(notice)
    earlier = signal.signal(signal.SIGTERM, _stop)  # By default it would end the process without tidying up.
    try:
        folder = export(config)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    say(f"Exported {folder} to {config.export_dir}.")
    return 0


main = partial(run_command, _export, __doc__, command="export")

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
