"""The keys of LLaMA-Factory, `TrainingArguments` and TRL's GRPO that are not mmsp's own, and the values it refuses.

Names stand between spaces. A name that ends in `*` is every key that starts so and is not listed by itself.
"""

ALIASES = {
    "image_resolution": "image_max_pixels",
    "video_resolution": "video_max_pixels",
    "image_dir": "media_dir",
    "use_unsloth_gc": "offload_activations",
    "evaluation_strategy": "eval_strategy",
    "new_special_tokens": "add_special_tokens",
    "num_layer_trainable": "freeze_trainable_layers",
    "name_module_trainable": "freeze_trainable_modules",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "dpo_beta": "pref_beta",
    "dpo_ftx": "pref_ftx",
    "dpo_loss": "pref_loss",
    "max_prompt_length": "cutoff_len",
}
# These cannot change the result, for the reason that follows them.
NOTICED = {
    "flash_attn": "mmsp uses the fastest attention kernel that works, or the one that attention_kernel names",
    "use_unsloth use_liger_kernel liger_kernel_config use_v1_kernels torch_compile* torchdynamo jit_mode_eval": (
        "mmsp fuses operators by itself, as enable_liger_kernel says"
    ),
    "use_reentrant_gc gradient_checkpointing_kwargs activation_checkpointing*": "mmsp chooses what to recompute",
    "upcast_layernorm upcast_lmhead_output": "norms and the loss are always computed in fp32",
    "tf32 bf16_full_eval fp16_full_eval fp16_opt_level fp16_backend half_precision_backend infer_dtype": (
        "bf16, pure_bf16 and fp16 choose the precision, and an export keeps the model's own"
    ),
    "full_determinism": "a step depends on its batch alone, apart from a GPU's rounding",
    "fsdp fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap parallelism_config tp_size "
    "use_hyper_parallel hyper_parallel_* mp_parameters": "engine and the *_parallel_size keys divide the work",
    "ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend "
    "accelerator_config dispatch_batches split_batches": "mmsp's engines use neither DDP nor Accelerate",
    "use_mca use_megatron_bridge tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size "
    "context_parallel_size virtual_pipeline_model_parallel_size sequence_parallel recompute_* account_for_* "
    "bias_activation_fusion apply_rope_fusion masked_softmax_fusion cross_entropy_loss_fusion moe_grouped_gemm "
    "moe_token_dispatcher_type calculate_per_token_loss use_distributed_optimizer overlap_param_gather "
    "overlap_grad_reduce use_packed_sequences mixed_precision export_hf_on_finish extra_config": (
        "mmsp does not use Megatron, and has sequence_parallel_size, tensor_parallel_size, pipeline_parallel_size and "
        "expert_parallel_size"
    ),
    "ray_* resources_per_worker placement_strategy master_addr master_port": (
        "mmsp does not use Ray, and reads NNODES, MASTER_ADDR and MASTER_PORT from the environment"
    ),
    "tpu_num_cores tpu_metrics_debug use_mps_device": "mmsp runs on NVIDIA GPUs and on CPUs",
    "per_device_eval_batch_size per_gpu_eval_batch_size": (
        "evaluation is split into micro-batches, and generation has generation_batch_size"
    ),
    "eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics include_for_metrics "
    "include_inputs_for_metrics prediction_loss_only use_legacy_prediction_loop past_index": (
        "an evaluation keeps only each row's scores"
    ),
    "auto_find_batch_size torch_empty_cache_steps": "each step is split into micro-batches that fit the memory",
    "average_tokens_across_devices": "the loss is always a mean over the whole global batch",
    "ignore_pad_token_for_loss length_column_name": "nothing is padded",
    "remove_unused_columns label_names": "dataset_info.json says which columns are read",
    "preprocessing_batch_size data_shared_file_system": "mmsp divides the preprocessing by itself",
    "buffer_size": "all stored rows are shuffled",
    "dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_in_order "
    "dataloader_multiprocessing_context": "threads decode two micro-batches ahead, in order and into pinned memory",
    "use_fast_tokenizer": "the tokenizer is always the fast one",
    "low_cpu_mem_usage offload_folder quantization_device_map": "weights are always loaded one layer at a time",
    "trust_remote_code": "only the model classes of transformers itself are run",
    "visual_inputs": "the model says whether it reads images",
    "image_do_pan_and_scan crop_to_patches": "that is for models other than Qwen's",
    "loraplus_lr_embedding": "the embedding never gets LoRA",
    "use_cache use_kv_cache infer_backend vllm_* sglang_*": "mmsp generates with its own sequence-parallel code",
    "generation_max_length": "max_new_tokens limits an answer",
    "log_level log_level_replica log_on_each_node disable_tqdm debug print_param_status": (
        "the first rank prints what trains, and then the progress"
    ),
    "logging_nan_inf_filter": "a loss that is not finite stops the run",
    "skip_memory_metrics include_tokens_per_second include_effective_tokens_per_second": (
        "the log always has the speed and the peak memory"
    ),
    "enable_torch_profiler profiler_* profile_modules": "mmsp has no profiler, and mmsp plan divides a step's time",
    "project trackio_*": "mmsp does not report to Trackio",
    "swanlab_lark_*": "mmsp sends no messages to Lark",
    "save_on_each_node": "the ranks write one checkpoint together, to a folder that they share",
    "enable_jit_checkpoint": "SIGTERM always saves a checkpoint",
    "restore_callback_states_from_checkpoint": "a resumed run always knows its best checkpoint",
    "export_size": "a file holds about 4 GiB",
    "export_device": "exporting runs on the CPU",
    "download_mode": "the hub's own client decides when to download again",
    "om_hub_token": "mmsp downloads from the Hugging Face Hub and from ModelScope",
    # TRL's GRPO. Those that ms-swift has too stand in its table.
    "cache_implementation use_transformers_paged use_transformers_continuous_batching "
    "transformers_continuous_batching_config": "mmsp generates with its own sequence-parallel code",
    "disable_dropout": "dropout is off in all stages but sft and pt",
    "cast_lm_head_to_fp32": "bf16, pure_bf16 and fp16 choose the head's precision, and the loss is computed in fp32",
    "pad_to_multiple_of": "no completion is padded",
    "log_multimodal num_completions_to_print log_unique_prompts log_completions_hub_repo": (
        "log_completions writes completions.jsonl, and nothing to a tracker or a hub"
    ),
    "vespo_* entropy_coef_* entropy_target max_tool_calling_iterations": "that variant of GRPO is off",
    # The options of what is refused below.
    "galore_* apollo_* badam_* optim_target_modules": "GaLore, APOLLO and BAdam are off",
    "ppo_*": "PPO is off",
    "reward_model_*": "the folder in reward_model says what kind of model it is, and what it sits on",
    "pissa_iter pissa_convert": "PiSSA is off",
    "oft_* module_dropout": "OFT is off",
    "asft_alpha eaft_alpha": "ASFT and EAFT are off",
    "fp8_*": "fp8 is off",
    "kt_*": "KTransformers is off",
    "audio_sampling_rate": "no audio is read",
    "length_penalty": "there is no beam search",
    "hub_* push_to_hub_*": "nothing is uploaded",
    "export_quantization_*": "an export is not quantised",
    "task_dir batch_size lang n_shot save_dir": "no task is set",
}
# What each would turn on, and the nearest thing that works. Null, false, 0 and a value after `=` ask for nothing.
_SAVE_MEMORY = "To save memory, use LoRA, optim: adamw_8bit or fsdp_offload"
REFUSED = {
    "use_galore use_apollo use_badam use_adam_mini use_muon adafactor": ("that optimiser", _SAVE_MEMORY),
    "optim_args": ("arguments for the optimiser", "Use adam_beta1, adam_beta2, adam_epsilon and weight_decay"),
    "fp8": ("fp8", "Use bf16"),
    "use_kt": ("KTransformers", "Use quantization_bit: 4, with expert_parallel_size or fsdp_offload"),
    "quantization_method=bnb,bitsandbytes": ("any quantisation but that of bitsandbytes", "Remove the key"),
    "export_quantization_bit": ("a quantised export", "Export in 16 bits, and quantise that with llm-compressor"),
    "pissa_init": ("PiSSA, which changes the base model", "Use plain LoRA, or use_dora"),
    "use_llama_pro": ("LLaMA Pro", "finetuning_type: freeze trains the first or the last layers"),
    "shift_attn": ("shifted attention", "Use sequence_parallel_size, or sliding_window"),
    "mixture_of_depths": ("mixture of depths", "Remove the key"),
    "train_from_scratch": ("random starting weights", "Save such a model with transformers, and train that"),
    "megatron_pretrained_checkpoint": ("Megatron's checkpoints", "Convert it to a Hugging Face folder"),
    "adapter_folder": ("an adapter in a subfolder", "Download it, and give that folder as adapter_name_or_path"),
    "new_special_tokens_config init_special_tokens=noise_init": (
        "starting new tokens from descriptions",
        "List them in add_special_tokens",
    ),
    "split_special_tokens": ("splitting all special tokens", "Control tokens that are typed in a row stay text anyway"),
    "tool_format": ("a format of tool calls apart from the template", "Choose the template that has that format"),
    "preserve_thinking": ("that switch", "The template qwen3_8 keeps the thoughts of earlier turns"),
    "use_audio_in_video": ("audio", "Without the key, the frames are trained on"),
    "neftune_noise_alpha": ("NEFTune, whose noise would depend on the ranks", "Remove the key"),
    "label_smoothing_factor": ("label smoothing of tokens", "Remove the key"),
    "use_dft_loss use_asft_loss use_eaft_loss": ("that loss", "Without the key, the loss is the cross-entropy"),
    "pref_bco_weight ld_alpha": ("that addition to DPO", "See pref_loss and pref_ftx"),
    "group_by_length sortish_sampler train_sampling_strategy=random": (
        "sorting the rows",
        "Nothing is padded, so it would save no time. disable_shuffling keeps the order of the files",
    ),
    "ignore_data_skip": ("resuming from the start of the data", "Start a new run from the checkpoint's model"),
    "eval_delay": ("delaying the first evaluation", "Raise eval_steps"),
    "num_beams=1 eval_num_beams=1 generation_num_beams=1": ("beam search", "Use do_sample: false"),
    "generation_config": ("a file of generation settings", "Use max_new_tokens, do_sample, temperature and top_p"),
    "task": ("built-in benchmarks", "mmsp predict scores any multiple-choice dataset"),
    "push_to_hub export_hub_model_id": ("uploading", "Run mmsp export, and then hf upload"),
    "entropy_coef use_adaptive_entropy off_policy_mask_threshold": ("that addition to GRPO's loss", "Remove the key"),
    "use_bias_correction_kl=true": ("a KL term without the ratio to the sampling policy", "Remove the key"),
    "multi_objective_aggregation=sum_then_normalize": ("normalising each reward by itself", "Use reward_weights"),
    "shuffle_dataset=true": ("that switch", "disable_shuffling keeps the order of the files"),
    "generation_kwargs chat_template_kwargs model_init_kwargs": (
        "arguments that are passed on to transformers",
        "Use keys such as temperature, enable_thinking and bf16",
    ),
    "vllm_structured_outputs_regex": ("constraining a completion", "Reward its form instead"),
    "reward_model_plugin": ("ms-swift's plug-ins for reward models", "Use a result of stage rm, or reward_funcs"),
    "use_cpu no_cuda": ("choosing the device by a key", "Set the environment variable CUDA_VISIBLE_DEVICES to nothing"),
}
# Values of mmsp's own keys. `*` is every one that the key does not list.
REFUSED_VALUES = {
    "stage=ppo": ("PPO", "Use stage grpo, dpo or kto"),
    "loss_type=bnpo": (
        "bnpo, whose gradient depends on how a step is cut into micro-batches",
        "Use dapo, which divides by the tokens of the whole batch",
    ),
    "scale_rewards=gdpo": ("normalising each reward by itself", "Use group, with reward_weights"),
    "importance_sampling_level=sequence_token": ("GSPO-token", "Use sequence, which has the same gradient here"),
    "finetuning_type=oft": ("OFT", "Use lora, with use_dora if you like"),
    "quantization_bit=* ref_model_quantization_bit=*": ("any quantisation but 4 bits", "Use 4, or remove the key"),
    "rope_scaling=dynamic,llama3": (
        "dynamic or llama3 scaling",
        "Use yarn, which does not depend on a sample's length",
    ),
    "mix_strategy=interleave_once": ("interleave_once", "Use concat, which also takes each row once"),
    "pref_loss=kto_pair": ("kto_pair", "Use stage kto, or pref_loss sigmoid"),
    "optim=*": ("any optimiser but AdamW and SGD", "Use adamw_torch or adamw_8bit"),
    "lr_scheduler_type=reduce_lr_on_plateau,greedy": (
        "a schedule that follows the loss",
        "Use cosine, with early_stopping_steps",
    ),
    "truncation_strategy=left,right,split": (
        "cutting a row at one end, or into pieces",
        "Use delete, or shorten, which takes frames, the middle of a prompt and the end of an answer",
    ),
    "report_to=*": ("that tracker", "Use tensorboard, wandb, swanlab or mlflow, or read trainer_log.jsonl"),
}
# Values that compute the same as one of mmsp's own.
SAME_VALUES = {"optim": dict.fromkeys(["adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"], "adamw_torch")}
# LLaMA-Factory's environment variables that would change the data.
VARIABLES = {
    "USE_OPENMIND_HUB": "mmsp downloads from the Hugging Face Hub and from ModelScope",
    "IMAGE_PLACEHOLDER VIDEO_PLACEHOLDER": "the placeholders are always <image> and <video>",
}
