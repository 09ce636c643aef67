"""Chooses all kernels of a run, and tells the user about them."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from mmsp.attention.cached.attending import DecodingKernels
from mmsp.attention.kernels import tiling
from mmsp.attention.kernels.base import Backend, Kernel
from mmsp.attention.kernels.cpu import CpuKernel
from mmsp.attention.kernels.cudnn import FixedShapes
from mmsp.attention.kernels.masked import cpu_masked
from mmsp.attention.linear.kernels import DeltaKernel, fla_delta_rule, torch_delta_rule
from mmsp.attention.sparse.kernels import SparseKernel, TorchSparseKernel
from mmsp.config.keys import ComputeKeys
from mmsp.console import say
from mmsp.distributed.device import compute_capability, device_name, is_gpu, release_cached_memory
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.kernel_choice.attention import AttentionChoice, choose_attention
from mmsp.kernel_choice.decoding import choose_decoding
from mmsp.kernel_choice.delta_rule import needed_variants, why_not_fla
from mmsp.kernel_choice.experts import check_grouped_matmul
from mmsp.kernel_choice.fused import choose_fused
from mmsp.kernel_choice.sparse import triton_kernel, why_not_triton
from mmsp.kernel_choice.triton_probe import why_no_triton
from mmsp.progress import working
from mmsp_models.families.text import Family
from mmsp_models.layers.fusing import Site
from mmsp_models.loading.filling import build_empty
from mmsp_models.weights.source import Source

PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_GPU_KEYS = ("attention_kernel", "linear_attention_kernel", "sparse_attention_kernel", "enable_liger_kernel")
_LONG_RUN_FLOPS = 600 * 300e12  # A rank's work in ten minutes on an H100 that has its fast kernels.


@dataclass(frozen=True)
class Kernels:
    decoder: Backend
    tower: Kernel
    fused: list[Site | str] = field(default_factory=list)
    delta_rule: DeltaKernel = torch_delta_rule
    sparse: SparseKernel = field(default_factory=TorchSparseKernel)
    decoding: DecodingKernels = DecodingKernels(CpuKernel(), cpu_masked)  # noqa: RUF009

    def with_short_tiles(self) -> "Kernels":
        """Returns the same kernels, of which the one for long blocks now gets short ones too."""
        if isinstance(self.decoder, FixedShapes):
            return replace(self, decoder=replace(self.decoder, tiling=tiling.SHORT_TILES))
        return self


def choose_kernels(
    keys: ComputeKeys,
    source: Source,
    dtype: torch.dtype,
    world: World,
    *,
    training_tokens: float = 0,
    gradients: bool = True,
    shares_prefixes: bool = True,
) -> Kernels:
    """Returns the run's kernels. All ranks call it before any weights load, and get the same.

    `training_tokens` are those that the run still has to train on. If they are many, the run stops rather than take a
    much slower kernel unasked. The last two arguments spare a run the tuning of kernels that it cannot need.
    """
    setting = f"Computing in {PRECISION_NAMES[dtype]} on {device_name(world.device)}"
    if not is_gpu(world.device):
        say(f"{setting}, with torch's CPU attention kernel and no fused operators.")
        for key in _GPU_KEYS:
            if getattr(keys, key) not in ("auto", None, False):
                say(f"{key} applies only to GPUs.")
        return Kernels(CpuKernel(), CpuKernel())
    say(f"{setting}. Checking and timing the kernels, which takes longest on a machine's first run.")
    with working("Checking the kernels"):
        family = build_empty(source, recompute=False)
        sizes = family.sizes()
        flops_per_token = 6 * sizes.layers * sizes.used_layer_weights  # A weight takes 2 forward, and 4 backward.
        flops = flops_per_token * training_tokens
        is_long_run = flops / world.size > _LONG_RUN_FLOPS
        chooser = _Chooser(keys, family, dtype, world, is_long_run, triton_fault=why_no_triton(world))
        attention = chooser.attention()
        kernels = Kernels(attention.decoder, attention.tower, decoding=chooser.decoding(attention.tower))
        if sizes.delta_layers:
            continued_spans = shares_prefixes or len(world.ranks) > 1
            kernels = replace(kernels, delta_rule=chooser.delta_rule(gradients, continued_spans))
        if family.selects_keys:
            kernels = replace(kernels, sparse=chooser.sparse())
        if sizes.experts:
            say(check_grouped_matmul(world, dtype))
        kernels = replace(kernels, fused=chooser.fused())
    release_cached_memory(world.device)
    torch.get_device_module(world.device).reset_peak_memory_stats(world.device)
    return kernels


@dataclass(frozen=True)
class _Chooser:
    """Chooses each kind of kernel on a GPU, and says what it chose."""

    keys: ComputeKeys
    family: Family
    dtype: torch.dtype
    world: World
    is_long_run: bool
    triton_fault: str | None

    def attention(self) -> AttentionChoice:
        asked = self.keys.attention_kernel
        choice = choose_attention(self.world, self.dtype, self.family.attention_heads(), asked, tiling.TILES)
        forced = "" if asked == "auto" else " (attention_kernel)"
        say(f"Attention kernel: {choice.summary}{forced}.")
        _say_rejected(choice.rejected)
        has_old_gpu = self.world.max_over_ranks(compute_capability(self.world.device) < 8)
        should_have_flash = self.dtype != torch.float32 and not has_old_gpu
        if self.is_long_run and asked == "auto" and choice.summary == "efficient" and should_have_flash:
            raise UserError(
                f"Attention would be several times slower than this GPU allows, since flash {choice.rejected['flash']}"
                ". To train all the same, set attention_kernel: efficient."
            )
        return choice

    def decoding(self, general: Kernel) -> DecodingKernels:
        kernels, rejected = choose_decoding(self.world, self.dtype, self.family.attention_heads()[0], general)
        _say_rejected(rejected)
        return kernels

    def delta_rule(self, gradients: bool, continued_spans: bool) -> DeltaKernel:
        key = "linear_attention_kernel"
        if self.keys.linear_attention_kernel == "torch":
            say(f"Linear attention kernel: plain torch ({key}).")
            return torch_delta_rule
        if self.dtype == torch.float32:
            # A run in fp32 has chosen exactness over speed, so it is not stopped.
            self._do_without(key, "flash-linear-attention needs bf16 or fp16", may_stop=False)
            return torch_delta_rule
        heads = self.family.sizes().delta_heads.divided(self.world.tensor_group.size)
        tokens = min(heads.tile_rows(on_cpu=False), _tokens_that_fill_a_gpu())
        variants = needed_variants(gradients, continued_spans)
        fault = self.triton_fault or why_not_fla(self.world, heads, variants, tokens, self.dtype)
        if fault:
            self._do_without(key, f"flash-linear-attention {fault}")
            return torch_delta_rule
        say("Linear attention kernel: flash-linear-attention.")
        return fla_delta_rule

    def sparse(self) -> SparseKernel:
        key = "sparse_attention_kernel"
        if self.keys.sparse_attention_kernel == "torch":
            say(f"Sparse attention kernel: plain torch ({key}).")
            return TorchSparseKernel()
        heads = self.family.attention_heads()[0]
        fault = self.triton_fault or why_not_triton(self.world, heads, self.family.sizes().index, self.dtype)
        if fault:
            self._do_without(key, f"mmsp's kernel {fault}")
            return TorchSparseKernel()
        say("Sparse attention kernel: Triton.")
        return triton_kernel()

    def fused(self) -> list[Site | str]:
        if self.keys.enable_liger_kernel is False:
            say("Fused operators: none (enable_liger_kernel).")
            return []
        if self.triton_fault:
            say(f"Fused operators: none. torch.compile {self.triton_fault}.")
            return []
        even_if_slower = bool(self.keys.enable_liger_kernel)
        fused, rejected = choose_fused(self.world, self.dtype, self.family, _tokens_that_fill_a_gpu(), even_if_slower)
        say(f"Fused operators, by torch.compile: {', '.join(map(str, fused)) or 'none'}.")
        _say_rejected(rejected)
        return fused

    def _do_without(self, key: str, reason: str, may_stop: bool = True) -> None:
        """Warns that plain torch replaces the kernel that `key` chooses, or stops the run if that would do harm."""
        asked = getattr(self.keys, key)
        work = key.removesuffix("_kernel").replace("_", " ")
        if asked != "auto":
            raise UserError(f"{key} is {asked}, but {reason}.")
        if self.is_long_run and may_stop:
            raise UserError(
                f"This run's {work} would be many times slower in plain torch, and {reason}. Mend that, or set "
                f"{key}: torch to train all the same."
            )
        say(f"WARNING: {work} runs in plain torch, which is MUCH SLOWER. {reason}.")


def _tokens_that_fill_a_gpu() -> int:
    return 2 * tiling.TILES.causal[0]


def _say_rejected(reasons: dict[str, str]) -> None:
    """Prints one line for each reason, with all the kernels that it applies to."""
    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        subject = "Each" if len(names) > 1 else "It"
        say(f"  Not used: {', '.join(names)}. {subject} {reason}.")
