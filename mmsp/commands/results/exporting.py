"""Writes the model that a config names, with its settings, into a plain folder."""

from dataclasses import replace
from pathlib import Path

from mmsp.checkpoints.format import require_whole
from mmsp.checkpoints.merging import write_adapter, write_merged
from mmsp.checkpoints.model_record import read_record
from mmsp.checkpoints.servable import about_serving
from mmsp.checkpoints.sharded import ShardedWeights, is_sharded
from mmsp.commands import assembly
from mmsp.commands.results.describing import describe_export
from mmsp.commands.results.finding import Found, changed_settings, find_result
from mmsp.config import Config
from mmsp.config.effects import INPUT_SETTINGS, MEDIA_LIMITS, MODEL_EDITS
from mmsp.console import say
from mmsp.errors import UserError
from mmsp.progress import working
from mmsp_processors.text.templates import TEMPLATES


def export_into(stated: Config, made: Path) -> Path:
    """Fills the empty folder `made`, and returns the folder that it read."""
    with working("Checking the trained weights and their base"):
        found = _as_trained(_find_trained(stated))
        require_whole(found.folder)
        config = found.config
        source = assembly.open_source(config)
        record = describe_export(found, source, keeps_adapter=config.export_adapter)
        has_limits = any(key in record.settings for key in MEDIA_LIMITS)
        model_files = assembly.make_model_files(config, source, record, has_limits)
    for line in about_serving(source, config.stage):
        say(line)
    pickled = config.export_legacy_format or not config.save_safetensors
    if not config.export_adapter:
        if config.quantization_bit or found.settings.get("quantization_bit"):
            say("The adapter is merged into the model's 16-bit weights, and not into their 4-bit rounding.")
        write_merged(source, made, pickled)
    else:
        if below := config.merged_adapters:
            say(f"This adapter belongs on top of {' and '.join(below)}, which must stay where it is.")
        write_adapter(source, found.folder, made, pickled)
    model_files.write(made)
    return found.folder


def _find_trained(config: Config) -> Found:
    advice = "Set resume_from_checkpoint, a run's output_dir, or adapter_name_or_path."
    if not (config.resume_from_checkpoint or config.output_dir or config.adapters or config.model_name_or_path):
        raise UserError(f"Nothing to export. {advice}")
    found = find_result(config, refuses_other_base=True)
    if not (found.stack.adapters or found.record):
        raise UserError(f"Nothing to export, since mmsp has not trained {found}. {advice}")
    is_adapter = found.stack.adapters and (not is_sharded(found.folder) or ShardedWeights(found.folder).lora)
    if config.export_adapter and not is_adapter:
        raise UserError(f"export_adapter is set, and {found.folder} holds no LoRA adapter. Remove that key.")
    return found


def _as_trained(found: Found) -> Found:
    """A model with a record is exported with the settings of its run, whatever the config states."""
    values = {"create_new_adapter": not found.config.export_adapter}
    config = found.config.with_values(values)
    if read_record(found.folder):
        for change in changed_settings(found, [*INPUT_SETTINGS, *MODEL_EDITS]):
            say(f"{change} since the run. The export has the value that it was trained with.")
        trained = {key: found.settings[key] for key in ("stage", *INPUT_SETTINGS) if key in found.settings}
        unedited = {key: Config.model_fields[key].default for key in MODEL_EDITS}  # Its own files hold these.
        config = config.with_values(trained | unedited)
    if config.template not in (None, *TEMPLATES):
        say(f"template {config.template} is not one of {', '.join(TEMPLATES)}, so the export keeps the model's own.")
        config = config.with_values({"template": None})
    return replace(found, config=config)
