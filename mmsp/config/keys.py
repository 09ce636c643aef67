"""Every key, with its default and a line of help. Users write them flat; the classes only group them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt

Mode = Literal["zigzag-ring", "ring", "ulysses", "usp", "llama3", "ring-flash-attn"]
Scheduler = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
# YAML reads a bare `no` as false.
Strategy = Annotated[Literal["no", "steps", "epoch"], BeforeValidator(lambda value: "no" if value is False else value)]


def _key(default: Any, text: str, **bounds: Any) -> Any:
    return Field(default, description=text, **bounds)


class _Keys(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=()
    )


class ModelKeys(_Keys):
    """Model"""

    model_name_or_path: str = _key("", "A checkpoint's folder, or its name on the Hugging Face hub.")
    model_revision: str | None = _key(None, "The hub branch, tag or commit.")
    cache_dir: str | None = _key(None, "Where models and adapters from the hub are kept.")
    rope_scaling: Literal["yarn", "linear"] | None = _key(
        None, "Stretch the model's length to `cutoff_len`. Dynamic scaling cannot be sharded exactly."
    )
    adapter_name_or_path: str | None = _key(None, "A LoRA adapter to go on training.")
    ref_model: str | None = _key(None, "DPO's and KTO's reference. Default: `model_name_or_path`, with no adapter.")


class MethodKeys(_Keys):
    """Method"""

    stage: Literal["sft", "pt", "dpo", "rm", "kto"] = _key("sft", "The objective.")
    do_train: bool = _key(True, "If false, only evaluate.")
    do_eval: bool = _key(False, "Insist on evaluation data. Where there is some, it is always evaluated at the end.")
    finetuning_type: Literal["lora", "full"] = _key("lora", "Which weights train.")
    lora_rank: int = _key(8, "LoRA's rank.", ge=1)
    lora_alpha: int | None = _key(None, "LoRA's scale times its rank. Default: twice the rank.", ge=1)
    lora_dropout: float = _key(0.0, "Dropout before LoRA; off in preference stages.", ge=0, lt=1)
    lora_target: Names = _key(("all",), "The ends of the names of linear layers, or `all` that are not frozen.")
    use_rslora: bool = _key(False, "Divide the scale by the root of the rank, not by the rank.")
    additional_target: Names = _key((), "Modules that train whole beside LoRA.")
    freeze_vision_tower: bool = _key(True, "Keep the tower's patch embedding and blocks fixed.")
    freeze_multi_modal_projector: bool = _key(True, "Keep the tower's merger fixed.")
    train_mm_proj_only: bool = _key(False, "Train the merger alone, whatever the `freeze_*` keys say.")
    freeze_language_model: bool = _key(False, "Keep a vision-language model's decoder, embedding and head fixed.")


class DataKeys(_Keys):
    """Data"""

    dataset: Names = _key((), "Names in `dataset_info.json`, or files or folders, separated by commas.")
    eval_dataset: Names = _key((), "The same, to evaluate on.")
    val_size: float = _key(0.0, "Rows held out of `dataset` to evaluate on, or below 1 their share.", ge=0)
    dataset_dir: str = _key("data", "The folder of `dataset_info.json`.")
    media_dir: str | None = _key(None, "Where relative media paths start. Default: `dataset_dir`.")
    template: str | None = _key(None, "A chat template by name. Default: the checkpoint's own.")
    default_system: str | None = _key(None, "The system text of rows that have none.")
    enable_thinking: bool | None = _key(
        True,
        "Qwen3: if true, an answer without thoughts gets an empty thinking block, which is supervised. If null, that "
        "block joins the prompt. If false, thoughts are also removed.",
    )
    cutoff_len: int = _key(2048, "The most tokens in a sample. Nothing is padded to it.", ge=2)
    max_samples: int | None = _key(None, "Use only this many rows of each dataset.", ge=1)
    train_on_prompt: bool = _key(False, "SFT: supervise the prompts' text too.")
    mask_history: bool = _key(False, "SFT: supervise only the last answer.")
    packing: bool | None = _key(
        None, "A row of the batch is a pack of up to `cutoff_len` tokens. Default: only for `pt`."
    )
    neat_packing: bool = _key(False, "The same as `packing`: packed rows never attend to each other.")
    group_by_media: bool = _key(False, "Rows that open with the same image or video share a step, and that opening.")
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] = _key(
        "concat", "Join the datasets, or draw from them until the first or the last is used up."
    )
    interleave_probs: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_split_commas)] = _key(
        (), "Each dataset's chance in a draw. Default: they take turns."
    )
    tokenized_path: str | None = _key(None, "The folder of the preprocessed samples. Default: under `~/.cache/mmsp`.")
    overwrite_cache: bool = _key(False, "Preprocess again even if nothing has changed.")
    preprocessing_num_workers: int | None = _key(
        None, "Processes that preprocess. Default: one a core, up to 32.", ge=0
    )
    max_skipped_ratio: float = _key(
        0.01, "Bad rows up to this share are skipped and listed; more stop the run.", ge=0, le=1
    )
    skip_media: Names = _key((), "Files whose rows are left out of their batches. A resumed run may add to it.")
    skip_rows: Names = _key((), "The same for rows, each written `DATASET:ROW`.")
    disable_shuffling: bool = _key(False, "Take rows in the order of their files.")
    dataloader_drop_last: bool = _key(False, "Leave out an epoch's last batch if it is short.")
    dataloader_num_workers: int = _key(
        0, "Threads that decode media on each rank. 0 uses the rank's share of the node's cores.", ge=0
    )


class MediaKeys(_Keys):
    """Media"""

    image_max_pixels: int = _key(768 * 768, "Larger images are scaled down to this area.", ge=1)
    image_min_pixels: int = _key(32 * 32, "Smaller images are scaled up to this area.", ge=1)
    video_max_pixels: int = _key(256 * 256, "Larger frames are scaled down to this area.", ge=1)
    video_min_pixels: int = _key(16 * 16, "Smaller frames are scaled up to this area.", ge=1)
    video_fps: float = _key(2.0, "Frames taken per second of video.", gt=0)
    video_maxlen: int = _key(128, "The most frames of one video, spread over all of it.", ge=2)
    video_backend: Literal["pyav", "decord"] = _key("pyav", "decord is used only on files that it reads correctly.")
    decode_timeout: float = _key(600, "The most seconds that reaching and decoding one frame may take.", gt=0)
    check_media: bool = _key(False, "Decode every chosen frame while preprocessing.")
    allow_urls: bool = _key(False, "Fetch the http and https URLs in media columns while preprocessing.")


class OptimizerKeys(_Keys):
    """Optimiser"""

    global_batch_size: int | None = _key(
        None, "Rows per step. Default: per-device batch x accumulation x world / degree.", ge=1
    )
    per_device_train_batch_size: int = _key(8, "A factor of the default `global_batch_size`.", ge=1)
    gradient_accumulation_steps: int = _key(1, "A factor of the default `global_batch_size`.", ge=1)
    learning_rate: float = _key(5e-5, "The peak learning rate.", ge=0)
    num_train_epochs: float = _key(3.0, "Passes over the data.", gt=0)
    max_steps: int = _key(-1, "If positive, the number of steps, in place of `num_train_epochs`.")
    lr_scheduler_type: Scheduler = _key("linear", "One of `transformers`' schedules.")
    lr_scheduler_kwargs: dict[str, Any] = _key({}, "Arguments of that schedule, such as `min_lr`.")
    warmup_ratio: float = _key(0.0, "The share of steps that warm up.", ge=0, le=1)
    warmup_steps: float = _key(0, "Steps that warm up, or below 1 their share. Overrides `warmup_ratio`.", ge=0)
    optim: Literal["adamw_torch", "adamw_torch_fused", "sgd"] = _key("adamw_torch", "AdamW is always fused.")
    weight_decay: float = _key(0.0, "Not applied to biases and norms.", ge=0)
    adam_beta1: float = _key(0.9, "AdamW's first decay rate.", ge=0, lt=1)
    adam_beta2: float = _key(0.999, "AdamW's second decay rate.", ge=0, lt=1)
    adam_epsilon: float = _key(1e-8, "AdamW's epsilon.", gt=0)
    max_grad_norm: float = _key(1.0, "Clip the gradient to this norm; 0 does not clip.", ge=0)
    bf16: bool = _key(False, "Compute in bf16, with fp32 weights, gradient sums and optimiser.")
    pure_bf16: bool = _key(False, "Keep weights and optimiser in bf16 too.")
    fp16: bool = _key(False, "Compute in fp16 with loss scaling. It needs `deepspeed`.")
    seed: int = _key(42, "Seeds the order of the data.", ge=0, lt=2**32)


class PreferenceKeys(_Keys):
    """Preference"""

    pref_loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo", "nca_pair"] = _key("sigmoid", "DPO's loss.")
    pref_beta: float = _key(0.1, "The scale of rewards.", gt=0)
    pref_ftx: float = _key(0.0, "The weight of the chosen answer's mean token loss.", ge=0)
    dpo_label_smoothing: float = _key(
        0.0, "For `sigmoid`: the chance that a pair is the wrong way round.", ge=0, le=0.5
    )
    simpo_gamma: float = _key(0.5, "SimPO's target margin.")
    kto_chosen_weight: float = _key(1.0, "KTO's weight of desirable rows.", ge=0)
    kto_rejected_weight: float = _key(1.0, "KTO's weight of undesirable rows.", ge=0)
    share_prefix: bool = _key(True, "Compute once what a pair's two sides, or the rows of a media group, open with.")


class ParallelKeys(_Keys):
    """Parallelism and memory"""

    sequence_parallel_size: PositiveInt | Literal["auto"] = _key(
        1, "The degree: ranks that share a sample. It must divide the world, or be `auto` for a plan per step."
    )
    plan_solver: Literal["heuristic", "milp"] = _key("heuristic", "For `auto`: `milp` also tries FlexSP's program.")
    cost_profile: str | None = _key(None, "`a100`, `h100`, `cpu` or a calibration's file. Default: by the device.")
    sequence_parallel_mode: Mode = _key("zigzag-ring", "How a group computes attention.")
    sequence_parallel_ulysses_degree: int | None = _key(
        None, "For `usp`: ranks that trade heads. Default: what fits a node.", ge=1
    )
    sequence_parallel_ring_degree: int | None = _key(None, "For `usp`: the degree divided by the Ulysses degree.", ge=1)
    deepspeed: str | None = _key(None, "A DeepSpeed JSON file. It selects that engine.")
    fsdp_offload: bool = _key(False, "Keep FSDP's weights, gradients and optimiser in host memory.")
    engine: Literal["fsdp", "replicated", "deepspeed"] | None = _key(
        None, "How weights are held. Default: `replicated` for LoRA, else `fsdp`."
    )
    max_tokens_per_rank: int | None = _key(
        None, "The most that a rank holds in one round. Default: by the memory model.", ge=1
    )
    vision_scope: Literal["local", "replicated"] = _key(
        "local", "Whether a rank decodes and encodes only its own frames, or all of its group's."
    )
    attention_kernel: Literal["auto", "flash", "flash-attn", "fa3", "fa4", "cudnn", "efficient"] = _key(
        "auto", "The attention kernel on GPUs. `auto` takes the fastest that passes a self-check at start-up."
    )
    enable_liger_kernel: bool | None = _key(
        None,
        "Fuse RMSNorm, rope, SwiGLU and the loss on GPUs, with `torch.compile`. By default each is fused if it passes "
        "a self-check and is faster; true fuses each that passes, and false none.",
    )
    gradient_checkpointing: bool = _key(True, "Recompute each layer, except its attention, in the backward pass.")
    disable_gradient_checkpointing: bool = _key(False, "Turns `gradient_checkpointing` off.")
    offload_activations: bool = _key(False, "Keep what gradient checkpointing saves in pinned host memory.")
    save_memory: bool = _key(False, "Offload activations, and run attention and a trained tower in pieces.")
    feature_cache_gb: float = _key(
        100, "Disk for a frozen tower's features, at most a quarter of what is free; 0 keeps none.", ge=0
    )
    rank_timeout: float = _key(120, "Seconds after which a dead or frozen rank ends all ranks.", ge=2)
    ddp_timeout: int = _key(1800, "Seconds that a rank waits for the others.", ge=1)


class OutputKeys(_Keys):
    """Output"""

    output_dir: str = _key("", "Where the log and the trained model go.")
    overwrite_output_dir: bool = _key(False, "Replace an earlier run in `output_dir`.")
    logging_steps: float = _key(1, "Log every this many steps, or below 1 every such share of the run.", gt=0)
    eval_strategy: Strategy | None = _key(
        None, "When to evaluate during the run. Default: `steps` if `eval_steps` is set."
    )
    eval_steps: float | None = _key(None, "Evaluate every this many steps, or share. Default: `logging_steps`.", gt=0)
    save_strategy: Strategy = _key("steps", "When to write `checkpoint-N`.")
    save_steps: float = _key(500, "Save every this many steps, or share.", gt=0)
    save_total_limit: int | None = _key(None, "Keep only this many checkpoints.", ge=0)
    save_only_model: bool = _key(False, "Leave the optimiser out. Such a checkpoint can be exported, not resumed.")
    resume_from_checkpoint: Annotated[bool | str, Field(union_mode="left_to_right")] | None = _key(
        None, "A checkpoint's folder; true to insist on the newest, false to take none. Default: the newest, if any."
    )
    report_to: Annotated[tuple[Literal["none", "tensorboard", "wandb"], ...], BeforeValidator(_split_commas)] = _key(
        (), "Where else the log goes."
    )
    run_name: str | None = _key(None, "The run's name in wandb.")
    logging_dir: str | None = _key(None, "TensorBoard's folder. Default: `output_dir/runs`.")
    export_dir: str | None = _key(None, "`mmsp.export`: the folder to make.")
    peak_tflops: float | None = _key(
        None, "One GPU's peak TFLOP/s, for the log's `mfu`. Default: its data sheet's, where mmsp knows it.", gt=0
    )
    plot_loss: bool = _key(True, "Draw `training_loss.png`.")


class CommandKeys(_Keys):
    """Other commands"""

    verify_rows: int = _key(4, "`mmsp.verify`: rows to take from each dataset.", ge=1)
    verify_cutoff_len: int = _key(1024, "`mmsp.verify`: the most tokens in one of them.", ge=2)
    verify_real_weights: bool = _key(False, "`mmsp.verify`: use the model itself, not a shrunk copy.")
    server_name: str = _key("127.0.0.1", "`mmsp.preview`: the address to listen on.")
    server_port: int | None = _key(
        None, "`mmsp.preview`: its port. Default: the first free one from 7860.", ge=1, le=65535
    )
    node_size: int = _key(8, "`mmsp.plan` and `mmsp.preview`: the GPUs in a node.", ge=1)
    world_size: int | None = _key(
        None, "`mmsp.plan` and `mmsp.preview`: the GPUs in all. Default: whole nodes for one group.", ge=1
    )
    plan_dir: str = _key(".", "`mmsp.plan`: where its files go.")
    calibrate: bool = _key(False, "`mmsp.plan`: measure this cluster, and write `profile.json`.")
