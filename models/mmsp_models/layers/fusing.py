"""Finds the places in a model where a fused operator can stand in for the stock one, and puts it there."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any, NamedTuple

from mmsp_models.layers.attention import AttentionLayer
from mmsp_models.layers.convolution import convolve
from mmsp_models.layers.decoder import DecoderLayer, Use
from mmsp_models.layers.delta_rule import DeltaRuleLayer
from mmsp_models.layers.operators import fused_gated_norm, fused_mlp, fused_norm, fused_rotate
from mmsp_models.layers.tower import TowerBlock

_FORWARDS: dict[str, Any] = {"RMSNorm": fused_norm, "gated RMSNorm": fused_gated_norm, "SwiGLU": fused_mlp}


class Site(NamedTuple):
    """Describes all modules of one kind and size, which one self-check stands for."""

    operator: str
    in_tower: bool
    # These are a norm's width; an MLP's two widths; a convolution's `DeltaHeads`; or rope's width, the head size, and
    # the counts of heads.
    sizes: tuple[int, ...] = ()
    use: Use | None = None  # Only an operator that a layer calls itself has this.

    def __str__(self) -> str:
        name = f"tower {self.operator}" if self.in_tower else self.operator
        if self.operator == "RMSNorm":
            return f"{name} (width {self.sizes[0]})"
        return name


def find_sites(family: Any) -> Iterator[tuple[Site, Any]]:
    """Yields each module of the decoder and the tower that has a fused form, after its site."""
    for part, in_tower in ((family.decoder, False), (family.tower, True)):
        if part is None:
            continue
        for module in part.modules():
            site = _site_of(module, part, in_tower)
            if site:
                yield site, module
            if isinstance(module, DecoderLayer):
                for name, use in module.uses().items():
                    yield Site(name, in_tower, use=use), module


def _site_of(module: Any, part: Any, in_tower: bool) -> Site | None:
    """Returns the site of a module within `part`, which is the decoder or the tower, if it has a fused form."""
    class_name = type(module).__name__
    if class_name.endswith("RMSNorm"):
        return Site("RMSNorm", in_tower, (len(module.weight),))
    if class_name.endswith("RMSNormGated") and module.activation in ("silu", "sigmoid"):
        return Site("gated RMSNorm", in_tower, (len(module.weight),))
    if isinstance(module, DeltaRuleLayer):
        return Site("convolution", in_tower, module.heads)
    if class_name.endswith("MLP") and hasattr(module, "gate_proj"):
        return Site("SwiGLU", in_tower, (module.intermediate_size, module.hidden_size))
    if isinstance(module, AttentionLayer):
        rope_width = 2 * len(part.rotary_emb.inv_freq)
        heads = part.config.num_attention_heads, part.config.num_key_value_heads
        return Site("rope", in_tower, (rope_width, module.self_attn.head_dim, *heads))
    if isinstance(module, TowerBlock):
        head_size = module.attn.head_dim
        return Site("rope", in_tower, (head_size, head_size, module.attn.num_heads))
    return None


def fuse_module(site: Site, module: Any) -> None:
    if site.use:
        module.fused.add(site.use.operator)
    elif site.operator == "rope":
        module.rotate = fused_rotate
    elif site.operator == "convolution":
        module.convolve = partial(convolve, fused=True)
    else:
        module.forward = partial(_FORWARDS[site.operator], module)


def fuse(family: Any, sites: Container[object]) -> None:
    """Fuses the modules of the given sites. No engine may hold the model yet.

    It changes this instance alone, and none of its tensors or their names.
    """
    for site, module in find_sites(family):
        if site in sites:
            fuse_module(site, module)
