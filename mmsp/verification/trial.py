"""Turns a user's config into one SGD step, whose gradient can be read off the weights that it saves."""

import json
from pathlib import Path
from typing import Any

import torch

from mmsp.config import Config
from mmsp.engines.deepspeed_config import read_json
from mmsp.trainer.policy import design_policy, open_source
from mmsp_models.lora import base_name, first_value, save_lora
from mmsp_models.shrinking import save_shrunk

LEARNING_RATE = 4096.0  # So large that the step, and not the weight, sets the rounding of their difference.
_ONE_STEP = {
    "optim": "sgd",
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 1,
    "global_batch_size": 10**6,
    "plot_loss": False,
}
# These go back to their defaults.
_DROPPED = (
    "lr_scheduler_kwargs weight_decay lora_dropout bf16 pure_bf16 fp16 do_train do_eval eval_dataset val_size "
    "eval_strategy eval_steps logging_steps rope_scaling overwrite_cache "
    "save_strategy save_steps resume_from_checkpoint report_to"
)


def trial_config(config: Config, folder: Path) -> Config:
    source = open_source(config)
    keys: dict[str, Any] = {key: value for key, value in config.stated().items() if key not in _DROPPED.split()}
    keys |= _ONE_STEP | {"output_dir": str(folder / "trained"), "max_samples": config.verify_rows}
    keys |= {"tokenized_path": str(folder / "samples"), "max_skipped_ratio": 1}
    keys |= {"cutoff_len": min(config.cutoff_len, config.verify_cutoff_len)}
    keys |= {"bf16": config.sequence_parallel_mode == "ring-flash-attn"}  # It has no fp32.
    if config.verify_real_weights:
        keys["model_name_or_path"] = str(source.linked_copy(folder / "model"))
    else:
        keys |= {"model_name_or_path": str(save_shrunk(source, folder / "model", seed=0)), "adapter_name_or_path": None}
        if config.stage in ("dpo", "kto"):
            keys["ref_model"] = str(save_shrunk(source, folder / "reference", seed=1))
    if config.deepspeed:
        keys["deepspeed"] = str(folder / "deepspeed.json")
        Path(keys["deepspeed"]).write_text(
            json.dumps({"zero_optimization": read_json(config.deepspeed).get("zero_optimization", {})})
        )
    trial = Config(**keys)
    if trial.finetuning_type == "lora" and not trial.adapter_name_or_path:
        return Config.model_validate(keys | {"adapter_name_or_path": str(_random_adapter(trial, folder / "adapter"))})
    return trial


def _random_adapter(config: Config, folder: Path) -> Path:
    """A new adapter's B is zero, which would leave the gradient of A zero and unchecked."""
    source = open_source(config)
    policy = design_policy(config, source)
    assert policy.lora is not None

    def value(name: str, shape: torch.Size) -> torch.Tensor:
        if ".lora_" in name:
            return first_value(name.replace("lora_B", "random"), shape, config.seed) / 8
        return source.read(source.stored_as(base_name(name))).float()

    folder.mkdir()
    tensors = [(name, value(name, p.shape)) for name, p in policy.adapter.model.named_parameters() if p.requires_grad]
    save_lora(policy.lora, tensors, source, folder)
    return folder
