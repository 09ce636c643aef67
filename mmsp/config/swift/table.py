"""Says what becomes of each name of ms-swift 4.6: its keys, its environment variables, its templates and its defaults.

A key that is not listed is unknown, or means the same in mmsp, or is also LLaMA-Factory's and stands in
`foreign_keys.py`. Names are written as in that file.
"""

from typing import Any, NamedTuple

from mmsp.config.swift import grpo, values
from mmsp.config.swift.request import Values


class Becomes(NamedTuple):
    """The key works. Without `translate`, its value is that of mmsp's `key`."""

    key: str
    translate: values.Translate | None = None
    remark: str = ""  # The docs and the help show it.


class Idle(NamedTuple):
    """The key cannot change the result, and is accepted with a notice."""

    reason: str


class Refused(NamedTuple):
    """The key is refused, unless its value is null, false, 0, or one that stands after its `=`."""

    feature: str
    nearest: str


Entry = Becomes | Idle | Refused

_TUNERS: dict[str, Values] = {"lora": {"finetuning_type": "lora"}, "full": {"finetuning_type": "full"}}
_RLHF_TYPES: dict[str, Values] = {
    "dpo": {"stage": "dpo"},
    "kto": {"stage": "kto"},
    "rm": {"stage": "rm"},
    "grpo": {"stage": "grpo"},
    "gkd": {"stage": "gkd"},
    "orpo": {"stage": "dpo", "pref_loss": "orpo"},
    "simpo": {"stage": "dpo", "pref_loss": "simpo"},
}
_LOSSES: dict[str, Values] = {name: {"pref_loss": name} for name in ("sigmoid", "hinge", "ipo", "nca_pair", "simpo")}
_LOSSES |= {"kto": {}, "cross_entropy": {}}
_REMOVE = "Remove the key"

KEYS: dict[str, Entry] = {
    # The model.
    "model": Becomes("model_name_or_path"),
    "adapters": Becomes("adapter_name_or_path", values.adapters, "It takes one adapter"),
    "torch_dtype": Becomes("bf16", values.torch_dtype, "`float16` is `fp16`, and `float32` is neither"),
    "max_model_len": Becomes("cutoff_len", values.max_model_len, "With `rope_scaling` it must equal `max_length`"),
    "quant_bits": Becomes("quantization_bit", values.quant_bits),
    "bnb_4bit_quant_type": Becomes("quantization_type"),
    "bnb_4bit_use_double_quant": Becomes("double_quantization"),
    "load_args": Becomes("inherit_settings", values.load_args),
    "use_hf": Idle("mmsp downloads from the Hugging Face Hub, or with USE_MODELSCOPE_HUB=1 from ModelScope"),
    "model_type ref_model_type check_model local_repo_path": Idle("the model's config says what it is"),
    "attn_impl experts_impl": Idle("mmsp uses the fastest kernels that work, or the one that attention_kernel names"),
    "device_map max_memory ds3_gather_for_generation zero_hpz_partition_size deepspeed_autotp_size": Idle(
        "engine, deepspeed and the *_parallel_size keys divide the work"
    ),
    "bnb_4bit_compute_dtype bnb_4bit_quant_storage lora_dtype": Idle(
        "torch_dtype chooses the precision, and weights that train are kept in fp32"
    ),
    "enable_npu_model_patch": Idle("mmsp runs on NVIDIA GPUs and on CPUs"),
    "quant_method=bnb": Refused("any quantisation but that of bitsandbytes", "Use bnb, with quant_bits 4"),
    "task_type=causal_lm num_labels problem_type mrl_dims": Refused(
        "classifiers, embeddings and rerankers", "For a reward model, use rlhf_type rm"
    ),
    "init_strategy": Refused("initialising missing weights", "Save a whole model with transformers, and train that"),
    "custom_register_path callbacks optimizer=default,multimodal,lorap": Refused("ms-swift's plug-ins", _REMOVE),
    # What trains.
    "tuner_type train_type": Becomes("finetuning_type", values.one_of(_TUNERS, "that tuner"), "`lora` or `full`"),
    "target_modules": Becomes("lora_target", values.target_modules, "`all-linear` is `all`"),
    "modules_to_save": Becomes("additional_target"),
    "freeze_vit": Becomes("freeze_vision_tower"),
    "freeze_aligner": Becomes("freeze_multi_modal_projector"),
    "freeze_llm": Becomes("freeze_language_model"),
    "lorap_lr_ratio": Becomes("loraplus_lr_ratio"),
    "router_aux_loss_coef": Becomes("moe_aux_loss_coef"),
    "tuner_backend use_swift_lora": Idle("adapters are always peft's"),
    "lora_ga_* fourier_* boft_* vera_* adapter_act adapter_length adalora_* llamapro_* reft_* lisa_step_interval "
    "hqq_axis": Idle("that method is off"),
    "freeze_parameters freeze_parameters_regex freeze_parameters_ratio trainable_parameters "
    "trainable_parameters_regex lisa_activated_layers": Refused(
        "that choice of weights", "Use freeze_vit, freeze_aligner and freeze_llm, or finetuning_type freeze"
    ),
    "target_regex target_parameters": Refused("that choice of layers", "List them in target_modules"),
    "lora_bias=none": Refused("training biases beside LoRA", "modules_to_save trains whole modules"),
    "init_weights=true": Refused("other starting values for LoRA", _REMOVE),
    # The data.
    "val_dataset": Becomes("eval_dataset"),
    "split_dataset_ratio": Becomes("val_size", values.split_dataset_ratio, "`val_dataset` overrides it"),
    "system": Becomes("default_system", values.system, "It may name a `.txt` file"),
    "max_pixels": Becomes("image_max_pixels"),
    "dataset_num_proc": Becomes("preprocessing_num_workers"),
    "loss_scale": Becomes(
        "mask_history",
        values.loss_scale,
        "That is `last_round`. `all` is `train_on_prompt`, and `ignore_empty_think` is `enable_thinking: null`",
    ),
    "strict": Becomes("max_skipped_ratio", values.switch({"max_skipped_ratio": 0}, {"max_skipped_ratio": 1})),
    "train_dataloader_shuffle": Becomes("disable_shuffling", values.train_dataloader_shuffle, "The opposite"),
    "dataset_shuffle": Becomes("disable_shuffling", values.dataset_shuffle, "With `train_dataloader_shuffle`"),
    "interleave_prob": Becomes("interleave_probs", values.interleave_prob),
    "stopping_strategy": Becomes("mix_strategy", values.stopping_strategy, "With `interleave_prob`"),
    "load_from_cache_file lazy_tokenize": Idle("the rows are preprocessed once, and again when anything changes"),
    "padding_free padding_side": Idle("nothing is padded"),
    "packing_num_proc": Idle("mmsp divides the preprocessing by itself"),
    "shuffle_buffer_size": Idle("all stored rows are shuffled"),
    "val_dataset_shuffle": Idle("a score does not depend on the order of the rows"),
    "is_binary_loss_scale": Idle("a token is either supervised or not"),
    "template_backend": Idle("mmsp renders the template that is named, or else the model's own"),
    "model_name model_author": Idle("only ms-swift's own self-cognition dataset reads it"),
    "columns custom_dataset_info disable_auto_column_mapping": Refused(
        "that description of a dataset", "Give the dataset an entry in dataset_info.json"
    ),
    "cached_dataset cached_val_dataset to_cached_dataset": Refused(
        "ms-swift's cached datasets", "Run mmsp preprocess, and give its folder as tokenized_path"
    ),
    "packing_length packing_strategy=binpack": Refused("another way of packing", "A pack holds max_length tokens"),
    "use_chat_template=true": Refused("dialogues without a template", "For plain text, use stage pt"),
    "agent_template": Refused("a format of tool calls apart from the template", "Choose the template that has it"),
    "norm_bbox": Refused("choosing the units of boxes", "They follow the model, or boxes in the dataset's entry"),
    "response_prefix add_non_thinking_prefix=true disable_ignore_empty_think": Refused(
        "that handling of an answer's start", "Use enable_thinking"
    ),
    "decision_drop_instructions decision_subsample_options decision_state_as_text decision_shuffle_fields": Refused(
        "decision models", _REMOVE
    ),
    # The run.
    "early_stop_interval": Becomes("early_stopping_steps"),
    "safe_serialization": Becomes("save_safetensors"),
    "swanlab_token": Becomes("swanlab_api_key"),
    "swanlab_exp_name": Becomes("swanlab_run_name"),
    "vit_gradient_checkpointing": Idle("mmsp chooses what to recompute"),
    "use_logits_to_keep": Idle("logits are always computed at supervised tokens only"),
    "add_version create_checkpoint_symlink": Idle("a run writes into output_dir itself"),
    "max_shard_size": Idle("a file holds about 4 GiB"),
    "use_flash_ckpt": Idle("mmsp writes its own checkpoints"),
    "use_ray device_groups": Idle("mmsp does not use Ray"),
    "ignore_args_error": Idle("an unknown key is always an error"),
    "acc_strategy eval_metric metric enable_channel_loss": Idle(
        "eval_metrics, compute_accuracy and eval_on_each_dataset choose the scores"
    ),
    "swanlab_notification_method swanlab_webhook_url swanlab_secret swanlab_sender_email swanlab_receiver_email "
    "swanlab_smtp_server swanlab_smtp_port swanlab_email_language": Idle("mmsp sends no messages"),
    "eval_dataset_args eval_limit eval_generation_config extra_eval_args": Idle("EvalScope is off"),
    "eval_use_evalscope": Refused("EvalScope", "Use val_dataset, with predict_with_generate"),
    "max_epochs": Refused("a second limit on a run's length", "Use num_train_epochs or max_steps"),
    "resume_only_model": Refused("resuming without the optimiser", "Give the checkpoint as model or adapters"),
    "enable_dft_loss": Refused("that loss", "Without the key, the loss is the cross-entropy"),
    # Preferences.
    "rlhf_type": Becomes(
        "stage",
        values.one_of(_RLHF_TYPES, "that method"),
        "`dpo`, `kto`, `rm`, `grpo` or `gkd`. `orpo` and `simpo` are `dpo` with that `pref_loss`",
    ),
    "rpo_alpha": Becomes("pref_ftx", values.weight_of_sft_loss("dpo"), "For `dpo`"),
    "cpo_alpha": Becomes("pref_ftx", values.weight_of_sft_loss("simpo"), "For `simpo`"),
    "label_smoothing": Becomes("dpo_label_smoothing"),
    "desirable_weight": Becomes("kto_chosen_weight"),
    "undesirable_weight": Becomes("kto_rejected_weight"),
    "ref_adapters": Becomes("ref_model_adapters"),
    "discopop_tau": Idle("that loss is off"),
    "loss_weights": Refused("a mix of losses", "rpo_alpha adds an SFT loss"),
    "center_rewards_coefficient": Refused("centring the rewards", _REMOVE),
    "ref_model_revision": Refused("a revision of the reference", "Download it, and give that folder as ref_model"),
    "num_ppo_epochs whiten_rewards kl_coef cliprange cliprange_value vf_coef gamma lam num_mini_batches "
    "local_rollout_forward_batch_size num_sample_generations missing_eos_penalty": Refused("PPO", _REMOVE),
    # Distillation.
    "teacher_model_type": Idle("the teacher's config.json says what it is"),
    "teacher_deepspeed": Idle("FSDP shards the teacher, and offload_teacher_model keeps it on the host"),
    "teacher_model_server teacher_tag_key=dataset": Refused(
        "a teacher on a server, or several teachers", "Give one teacher's weights as teacher_model"
    ),
    "seq_kd": Refused("training on the teacher's own answers", "Write those with mmsp predict, and set lmbda to 0"),
    # GRPO. TRL has many of these keys too.
    "overlong_filter": Becomes("mask_truncated_completions"),
    "tau_pos": Becomes("sapo_temperature_pos"),
    "tau_neg": Becomes("sapo_temperature_neg"),
    "response_length": Becomes("max_completion_length"),
    "external_plugins": Becomes(
        "reward_funcs", grpo.external_plugins, "For `grpo`, that key may name the classes that a file enters in `orms`"
    ),
    "steps_per_generation": Becomes(
        "gradient_accumulation_steps", grpo.steps_per_generation, "It must be equal to that key"
    ),
    "use_vllm enable_flattened_weight_sync sleep_level move_model_batches offload_optimizer offload_model": Idle(
        "the model that trains samples the completions itself, with mmsp's own sequence-parallel code"
    ),
    "log_entropy": Idle("the log of stage grpo always has the entropy"),
    "wandb_log_unique_prompts": Idle("log_completions writes completions.jsonl, and nothing to a tracker"),
    "rollout_importance_sampling_* log_rollout_offpolicy_metrics": Idle(
        "the completions come from the very weights that train, so there is no other engine to correct for"
    ),
    "cosine_* repetition_n_grams repetition_max_penalty soft_max_length soft_cache_length": Idle("that reward is off"),
    "ref_model_sync_steps ref_model_mixup_alpha rlsd_* sdar_gate_beta real_tau fipo_* max_turns "
    "completion_length_limit_scope": Idle("that variant of GRPO is off"),
    "async_generate": Refused("sampling from the weights of the step before", _REMOVE),
    "num_generations_eval": Refused("another number of completions in an evaluation", _REMOVE),
    "min_p": Refused("that limit on sampling", "Use top_p or top_k"),
    "sync_ref_model": Refused("a reference that follows the policy", "Start a new run from a checkpoint"),
    "advantage_estimator=grpo advantage_reweight kl_in_reward": Refused(
        "other advantages than GRPO's", "scale_rewards chooses what they are divided by"
    ),
    "delta top_entropy_quantile=1 off_policy_sequence_mask_delta sdar_loss_coef chord_*": Refused(
        "that addition to GRPO's loss", _REMOVE
    ),
    "multi_turn_scheduler use_gym_env gym_env": Refused("completions of several turns", _REMOVE),
    "reward_adapters reward_template": Refused(
        "that description of a reward model", "Give a result of stage rm as reward_model, which brings both"
    ),
    # `swift infer` and `swift export`.
    "max_batch_size": Becomes("generation_batch_size"),
    "result_path": Becomes("predict_dir", values.result_path, "The folder has the file's name, less `.jsonl`"),
    "load_data_args": Becomes("dataset", values.load_data_args, "It takes the data keys of the model's run in mmsp"),
    "merge_lora": Becomes(
        "export_adapter", values.switch({"export_adapter": False}, {"export_adapter": True}), "The opposite"
    ),
    "to_peft_format": Becomes("export_adapter"),
    "stream write_batch_size": Idle("each answer is shown or saved as soon as mmsp has it"),
    "lmdeploy_* reranker_use_activation": Idle("mmsp generates with its own sequence-parallel code"),
    "quant_n_samples quant_batch_size group_size template_mode thread_count test_convert_precision "
    "test_convert_dtype save_missing_weights commit_message": Idle("that kind of export is off"),
    "exist_ok": Idle("an export never replaces the files of another"),
    "val_dataset_sample": Refused("that key", "Write DATASET#N for random rows, or max_predict_samples for the first"),
    "stop_words": Refused("that key", "Set stop_strings, which also leaves the string out of the answer"),
    "top_logprobs structured_outputs_regex": Refused(
        "that option of generation", "Export the model, and serve it with vLLM"
    ),
    "to_ollama to_mcore to_hf mcore_model mcore_adapter": Refused("that format", "mmsp export writes Hugging Face's"),
}
# These names mean something else in LLaMA-Factory, and mean this only in a config that is written for ms-swift.
SHARED_KEYS: dict[str, Becomes] = {
    "max_length": Becomes("cutoff_len"),
    "new_special_tokens": Becomes("add_special_tokens", values.new_special_tokens, "It may name a `.txt` file"),
    "hub_token": Becomes("ms_hub_token", values.hub_token, "With `use_hf` it is `hf_hub_token`"),
    "packing": Becomes("packing", values.packing, "It is refused beside `rlhf_type`"),
    "enable_thinking": Becomes("enable_thinking", values.enable_thinking, "It also applies to the training data"),
    "output_dir": Becomes("output_dir", values.output_dir, "For `mmsp export` it is `export_dir`"),
}
# These are mmsp's own keys in the stages grpo and gkd, and mean this in any other.
KEYS_OUTSIDE_GRPO: dict[str, Becomes] = {
    "loss_type": Becomes("pref_loss", values.one_of(_LOSSES, "that loss, or a mix of losses")),
    "beta": Becomes("pref_beta"),
}
# These are mmsp's own keys too, and mean this in a command for GRPO that is written for ms-swift.
GRPO_KEYS: dict[str, Becomes] = {
    "reward_funcs": Becomes(
        "reward_funcs", grpo.reward_funcs, "`accuracy` is `solution_accuracy`. Of the others, only `format` is built in"
    ),
    "generation_batch_size": Becomes(
        "global_batch_size", grpo.generation_batch_size, "It counts completions, and must be those of one step"
    ),
}
# The same for these, in a command for GRPO or for GKD.
SAMPLING_KEYS: dict[str, Becomes] = {
    "max_new_tokens": Becomes("max_completion_length"),
    "top_k": Becomes("top_k", grpo.top_k, "-1 is 0"),
    "deepspeed": Becomes("engine", grpo.deepspeed, "`zero3` is `fsdp`, and offloading is `fsdp_offload`"),
}
# These keys hold environment variables. The first overrides the environment, and the second gives way to it.
VARIABLE_KEYS = ("model_kwargs", "ENV")
VARIABLES: dict[str, Becomes | Refused] = {
    "MAX_PIXELS": Becomes("image_max_pixels"),
    "MIN_PIXELS": Becomes("image_min_pixels"),
    "VIDEO_MAX_PIXELS": Becomes("video_max_pixels"),
    "VIDEO_MIN_PIXELS": Becomes("video_min_pixels"),
    "IMAGE_MAX_TOKEN_NUM": Becomes("image_max_token_num"),
    "IMAGE_MIN_TOKEN_NUM": Becomes("image_min_token_num"),
    "VIDEO_MAX_TOKEN_NUM": Becomes("video_max_token_num"),
    "VIDEO_MIN_TOKEN_NUM": Becomes("video_min_token_num"),
    "FPS": Becomes("video_fps"),
    "FPS_MAX_FRAMES": Becomes("video_maxlen"),
    "ROOT_IMAGE_DIR": Becomes("media_dir"),
    "FPS_MIN_FRAMES=4 NFRAMES": Refused("that limit for all datasets", "An entry takes min_frames and nframes"),
    "VIDEO_TOTAL_PIXELS MODEL_SEQ_LEN": Refused("a limit on a whole video", "Use FPS_MAX_FRAMES and VIDEO_MAX_PIXELS"),
    "MAX_RATIO=200 FRAME_FACTOR=2 SPATIAL_MERGE_SIZE=2 IMAGE_FACTOR": Refused("other rules than Qwen's", "Unset it"),
    "QWENVL_BBOX_FORMAT=legacy": Refused("that choice for all datasets", "A dataset's entry takes bbox_format"),
}
# The template that writes the same prompts as each of ms-swift's. None stands for the model's own.
TEMPLATES = {
    "qwen": "qwen2_vl",  # The same system text, and `qwen` has Qwen2.5's.
    "qwen2_5": "qwen",
    "qwen2_vl": "qwen2_vl",
    "qwen2_5_vl": "qwen2_vl",
    "qwen3": "qwen3",
    "qwen3_nothinking": "qwen3_nothink",
    "qwen3_thinking": None,
    "qwen3_vl": "qwen3_vl_nothink",
    "qwen3_5": "qwen3_5",
    "qwen3_8": "qwen3_8",
}
# Each name that `deepspeed` takes has a ZeRO stage, and what it moves into host memory.
DEEPSPEED: dict[str, tuple[int, tuple[str, ...]]] = {
    "zero0": (0, ()),
    "zero1": (1, ()),
    "zero2": (2, ()),
    "zero3": (3, ()),
    "zero2_offload": (2, ("offload_optimizer",)),
    "zero3_offload": (3, ("offload_optimizer", "offload_param")),
}
# The defaults that differ from mmsp's and decide the result, by the kind of run that they apply to.
DEFAULTS: dict[str, dict[str, Any]] = {
    "training": {"lr_scheduler_type": "cosine", "weight_decay": 0.1, "truncation_strategy": "delete"},
    "AdamW": {"adam_beta2": 0.95},
    "full fine-tuning": {"learning_rate": 1e-5},
    "LoRA": {"learning_rate": 1e-4},
    "a new adapter": {"lora_alpha": 32},
    "LoRA in SFT or pre-training": {"lora_dropout": 0.05},
    "pre-training": {"packing": False},
    "SimPO": {"pref_beta": 2.0, "simpo_gamma": 1.0, "pref_ftx": 1.0},
    "GRPO": {
        "loss_type": "grpo",
        "beta": 0.04,
        "temperature": 0.9,
        "truncation_strategy": "shorten",
        "dataloader_drop_last": True,
    },
    "generating in an evaluation": {"max_new_tokens": 64},
}
ROWS_PER_STEP = 16  # Without `gradient_accumulation_steps`, all ranks together take at least this many.
# The limits of qwen-vl-utils, which ms-swift leaves as they are.
MEDIA_DEFAULTS = {
    "image_max_token_num": 16384,
    "image_min_token_num": 4,
    "video_max_token_num": 768,
    "video_min_token_num": 128,
    "video_maxlen": 768,
}
