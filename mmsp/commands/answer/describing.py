"""Describes the model, the data and the settings that a set of answers comes from, for `mmsp_scores.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmsp.commands.results.describing import absolute
from mmsp.config import Config
from mmsp.config.effects import INPUT_SETTINGS, MODEL_EDITS, QUANTISATION_SETTINGS
from mmsp.config.keys import GenerationKeys
from mmsp.scoring.columns import Columns
from mmsp_processors.formats.dataset import Dataset

_OTHER_SETTINGS = (
    "bf16",
    "fp16",
    "eval_metrics",
    "score_by",
    "eval_on_each_dataset",
    "num_return_sequences",
    "reward_model",
)
_NO_EFFECT_ON_TOKENS = {"skip_special_tokens", "generation_batch_size", "num_return_sequences", "logprobs"}


def decoding_settings(config: Config) -> dict[str, Any]:
    """Returns the keys of generation that the answers' tokens depend on."""
    keys = set(GenerationKeys.model_fields) - _NO_EFFECT_ON_TOKENS
    if config.samples:
        keys.add("seed")
    else:
        keys -= {"temperature", "top_p", "top_k"}
    # Answers from before `stop_strings` have no value for it, which must compare equal to having none.
    stop_strings = list(config.stop_strings) or None
    return config.model_dump(include=keys) | {"do_sample": config.samples, "stop_strings": stop_strings}


def describe_settings(config: Config) -> dict[str, Any]:
    keys = {*INPUT_SETTINGS, *QUANTISATION_SETTINGS, *MODEL_EDITS, *_OTHER_SETTINGS}
    return config.model_dump(mode="json", include=keys) | decoding_settings(config)


def describe_model(config: Config, identity: Mapping[str, Any]) -> dict[str, Any]:
    """`identity` holds digests of the model's files, under the names that messages give them."""
    return {
        "model_name_or_path": absolute(config.model_name_or_path or ""),
        "adapter_name_or_path": ",".join(absolute(name) for name in config.adapters) or None,
        "identity": dict(identity),
    }


def describe_dataset(config: Config, dataset: Dataset, columns: Columns) -> dict[str, Any]:
    return {
        "source": dataset.hub.repository if dataset.hub else dataset.file_name,
        "dataset_dir": str(Path(config.dataset_dir).resolve()) if dataset.described else None,
        "rows": len(columns.rows),
        "column_digests": columns.digests,
    }
