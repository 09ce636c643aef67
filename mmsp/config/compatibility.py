"""LLaMA-Factory's keys that are not mmsp's own: old names, keys that change nothing, and keys that are refused."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from mmsp.errors import UserError

ALIASES = {
    "image_resolution": "image_max_pixels",
    "video_resolution": "video_max_pixels",
    "image_dir": "media_dir",
    "use_unsloth_gc": "offload_activations",
    "evaluation_strategy": "eval_strategy",
}
NOTICED = {
    "flash_attn": "mmsp uses the fastest attention kernel that works, or the one that attention_kernel names",
    "use_reentrant_gc": "mmsp chooses how layers are recomputed",
    "gradient_checkpointing_kwargs": "mmsp chooses how layers are recomputed",
    "per_device_eval_batch_size": "evaluation is split into micro-batches, and generation has generation_batch_size",
    "preprocessing_batch_size": "mmsp sizes its own chunks",
    "ddp_find_unused_parameters": "every rank runs the same modules",
    "dataloader_pin_memory": "what goes to a GPU is always pinned",
    "export_size": "a file holds about 4 GiB",
    "export_device": "exporting runs on the CPU",
    "export_legacy_format": "weights are always safetensors",
    "infer_backend": "mmsp generates with its own sequence-parallel code",
    "trust_remote_code": "only the model classes of transformers itself are run",
}
# From the start of a key's name to what it would turn on.
REFUSED = {
    "quantization": "quantisation",
    "fp8": "fp8",
    "use_galore": "GaLore",
    "galore": "GaLore",
    "ppo": "PPO",
    "reward_model": "PPO",
    "export_quantization": "quantisation",
    "use_dora": "DoRA",
    "pissa": "PiSSA",
    "loraplus": "LoRA+",
    "use_badam": "BAdam",
    "use_apollo": "APOLLO",
    "use_unsloth": "Unsloth",
    "neftune": "NEFTune",
    "streaming": "streamed datasets",
    "audio": "audio",
}
# Environment variables of LLaMA-Factory and ms-swift that would change the data.
VARIABLES = {
    "USE_MODELSCOPE_HUB USE_OPENMIND_HUB": "mmsp reads local folders and the Hugging Face Hub",
    "IMAGE_PLACEHOLDER VIDEO_PLACEHOLDER": "the placeholders are always <image> and <video>",
    "MAX_PIXELS MIN_PIXELS IMAGE_MAX_TOKEN_NUM IMAGE_MIN_TOKEN_NUM": "set image_max_pixels or image_min_pixels",
    "VIDEO_MAX_PIXELS VIDEO_TOTAL_PIXELS VIDEO_MAX_TOKEN_NUM": "set video_max_pixels",
    "VIDEO_MIN_PIXELS VIDEO_MIN_TOKEN_NUM": "set video_min_pixels",
    "FPS NFRAMES FPS_MAX_FRAMES FPS_MIN_FRAMES": "set video_fps or video_maxlen",
    "ROOT_IMAGE_DIR": "set media_dir",
}
LEAST_AREA = 4 * 28 * 28  # Four tokens, the least that Qwen's own preprocessing gives a picture.
_LONGEST_SIDE = 8192
# LLaMA-Factory reads a null in these as "off", and mmsp as the default.
_OFF_IF_NULL = {"max_grad_norm": "0", "freeze_vision_tower": "false", "freeze_multi_modal_projector": "false"}


def _check_resolution(key: str, value: Any) -> list[str]:
    """Early versions of LLaMA-Factory took it for a picture's longer side, and later ones for its area."""
    try:
        number = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return []  # The key's own check names it.
    advice = f"For a side of {number} pixels, write {ALIASES[key]}: {number**2}."
    if 0 < number < LEAST_AREA:
        raise UserError(
            f"{key} is {number}. Older versions of LLaMA-Factory read that as the length of a side, but it is now an "
            f"area, which would leave a picture fewer than four tokens. {advice}"
        )
    return [f"{key} is read as an area, and not as a side. {advice}"] if number <= _LONGEST_SIDE else []


def translate(values: Mapping[str, Any], known: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The values under mmsp's own keys, and notices. Of two names for one key, the later counts.

    A null value stands for the key's default, except in `enable_thinking`, where it is a third choice.
    """
    own: dict[str, Any] = {}
    names: dict[str, str] = {}
    notices = []
    for name, value in values.items():
        key = ALIASES.get(name, name)
        if key in known:
            if own.get(key) is not None:
                notices.append(f"{names[key]} changes nothing: {name} is the same key, and comes later.")
            own[key], names[key] = value, name
        elif key in NOTICED:
            notices.append(f"{key} changes nothing: {NOTICED[key]}.")
        elif feature := next((name for start, name in REFUSED.items() if key.startswith(start)), None):
            if value not in (None, False, "false", "False"):
                raise UserError(f"{key}: mmsp does not support {feature}. Remove the key.")
        elif key != "local_rank":  # Launchers add it; the environment says the same.
            close = difflib.get_close_matches(key, [*known, *NOTICED], n=1)
            raise UserError(f"Unknown key {key}." + (f" Did you mean {close[0]}?" if close else ""))
    for key, name in names.items():
        if name in ("image_resolution", "video_resolution"):
            notices += _check_resolution(name, own[key])
        if own[key] is None and key in _OFF_IF_NULL:
            notices.append(f"{key} is null, so it has its default. To turn it off, write {_OFF_IF_NULL[key]}.")
    return {key: value for key, value in own.items() if value is not None or key == "enable_thinking"}, notices
