"""Reads the settings of a trained model that has no record, as far as its other files tell them."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mmsp.checkpoints.model_files.processor import read_limits
from mmsp.checkpoints.model_record import Base, ModelRecord, read_record
from mmsp.checkpoints.stacking import is_whole_model
from mmsp.config.effects import INPUT_SETTINGS, QUANTISATION_SETTINGS
from mmsp.config.swift.table import TEMPLATES as SWIFT_TEMPLATES
from mmsp.console import say
from mmsp.errors import UserError
from mmsp_models.adapters.config import CONFIG_FILE
from mmsp_models.adapters.trainer_args import factory_args, swift_args
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.weights.source import Source, read_settings
from mmsp_processors.text.templates import TEMPLATES, WITHOUT_BLOCK

_SWIFT_HYBRIDS = ("qwen3", "qwen3_5", "qwen3_8")  # With these it answers without thinking, unless it is told to.
# The keys for the entries of its `model_kwargs`.
_SWIFT_LIMITS = {
    "min_pixels": "image_min_pixels",
    "max_pixels": "image_max_pixels",
    "video_min_pixels": "video_min_pixels",
    "video_max_pixels": "video_max_pixels",
    "fps": "video_fps",
    "fps_max_frames": "video_maxlen",
}
_SWIFT_TOKEN_LIMITS = {
    "image_min_token_num": "image_min_pixels",
    "image_max_token_num": "image_max_pixels",
    "video_min_token_num": "video_min_pixels",
    "video_max_token_num": "video_max_pixels",
}
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/(\w+)/?")


def settings_in_files(folder: Path, base: Source) -> dict[str, Any]:
    """Returns values for the keys in `MODEL_SETTINGS`. `folder` holds `base` itself, or an adapter of it."""
    if args := swift_args(folder):
        return _checked(_swift_prompting(args, folder) | _swift_limits(args, base) | _swift_bits(args), folder)
    if args := factory_args(folder):
        return _checked(_factory_settings(args, folder), folder)
    if not issubclass(base.family, VisionLanguageFamily):
        return {}
    return read_limits(folder, base.family, base.own_config)


def _checked(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Leaves out what the other program had no value for, and what does not apply to a whole model."""
    unused = QUANTISATION_SETTINGS if is_whole_model(folder) else []
    stated = {key: value for key, value in settings.items() if value is not None and key not in unused}
    try:
        return ModelRecord(settings=stated).settings
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"The arguments beside {folder} give a wrong {first['loc'][-1]}: {first['msg']}.") from None


def _say_unknown_template(name: str, program: str, folder: Path) -> None:
    say(f"Warning: {folder} was trained with {program}'s template {name}, which mmsp lacks, so its prompts may differ.")


def _swift_prompting(args: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings = {"cutoff_len": args.get("max_length")}
    if args.get("use_chat_template") is False:
        return settings
    name = args["template"]
    if name not in SWIFT_TEMPLATES:
        _say_unknown_template(name, "ms-swift", folder)
    thinking = args.get("enable_thinking")
    if thinking is None and name in _SWIFT_HYBRIDS:
        if args.get("response_prefix") is not None:
            thinking = "</think>" not in args["response_prefix"]
        else:
            thinking = "enable_thinking" not in args  # Releases from before that argument let the model think.
    template = SWIFT_TEMPLATES.get(name)
    return settings | {"template": template, "default_system": args.get("system"), "enable_thinking": thinking}


def _swift_limits(args: dict[str, Any], base: Source) -> dict[str, Any]:
    """Limits that ms-swift took from environment variables are in none of its files."""
    if not issubclass(base.family, VisionLanguageFamily):
        return {}
    vision = base.own_config.vision_config
    token_pixels = (vision.patch_size * vision.spatial_merge_size) ** 2
    stated = {name.lower(): value for name, value in (args.get("model_kwargs") or {}).items()}
    limits = {key: stated[name] for name, key in _SWIFT_LIMITS.items() if name in stated}
    limits |= {key: int(stated[name]) * token_pixels for name, key in _SWIFT_TOKEN_LIMITS.items() if name in stated}
    if most := args.get("max_pixels"):
        limits["image_max_pixels"] = min(most, int(limits.get("image_max_pixels", most)))
    return limits


def _swift_bits(args: dict[str, Any]) -> dict[str, Any]:
    if (args.get("quant_method"), args.get("quant_bits")) != ("bnb", 4):
        return {}
    return {
        "quantization_bit": 4,
        "quantization_type": args.get("bnb_4bit_quant_type"),
        "double_quantization": args.get("bnb_4bit_use_double_quant"),
    }


def _factory_settings(args: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings = {key: args.get(key) for key in INPUT_SETTINGS}
    settings["enable_thinking"] = args.get("enable_thinking", True)
    name = args.get("template")
    if name and name not in TEMPLATES:
        _say_unknown_template(name, "LLaMA-Factory", folder)
    settings["template"] = WITHOUT_BLOCK.get(name, name) if name in TEMPLATES else None
    if args.get("quantization_bit") == 4 and args.get("quantization_method", "bnb") in ("bnb", "bitsandbytes"):
        settings |= {key: args.get(key) for key in QUANTISATION_SETTINGS}
    return settings


def base_in_files(folder: Path) -> Base:
    """Returns the model that an adapter names. Another machine's copy of a hub's model stands for that model."""
    config = read_settings(folder / CONFIG_FILE)
    name = config.get("base_model_name_or_path") or ""
    if Path(name).is_absolute() and not Path(name).is_dir():
        if cached := _IN_HUB_CACHE.fullmatch(name):
            return Base(name=f"{cached[1]}/{cached[2]}", revision=cached[3])
        args = swift_args(folder)  # It gives peft the folder that it downloaded the model into.
        if args.get("model") and not Path(args["model"]).is_absolute():
            return Base(name=args["model"], revision=args.get("model_revision"))
    return Base(name=name, revision=config.get("revision"))


def is_trained_elsewhere(folder: Path) -> bool:
    """Whether another program has fine-tuned the model or the adapter in the folder."""
    if read_record(folder):
        return False
    if is_whole_model(folder):  # LLaMA-Factory's export has the second file.
        return any((folder / name).exists() for name in ("training_args.bin", "Modelfile"))
    # An adapter that release 0.1 exported has no record. Only mmsp puts this file beside an adapter.
    return not (folder / "generation_config.json").exists()
