"""Turns a user's config into single SGD steps, whose gradient can be read off the weights that they save."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmsp.commands.assembly import check_experts, make_policy, open_source
from mmsp.commands.train.preparing import Overrides
from mmsp.config import Config
from mmsp.config.keys import BestKeys, ScoreKeys
from mmsp.engines.deepspeed_config import read_json
from mmsp.kernel_choice.choice import Kernels
from mmsp.planning.planner import Planner
from mmsp_models.adapters.dora import MAGNITUDE, row_lengths
from mmsp_models.adapters.lora import base_name, first_value, save_lora
from mmsp_models.shrinking import save_shrunk

_LEARNING_RATE = 4096.0  # So large that the step, and not the weight, sets the rounding of their difference.
FP16_LOSS_SCALE = 1024
_PLAIN_SGD = {"optim": "sgd", "learning_rate": _LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
_ONE_STEP = _PLAIN_SGD | {"max_steps": 1, "global_batch_size": 10**6, "plot_loss": False, "save_strategy": "no"}
# These go back to their defaults.
_DROPPED = (
    "lr_scheduler_kwargs weight_decay lora_dropout bf16 pure_bf16 fp16 do_train do_eval eval_dataset val_size "
    "eval_strategy eval_steps logging_steps rope_scaling sliding_window max_window_layers overwrite_cache "
    "attention_kernel save_only_model save_strategy save_steps resume_from_checkpoint report_to do_predict "
    "use_swanlab vit_lr aligner_lr loraplus_lr_ratio save_safetensors logging_strategy "
    "linear_attention_kernel "
    f"val_by_media {' '.join([*ScoreKeys.model_fields, *BestKeys.model_fields])}"
)


class EveryPath(Overrides):
    """Makes a trial's short samples take the paths through the code that only long ones would."""

    explains_keys = False

    def planner(self, planner: Planner) -> Planner:
        """Layers are recomputed at every level, although there is room to keep them."""
        return replace(planner, recomputation_policy=replace(planner.recomputation_policy, mixes=True))

    def kernels(self, kernels: Kernels) -> Kernels:
        return kernels.with_short_tiles()


def trial_configs(config: Config, folder: Path, real_heads: bool) -> list[Config]:
    """A step in fp32, and one in half precision if the config trains in that. Both start from the same weights."""
    keys = _fp32_keys(config, folder, real_heads)
    trials = [keys] if config.mode().exact_in_fp32 else []
    if config.bf16 or config.pure_bf16 or config.fp16:
        half = config.model_dump(include={"bf16", "pure_bf16", "fp16", "attention_kernel", "linear_attention_kernel"})
        # The step must dwarf the rounding of a starting weight to half precision.
        half |= {"output_dir": str(folder / "half"), "learning_rate": 2.0**24, "save_strategy": "steps"}
        half |= {"initial_loss_scale": FP16_LOSS_SCALE}
        # Otherwise the chance error of a few sums scales whole gradients, in transformers as much as in mmsp.
        trials.append(keys | half | {"pref_beta": min(config.pref_beta, 0.005)})
    if config.finetuning_type == "lora" and not (first := Config(**trials[0])).kept_adapter:
        adapters = ",".join([*first.adapters, str(_random_adapter(first, folder / "adapter"))])
        trials = [trial | {"adapter_name_or_path": adapters, "create_new_adapter": False} for trial in trials]
    return [Config(**trial) for trial in trials]


def _fp32_keys(config: Config, folder: Path, real_heads: bool) -> dict[str, Any]:
    check_experts(config, source := open_source(config))
    if config.parallel_sizes.per_model > 1:
        make_policy(config)  # The model itself must suit the sizes, and not only its shrunk copy.
    keys: dict[str, Any] = {key: value for key, value in config.stated().items() if key not in _DROPPED.split()}
    keys |= _ONE_STEP | {"output_dir": str(folder / "trained"), "max_samples": config.verify_rows}
    keys["ref_model_adapters"] = config.ref_model_adapters  # By default it would get the trial's random adapter too.
    keys |= {"tokenized_path": str(folder / "samples"), "max_skipped_ratio": 1}
    keys |= {"cutoff_len": min(config.cutoff_len, config.verify_cutoff_len)}
    keys |= {"engine": config.engine_name} if config.is_8_bit else {}
    if real_heads and config.enable_liger_kernel is None:
        keys["enable_liger_kernel"] = True  # What is faster on the real model need not be so on a shrunk one.
    if config.verify_real_weights:
        keys["model_name_or_path"] = str(source.plain.linked_copy(folder / "model"))
    else:
        sizes = config.parallel_sizes
        shrunk = partial(
            save_shrunk,
            source,
            real_heads=real_heads,
            ep_size=sizes.expert,
            tp_size=sizes.tensor,
            stages=sizes.pipeline,
        )
        keys["model_name_or_path"] = str(shrunk(folder / "model", config.seed))
        keys |= {"adapter_name_or_path": None, "ref_model_adapters": ()}
        if config.stage in ("dpo", "kto"):
            keys["ref_model"] = str(shrunk(folder / "reference", config.seed + 1))
    if config.deepspeed:
        keys["deepspeed"] = str(folder / "deepspeed.json")
        zero = read_json(config.deepspeed).get("zero_optimization", {})
        settings = {"zero_optimization": zero, "fp16": {"loss_scale": FP16_LOSS_SCALE}}
        Path(keys["deepspeed"]).write_text(json.dumps(settings))
    return keys


def _random_adapter(config: Config, folder: Path) -> Path:
    """A new adapter's B is zero, which would leave the gradient of A zero and unchecked."""
    policy = make_policy(config)
    source = policy.source
    assert policy.lora is not None

    def value(name: str, shape: torch.Size) -> torch.Tensor:
        if MAGNITUDE in name:
            return 1.1 * row_lengths(source.read(f"{name.partition(MAGNITUDE)[0]}weight"))
        if ".lora_" in name:
            return first_value(name.replace("lora_B", "random"), shape, config.seed) / 8
        return source.read(source.stored_as(base_name(name))).float()

    folder.mkdir()
    tensors = [(name, value(name, p.shape)) for name, p in policy.family.model.named_parameters() if p.requires_grad]
    save_lora(policy.lora, tensors, source, folder)
    return folder
