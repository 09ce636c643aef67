"""The settings of a trained model that has no record, as far as its other files tell them."""

from pathlib import Path
from typing import Any

from mmsp.checkpoints.model_record import read_record
from mmsp.checkpoints.stacking import is_whole_model
from mmsp.serving.processor import read_limits
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.weights.source import Source


def settings_in_files(folder: Path, base: Source) -> dict[str, Any]:
    """Returns values for the keys in `MODEL_SETTINGS`. `folder` holds `base` itself, or an adapter of it."""
    if not issubclass(base.family, VisionLanguageFamily):
        return {}
    return read_limits(folder, base.family, base.own_config)


def is_trained_elsewhere(folder: Path) -> bool:
    """Whether another program has fine-tuned the model or the adapter in the folder."""
    if read_record(folder):
        return False
    if is_whole_model(folder):
        return (folder / "training_args.bin").exists()
    # An adapter that release 0.1 exported has no record. Only mmsp puts this file beside an adapter.
    return not (folder / "generation_config.json").exists()
