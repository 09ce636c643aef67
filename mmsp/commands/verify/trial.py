"""Turns a user's config into single SGD steps, whose gradient can be read off the weights that they save."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mmsp.commands.assembly import check_experts, make_method, make_policy, open_source
from mmsp.commands.results.finding import find_start
from mmsp.commands.results.teacher import common_words, find_teacher
from mmsp.commands.train.preparing import Overrides
from mmsp.commands.verify import completions
from mmsp.config import Config
from mmsp.config.keys import BestKeys, ScoreKeys
from mmsp.engines.deepspeed_config import read_json
from mmsp.kernel_choice.choice import Kernels
from mmsp.methods.reference import WithReference
from mmsp.planning.planner import Planner
from mmsp.planning.reuse import Reuse
from mmsp_models.adapters.dora import MAGNITUDE, row_lengths
from mmsp_models.adapters.lora import base_name, first_value, save_lora
from mmsp_models.loading.edited import EditedSource
from mmsp_models.shrinking import save_shrunk

Keys = dict[str, Any]
FP16_LOSS_SCALE = 1024
_LEARNING_RATE = 4096.0  # It is so large that the step, and not the weight, sets the rounding of their difference.
_HALF_LEARNING_RATE = 2.0**24  # The step must dwarf the rounding of a starting weight to half precision.
# With a larger beta, the chance error of a few sums scales whole gradients, in transformers as much as in mmsp.
_HALF_PREF_BETA = 0.005
_MOST_TEACHER_LENGTHS = 2  # A trial's teacher reads at most this many times the student's tokens.
_TEACHER_SEED = 3  # The seeds before it make the policy, the reference, and a second check's policy.
_ONE_SGD_STEP = {
    "optim": "sgd",
    "learning_rate": _LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 1,
    "global_batch_size": 10**6,
    "plot_loss": False,
    "save_strategy": "no",
}
_PRECISION_KEYS = {"bf16", "pure_bf16", "fp16", "attention_kernel", "linear_attention_kernel"}
# In a trial these keys go back to their defaults.
_RESET_KEYS = {
    *_PRECISION_KEYS,
    *("lr_scheduler_kwargs", "weight_decay", "lora_dropout", "vit_lr", "aligner_lr", "loraplus_lr_ratio"),
    *("rope_scaling", "sliding_window", "max_window_layers", "truncation_strategy"),
    *("do_train", "do_eval", "do_predict", "overwrite_cache", "resume_from_checkpoint"),
    *("eval_dataset", "val_size", "val_by_media", "eval_strategy", "eval_steps"),
    *("save_only_model", "save_strategy", "save_steps", "save_safetensors"),
    *("logging_strategy", "logging_steps", "report_to", "use_swanlab"),
    *ScoreKeys.model_fields,
    *BestKeys.model_fields,
}


class EveryPath(Overrides):
    """Makes a trial's short samples take the paths through the code that only long ones would."""

    explains_keys = False

    def planner(self, planner: Planner) -> Planner:
        """Makes the planner recompute layers at every level, although there is room to save their activations."""
        return replace(planner, recomputation_policy=replace(planner.recomputation_policy, mixes=True))

    def kernels(self, kernels: Kernels) -> Kernels:
        return kernels.with_short_tiles()

    def reuse(self, reuse: Reuse) -> Reuse:
        return reuse._replace(least_tokens=0)


def trial_configs(config: Config, folder: Path, real_heads: bool) -> list[Config]:
    """Returns a step in fp32, and one in half precision if the config trains in that.

    Both start from the same weights, which are written into `folder`.
    """
    fp32_keys = _fp32_keys(config, folder, real_heads)
    trials = []
    if config.mode().exact_in_fp32:
        trials.append(fp32_keys)
    if config.bf16 or config.pure_bf16 or config.fp16:
        trials.append(fp32_keys | _half_precision_keys(config, folder))
    first = Config(**trials[0])
    if config.finetuning_type == "lora" and not first.kept_adapter:
        adapter = _save_random_adapter(first, folder / "adapter")
        adapters = ",".join([*first.adapters, str(adapter)])
        trials = [trial | {"adapter_name_or_path": adapters, "create_new_adapter": False} for trial in trials]
    return [Config(**trial) for trial in trials]


def _half_precision_keys(config: Config, folder: Path) -> Keys:
    return config.model_dump(include=_PRECISION_KEYS) | {
        "output_dir": str(folder / "half"),
        "learning_rate": _HALF_LEARNING_RATE,
        "save_strategy": "steps",
        "initial_loss_scale": FP16_LOSS_SCALE,
        "pref_beta": min(config.pref_beta, _HALF_PREF_BETA),
    }


def _fp32_keys(config: Config, folder: Path, real_heads: bool) -> Keys:
    source = open_source(config)
    check_experts(config, source)
    if config.parallel_sizes.per_model > 1:
        make_policy(config)  # The model itself must suit the sizes, and not only its shrunk copy.
    keys: Keys = {key: value for key, value in config.stated().items() if key not in _RESET_KEYS}
    keys |= _ONE_SGD_STEP
    keys |= {
        "output_dir": str(folder / "trained"),
        "max_samples": config.verify_rows,
        "ref_model_adapters": config.ref_model_adapters,  # By default it would get the trial's random adapter too.
        "tokenized_path": str(folder / "samples"),
        "max_skipped_ratio": 1,
        "cutoff_len": min(config.cutoff_len, config.verify_cutoff_len),
    }
    if make_method(config).samples_answers:
        keys |= completions.trial_keys(config)
    if config.has_teacher:
        keys |= _teacher_keys(config, folder, real_heads)
    if config.is_8_bit:
        keys["engine"] = config.engine_name
    if real_heads and config.enable_liger_kernel is None:
        keys["enable_liger_kernel"] = True  # What is faster on the real model need not be so on a shrunk one.
    if config.verify_real_weights:
        keys["model_name_or_path"] = str(source.plain.linked_copy(folder / "model"))
    else:
        keys |= _save_shrunk_models(config, source, folder, real_heads)
    if config.deepspeed:
        keys["deepspeed"] = str(_save_deepspeed_file(config.deepspeed, folder / "deepspeed.json"))
    return keys


def _teacher_keys(config: Config, folder: Path, real_heads: bool) -> Keys:
    """Names the teacher even if it is the starting model, which by default would get the trial's random adapter."""
    teacher = find_teacher(find_start(config)).config
    source = open_source(teacher)
    common_words(open_source(config), source)
    cutoff_len = min(config.cutoff_len, config.verify_cutoff_len)
    keys: dict[str, Any] = {
        "teacher_model": teacher.model_name_or_path,
        "teacher_adapters": teacher.adapters,
        "teacher_quantization_bit": teacher.quantization_bit,
        "teacher_cutoff_len": min(teacher.cutoff_len, _MOST_TEACHER_LENGTHS * cutoff_len),
    }
    if config.has_rewards:
        keys["teacher_kl_coef"] = config.teacher_weight
    if config.verify_real_weights:
        return keys
    ep_size = config.expert_parallel_size
    shrunk = save_shrunk(source, folder / "teacher", config.seed + _TEACHER_SEED, real_heads, ep_size)
    return keys | {"teacher_model": str(shrunk), "teacher_model_revision": None, "teacher_adapters": ()}


def _save_shrunk_models(config: Config, source: EditedSource, folder: Path, real_heads: bool) -> Keys:
    """Saves a small random model of the source's kind, and any reference. Returns the keys that name them."""
    sizes = config.parallel_sizes

    def save(name: str, seed: int) -> str:
        path = save_shrunk(
            source,
            folder / name,
            seed,
            real_heads=real_heads,
            ep_size=sizes.expert,
            tp_size=sizes.tensor,
            stages=sizes.pipeline,
        )
        return str(path)

    keys = {"model_name_or_path": save("model", config.seed), "adapter_name_or_path": None, "ref_model_adapters": ()}
    method = make_method(config)
    if isinstance(method, WithReference) or method.needs_reference:
        keys["ref_model"] = save("reference", config.seed + 1)
    return keys


def _save_deepspeed_file(original: str | dict[str, Any], path: Path) -> Path:
    """Writes a DeepSpeed file with only the user's ZeRO settings, and a fixed loss scale."""
    zero = read_json(original).get("zero_optimization", {})
    path.write_text(json.dumps({"zero_optimization": zero, "fp16": {"loss_scale": FP16_LOSS_SCALE}}))
    return path


def _save_random_adapter(config: Config, folder: Path) -> Path:
    """Saves an adapter whose B is random. A new one's is zero, which would leave A's gradient zero and unchecked."""
    policy = make_policy(config)
    source = policy.source
    assert policy.lora is not None

    def value(name: str, shape: torch.Size) -> torch.Tensor:
        if MAGNITUDE in name:
            module_name, _, _ = name.partition(MAGNITUDE)
            return 1.1 * row_lengths(source.read(f"{module_name}weight"))
        if ".lora_" in name:
            return first_value(name.replace("lora_B", "random"), shape, config.seed) / 8
        return source.read(source.stored_as(base_name(name))).float()

    tensors = []
    for name, parameter in policy.family.model.named_parameters():
        if parameter.requires_grad:
            tensors.append((name, value(name, parameter.shape)))
    folder.mkdir()
    save_lora(policy.lora, tensors, source, folder)
    return folder
