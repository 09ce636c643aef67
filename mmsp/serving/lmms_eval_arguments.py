"""Turns lmms-eval's `--model_args` into mmsp's keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmsp.config import Config
from mmsp.config.parsing import load_for_command
from mmsp.config.paths import check_paths
from mmsp.console import say
from mmsp.errors import UserError
from mmsp_processors.errors import RowError
from mmsp_processors.formats.options import read_options

# These are the arguments of lmms-eval's Qwen classes, each with the keys that it sets.
_OTHER_NAMES = {
    "pretrained": ("model_name_or_path",),
    "system_prompt": ("default_system",),
    "fps": ("video_fps",),
    "max_pixels": ("image_max_pixels", "video_max_pixels"),
    "min_pixels": ("image_min_pixels", "video_min_pixels"),
    "max_num_frames": ("video_maxlen",),
}
# lmms-eval or its users pass these to every model. Each has the values that need no notice, and the reason for others.
_IDLE: dict[str, tuple[tuple[Any, ...], str]] = {
    "batch_size": ((1, "1"), "generation_batch_size says how many requests are answered together"),
    "max_batch_size": ((), "generation_batch_size says how many requests are answered together"),
    "device": (("cuda",), "mmsp takes all GPUs in CUDA_VISIBLE_DEVICES, or else the CPU"),
    "device_map": (("auto",), "mmsp takes all GPUs in CUDA_VISIBLE_DEVICES, or else the CPU"),
    "attn_implementation": ((), "mmsp uses the fastest kernels that work, or the one that attention_kernel names"),
    "use_cache": ((True,), "mmsp always keeps the keys and values"),
    "interleave_visuals": ((False,), "images and videos stand where the task's messages put them"),
}
_KEYS_OF_THE_TASKS = (
    "dataset",
    "eval_dataset",
    "dataset_dir",
    "val_size",
    "max_samples",
    "max_predict_samples",
    "tokenized_path",
    "subtitles",
    "eval_metrics",
    "score_by",
    "reward_model",
    "best_of_n_dir",
)


@dataclass(frozen=True)
class ModelArguments:
    config: Config
    video_options: dict[str, Any]  # What holds for every video and has no key, under qwen-vl-utils' names.


def read_model_arguments(arguments: Mapping[str, Any]) -> ModelArguments:
    stated = _without_idle(arguments)
    video_options = _pop_video_options(stated)
    config = load_for_command("predict", None, _with_own_names(stated))
    for key in _KEYS_OF_THE_TASKS:
        if config.states(key):
            raise UserError(f"--model_args sets {key}, but lmms-eval chooses the rows and scores them. Remove it.")
    if config.num_return_sequences > 1:
        raise UserError(
            "--model_args sets num_return_sequences, but lmms-eval takes one answer for each request. Remove it, or "
            "use mmsp predict."
        )
    if not (config.model_name_or_path or config.adapters or config.output_dir or config.resume_from_checkpoint):
        raise UserError("--model_args names no model. Write --model_args pretrained=FOLDER.")
    check_paths(config, "predict")
    for notice in config.foreign_notices:  # The prediction gets only the keys that the config keeps.
        say(notice)
    return ModelArguments(config, video_options)


def _without_idle(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the arguments that change nothing. In those of lmms-eval's Qwen classes, None stands for no value."""
    stated = {name: None if value in ("None", "null") else value for name, value in arguments.items()}
    for name in (*_OTHER_NAMES, *_IDLE, "total_pixels", "enable_thinking"):
        if stated.get(name) is None:
            stated.pop(name, None)
    for name, (usual_values, reason) in _IDLE.items():
        if name in stated and stated.pop(name) not in usual_values:
            say(f"{name} changes nothing: {reason}.")
    return stated


def _pop_video_options(stated: dict[str, Any]) -> dict[str, Any]:
    """Removes the arguments that no key stands for, and returns them as a video's options.

    As in lmms-eval's qwen3_vl, `max_num_frames` is only a limit beside a frame rate or `total_pixels`. Alone, it is the
    number of frames that every video gets.
    """
    is_only_a_limit = any(name in stated for name in ("fps", "video_fps", "total_pixels"))
    names = {"total_pixels": "total_pixels"}
    if not is_only_a_limit and "video_maxlen" not in stated:
        names["max_num_frames"] = "nframes"
    try:
        return read_options({name: stated.pop(name, None) for name in names}, names)
    except RowError as error:
        raise UserError(f"--model_args is wrong: {error}.") from None


def _with_own_names(stated: Mapping[str, Any]) -> dict[str, Any]:
    keys = {}
    for name, value in stated.items():
        for key in _OTHER_NAMES.get(name, (name,)):
            if key != name and key in stated:
                raise UserError(f"--model_args has {name} and {key}, and the first sets the second. Keep one of them.")
            keys[key] = value
    return keys
