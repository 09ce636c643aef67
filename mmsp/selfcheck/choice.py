"""The kernels of a run, and the lines that tell the user about them."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from mmsp.attention.kernels import tiling
from mmsp.attention.kernels.base import Backend, Kernel
from mmsp.attention.kernels.cpu import CpuKernel
from mmsp.attention.kernels.cudnn import FixedShapes
from mmsp.attention.linear.kernels import DeltaKernel, fla_delta_rule, torch_delta_rule
from mmsp.attention.sparse.kernels import SparseKernel, TorchSparseKernel
from mmsp.config.keys import ComputeKeys
from mmsp.console import say
from mmsp.distributed.device import device_name, is_gpu, release_cached_memory
from mmsp.distributed.world import World
from mmsp.selfcheck.attention import choose_attention
from mmsp.selfcheck.delta_rule import why_not_fla
from mmsp.selfcheck.experts import check_grouped_matmul
from mmsp.selfcheck.fused import choose_fused
from mmsp.selfcheck.sparse import triton_kernel, why_not_triton
from mmsp_models.layers.fusing import Site
from mmsp_models.loading.filling import build_empty
from mmsp_models.weights.source import Source

PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Kernels:
    decoder: Backend
    tower: Kernel
    fused: list[Site | str] = field(default_factory=list)
    delta_rule: DeltaKernel = torch_delta_rule
    sparse: SparseKernel = field(default_factory=TorchSparseKernel)

    def with_short_tiles(self) -> "Kernels":
        """The same kernels, of which the one for long blocks now gets short ones too."""
        if isinstance(self.decoder, FixedShapes):
            return replace(self, decoder=replace(self.decoder, tiling=tiling.SHORT_TILES))
        return self


def choose_kernels(keys: ComputeKeys, source: Source, dtype: torch.dtype, world: World) -> Kernels:
    """All ranks call it before any weights load, and get the same."""
    setting = f"Computing in {PRECISION_NAMES[dtype]} on {device_name(world.device)}"
    if not is_gpu(world.device):
        say(f"{setting}, with torch's CPU attention kernel and no fused operators.")
        for key in ("attention_kernel", "enable_liger_kernel"):
            if getattr(keys, key) not in ("auto", None, False):
                say(f"{key} applies only to GPUs.")
        return Kernels(CpuKernel(), CpuKernel())
    say(f"{setting}. Checking and timing the kernels, which takes longest on a machine's first run.")
    family = build_empty(source, recompute=False)
    attention = choose_attention(world, dtype, family.attention_heads(), keys.attention_kernel, tiling.TILES)
    forced = " (attention_kernel)" * (keys.attention_kernel != "auto")
    say(f"Attention kernel: {attention.summary}{forced}.")
    _say_rejected(attention.rejected)
    delta_rule: DeltaKernel = torch_delta_rule
    if (sizes := family.sizes()).delta_layers:
        if fault := why_not_fla(world, sizes.delta_heads, dtype):
            say(f"WARNING: linear attention runs in plain torch, which is MUCH SLOWER. flash-linear-attention {fault}.")
        else:
            say("Linear attention kernel: flash-linear-attention.")
            delta_rule = fla_delta_rule
    sparse: SparseKernel = TorchSparseKernel()
    if family.selects_keys:
        if fault := why_not_triton(world, family.attention_heads()[0], sizes.index, dtype):
            say(f"WARNING: sparse attention runs in plain torch, which is MUCH SLOWER. The Triton kernel {fault}.")
        else:
            say("Sparse attention kernel: Triton.")
            sparse = triton_kernel()
    if sizes.experts:
        say(check_grouped_matmul(world, dtype))
    fused: list[Site | str] = []
    if keys.enable_liger_kernel is False:
        say("Fused operators: none (enable_liger_kernel).")
    else:
        tokens = 2 * tiling.TILES.causal[0]
        fused, rejected = choose_fused(world, dtype, family, tokens, bool(keys.enable_liger_kernel))
        say(f"Fused operators, by torch.compile: {', '.join(map(str, fused)) or 'none'}.")
        _say_rejected(rejected)
    release_cached_memory(world.device)
    torch.get_device_module(world.device).reset_peak_memory_stats(world.device)
    return Kernels(attention.decoder, attention.tower, fused, delta_rule, sparse)


def _say_rejected(reasons: dict[str, str]) -> None:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    for reason, listed in names.items():
        say(f"  Not used: {', '.join(listed)}. {'Each' if listed[1:] else 'It'} {reason}.")
