"""The keys for the optimiser, the precision, the ranks and the kernels."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, PositiveInt

from mmsp.config.keys.fields import Keys, announced, free, one_or_several, read_mapping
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
Optimizer = Literal[
    "adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit", "sgd"
]

USP_DEGREES = ("sequence_parallel_ulysses_degree", "sequence_parallel_ring_degree")


class OptimizerKeys(Keys):
    title: ClassVar[str] = "Optimiser"

    learning_rate: float = announced(5e-5, "The peak learning rate.", ge=0)
    vit_lr: float | None = announced(None, "The vision tower's peak learning rate. Default: `learning_rate`.", ge=0)
    aligner_lr: float | None = announced(None, "The projector's peak learning rate. Default: `learning_rate`.", ge=0)
    loraplus_lr_ratio: float | None = announced(
        None, "LoRA+: the learning rate of the B matrices, and of vectors that train, is this many times larger.", gt=0
    )
    lr_scheduler_type: Scheduler = announced("linear", "The learning-rate schedule, as in `transformers`.")
    lr_scheduler_kwargs: Annotated[dict[str, Any], BeforeValidator(read_mapping)] = announced(
        {}, "Arguments of that schedule, such as `min_lr`."
    )
    warmup_ratio: float = announced(0.0, "The fraction of all steps in which the learning rate warms up.", ge=0, le=1)
    warmup_steps: float = announced(0, "Warm-up steps, or below 1 their fraction. It overrides `warmup_ratio`.", ge=0)
    optim: Optimizer = announced(
        "adamw_torch", "AdamW always runs fused, and every 8-bit name is that of bitsandbytes."
    )
    weight_decay: float = announced(0.0, "The weight decay. Biases and norms get none.", ge=0)
    adam_beta1: float = announced(0.9, "AdamW's first decay rate.", ge=0, lt=1)
    adam_beta2: float = announced(0.999, "AdamW's second decay rate.", ge=0, lt=1)
    adam_epsilon: float = announced(1e-8, "AdamW's epsilon.", gt=0)
    max_grad_norm: float = announced(1.0, "Clip the gradient to this norm. 0 turns clipping off.", ge=0)

    @property
    def is_8_bit(self) -> bool:
        return self.optim.endswith("8bit")


class EngineKeys(Keys):
    title: ClassVar[str] = "Precision and engine"

    bf16: bool = announced(False, "Compute in bf16. The master weights, gradient sums and optimiser stay in fp32.")
    pure_bf16: bool = announced(False, "Compute in bf16, and keep the weights and the optimiser in bf16 too.")
    fp16: bool = announced(False, "Compute in fp16 with loss scaling.")
    initial_loss_scale: float = free(
        65536, "For `fp16`. The scale is halved after each overflow, and doubled after 2,000 steps without one.", ge=1
    )
    deepspeed: Annotated[str | dict[str, Any], BeforeValidator(read_mapping)] | None = free(
        None, "A DeepSpeed JSON file, or its contents. It selects that engine."
    )
    engine: Literal["fsdp", "replicated", "deepspeed"] | None = free(
        None,
        "How the ranks hold the weights. Default: `replicated` for 8-bit AdamW, and for LoRA if it fits; else `fsdp`.",
    )
    fsdp_offload: bool = free(False, "Keep FSDP's weights, gradients and optimiser in host memory.")


class ParallelKeys(Keys):
    title: ClassVar[str] = "Parallelism"

    sequence_parallel_size: PositiveInt | Literal["auto"] = free(
        1, "The ranks that share one sample. It must divide the number of ranks. `auto` sizes the groups in each step."
    )
    sequence_parallel_mode: ModeName = free("zigzag-ring", "How the ranks of a group compute attention together.")
    sequence_parallel_ulysses_degree: int | None = free(
        None, "For `usp`: the ranks in a Ulysses group. Default: as many as fit one node.", ge=1
    )
    sequence_parallel_ring_degree: int | None = free(None, "For `usp`: the Ulysses groups in one ring.", ge=1)
    expert_parallel_size: int = free(
        1, "The ranks that each layer's experts are spread over. It must divide the numbers of ranks and experts.", ge=1
    )
    tensor_parallel_size: int = free(
        1, "The ranks that divide each layer's heads and MLP, and the vocabulary. Keep them within one node.", ge=1
    )
    pipeline_parallel_size: int = free(
        1, "The stages that the layers are divided into. A step needs several samples for each to keep them busy.", ge=1
    )
    max_tokens_per_rank: int | None = free(
        None, "The most tokens on one rank in one micro-batch. Default: what is predicted to fit its memory.", ge=1
    )
    plan_solver: Literal["heuristic", "milp"] = free("heuristic", "For `auto`: `milp` also tries an integer program.")
    cost_profile: Annotated[tuple[str, ...], BeforeValidator(one_or_several)] = free(
        (),
        "`rtx4090`, `l40s`, `a100`, `h20`, `h800`, `h100`, `h200`, `b200`, `cpu` or a profile's file. `mmsp plan` "
        "compares several. Default, and in a run if there are several: by the device.",
    )
    rank_timeout: float = free(120, "Seconds after which a dead or frozen rank ends all ranks.", ge=2)
    ddp_timeout: int = free(1800, "Seconds that a rank waits for the others in a collective.", ge=1)

    @property
    def sp_size(self) -> int | None:
        """The size of a sequence-parallel group, which is None for `auto`."""
        return None if self.sequence_parallel_size == "auto" else self.sequence_parallel_size

    @property
    def undivided_sizes(self) -> ParallelSizes:
        """The least sizes of a prediction or a chat, with which a rank has all layers and heads."""
        return ParallelSizes(self.sp_size, self.expert_parallel_size)

    def answering_sizes(self, ranks: int) -> ParallelSizes:
        """Returns the sizes of a prediction on that many ranks. It divides the tensors only if the ranks allow it."""
        divided = self.undivided_sizes._replace(tensor=self.tensor_parallel_size)
        return self.undivided_sizes if ranks % divided.least_ranks else divided

    @property
    def parallel_sizes(self) -> ParallelSizes:
        return self.undivided_sizes._replace(tensor=self.tensor_parallel_size, pipeline=self.pipeline_parallel_size)

    @property
    def ulysses_size(self) -> int | None:
        """The size of USP's Ulysses groups, if the config gives it or implies it."""
        if self.sequence_parallel_ulysses_degree:
            return self.sequence_parallel_ulysses_degree
        if self.sequence_parallel_ring_degree:
            return max(1, (self.sp_size or 1) // self.sequence_parallel_ring_degree)
        return None

    def mode(self, node_size: int = 1) -> "Mode":
        from mmsp.attention.modes import MODES  # It imports torch, which --help must not wait for.

        within_a_node = max(1, node_size // self.tensor_parallel_size)
        return MODES[self.sequence_parallel_mode](self.ulysses_size or within_a_node)


class ComputeKeys(Keys):
    title: ClassVar[str] = "Kernels and memory"

    attention_kernel: Literal["auto", "flash", "flash-attn", "fa3", "fa4", "cudnn", "efficient"] = free(
        "auto", "The attention kernel on GPUs. `auto` takes the fastest that passes a self-check at start-up."
    )
    linear_attention_kernel: Literal["auto", "fla", "torch"] = free(
        "auto",
        "The kernel of Qwen3.5's linear attention on GPUs. `auto` takes flash-linear-attention. If that fails, a long "
        "training run stops, and any other goes on in plain torch, which is much slower.",
    )
    sparse_attention_kernel: Literal["auto", "triton", "torch"] = free(
        "auto", "The kernel of Qwen4's sparse attention on GPUs. `auto` takes Triton, and treats a failure as above."
    )
    enable_liger_kernel: bool | None = free(
        None,
        "Fuse RMSNorm, rope, SwiGLU and the loss on GPUs, with `torch.compile`. By default each is fused if it passes "
        "a self-check and is faster; true fuses each that passes, and false none.",
    )
    gradient_checkpointing: bool = free(
        True, "Recompute in the backward pass what a micro-batch has no memory to keep. Attention is never recomputed."
    )
    disable_gradient_checkpointing: bool = free(False, "Turn `gradient_checkpointing` off.")
    full_recomputation: bool = free(False, "Recompute every layer, even where memory is predicted to be free.")
    offload_activations: bool = free(False, "Recompute every layer, and keep what that needs in pinned host memory.")
    save_memory: bool = free(False, "Offload activations, keep fewer layers' inputs, and run attention head by head.")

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
