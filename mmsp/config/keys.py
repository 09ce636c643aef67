"""Every key, with its default and a line of help. Users write them flat; the classes only group them."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from mmsp.errors import UserError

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
    cache_dir: str | None = _key(None, "Where hub downloads are kept.")


class MethodKeys(_Keys):
    """Method"""

    stage: Literal["sft"] = _key("sft", "The objective.")
    do_train: Literal[True] = _key(True, "Train.")
    finetuning_type: Literal["full"] = _key("full", "Which weights train.")
    freeze_vision_tower: bool = _key(True, "Keep the tower's patch embedding and blocks fixed.")
    freeze_multi_modal_projector: bool = _key(True, "Keep the tower's merger fixed.")
    freeze_language_model: bool = _key(False, "Keep a vision-language model's decoder, embedding and head fixed.")


class DataKeys(_Keys):
    """Data"""

    dataset: tuple[str, ...] = _key((), "Names in `dataset_info.json`, separated by commas.")
    dataset_dir: str = _key("data", "The folder of `dataset_info.json`.")
    media_dir: str | None = _key(None, "Where relative media paths start. Default: `dataset_dir`.")
    template: str | None = _key(None, "A chat template by name. Default: the checkpoint's own.")
    default_system: str | None = _key(None, "The system text of rows that have none.")
    enable_thinking: bool = _key(True, "Qwen3: supervise the thinking block; if false, an empty one joins the prompt.")
    cutoff_len: int = _key(2048, "The most tokens in a sample. Nothing is padded to it.", ge=2)
    max_samples: int | None = _key(None, "Use only this many rows of each dataset.", ge=1)
    disable_shuffling: bool = _key(False, "Take rows in the order of their files.")
    dataloader_num_workers: int = _key(0, "Threads per rank that decode ahead; at least one does.", ge=0)

    @field_validator("dataset", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


class MediaKeys(_Keys):
    """Media"""

    image_max_pixels: int = _key(768 * 768, "Larger images are scaled down to this area.", ge=1)
    image_min_pixels: int = _key(32 * 32, "Smaller images are scaled up to this area.", ge=1)
    video_max_pixels: int = _key(256 * 256, "Larger frames are scaled down to this area.", ge=1)
    video_min_pixels: int = _key(16 * 16, "Smaller frames are scaled up to this area.", ge=1)
    video_fps: float = _key(2.0, "Frames taken per second of video.", gt=0)
    video_maxlen: int = _key(128, "The most frames of one video, spread over all of it.", ge=2)


class OptimiserKeys(_Keys):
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
    seed: int = _key(42, "Seeds the order of the data.", ge=0, lt=2**32)


class ParallelKeys(_Keys):
    """Parallelism and memory"""

    sequence_parallel_size: int = _key(1, "The degree: ranks that share a sample. It must divide the world.", ge=1)
    sequence_parallel_mode: Literal["zigzag-ring"] = _key("zigzag-ring", "How a group computes attention.")
    engine: Literal["fsdp"] = _key("fsdp", "How weights and gradients are held.")
    max_tokens_per_rank: int | None = _key(
        None, "The most that a rank holds in one round. Default: per-device batch x `cutoff_len` / degree.", ge=1
    )
    vision_scope: Literal["local", "replicated"] = _key(
        "local", "Whether a rank decodes and encodes only its own frames, or all of its group's."
    )
    gradient_checkpointing: bool = _key(True, "Recompute each layer, except its attention, in the backward pass.")
    disable_gradient_checkpointing: bool = _key(False, "Turns `gradient_checkpointing` off.")
    ddp_timeout: int = _key(1800, "Seconds that a rank waits for the others.", ge=1)


class OutputKeys(_Keys):
    """Output"""

    output_dir: str = _key("", "Where the log and the trained model go.")
    overwrite_output_dir: bool = _key(False, "Replace an earlier run in `output_dir`.")
    logging_steps: float = _key(1, "Log every this many steps, or below 1 every such share of the run.", gt=0)
    plot_loss: bool = _key(True, "Draw `training_loss.png`.")


class Config(OutputKeys, ParallelKeys, OptimiserKeys, MediaKeys, DataKeys, MethodKeys, ModelKeys):
    _notices: tuple[str, ...] = PrivateAttr(())

    @property
    def notices(self) -> tuple[str, ...]:
        """One line for each key that was accepted and changes nothing."""
        return self._notices

    @model_validator(mode="after")
    def _check_pixels(self) -> Self:
        for kind in ("image", "video"):
            least, most = getattr(self, f"{kind}_min_pixels"), getattr(self, f"{kind}_max_pixels")
            if least > most and f"{kind}_min_pixels" in self.model_fields_set:
                raise ValueError(f"{kind}_min_pixels ({least}) is above {kind}_max_pixels ({most})")
        return self

    def require(self, *keys: str) -> None:
        if missing := [key for key in keys if not getattr(self, key)]:
            raise UserError(f"The config lacks {' and '.join(missing)}. See --help.")

    def check_world(self, size: int) -> None:
        if size % self.sequence_parallel_size:
            raise UserError(
                f"sequence_parallel_size {self.sequence_parallel_size} does not divide the world of {size} ranks."
            )
