"""Reads the arguments that ms-swift and LLaMA-Factory leave beside what they have trained."""

from pathlib import Path
from typing import Any

import yaml

from mmsp_models.errors import ModelError
from mmsp_models.weights.source import read_settings
from mmsp_models.weights.tokenizer_files import AddedToken, read_added_tokens

SWIFT_FILE = "args.json"
FACTORY_FILE = "training_args.yaml"


def swift_args(folder: Path) -> dict[str, Any]:
    """Returns ms-swift's arguments, which it writes into every checkpoint. Another folder has none."""
    args = read_settings(folder / SWIFT_FILE)
    return args if {"model_type", "template"} <= args.keys() else {}


def factory_args(folder: Path) -> dict[str, Any]:
    """Returns LLaMA-Factory's keys. Only its web interface writes them, into the folder above the checkpoints."""
    file = folder / FACTORY_FILE
    if not file.is_file() and folder.name.startswith("checkpoint-"):
        file = folder.parent / FACTORY_FILE
    if not file.is_file():
        return {}
    try:
        args = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError):  # The parser's message would quote a line, which may hold a token.
        raise ModelError(f"Cannot read {file} as YAML. Copy it again, or remove it.") from None
    return args if isinstance(args, dict) and "finetuning_type" in args else {}


def adapter_tokens(folder: Path) -> list[AddedToken]:
    """Returns the added tokens of a trained model. ms-swift saves no tokenizer, and lists the new ones without ids."""
    tokens = read_added_tokens(folder)
    if tokens:
        return tokens
    return [AddedToken(content, special=True) for content in swift_args(folder).get("new_special_tokens") or ()]
