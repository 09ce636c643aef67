"""Finds the whole model that vLLM can load for what a user names, and exports one if there is none."""

import shutil
from pathlib import Path

from filelock import FileLock

from mmsp.checkpoints.identity import identify_source
from mmsp.checkpoints.servable import about_serving
from mmsp.commands import assembly
from mmsp.commands.results.finding import Found, about_inheritance, find_answering
from mmsp.config import Config
from mmsp.config.effects import MODEL_EDITS
from mmsp.console import say
from mmsp.errors import UserError
from mmsp.export import export
from mmsp_models.adapters.lora import identify_adapter
from mmsp_models.weights.digests import cache_home
from mmsp_models.weights.source import Source
from mmsp_processors.store.recipe import digest


def find_served(stated: Config) -> tuple[Config, Source]:
    """Returns the settings to answer with, and the whole model."""
    found = find_answering(stated, refuses_other_base=False)
    config = found.config
    source = assembly.open_source(config)
    for line in about_serving(source, config.stage):
        raise UserError(f"{line} mmsp predict and mmsp chat can answer with it.")
    for line in about_inheritance(found):
        say(line)
    if found.stack.adapters:
        return config, Source(str(_exported(stated, found, source)))
    whole = found.stack.base
    if source.has_other_config or len(source.tokenizer) != len(whole.tokenizer):
        edits = " and ".join(key for key in MODEL_EDITS if stated.states(key))
        raise UserError(f"vLLM loads {whole.name} as its files have it, and so cannot follow {edits}.")
    if stated.quantization_bit:
        raise UserError("mmsp serve does not follow quantization_bit. Pass vLLM's own --quantization instead.")
    return config, whole


def _exported(stated: Config, found: Found, source: Source) -> Path:
    """Exports into the cache, which keeps one export for each trained folder."""
    adapter = assembly.find_adapter(found.config)
    identity = [identify_source(source), adapter and identify_adapter(adapter), found.settings, source.window_keys]
    home = cache_home() / "served" / digest(str(found.folder.resolve()))
    folder = home / digest([*identity, source.config.get_text_config().rope_parameters])
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        if not (folder / "config.json").exists():
            shutil.rmtree(home)
            say(f"vLLM needs a whole model, so {found.folder} is exported to {folder}. The next start reuses that.")
            export(stated.with_values({"export_dir": str(folder), "export_adapter": False}))
    return folder
