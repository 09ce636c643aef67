"""Copies the source's tokenizer, processor, chat template and generation config, with a run's settings in them."""

import copy
from dataclasses import dataclass
from pathlib import Path

from mmsp.checkpoints.model_files.budget import Budget
from mmsp.checkpoints.model_files.chat_template import Prompting, Settings, adapt_chat
from mmsp.checkpoints.model_files.processor import name_processors, set_limits
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.weights.model_config import spell_settings
from mmsp_models.weights.saving import copy_model_files
from mmsp_models.weights.source import Source, read_settings
from mmsp_models.weights.tokenizer_files import TEMPLATE_FILE
from mmsp_processors.media.description import MediaLimits

_SETTINGS_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)


@dataclass(frozen=True)
class ModelFiles:
    source: Source
    edited: dict[str, str]  # The text of each file that differs from the source's.

    def write(self, folder: Path) -> None:
        copy_model_files(self.source, folder)
        for name, text in self.edited.items():
            (folder / name).write_text(text, encoding="utf-8")


def edit_model_files(
    source: Source, prompting: Prompting | None, limits: MediaLimits | None, budget: Budget | None
) -> ModelFiles:
    """Without `prompting` the source's chat template stays, and without `limits` its pixel limits and frame rate."""
    before: Settings = {name: read_settings(source.folder / name) for name in _SETTINGS_FILES}
    template = source.folder / TEMPLATE_FILE
    before[TEMPLATE_FILE] = {"chat_template": template.read_text(encoding="utf-8")} if template.is_file() else {}
    files = copy.deepcopy(before)
    if prompting:
        adapt_chat(files, source, prompting)
    if issubclass(source.family, VisionLanguageFamily):
        name_processors(files, source.family)
        if limits:
            set_limits(files, source.family, source.config, limits, budget or Budget())
    edited = {
        name: settings["chat_template"] if name == TEMPLATE_FILE else spell_settings(settings)
        for name, settings in files.items()
        if settings != before[name]
    }
    return ModelFiles(source, edited)
