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
    "per_device_eval_batch_size": "evaluation is planned in rounds, as training is",
    "preprocessing_batch_size": "mmsp sizes its own chunks",
    "ddp_find_unused_parameters": "every rank runs the same modules",
    "dataloader_pin_memory": "what goes to a GPU is always pinned",
    "export_size": "a file holds about 4 GiB",
    "export_device": "exporting runs on the CPU",
    "export_legacy_format": "weights are always safetensors",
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
    "do_predict": "generation",
    "predict_with_generate": "generation",
    "audio": "audio",
}


def translate(values: Mapping[str, Any], known: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The values under mmsp's own keys, and notices. A null value stands for the key's default."""
    own: dict[str, Any] = {}
    notices = []
    for key, value in values.items():
        key = ALIASES.get(key, key)
        if key in known:
            own[key] = value
        elif key in NOTICED:
            notices.append(f"{key} changes nothing: {NOTICED[key]}.")
        elif feature := next((name for start, name in REFUSED.items() if key.startswith(start)), None):
            if value not in (None, False, "false", "False"):
                raise UserError(f"{key}: mmsp does not support {feature}. Remove the key.")
        elif key != "local_rank":  # Launchers add it; the environment says the same.
            close = difflib.get_close_matches(key, [*known, *NOTICED], n=1)
            raise UserError(f"Unknown key {key}." + (f" Did you mean {close[0]}?" if close else ""))
    return {key: value for key, value in own.items() if value is not None}, notices
