"""Make a plain Hugging Face folder from a checkpoint, a LoRA adapter or a finished run. It needs no GPU.

usage: python -m mmsp.export [CONFIG.yaml] export_dir=FOLDER [key=value | --key value ...]

It exports the first of these that is set:
  resume_from_checkpoint   a checkpoint-N
  output_dir               its finished model or adapter, or else its newest complete checkpoint
  adapter_name_or_path     an adapter of model_name_or_path, or several between commas

LoRA is merged into the model, unless export_adapter=true asks for the adapter alone.

example: python -m mmsp.export examples/qwen3_5_dpo.yaml export_dir=saves/merged
"""

import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from mmsp.command import run_command
from mmsp.config import Config
from mmsp.config.effects import (
    LOCATIONS,
    MEDIA_LIMITS,
    OF_THE_MODEL,
    adapters_below,
    completed,
    find_changes,
    of_the_model,
)
from mmsp.config.keys import ModelKeys, OutputKeys
from mmsp.console import say
from mmsp.errors import Interrupted
from mmsp.progress import working


def _is_named(config: Config, folder: Path) -> bool:
    return bool(config.adapters) and Path(config.adapters[-1]) == folder


def _as_trained(config: Config, run: dict[str, Any], folder: Path) -> Config:
    from mmsp_processors.text.templates import TEMPLATES

    keys = of_the_model(run)
    # The base is the model with the adapters that lie below this one. A finished model has none.
    below = config.adapters[:-1] if config.adapters[1:] and _is_named(config, folder) else adapters_below(run)
    keys |= {"adapter_name_or_path": ",".join(below), "create_new_adapter": True}
    if below and config.export_adapter:
        say(f"This adapter belongs on top of {' and '.join(below)}, which must be loaded or merged first.")
    if (run.get("quantization_bit") or config.quantization_bit) and not config.export_adapter:
        say("The adapter is merged into the model's 16-bit weights, and not into their 4-bit rounding.")
    if config.model_name_or_path and Path(config.model_name_or_path).resolve() != folder.resolve():
        keys["model_name_or_path"] = config.model_name_or_path  # The base may have moved.
    stated = [key for key in OF_THE_MODEL if key in config.model_fields_set and key not in LOCATIONS]
    for change in find_changes(run, config, stated):
        say(f"{change} since the run. The export has the value that it was trained with.")
    if not run and "enable_thinking" not in config.model_fields_set:
        keys["enable_thinking"] = None  # The base's own default stays.
    if (template := keys.get("template", config.template)) not in (None, *TEMPLATES):
        say(f"template {template} is not one of {', '.join(TEMPLATES)}, so the export keeps the model's own.")
        keys["template"] = None
    return config.model_copy(update=keys)


def export(config: Config) -> Path:
    """Returns the folder that it read."""
    from mmsp.checkpoints.export_dir import filling_export_dir

    with filling_export_dir(Path(config.export_dir or "")) as made:
        return _write(config, made)


def _write(config: Config, made: Path) -> Path:
    with working("Importing torch and transformers"):  # Late, so that help and a bad export_dir answer at once.
        from mmsp.assembly import make_companions, open_source
        from mmsp.checkpoints.merging import check_base, export_into, find_trained
        from mmsp.checkpoints.output_dir import read_run

    with working("Checking the trained weights and their base"):
        folder = find_trained(config.part(OutputKeys), config.part(ModelKeys))
        run = completed(read_run(folder).get("config", {}))
        is_asked = _is_named(config, folder)
        config = _as_trained(config, run, folder)
        config.require("model_name_or_path")
        base = open_source(config)
        check_base(base, folder, is_asked)
        companions = make_companions(config, base, bool(run or config.model_fields_set & {*MEDIA_LIMITS}))
    pickled = config.export_legacy_format or not config.save_safetensors
    export_into(made, base, folder, companions, merges=not config.export_adapter, pickled=pickled)
    return folder


def _stop(number: int, _: object) -> NoReturn:
    raise Interrupted(number, "Stopped. The unfinished export is removed.")


def _export(config: Config) -> int:
    config.require("export_dir")
    earlier = signal.signal(signal.SIGTERM, _stop)  # By default it would end the process without tidying up.
    try:
        folder = export(config)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    say(f"Exported {folder} to {config.export_dir}.")
    return 0


main = partial(run_command, _export, __doc__)

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
