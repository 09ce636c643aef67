"""Where in a model a fused operator can stand in for the stock one."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from mmsp_models.layers.attention import AttentionLayer
from mmsp_models.layers.delta_rule import DeltaRuleLayer
from mmsp_models.layers.operators import convolve, fused_gated_norm, fused_mlp, fused_norm, fused_rotate
from mmsp_models.layers.tower import TowerBlock


class Site(NamedTuple):
    """Modules of one kind and size, which one self-check stands for."""

    operator: Literal["RMSNorm", "gated RMSNorm", "rope", "SwiGLU", "convolution"]
    in_tower: bool
    # A norm's width; an MLP's two widths; a convolution's width and channels; or rope's width, the head size, and the
    # counts of heads.
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return "tower " * self.in_tower + self.operator + f" (width {self.sizes[0]})" * (self.operator == "RMSNorm")


def find_sites(family: Any) -> Iterator[tuple[Site, Any]]:
    for in_tower, part in ((False, family.decoder), (True, family.tower)):
        for module in part.modules() if part is not None else ():
            if type(module).__name__.endswith("RMSNorm") and not getattr(module, "group_size", None):
                yield Site("RMSNorm", in_tower, (len(module.weight),)), module
            elif type(module).__name__.endswith("RMSNormGated") and getattr(module, "activation", "silu") == "silu":
                yield Site("gated RMSNorm", in_tower, (len(module.weight),)), module
            elif isinstance(module, DeltaRuleLayer):
                yield Site("convolution", in_tower, (module.heads.convolution_width, module.heads.qkv_width)), module
            elif type(module).__name__.endswith("MLP") and hasattr(module, "gate_proj"):
                yield Site("SwiGLU", in_tower, (module.intermediate_size, module.hidden_size)), module
            elif isinstance(module, AttentionLayer):
                heads = part.config.num_attention_heads, part.config.num_key_value_heads
                yield (
                    Site("rope", in_tower, (2 * len(part.rotary_emb.inv_freq), module.self_attn.head_dim, *heads)),
                    module,
                )
            elif isinstance(module, TowerBlock):
                yield (
                    Site("rope", in_tower, (module.attn.head_dim, module.attn.head_dim, module.attn.num_heads)),
                    module,
                )


def fuse_module(site: Site, module: Any) -> None:
    if site.operator == "rope":
        module.rotate = fused_rotate
    elif site.operator == "convolution":
        module.convolve = partial(convolve, fused=True)
    else:
        forwards: Any = {"RMSNorm": fused_norm, "gated RMSNorm": fused_gated_norm, "SwiGLU": fused_mlp}
        module.forward = partial(forwards[site.operator], module)


def fuse(family: Any, sites: Container[object]) -> None:
    """Changes this instance alone, and none of its tensors or their names. No engine may hold it yet."""
    for site, module in find_sites(family):
        if site in sites:
            fuse_module(site, module)
