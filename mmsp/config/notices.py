"""Keys that a config sets and that have no effect in it, and variables that only other trainers read."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from mmsp.config.compatibility import LEAST_AREA, changes_nothing
from mmsp.config.foreign_keys import VARIABLES
from mmsp.config.keys import BestKeys, BestOfNKeys, GenerationKeys
from mmsp.config.keys.online import ROLLOUT_KEYS
from mmsp.config.stages import REFERENCE_KEYS, TEACHER_KEYS, keys_of_other_stages
from mmsp.config.swift.table import Becomes
from mmsp.config.swift.variables import VARIABLES as SWIFT_VARIABLES
from mmsp_processors.text.templates import TEMPLATES, WITHOUT_BLOCK

if TYPE_CHECKING:
    from mmsp.config.settings import Config

_Rule = tuple[str, Any, str]  # Keys between spaces, whether they have no effect, and the reason.
_LORA_SHAPE = "lora_rank lora_alpha lora_target use_rslora use_dora additional_target"
_REFERENCE = " ".join(REFERENCE_KEYS)
_ADAM = "adam_beta1 adam_beta2 adam_epsilon"
_VISION = """
image_max_pixels image_min_pixels video_max_pixels video_min_pixels video_fps video_maxlen video_backend decode_timeout
check_media allow_urls media_dir skip_media group_by_media vision_scope feature_cache_gb freeze_vision_tower
freeze_multi_modal_projector vit_lr aligner_lr image_max_token_num image_min_token_num video_max_token_num
video_min_token_num
"""
_BEST_OF_N = " ".join(BestOfNKeys.model_fields)
_OF_COMPLETIONS = (*ROLLOUT_KEYS, "generation_batch_size")
_SWANLAB = "swanlab_project swanlab_workspace swanlab_run_name swanlab_mode swanlab_logdir swanlab_api_key"


def _method_rules(config: "Config") -> Iterator[_Rule]:
    is_lora = config.finetuning_type == "lora"
    kind = f"finetuning_type is {config.finetuning_type}"
    yield f"{_LORA_SHAPE} lora_dropout loraplus_lr_ratio", not is_lora, kind
    layers = "freeze_trainable_layers freeze_trainable_modules freeze_extra_modules"
    yield layers, config.finetuning_type != "freeze", kind
    yield "create_new_adapter", config.create_new_adapter and not config.adapters, "adapter_name_or_path is not set"
    has_bits = config.quantization_bit or config.ref_model_quantization_bit or config.teacher_quantization_bit
    yield "quantization_type double_quantization", not has_bits, "quantization_bit is not set"
    yield "resize_vocab", config.extends_vocabulary and not config.resize_vocab, "new tokens turn it on"
    yield "vit_lr", config.freeze_vision_tower or config.train_mm_proj_only, "the vision tower is frozen"
    yield "aligner_lr", config.freeze_multi_modal_projector and not config.train_mm_proj_only, "the projector is frozen"
    yield _LORA_SHAPE, config.kept_adapter, "the adapter in adapter_name_or_path keeps its own shape and scale"
    yield (
        "lora_dropout",
        config.lora_dropout and not config.predicts_tokens,
        "dropout is off in all stages but sft and pt",
    )
    freezes = "freeze_vision_tower freeze_multi_modal_projector freeze_language_model"
    yield freezes, config.train_mm_proj_only, "train_mm_proj_only is set"
    yield " ".join(keys_of_other_stages(config.needs)), True, f"stage is {config.stage}"
    yield from _teacher_rules(config)
    yield "simpo_gamma", config.pref_loss != "simpo", f"pref_loss is {config.pref_loss}"
    reason = "beta is 0" if config.reads_questions else f"{config.pref_loss} has no reference"
    yield _REFERENCE, not config.has_reference, reason
    yield "ref_model_quantization_bit", not config.ref_model, "without ref_model, quantization_bit applies"
    yield "model_revision", os.path.isdir(config.model_name_or_path), "model_name_or_path is a local folder"


def _teacher_rules(config: "Config") -> Iterator[_Rule]:
    distils = config.needs.distils
    is_off = not distils and not config.teacher_weight
    yield " ".join(TEACHER_KEYS), is_off, "teacher_kl_coef is 0"
    yield "teacher_model_revision", not config.teacher_model, "teacher_model is not set"
    yield (
        "num_generations max_completion_length reuse_prefill log_completions",
        distils and not config.lmbda,
        "lmbda is 0",
    )
    yield "sft_alpha", config.lmbda == 1, "lmbda is 1, so no step has the dataset's answers"


def _data_rules(config: "Config") -> Iterator[_Rule]:
    yield (
        "default_system enable_thinking",
        config.reads_plain_text,
        f"stage {config.stage} trains text without a chat template",
    )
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
    if config.share_prefix and not config.shares and (config.needs.row_kind == "pair" or config.group_by_media):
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
    if plain and not config.reads_plain_text:
        yield (
            f"With the template {config.template}, each prompt ends in an empty thinking block, as it does at "
            f"inference with thinking off. LLaMA-Factory writes no block, as the template {plain} does."
        )
    groups = [_method_rules, _data_rules, _optimiser_rules, _run_rules, _score_rules]
    if not (config.samples_completions or config.distils):
        groups.append(_sampling_rules)
    yield from _sentences(config, chain.from_iterable(group(config) for group in groups))
    for key in ("image_max_pixels", "video_max_pixels"):
        area = getattr(config, key)
        if area < LEAST_AREA:
            yield f"{key} is an area, and {area} gives fewer than four tokens. For a side that long, write {area**2}."
    yield from _about_variables(config)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false")


def _about_variables(config: "Config") -> Iterator[str]:
    for names, advice in VARIABLES.items():
        for name in filter(_is_set, names.split()):
            yield f"The environment variable {name} changes nothing: {advice}."
    for name in filter(_is_set, SWIFT_VARIABLES):
        harmless, entry = SWIFT_VARIABLES[name]
        if not isinstance(entry, Becomes):
            if os.environ[name] not in harmless:
                yield f"The environment variable {name} changes nothing: mmsp does not support {entry.feature}."
        elif not _has_value(config, entry.key, os.environ[name]):
            reason = "another limit holds" if config.default_limits == "ms-swift" else f"set {entry.key}"
            yield f"The environment variable {name} changes nothing: {reason}."


def _has_value(config: "Config", key: str, text: str) -> bool:
    """A rank cannot know that a key came from a variable, and so compares their values."""
    with suppress(ValueError):
        return bool(getattr(config.stating({key: text}), key) == getattr(config, key))
    return False


def _answering_rules(config: "Config", is_chat: bool) -> Iterator[_Rule]:
    yield from _sampling_rules(config)
    yield "video", not is_chat, "only mmsp chat reads it"
    reason = "it is a limit for training, and max_predict_samples is the one for a prediction"
    yield "max_samples", config.has_separate_test_data and not is_chat, reason
    yield "predict_dir generation_batch_size max_predict_samples eval_metrics", is_chat, "only mmsp predict reads it"
    yield _BEST_OF_N, is_chat, "only mmsp predict reads it"
    yield "best_of_n_metric best_of_n_threshold", not config.best_of_n_dir, "best_of_n_dir is not set"
    yield "num_return_sequences logprobs", is_chat, "a chat shows the text of one answer"
    yield "deepspeed", config.deepspeed, "generation alone needs no DeepSpeed"
    reason = "generation divides the weights only by FSDP, tensor_parallel_size and expert_parallel_size"
    yield "pipeline_parallel_size", config.pipeline_parallel_size > 1, reason
    yield "compute_accuracy", not is_chat, "it scores evaluations, and predictions have exact_match"


def answering_notices(config: "Config", is_chat: bool) -> Iterator[str]:
    """Yields the notices of `mmsp predict` and `mmsp chat`, which say nothing of a config's keys for training."""
    return _sentences(config, _answering_rules(config, is_chat))


def rewarding_notices(config: "Config") -> Iterator[str]:
    """Yields the notice that a prediction adds if its model is a reward model."""
    generating = " ".join(key for key in GenerationKeys.model_fields if key != "generation_batch_size")
    reason = "a reward model scores the rows' own answers, and generates none"
    return _sentences(config, [(f"{generating} {_BEST_OF_N} eval_metrics", True, reason)])


def _training_rules(config: "Config") -> Iterator[_Rule]:
    yield "world_size node_size", True, "training takes its ranks from the launcher, NNODES and NPROC_PER_NODE"
    yield "gpu_memory_gib host_memory_gib", True, "training measures the memory that it has"
    reason = "training does not export, so run mmsp export afterwards"
    yield "export_dir export_adapter export_legacy_format", True, reason
    yield "video", True, "only mmsp chat reads it"
    evaluates = config.eval_dataset or config.val_size or config.tokenized_path
    reason = "there is no eval_dataset or val_size"
    yield "compute_accuracy eval_on_each_dataset predict_with_generate", not evaluates, reason
    yield "eval_metrics", not (evaluates or config.do_predict), reason
    used = list(_OF_COMPLETIONS) if config.samples_completions else []
    if config.has_rewards:
        used.append("reward_model")
    if config.distils:
        used.append("temperature")
    best_of_n = " ".join(key for key in BestOfNKeys.model_fields if key not in used)
    yield best_of_n, not config.do_predict, "only a prediction reads it, and do_predict is not set"
    generates = config.do_predict or config.evaluates_answers
    reason = "training generates only with predict_with_generate or do_predict"
    if config.samples_completions and not generates:
        yield "do_sample", True, f"stage {config.stage} always samples its completions"
        yield "max_new_tokens", True, "max_completion_length limits a completion"
        yield "num_return_sequences", True, "num_generations counts a row's completions"
        reason = "apart from its completions, the run generates only with predict_with_generate or do_predict"
    generating = " ".join(key for key in GenerationKeys.model_fields if key not in used)
    yield f"{generating} score_by eval_metrics", not generates, reason


def training_notices(
    config: "Config", sees_media: bool, has_experts: bool = False, reference_has_experts: bool = False
) -> Iterator[str]:
    """Yields the notices that hold only for training, or that need to know the model."""
    any_has_experts = has_experts or reference_has_experts
    other = "the teacher" if config.distils else "ref_model"
    about_the_model = [
        (_VISION, not sees_media, "the model reads only text"),
        ("moe_aux_loss_coef", reference_has_experts and not has_experts, f"only {other} has experts"),
        ("expert_parallel_size moe_aux_loss_coef", not any_has_experts, "the model has no experts"),
    ]
    yield from _sentences(config, chain(about_the_model, _training_rules(config)))
    adapts_all = config.finetuning_type == "lora" and "all" in config.lora_target and not config.kept_adapter
    if config.default_limits == "ms-swift" and has_experts and adapts_all and not config.use_dora:
        yield "all-linear includes the routed experts here, unlike in ms-swift. To leave them out, list the layers."
