"""Every key, with its default and a line of help. Users write them flat, and the code passes them in groups."""

import json
import os
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt

from mmsp.distributed.sizes import ParallelSizes

if TYPE_CHECKING:
    from mmsp.attention.modes.base import Mode

ModeName = Literal["zigzag-ring", "ring", "ulysses", "usp", "llama3", "ring-flash-attn"]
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


def _mapping(value: Any) -> Any:
    """It may come as JSON text. And PyYAML leaves 1e-6 as text, where LLaMA-Factory's reader gives a number."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if not isinstance(value, dict):
        return value
    read = {key: _mapping(item) for key, item in value.items()}
    for key, item in read.items():
        with suppress(ValueError):
            read[key] = float(item) if isinstance(item, str) else item
    return read


Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
# YAML reads a bare `no` as false.
_No = BeforeValidator(lambda value: "no" if value is False else value)
Strategy = Annotated[Literal["no", "steps", "epoch"], _No]
Bits = Annotated[Literal[4], BeforeValidator(lambda value: 4 if value == "4" else value)]
Tracker = Literal["none", "all", "tensorboard", "wandb", "swanlab", "mlflow"]
Optimizer = Literal[
    "adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit", "sgd"
]


def _key(default: Any, text: str, **bounds: Any) -> Any:
    return Field(default, description=text, **bounds)


def _secret(text: str) -> Any:
    """It is in no record, and reaches the ranks through their environment."""
    return Field(None, description=f"{text} It is never written to a file.", exclude=True, repr=False)


class _Keys(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=()
    )


class ModelKeys(_Keys):
    """Model"""

    model_name_or_path: str = _key(
        "", "The model's folder or its name on the Hugging Face Hub, or any folder that a run or an export has made."
    )
    model_revision: str | None = _key(None, "The branch, tag or commit on the Hub.")
    cache_dir: str | None = _key(None, "The folder for models and adapters that are downloaded from the Hub.")
    rope_scaling: Literal["yarn", "linear"] | None = _key(
        None, "Extend the model's context length to `cutoff_len`. Dynamic scaling cannot be sharded exactly."
    )
    sliding_window: int | None = _key(
        None, "Let each token attend to only this many, itself included. Default: as the model's config says.", ge=2
    )
    max_window_layers: int | None = _key(
        None, "The first layers, which keep full attention. Default: 0, or as in a model that has a window.", ge=0
    )
    adapter_name_or_path: str | None = _key(
        None, "A LoRA adapter to go on training, or to answer with. Of several, all but the last are merged in first."
    )
    create_new_adapter: bool = _key(False, "Merge the last of `adapter_name_or_path` too, and train a new adapter.")
    inherit_settings: bool = _key(
        True, "A run that starts from a trained model or adapter takes its settings, where the config states none."
    )
    ref_model: str | None = _key(None, "The reference model of DPO and KTO. Default: the model that the run starts as.")
    ref_model_adapters: Names = _key((), "Adapters on top of `ref_model`, or else on top of `model_name_or_path`.")
    ref_model_quantization_bit: Bits | None = _key(None, "`quantization_bit` for a stated `ref_model`.")
    quantization_bit: Bits | None = _key(
        None, "4 is QLoRA: the decoder's frozen matrices are held in 4 bits. Null turns off an adapter's own."
    )
    quantization_type: Literal["nf4", "fp4"] = _key("nf4", "The 4-bit format of bitsandbytes.")
    double_quantization: bool = _key(True, "Quantise the scales of the 4-bit blocks too.")
    add_tokens: Names = _key((), "Words to add to the vocabulary. The embedding and the head then train.")
    add_special_tokens: Names = _key((), "The same for special tokens, which `skip_special_tokens` leaves out.")
    resize_vocab: bool = _key(False, "Enlarge the embedding and the head to the tokenizer's size, and train both.")
    hf_hub_token: str | None = _secret("The access token for the Hugging Face Hub.")
    ms_hub_token: str | None = _secret("The access token for ModelScope.")

    @property
    def adapters(self) -> list[str]:
        names = self.adapter_name_or_path or ""
        return [names] if os.path.isdir(names) else _split_commas(names)

    @property
    def merged_adapters(self) -> list[str]:
        return self.adapters if self.create_new_adapter else self.adapters[:-1]

    @property
    def kept_adapter(self) -> str | None:
        """The one that is not merged."""
        return self.adapters[-1] if self.adapters and not self.create_new_adapter else None

    @property
    def extends_vocabulary(self) -> bool:
        return bool(self.add_tokens or self.add_special_tokens or self.resize_vocab)


class MethodKeys(_Keys):
    """Method"""

    stage: Literal["sft", "pt", "dpo", "rm", "kto"] = _key("sft", "The training objective.")
    do_train: bool = _key(
        True,
        "If false, the run only evaluates or predicts. With `do_predict` it is false by default, unless there "
        "is data both to train and to evaluate on.",
    )
    do_eval: bool = _key(False, "Fail if there is no evaluation data, which is always evaluated at the end.")
    do_predict: bool = _key(False, "After any training, do what `mmsp predict` does.")
    finetuning_type: Literal["lora", "full", "freeze"] = _key(
        "lora", "Whether a LoRA adapter trains, or the model's own weights, or those of only some layers."
    )
    freeze_trainable_layers: int = _key(2, "For `freeze`: the last layers that train, or if negative the first.")
    freeze_trainable_modules: Names = _key(("all",), "For `freeze`: the parts of those that train, such as `mlp`.")
    freeze_extra_modules: Names = _key((), "For `freeze`: other modules that train, such as `embed_tokens`.")
    lora_rank: int = _key(8, "The rank of LoRA's matrices.", ge=1)
    lora_alpha: int | None = _key(None, "LoRA's update is scaled by this over the rank. Default: twice the rank.", ge=1)
    lora_dropout: float = _key(0.0, "Dropout on LoRA's input. It is off in the stages dpo, rm and kto.", ge=0, lt=1)
    lora_target: Names = _key(
        ("all",), "Linear layers that get LoRA, such as `q_proj`. `all` is every unfrozen one, and the experts."
    )
    use_rslora: bool = _key(False, "Divide `lora_alpha` by the square root of the rank, and not by the rank.")
    use_dora: bool = _key(False, "Also train the length of each row of an adapted matrix, which is DoRA.")
    additional_target: Names = _key((), "Modules that train in full beside LoRA, such as `embed_tokens`.")
    freeze_vision_tower: bool = _key(True, "Freeze the vision tower's patch embedding and blocks.")
    freeze_multi_modal_projector: bool = _key(True, "Freeze the projector, which Qwen calls the merger.")
    train_mm_proj_only: bool = _key(False, "Train only the projector, whatever the `freeze_*` keys say.")
    freeze_language_model: bool = _key(False, "Freeze a vision-language model's decoder, embedding and head.")
    moe_aux_loss_coef: float | None = _key(
        None, "The weight of the loss that balances a model's experts. Default: none, unless its config asks.", ge=0
    )

    @property
    def predicts_tokens(self) -> bool:
        """Otherwise it is a preference stage."""
        return self.stage in ("sft", "pt")


class DataKeys(_Keys):
    """Data"""

    dataset: Names = _key((), "The training data: names in `dataset_info.json`, files or folders, between commas.")
    eval_dataset: Names = _key((), "The evaluation data, written as `dataset` is.")
    val_size: float = _key(0.0, "Rows of `dataset` to hold out for evaluation. A value below 1 is a fraction.", ge=0)
    val_by_media: bool = _key(True, "Hold out all rows of a video, an image or a document together.")
    dataset_dir: str = _key("data", "The folder that holds `dataset_info.json`.")
    media_dir: str | None = _key(None, "The folder that relative media paths start from. Default: `dataset_dir`.")
    template: str | None = _key(None, "The name of a chat template. Default: the model's own template.")
    default_system: str | None = _key(None, "The system message for rows that have none.")
    enable_thinking: bool | Literal["auto"] | None = _key(
        "auto",
        "For models that think. `auto` is true if any answer of the training data has thoughts, and false otherwise. "
        "If true, an answer without thoughts gets an empty thinking block, which is trained on. "
        "If null, that block is part of the prompt. If false, thoughts are also removed from the answers, with a named "
        "template or from Qwen3.5 on.",
    )
    cutoff_len: int = _key(2048, "The most tokens in one sample. Shorter samples are not padded.", ge=2)
    max_samples: int | None = _key(None, "Use only this many rows of each dataset in a run.", ge=1)
    streaming: bool = _key(False, "Read only as many rows of a Hub dataset as `max_steps` needs.")
    train_on_prompt: bool = _key(False, "In SFT, compute the loss on the text of the prompts too.")
    mask_history: bool = _key(False, "In SFT, compute the loss on the last answer only.")
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] = _key(
        "concat", "Join the datasets, or draw from them in turn until the first (under) or last (over) is used up."
    )
    interleave_probs: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_split_commas)] = _key(
        (), "The probability of drawing from each dataset. Default: they take turns."
    )
    tokenized_path: str | None = _key(None, "The folder of the preprocessed samples. Default: under `~/.cache/mmsp`.")
    overwrite_cache: bool = _key(False, "Preprocess again even if nothing has changed.")
    preprocessing_num_workers: int | None = _key(None, "Worker processes. Default: one per core, up to 32.", ge=0)
    max_skipped_ratio: float = _key(
        0.01, "Bad rows are skipped and listed up to this fraction of each dataset. More stop the run.", ge=0, le=1
    )
    skip_media: Names = _key((), "Leave out the rows that use these media files. A resumed run may add to the list.")
    skip_rows: Names = _key((), "Leave out these rows, each written `DATASET:ROW`. A resumed run may add to the list.")


class MediaKeys(_Keys):
    """Images and videos"""

    image_max_pixels: int = _key(768 * 768, "Larger images are scaled down to this area.", ge=1)
    image_min_pixels: int = _key(32 * 32, "Smaller images are scaled up to this area.", ge=1)
    video_max_pixels: int = _key(256 * 256, "Larger frames are scaled down to this area.", ge=1)
    video_min_pixels: int = _key(16 * 16, "Smaller frames are scaled up to this area.", ge=1)
    video_fps: float = _key(2.0, "Frames taken per second of video.", gt=0)
    video_maxlen: int = _key(128, "The most frames of one video. They are spread over its whole length.", ge=2)
    video_backend: Literal["pyav", "decord"] = _key("pyav", "Files that decord misreads always go to PyAV.")
    decode_timeout: float = _key(600, "The most seconds that seeking to one frame and decoding it may take.", gt=0)
    check_media: bool = _key(False, "Decode every chosen frame while preprocessing, to find damaged files early.")
    allow_urls: bool = _key(False, "Download the http and https URLs in media columns while preprocessing.")
    dataloader_num_workers: int = _key(0, "Decoding threads per rank. 0 is the rank's share of the node's cores.", ge=0)
    vision_scope: Literal["local", "replicated"] = _key(
        "local", "Whether a rank decodes and encodes only its own frames, or all frames of its group."
    )
    feature_cache_gb: float = _key(
        100, "Disk space for a frozen tower's features, up to a quarter of what is free. 0 keeps none.", ge=0
    )


class BatchKeys(_Keys):
    """Batches and steps"""

    global_batch_size: int | None = _key(
        None, "Rows per step. Default: per-device batch size x accumulation steps x sequence-parallel groups.", ge=1
    )
    per_device_train_batch_size: int = _key(8, "A factor of the default `global_batch_size`.", ge=1)
    gradient_accumulation_steps: int = _key(1, "A factor of the default `global_batch_size`.", ge=1)
    num_train_epochs: float = _key(3.0, "The number of passes over the data.", gt=0)
    max_steps: int = _key(-1, "If positive, the number of steps. It overrides `num_train_epochs`.")
    seed: int = _key(42, "The seed of the data's order, new LoRA weights, dropout and sampling.", ge=0, lt=2**32)
    data_seed: int | None = _key(None, "The seed of the data's order alone. Default: `seed`.", ge=0, lt=2**32)
    disable_shuffling: bool = _key(False, "Take the rows in the order of their files.")
    dataloader_drop_last: bool = _key(False, "Leave out an epoch's last batch if it is not full.")
    packing: bool | None = _key(
        None, "Pack rows up to `cutoff_len` tokens, and count each pack as one row. Default: only in the stage pt."
    )
    neat_packing: bool = _key(False, "The same as `packing`, since packed rows never attend to each other.")
    group_by_media: bool = _key(False, "Put rows about the same image or video in one batch, and compute it once.")
    share_prefix: bool = _key(True, "Compute a pair's prompt, or the media of `group_by_media`, only once.")


class OptimizerKeys(_Keys):
    """Optimiser"""

    learning_rate: float = _key(5e-5, "The peak learning rate.", ge=0)
    vit_lr: float | None = _key(None, "The vision tower's peak learning rate. Default: `learning_rate`.", ge=0)
    aligner_lr: float | None = _key(None, "The projector's peak learning rate. Default: `learning_rate`.", ge=0)
    loraplus_lr_ratio: float | None = _key(
        None, "LoRA+: the learning rate of the B matrices, and of vectors that train, is this many times larger.", gt=0
    )
    lr_scheduler_type: Scheduler = _key("linear", "The learning-rate schedule, as in `transformers`.")
    lr_scheduler_kwargs: Annotated[dict[str, Any], BeforeValidator(_mapping)] = _key(
        {}, "Arguments of that schedule, such as `min_lr`."
    )
    warmup_ratio: float = _key(0.0, "The fraction of all steps in which the learning rate warms up.", ge=0, le=1)
    warmup_steps: float = _key(0, "Warm-up steps, or below 1 their fraction. It overrides `warmup_ratio`.", ge=0)
    optim: Optimizer = _key("adamw_torch", "AdamW always runs fused, and every 8-bit name is that of bitsandbytes.")
    weight_decay: float = _key(0.0, "The weight decay. Biases and norms get none.", ge=0)
    adam_beta1: float = _key(0.9, "AdamW's first decay rate.", ge=0, lt=1)
    adam_beta2: float = _key(0.999, "AdamW's second decay rate.", ge=0, lt=1)
    adam_epsilon: float = _key(1e-8, "AdamW's epsilon.", gt=0)
    max_grad_norm: float = _key(1.0, "Clip the gradient to this norm. 0 turns clipping off.", ge=0)

    @property
    def is_8_bit(self) -> bool:
        return self.optim.endswith("8bit")


class PreferenceKeys(_Keys):
    """Preference losses"""

    pref_loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo", "nca_pair"] = _key("sigmoid", "The loss of DPO.")
    pref_beta: float = _key(0.1, "The beta of the preference loss, which scales the rewards.", gt=0)
    pref_ftx: float = _key(0.0, "The weight of an added SFT loss on the chosen answer.", ge=0)
    dpo_label_smoothing: float = _key(0.0, "For `sigmoid`: the probability that a pair is mislabelled.", ge=0, le=0.5)
    simpo_gamma: float = _key(0.5, "SimPO's target reward margin.")
    kto_chosen_weight: float = _key(1.0, "KTO's weight of desirable rows.", ge=0)
    kto_rejected_weight: float = _key(1.0, "KTO's weight of undesirable rows.", ge=0)


class EngineKeys(_Keys):
    """Precision and engine"""

    bf16: bool = _key(False, "Compute in bf16. The master weights, gradient sums and optimiser stay in fp32.")
    pure_bf16: bool = _key(False, "Compute in bf16, and keep the weights and the optimiser in bf16 too.")
    fp16: bool = _key(False, "Compute in fp16 with loss scaling.")
    initial_loss_scale: float = _key(
        65536, "For `fp16`. The scale is halved after each overflow, and doubled after 2,000 steps without one.", ge=1
    )
    deepspeed: Annotated[str | dict[str, Any], BeforeValidator(_mapping)] | None = _key(
        None, "A DeepSpeed JSON file, or its contents. It selects that engine."
    )
    engine: Literal["fsdp", "replicated", "deepspeed"] | None = _key(
        None,
        "How the ranks hold the weights. Default: `replicated` for 8-bit AdamW, and for LoRA if it fits; else `fsdp`.",
    )
    fsdp_offload: bool = _key(False, "Keep FSDP's weights, gradients and optimiser in host memory.")


class ParallelKeys(_Keys):
    """Parallelism"""

    sequence_parallel_size: PositiveInt | Literal["auto"] = _key(
        1, "The ranks that share one sample. It must divide the number of ranks. `auto` sizes the groups in each step."
    )
    sequence_parallel_mode: ModeName = _key("zigzag-ring", "How the ranks of a group compute attention together.")
    sequence_parallel_ulysses_degree: int | None = _key(
        None, "For `usp`: the ranks in a Ulysses group. Default: as many as fit one node.", ge=1
    )
    sequence_parallel_ring_degree: int | None = _key(None, "For `usp`: the Ulysses groups in one ring.", ge=1)
    expert_parallel_size: int = _key(
        1, "The ranks that each layer's experts are spread over. It must divide the numbers of ranks and experts.", ge=1
    )
    tensor_parallel_size: int = _key(
        1, "The ranks that divide each layer's heads and MLP, and the vocabulary. Keep them within one node.", ge=1
    )
    pipeline_parallel_size: int = _key(
        1, "The stages that the layers are divided into. A step needs several samples for each to keep them busy.", ge=1
    )
    max_tokens_per_rank: int | None = _key(
        None, "The most tokens on one rank in one micro-batch. Default: what is predicted to fit its memory.", ge=1
    )
    plan_solver: Literal["heuristic", "milp"] = _key("heuristic", "For `auto`: `milp` also tries an integer program.")
    cost_profile: str | None = _key(
        None, "`rtx4090`, `l40s`, `a100`, `h100`, `h200`, `b200`, `cpu` or a profile's file. Default: by the device."
    )
    rank_timeout: float = _key(120, "Seconds after which a dead or frozen rank ends all ranks.", ge=2)
    ddp_timeout: int = _key(1800, "Seconds that a rank waits for the others in a collective.", ge=1)

    @property
    def sp_size(self) -> int | None:
        """None for `auto`."""
        return None if self.sequence_parallel_size == "auto" else self.sequence_parallel_size

    @property
    def undivided_sizes(self) -> ParallelSizes:
        """For generation, in which a rank has all layers and heads."""
        return ParallelSizes(self.sp_size, self.expert_parallel_size)

    @property
    def parallel_sizes(self) -> ParallelSizes:
        return self.undivided_sizes._replace(tensor=self.tensor_parallel_size, pipeline=self.pipeline_parallel_size)

    @property
    def ulysses_size(self) -> int | None:
        """USP's, if the config gives it."""
        ring = self.sequence_parallel_ring_degree
        return self.sequence_parallel_ulysses_degree or (ring and max(1, (self.sp_size or 1) // ring))

    def mode(self, node_size: int = 1) -> "Mode":
        from mmsp.attention.modes import MODES  # Late, since it imports torch.

        return MODES[self.sequence_parallel_mode](self.ulysses_size or max(1, node_size // self.tensor_parallel_size))


class ComputeKeys(_Keys):
    """Kernels and memory"""

    attention_kernel: Literal["auto", "flash", "flash-attn", "fa3", "fa4", "cudnn", "efficient"] = _key(
        "auto", "The attention kernel on GPUs. `auto` takes the fastest that passes a self-check at start-up."
    )
    linear_attention_kernel: Literal["auto", "fla", "torch"] = _key(
        "auto",
        "The kernel of Qwen3.5's linear attention on GPUs. `auto` takes flash-linear-attention. If that fails, a long "
        "training run stops, and any other goes on in plain torch, which is much slower.",
    )
    sparse_attention_kernel: Literal["auto", "triton", "torch"] = _key(
        "auto", "The kernel of Qwen4's sparse attention on GPUs. `auto` takes Triton, and treats a failure as above."
    )
    enable_liger_kernel: bool | None = _key(
        None,
        "Fuse RMSNorm, rope, SwiGLU and the loss on GPUs, with `torch.compile`. By default each is fused if it passes "
        "a self-check and is faster; true fuses each that passes, and false none.",
    )
    gradient_checkpointing: bool = _key(
        True, "Recompute in the backward pass what a micro-batch has no memory to keep. Attention is never recomputed."
    )
    disable_gradient_checkpointing: bool = _key(False, "Turn `gradient_checkpointing` off.")
    full_recomputation: bool = _key(False, "Recompute every layer, even where memory is predicted to be free.")
    offload_activations: bool = _key(False, "Recompute every layer, and keep what that needs in pinned host memory.")
    save_memory: bool = _key(False, "Offload activations, keep fewer layers' inputs, and run attention head by head.")

    @property
    def recomputes(self) -> bool:
        return self.offloads or (self.gradient_checkpointing and not self.disable_gradient_checkpointing)

    @property
    def keeps_more(self) -> bool:
        """Whether free memory is used to recompute less."""
        return self.recomputes and not (self.full_recomputation or self.offloads)

    @property
    def offloads(self) -> bool:
        return self.offload_activations or self.save_memory


class OutputKeys(_Keys):
    """Output and checkpoints"""

    output_dir: str = _key("", "The folder for the log, the checkpoints and the trained model.")
    overwrite_output_dir: bool = _key(False, "Replace an earlier run in `output_dir`, at the first save.")
    save_strategy: Annotated[Literal["no", "steps", "epoch", "best"], _No] = _key(
        "steps",
        "When to write `checkpoint-N`. Unless this is `no`, a run also saves at its end, at a new best, and as "
        "`save_minutes` says.",
    )
    save_steps: float = _key(500, "Steps between checkpoints. A value below 1 is a fraction of all steps.", gt=0)
    save_minutes: float = _key(
        30, "Also save after this many minutes without a checkpoint. Only the newest of these is kept.", gt=0
    )
    save_total_limit: int | None = _key(None, "Keep only this many checkpoints: the newest, and the best.", ge=0)
    save_only_model: bool = _key(
        False, "Save checkpoints as plain models or adapters, without the optimiser. They cannot be resumed."
    )
    save_safetensors: bool = _key(
        True, "If false, a model is saved or exported as `pytorch_model.bin`, and an adapter gets a `.bin` copy."
    )
    resume_from_checkpoint: Annotated[bool | str, Field(union_mode="left_to_right")] | None = _key(
        None, "A checkpoint's folder. By default the newest is used, if any. With true one must exist; false uses none."
    )


class LogKeys(_Keys):
    """Logging and evaluation"""

    logging_steps: float = _key(1, "Steps between log lines. A value below 1 is a fraction of all steps.", gt=0)
    logging_strategy: Strategy = _key("steps", "When to write a log line. The last step always gets one.")
    logging_first_step: bool = _key(False, "Write a log line after the first step too.")
    include_num_input_tokens_seen: bool | Literal["all", "non_padding"] = _key(
        False, "Log `total_tokens` as `num_input_tokens_seen` too. Nothing is padded, so the choices are alike."
    )
    eval_strategy: Strategy | None = _key(None, "When to evaluate in the run. Default: `steps` if `eval_steps` is set.")
    eval_steps: float | None = _key(None, "Steps between evaluations, or a fraction. Default: `logging_steps`.", gt=0)
    report_to: Annotated[tuple[Tracker, ...], BeforeValidator(_split_commas)] = _key(
        (), "The trackers that also get the log. `all` is those that are installed."
    )
    run_name: str | None = _key(None, "The run's name in wandb, SwanLab and MLflow.")
    use_swanlab: bool = _key(False, "Add `swanlab` to `report_to`.")
    swanlab_project: str | None = _key(None, "The project in SwanLab.")
    swanlab_workspace: str | None = _key(None, "The workspace in SwanLab.")
    swanlab_run_name: str | None = _key(None, "The run's name in SwanLab. Default: `run_name`.")
    swanlab_mode: Literal["cloud", "online", "local", "offline", "disabled"] | None = _key(
        None, "Where SwanLab keeps the log."
    )
    swanlab_logdir: str | None = _key(None, "SwanLab's folder. Default: `output_dir/swanlog`.")
    swanlab_api_key: str | None = _secret("The key for SwanLab.")
    logging_dir: str | None = _key(None, "TensorBoard's folder. Default: `output_dir/runs`.")
    peak_tflops: float | None = _key(
        None, "One GPU's peak TFLOP/s, for the log's `mfu`. Default: its data sheet's, where mmsp knows it.", gt=0
    )
    plot_loss: bool = _key(True, "Draw `training_loss.png`.")

    @property
    def trackers(self) -> list[str]:
        asked = {*self.report_to, *["swanlab"] * self.use_swanlab}
        return [name for name in get_args(Tracker)[2:] if name in asked or ("all" in asked and find_spec(name))]

    @property
    def eval_schedule(self) -> str:
        return self.eval_strategy or ("steps" if self.eval_steps else "no")


class ScoreKeys(_Keys):
    """Scores"""

    eval_on_start: bool = _key(False, "Evaluate before the first step too.")
    eval_on_each_dataset: bool = _key(False, "Also report each evaluation dataset apart, as in `eval_NAME_loss`.")
    compute_accuracy: bool = _key(False, "Report the share of supervised tokens that the model finds likeliest.")
    predict_with_generate: bool = _key(False, "Generate answers in each evaluation, and score them.")
    score_by: Names = _key(
        (), "Columns of the rows, such as `duration`. Answers are also scored for each of their values."
    )


class BestKeys(_Keys):
    """The best checkpoint"""

    load_best_model_at_end: bool = _key(False, "Leave the best checkpoint's model in `output_dir`, and not the last.")
    metric_for_best_model: str | None = _key(None, "The score to choose by, with or without `eval_`. Default: `loss`.")
    greater_is_better: bool | None = _key(None, "Default: true, unless the score's name ends in `loss`.")
    early_stopping_steps: int | None = _key(None, "Stop after this many evaluations in a row without a new best.", ge=1)

    @property
    def chooses(self) -> bool:
        return bool(self.load_best_model_at_end or self.metric_for_best_model or self.early_stopping_steps)


class GenerationKeys(_Keys):
    """Generation"""

    max_new_tokens: int = _key(1024, "The most tokens in an answer.", ge=1)
    do_sample: bool | None = _key(
        None,
        "If false, each token is the likeliest one. Default: true only if `temperature`, `top_p` or `top_k` is set.",
    )
    temperature: float = _key(0.95, "Sampling divides the logits by this. 0 is the same as `do_sample: false`.", ge=0)
    top_p: float = _key(0.7, "Sample from the fewest likeliest tokens that have this much probability.", gt=0, le=1)
    top_k: int = _key(50, "Sample from at most this many tokens. 0 sets no limit.", ge=0)
    repetition_penalty: float = _key(1.0, "Above 1, tokens of the prompt and the answer become less likely.", gt=0)
    skip_special_tokens: bool = _key(True, "Leave tokens such as `<\\|im_end\\|>` out of the text that is written.")
    generation_batch_size: int | None = _key(
        None, "The most rows that are answered together. Default: 32 for each sequence-parallel group.", ge=1
    )

    @property
    def samples(self) -> bool:
        has_sampling_keys = not self.model_fields_set.isdisjoint(("temperature", "top_p", "top_k"))
        is_wanted = has_sampling_keys if self.do_sample is None else self.do_sample
        return is_wanted and self.temperature > 0


class CommandKeys(_Keys):
    """Other commands"""

    export_dir: str | None = _key(None, "`mmsp export`: the folder to make.")
    export_adapter: bool = _key(False, "`mmsp export`: write a LoRA adapter as it is, without merging it.")
    export_legacy_format: bool = _key(False, "`mmsp export`: the same as `save_safetensors: false`.")
    predict_dir: str | None = _key(None, "`mmsp predict`: the folder for its files. Default: `output_dir`.")
    max_predict_samples: int | None = _key(
        None, "`mmsp predict`: answer only this many rows of each dataset. Default: all.", ge=1
    )
    video: str | None = _key(None, "`mmsp chat`: the video file to ask about.")
    verify_rows: int = _key(4, "`mmsp verify`: the rows to take from each dataset.", ge=1)
    verify_cutoff_len: int = _key(1024, "`mmsp verify`: those rows are shortened to this many tokens.", ge=2)
    verify_real_weights: bool = _key(False, "`mmsp verify`: use the model itself, and not a small random copy.")
    server_name: str = _key("127.0.0.1", "`mmsp preview`: the address to listen on.")
    server_port: int | None = _key(None, "`mmsp preview`: its port. Default: a free one from 7860.", ge=1, le=65535)
    node_size: int = _key(8, "`mmsp plan` and `mmsp preview`: the GPUs in one node.", ge=1)
    world_size: int | None = _key(
        None,
        "`mmsp plan` and `mmsp preview`: the number of GPUs. Default: enough whole nodes for one group.",
        ge=1,
        le=16384,
    )
    gpu_memory_gib: float | None = _key(
        None, "`mmsp plan` and `mmsp preview`: the memory of one GPU. Default: the profile's.", gt=0, le=10**6
    )
    host_memory_gib: float | None = _key(
        None,
        "`mmsp plan` and `mmsp preview`: a node's host memory. Default: 128 for each GPU, or 64 for one of up to 32.",
        gt=0,
        le=10**7,
    )
    plan_dir: str = _key(".", "`mmsp plan`: the folder for its files.")
    calibrate: bool = _key(False, "`mmsp plan`: measure this cluster, and write `profile.json`.")
