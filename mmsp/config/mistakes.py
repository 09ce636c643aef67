"""The combinations of keys that make no sense. Each function yields one message for each that a config has."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from mmsp.config.keys.metrics import REWARD, metric_name
from mmsp_processors.text.templates import TEMPLATES

if TYPE_CHECKING:
    from mmsp.config.settings import Config

_USE_FSDP = "Remove deepspeed, and FSDP shards the model."
# The modes' classes say the same, but asking them would import torch.
WITH_ULYSSES_SIZE = ("usp",)
INEXACT_IN_FP32 = ("ring-flash-attn",)
OF_FIXED_SIZE = ("ring-flash-attn",)


def find_mistakes(config: "Config") -> Iterator[str]:
    yield from _in_mode(config)
    yield from _in_data(config)
    yield from _in_engine(config)
    yield from _in_evaluation(config)
    yield from _in_stage(config)
    yield from _in_weights(config)
    if config.samples_completions:
        yield from _in_sampling(config)
    if config.samples_completions or config.has_teacher:
        yield from _beside_other_passes(config)
    if config.has_rewards:
        yield from _in_rewards(config)
    if config.has_rewards and config.stage == "grpo":
        yield from _in_grpo(config)
    if config.distils:
        yield from _in_gkd(config)
    if config.parallel_sizes.per_model > 1:
        yield from _in_model_parallelism(config)


def _in_mode(config: "Config") -> Iterator[str]:
    name = config.sequence_parallel_mode
    if name in WITH_ULYSSES_SIZE and config.sp_size and config.ulysses_size:
        ring_degree = config.sequence_parallel_ring_degree or config.sp_size // config.ulysses_size
        if config.ulysses_size * ring_degree != config.sp_size:
            yield (
                "sequence_parallel_ulysses_degree times sequence_parallel_ring_degree must be sequence_parallel_size."
            )
    is_fp32 = not (config.bf16 or config.pure_bf16 or config.fp16)
    if is_fp32 and name in INEXACT_IN_FP32:
        yield f"{name} gives wrong gradients in fp32. Set bf16, or use zigzag-ring."
    if not config.sp_size and name in OF_FIXED_SIZE:
        yield f"{name} needs a fixed sequence_parallel_size."


def _in_data(config: "Config") -> Iterator[str]:
    for kind in ("image", "video"):
        least = getattr(config, f"{kind}_min_pixels")
        most = getattr(config, f"{kind}_max_pixels")
        if least > most and f"{kind}_min_pixels" in config.model_fields_set:
            yield f"{kind}_min_pixels ({least}) is above {kind}_max_pixels ({most})."
    if config.template and config.template not in TEMPLATES:
        yield f"template: {config.template} is not one of {', '.join(TEMPLATES)}. Omit it to use the model's own."
    if config.interleave_probs and len(config.interleave_probs) != len(config.dataset):
        yield "interleave_probs needs one number for each dataset."
    if config.interleave_probs and config.mix_strategy == "concat":
        yield "interleave_probs needs an interleaving mix_strategy."
    if config.streaming and config.do_train and config.max_steps <= 0:
        yield "streaming needs max_steps."


def _in_engine(config: "Config") -> Iterator[str]:
    if config.sequence_parallel_ring_degree and not config.sp_size:
        yield "sequence_parallel_ring_degree needs a fixed sequence_parallel_size."
    if config.fp16 and (config.bf16 or config.pure_bf16):
        yield "Set bf16 or fp16, not both."
    if config.engine == "deepspeed" and not config.deepspeed:
        yield "engine is deepspeed, so set deepspeed to a JSON file."
    if config.deepspeed and config.engine not in (None, "deepspeed"):
        yield "deepspeed is set, so remove the key engine."
    if config.fsdp_offload and config.engine_name != "fsdp":
        yield "fsdp_offload needs engine: fsdp."
    if config.deepspeed and config.expert_parallel_size > 1:
        yield f"expert_parallel_size does not work with deepspeed. {_USE_FSDP}"


def _in_evaluation(config: "Config") -> Iterator[str]:
    if config.eval_dataset and config.val_size:
        yield "Set eval_dataset or val_size, not both. To override a config file's val_size, add val_size=0."
    if not (config.eval_dataset or config.val_size):
        if config.do_eval or config.eval_schedule != "no":
            yield "Evaluation (do_eval, eval_strategy or eval_steps) needs eval_dataset or val_size."
        if config.eval_on_start:
            yield "eval_on_start needs eval_dataset or val_size."
        if config.do_predict and config.do_train:
            yield "do_predict after training needs eval_dataset or val_size."
    if config.do_train and config.chooses and config.eval_schedule == "no":
        yield "load_best_model_at_end, metric_for_best_model and early_stopping_steps need eval_steps or eval_strategy."
    if config.do_train and config.load_best_model_at_end and config.save_strategy == "no":
        yield "load_best_model_at_end needs checkpoints, and save_strategy is no."
    if config.about_equal_samples:
        yield config.about_equal_samples
    if config.best_of_n_dir and config.num_return_sequences == 1 and config.best_of_n_threshold is None:
        yield "best_of_n_dir needs num_return_sequences above 1, or best_of_n_threshold to keep single good answers."
    if config.reward_model and REWARD in map(metric_name, config.eval_metrics):
        yield f"reward_model gives the score {REWARD}, so rename your metric of that name."
    if config.save_strategy == "best" and not config.chooses:
        yield "save_strategy best needs metric_for_best_model."


def _in_stage(config: "Config") -> Iterator[str]:
    if config.evaluates_answers and not config.answers:
        yield f"predict_with_generate and eval_metrics need a model that answers, and stage is {config.stage}."
    if config.do_predict and config.reads_plain_text:
        yield f"do_predict needs a model that answers or a reward model, and stage is {config.stage}."
    if config.compute_accuracy and not config.predicts_tokens:
        yield "compute_accuracy applies only to the stages sft and pt."
    if config.train_on_prompt and config.mask_history:
        yield "Set train_on_prompt or mask_history, not both."
    if config.train_on_prompt and config.stage != "sft":
        yield "train_on_prompt applies only to stage sft."
    if config.dpo_label_smoothing and config.pref_loss != "sigmoid":
        yield "dpo_label_smoothing applies only to pref_loss sigmoid."


def _in_sampling(config: "Config") -> Iterator[str]:
    stage = f"stage {config.stage}" + (" with lmbda above 0" if config.distils else "")
    if config.deepspeed:
        yield f"{stage} does not work with deepspeed. {_USE_FSDP}"
    if config.sequence_parallel_mode == "ring-flash-attn":
        yield f"{stage} does not work with ring-flash-attn, which cannot share a prompt. Use zigzag-ring."
    if config.plan_solver == "milp":
        yield f"{stage} does not work with plan_solver milp, since a step's lengths are not known ahead."


def _beside_other_passes(config: "Config") -> Iterator[str]:
    advice = "Use sequence_parallel_size, expert_parallel_size and FSDP."
    for key in ("tensor_parallel_size", "pipeline_parallel_size"):
        if getattr(config, key) > 1:
            yield f"stage {config.stage} does not work with {key}. {advice}"


def _in_gkd(config: "Config") -> Iterator[str]:
    if config.beta > 1:
        yield f"beta is {config.beta}, and in stage gkd it must lie between 0 and 1."
    if config.temperature == 0:
        yield "stage gkd needs a temperature above 0, since both models' logits are divided by it."
    if config.enable_thinking is None and config.lmbda < 1:
        yield "stage gkd needs enable_thinking to be true, false or auto, since a prompt cannot depend on its answer."


def _in_grpo(config: "Config") -> Iterator[str]:
    if config.temperature == 0:
        yield "stage grpo needs a temperature above 0, or all of a row's completions would be the same."
    if config.num_generations < 2:
        yield "stage grpo needs num_generations of at least 2, since it compares a row's completions."
    if config.has_teacher and config.importance_sampling_level == "sequence":
        yield "A teacher gives each token its own advantage, which needs importance_sampling_level token."


def _in_rewards(config: "Config") -> Iterator[str]:
    rewards = len(config.reward_funcs) + bool(config.reward_model)
    if config.reward_weights and rewards and len(config.reward_weights) != rewards:
        last = ", and then one for reward_model" if config.reward_model else ""
        yield f"reward_weights needs one number for each of reward_funcs{last}."


def _in_weights(config: "Config") -> Iterator[str]:
    is_lora = config.finetuning_type == "lora"
    if config.kept_adapter and not is_lora:
        yield "adapter_name_or_path needs finetuning_type lora, or create_new_adapter to merge it."
    if config.quantization_bit:
        if config.do_train and not is_lora:
            yield "quantization_bit needs finetuning_type lora, since 4-bit weights cannot train."
        if config.do_train and config.deepspeed:
            yield "quantization_bit does not work with deepspeed. Remove deepspeed, and engine: fsdp shards the model."
        if config.merged_adapters:
            yield (
                "With quantization_bit, an adapter cannot be merged, since 4 bits would lose most of it. Name one "
                "adapter and leave out create_new_adapter."
            )
    if config.is_8_bit and (config.engine_name != "replicated" or config.expert_parallel_size > 1):
        yield (
            f"optim {config.optim} needs engine: replicated, without deepspeed or expert_parallel_size, since shards "
            "would be rounded in other blocks. For those, use adamw_torch."
        )
    if (config.vit_lr or config.aligner_lr) and not config.learning_rate:
        yield "vit_lr and aligner_lr need a learning_rate above 0, whose schedule they follow."


def _in_model_parallelism(config: "Config") -> Iterator[str]:
    divides_tensors = config.tensor_parallel_size > 1
    key = "tensor_parallel_size" if divides_tensors else "pipeline_parallel_size"
    if config.deepspeed:
        yield f"{key} does not work with deepspeed. {_USE_FSDP}"
    if not config.sp_size:
        yield f"{key} needs a fixed sequence_parallel_size."
    generates = (config.do_predict or config.evaluates_answers) and not config.only_predicts
    if generates and config.pipeline_parallel_size > 1:
        yield (
            "pipeline_parallel_size does not work with do_predict or predict_with_generate, which eval_metrics turns "
            "on. Set those to false, and run mmsp predict after training."
        )
    is_quantised = config.quantization_bit or config.ref_model_quantization_bit or config.is_8_bit
    if divides_tensors and is_quantised:
        yield (
            f"{key} does not work with 4-bit weights or an 8-bit optim, since shares would be rounded in other blocks. "
            "pipeline_parallel_size does."
        )
