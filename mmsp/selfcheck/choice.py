"""The kernels of a run, and the lines that tell the user about them."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from mmsp.attention.kernels import tiling
from mmsp.attention.kernels.base import Backend, CpuKernel, Kernel
from mmsp.attention.kernels.cudnn import FixedShapes
from mmsp.command import say
from mmsp.config import Config
from mmsp.distributed.device import device_name, is_gpu, release_cached_memory
from mmsp.distributed.world import World
from mmsp.selfcheck.attention import Heads, choose_attention
from mmsp.selfcheck.fused import choose_fused
from mmsp_models.families.text import TextAdapter
from mmsp_models.layers.fusing import Site
from mmsp_models.weights.loading import build_empty
from mmsp_models.weights.source import Source

PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Kernels:
    decoder: Backend
    tower: Kernel
    fused: list[Site | str] = field(default_factory=list)

    def with_short_tiles(self) -> "Kernels":
        """The same kernels, of which the one for long blocks now gets short ones too."""
        if isinstance(self.decoder, FixedShapes):
            return replace(self, decoder=replace(self.decoder, tiling=tiling.SHORT_TILES))
        return self


def _all_heads(adapter: TextAdapter) -> list[Heads]:
    text, size = adapter.decoder.config, adapter.decoder.layers[0].self_attn.head_dim
    heads = [(text.num_attention_heads, text.num_key_value_heads, size)]
    if adapter.tower is not None:
        attention = adapter.tower.blocks[0].attn
        heads.append((attention.num_heads, attention.num_heads, attention.head_dim))
    return heads


def choose_kernels(config: Config, source: Source, dtype: torch.dtype, world: World) -> Kernels:
    """All ranks call it before any weights load, and get the same."""
    setting = f"Computing in {PRECISION_NAMES[dtype]} on {device_name(world.device)}"
    if not is_gpu(world.device):
        say(f"{setting}, with torch's CPU attention kernel and no fused operators.")
        for key in ("attention_kernel", "enable_liger_kernel"):
            if getattr(config, key) not in ("auto", None, False):
                say(f"{key} applies only to GPUs.")
        return Kernels(CpuKernel(), CpuKernel())
    say(f"{setting}. Checking and timing the kernels, which takes longest on a machine's first run.")
    adapter = build_empty(source, recompute=False)
    attention = choose_attention(world, dtype, _all_heads(adapter), config.attention_kernel, tiling.TILES)
    forced = " (attention_kernel)" * (config.attention_kernel != "auto")
    say(f"Attention kernel: {attention.summary}{forced}.")
    if config.sequence_parallel_mode == "ring-flash-attn":
        say("Within a group, ring-flash-attn calls flash-attn itself instead.")
    _say_rejected(attention.rejected)
    fused: list[Site | str] = []
    if config.enable_liger_kernel is False:
        say("Fused operators: none (enable_liger_kernel).")
    else:
        tokens = 2 * tiling.TILES.causal[0]
        fused, rejected = choose_fused(world, dtype, adapter, tokens, bool(config.enable_liger_kernel))
        say(f"Fused operators, by torch.compile: {', '.join(map(str, fused)) or 'none'}.")
        _say_rejected(rejected)
    release_cached_memory(world.device)
    torch.get_device_module(world.device).reset_peak_memory_stats(world.device)
    return Kernels(attention.decoder, attention.tower, fused)


def _say_rejected(reasons: dict[str, str]) -> None:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    for reason, listed in names.items():
        say(f"  Not used: {', '.join(listed)}. {'Each' if listed[1:] else 'It'} {reason}.")
