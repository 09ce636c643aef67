"""Keys that a config sets and that have no effect in it, and variables that only other trainers read."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

from mmsp.config.compatibility import LEAST_AREA, VARIABLES, changes_nothing
from mmsp.config.keys import BestKeys, GenerationKeys
from mmsp_processors.text.templates import TEMPLATES, WITHOUT_BLOCK

if TYPE_CHECKING:
    from mmsp.config.settings import Config

_Rule = tuple[str, Any, str]  # Keys between spaces, whether they have no effect, and the reason.
_LORA_SHAPE = "lora_rank lora_alpha lora_target use_rslora use_dora additional_target"
_REFERENCE = "ref_model ref_model_adapters ref_model_quantization_bit"
_ADAM = "adam_beta1 adam_beta2 adam_epsilon"
_VISION = """
image_max_pixels image_min_pixels video_max_pixels video_min_pixels video_fps video_maxlen video_backend decode_timeout
check_media allow_urls media_dir skip_media group_by_media vision_scope feature_cache_gb freeze_vision_tower
freeze_multi_modal_projector vit_lr aligner_lr
"""
_SWANLAB = "swanlab_project swanlab_workspace swanlab_run_name swanlab_mode swanlab_logdir swanlab_api_key"


def _method_rules(config: "Config") -> Iterator[_Rule]:
    is_dpo = config.stage == "dpo"
    is_lora = config.finetuning_type == "lora"
    stage = f"stage is {config.stage}"
    kind = f"finetuning_type is {config.finetuning_type}"
    yield f"{_LORA_SHAPE} lora_dropout loraplus_lr_ratio", not is_lora, kind
    layers = "freeze_trainable_layers freeze_trainable_modules freeze_extra_modules"
    yield layers, config.finetuning_type != "freeze", kind
    yield "create_new_adapter", config.create_new_adapter and not config.adapters, "adapter_name_or_path is not set"
    has_bits = config.quantization_bit or config.ref_model_quantization_bit
    yield "quantization_type double_quantization", not has_bits, "quantization_bit is not set"
    yield "resize_vocab", config.extends_vocabulary and not config.resize_vocab, "new tokens turn it on"
    yield "vit_lr", config.freeze_vision_tower or config.train_mm_proj_only, "the vision tower is frozen"
    yield "aligner_lr", config.freeze_multi_modal_projector and not config.train_mm_proj_only, "the projector is frozen"
    yield _LORA_SHAPE, config.kept_adapter, "the adapter in adapter_name_or_path keeps its own shape and scale"
    yield "lora_dropout", config.lora_dropout and not config.predicts_tokens, "dropout is off in preference stages"
    freezes = "freeze_vision_tower freeze_multi_modal_projector freeze_language_model"
    yield freezes, config.train_mm_proj_only, "train_mm_proj_only is set"
    yield f"pref_beta pref_ftx {_REFERENCE}", config.stage not in ("dpo", "kto"), stage
    yield "pref_loss dpo_label_smoothing simpo_gamma", not is_dpo, stage
    yield "kto_chosen_weight kto_rejected_weight", config.stage != "kto", stage
    yield "simpo_gamma", config.pref_loss != "simpo", f"pref_loss is {config.pref_loss}"
    yield _REFERENCE, is_dpo and config.pref_loss in ("orpo", "simpo"), f"{config.pref_loss} has no reference"
    yield "ref_model_quantization_bit", not config.ref_model, "without ref_model, quantization_bit applies"
    yield "model_revision", os.path.isdir(config.model_name_or_path), "model_name_or_path is a local folder"


def _data_rules(config: "Config") -> Iterator[_Rule]:
    yield "default_system enable_thinking", config.stage == "pt", "stage pt trains text without a chat template"
    yield "mask_history", config.stage != "sft", f"stage is {config.stage}"
    template = TEMPLATES.get(config.template or "")
    if template and not template.thinks:
        has = "always has an empty" if config.template in WITHOUT_BLOCK else "has no"
        yield "enable_thinking", True, f"the template {config.template} {has} thinking block"
    wants_packs = config.packing or config.neat_packing
    yield "packing neat_packing", wants_packs and not config.packs, "only the stages sft and pt pack rows"
    yield "packing", config.packing is False and config.packs, "neat_packing turns it on"
    is_alone = len(config.dataset) == 1 and config.mix_strategy != "concat"
    yield "mix_strategy interleave_probs", is_alone, "there is only one dataset"
    yield "data_seed", config.disable_shuffling, "disable_shuffling is set"
    is_stored = config.tokenized_path and not (config.dataset or config.eval_dataset)
    yield "max_samples dataset_dir allow_urls", is_stored, "without dataset, the rows are those in tokenized_path"


def _optimiser_rules(config: "Config") -> Iterator[_Rule]:
    schedule = config.lr_scheduler_type
    steps = "learning_rate num_train_epochs max_steps lr_scheduler_type lr_scheduler_kwargs warmup_ratio warmup_steps"
    yield f"{steps} optim weight_decay max_grad_norm {_ADAM}", not config.do_train, "do_train is false"
    factors = "per_device_train_batch_size gradient_accumulation_steps"
    yield factors, config.global_batch_size, "global_batch_size is set"
    yield "num_train_epochs", config.max_steps > 0, "max_steps is set"
    # A DeepSpeed file can bring a schedule of its own, which does warm up.
    is_flat = schedule == "constant" and (config.warmup_ratio or config.warmup_steps) and not config.deepspeed
    yield "warmup_ratio warmup_steps", is_flat, "lr_scheduler_type is constant, and not constant_with_warmup"
    yield "warmup_ratio", config.warmup_steps, "warmup_steps is set"
    yield "lr_scheduler_kwargs", schedule.startswith("constant"), f"the schedule {schedule} takes no arguments"
    yield _ADAM, config.optim == "sgd", "optim is sgd"
    yield "initial_loss_scale", not config.fp16 or config.deepspeed, "it is for fp16 without deepspeed"


def _run_rules(config: "Config") -> Iterator[_Rule]:
    mode = config.mode()
    is_whole = config.sp_size == 1
    usp_keys = "sequence_parallel_ulysses_degree sequence_parallel_ring_degree"
    yield usp_keys, not mode.takes_ulysses_size, "sequence_parallel_mode is not usp"
    yield "sequence_parallel_mode vision_scope", is_whole and mode.shares_prefixes, "sequence_parallel_size is 1"
    yield "plan_solver", config.sp_size, "sequence_parallel_size is not auto"
    is_unshared = config.predicts_tokens and not config.group_by_media
    yield "share_prefix", is_unshared, "there is no prefix to share without pairs or group_by_media"
    needed = f"{'offloading activations' if config.offloads else 'QLoRA'} needs gradient checkpointing"
    yield "gradient_checkpointing", config.recomputes and not config.gradient_checkpointing, needed
    yield "disable_gradient_checkpointing", config.recomputes and config.disable_gradient_checkpointing, needed
    is_overruled = config.gradient_checkpointing and not config.recomputes
    yield "gradient_checkpointing", is_overruled, "disable_gradient_checkpointing is set"
    yield "full_recomputation", config.full_recomputation and not config.recomputes, "gradient checkpointing is off"
    yield "full_recomputation", config.offloads and not config.full_recomputation, "offloading activations turns it on"
    yield "offload_activations", config.save_memory and not config.offload_activations, "save_memory turns it on"
    has_evaluation = config.eval_dataset or config.val_size
    yield "do_eval", has_evaluation and not config.do_eval, "evaluation data is always evaluated at the end"
    yield "eval_steps", config.eval_schedule != "steps", f"eval_strategy is {config.eval_schedule}"
    yield "save_steps", config.save_strategy != "steps", f"save_strategy is {config.save_strategy}"
    is_idle = config.logging_strategy != "steps" and (config.eval_steps or config.eval_schedule != "steps")
    yield "logging_steps", is_idle, f"logging_strategy is {config.logging_strategy}"
    yield "run_name", not set(config.trackers) - {"tensorboard"}, "report_to lists no tracker that names its runs"
    yield "logging_dir", "tensorboard" not in config.trackers, "report_to does not list tensorboard"
    yield _SWANLAB, "swanlab" not in config.trackers, "use_swanlab is not set"
    yield "report_to", "all" in config.report_to and not config.trackers, "no tracker is installed"


def _score_rules(config: "Config") -> Iterator[_Rule]:
    yield "val_by_media", not config.val_size, "val_size is not set"
    yield "greater_is_better", not config.chooses, "metric_for_best_model is not set"
    yield f"{' '.join(BestKeys.model_fields)} eval_on_start", not config.do_train, "do_train is false"


def _sampling_rules(config: "Config") -> Iterator[_Rule]:
    yield "temperature top_p top_k", config.do_sample is False, "do_sample is false"
    yield "top_p top_k", not config.temperature, "temperature is 0"


def _sentences(config: "Config", rules: Iterable[_Rule]) -> Iterator[str]:
    """Each key is named once, with the first reason that applies."""
    unnamed = set(config.model_fields_set)
    for keys, is_idle, reason in rules:
        named = [key for key in keys.split() if key in unnamed]
        if is_idle and named:
            unnamed -= set(named)
            yield changes_nothing(named, reason)


def find_notices(config: "Config") -> Iterator[str]:
    """Yields the notices that the config and the environment alone decide."""
    if config.share_prefix and not config.shares and (config.stage in ("dpo", "rm") or config.group_by_media):
        yield f"{config.sequence_parallel_mode} cannot share prefixes, so each answer is computed with its own prompt."
    if config.streaming:
        notice = (
            "With streaming, the rows are still preprocessed first, and all of them are shuffled. Of a Hub dataset, "
            "only as many are read as max_steps needs."
        )
        if config.packs and not config.max_samples:
            notice += " With packing that is an estimate, so set max_samples if the log shows a second epoch."
        yield notice
    if config.optim.startswith("paged"):
        yield f"optim {config.optim} runs as adamw_8bit, which computes the same and keeps its state on the GPU."
    if config.group_by_media and not config.share_prefix:
        yield "group_by_media shares nothing while share_prefix is false."
    plain = WITHOUT_BLOCK.get(config.template or "")
    if plain and config.stage != "pt":
        yield (
            f"With the template {config.template}, each prompt ends in an empty thinking block, as it does at "
            f"inference with thinking off. LLaMA-Factory writes no block, as the template {plain} does."
        )
    groups = (_method_rules, _data_rules, _optimiser_rules, _run_rules, _score_rules, _sampling_rules)
    yield from _sentences(config, chain.from_iterable(group(config) for group in groups))
    for key in ("image_max_pixels", "video_max_pixels"):
        area = getattr(config, key)
        if area < LEAST_AREA:
            yield f"{key} is an area, and {area} gives fewer than four tokens. For a side that long, write {area**2}."
    yield from _about_variables()


def _about_variables() -> Iterator[str]:
    for names, advice in VARIABLES.items():
        for name in names.split():
            if os.environ.get(name, "").lower() not in ("", "0", "false"):
                yield f"The environment variable {name} changes nothing: {advice}."


def _answering_rules(config: "Config", is_chat: bool) -> Iterator[_Rule]:
    yield from _sampling_rules(config)
    yield "video", not is_chat, "only mmsp chat reads it"
    reason = "it is a limit for training, and max_predict_samples is the one for a prediction"
    yield "max_samples", config.has_separate_test_data and not is_chat, reason
    yield "predict_dir generation_batch_size max_predict_samples", is_chat, "only mmsp predict reads it"
    yield "deepspeed", config.deepspeed, "generation alone needs no DeepSpeed"
    reason = "generation divides the weights only by FSDP and expert_parallel_size"
    yield "tensor_parallel_size pipeline_parallel_size", config.parallel_sizes.per_model > 1, reason
    yield "compute_accuracy", not is_chat, "it scores evaluations, and predictions have exact_match"


def answering_notices(config: "Config", is_chat: bool) -> Iterator[str]:
    """Yields the notices of `mmsp predict` and `mmsp chat`, which say nothing of a config's keys for training."""
    return _sentences(config, _answering_rules(config, is_chat))


def _training_rules(config: "Config") -> Iterator[_Rule]:
    yield "world_size node_size", True, "training takes its ranks from the launcher, NNODES and NPROC_PER_NODE"
    yield "gpu_memory_gib host_memory_gib", True, "training measures the memory that it has"
    reason = "training does not export, so run mmsp export afterwards"
    yield "export_dir export_adapter export_legacy_format", True, reason
    yield "video", True, "only mmsp chat reads it"
    evaluates = config.eval_dataset or config.val_size or config.tokenized_path
    reason = "there is no eval_dataset or val_size"
    yield "compute_accuracy eval_on_each_dataset predict_with_generate", not evaluates, reason
    generates = config.do_predict or config.predict_with_generate
    reason = "training generates only with predict_with_generate or do_predict"
    yield f"{' '.join(GenerationKeys.model_fields)} score_by", not generates, reason


def training_notices(
    config: "Config", sees_media: bool, has_experts: bool = False, reference_has_experts: bool = False
) -> Iterator[str]:
    """Yields the notices that hold only for training, or that need to know the model."""
    any_has_experts = has_experts or reference_has_experts
    about_the_model = [
        (_VISION, not sees_media, "the model reads only text"),
        ("moe_aux_loss_coef", reference_has_experts and not has_experts, "only ref_model has experts"),
        ("expert_parallel_size moe_aux_loss_coef", not any_has_experts, "the model has no experts"),
    ]
    return _sentences(config, chain(about_the_model, _training_rules(config)))
