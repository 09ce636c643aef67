"""From a config and a model's shape to the cost model, the memory model, and the planner."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from mmsp.attention.modes.base import Scheme
from mmsp.config import Config
from mmsp.engines.base import Precision
from mmsp.engines.deepspeed_config import zero_settings
from mmsp.planning.adaptive_groups import plan_auto
from mmsp.planning.cost import CostModel, Prices, cost_model
from mmsp.planning.fixed_groups import plan_fixed
from mmsp.planning.hardware import Profile
from mmsp.planning.memory import Memory, memory_model
from mmsp.planning.sizes import Sizes
from mmsp.planning.types import Cluster, Plan, Workload
from mmsp_models.families.text import TextAdapter
from mmsp_models.layers.decoder import tile_rows
from mmsp_models.layers.head import chunk_rows
from mmsp_processors.media.rules import VisionRules

_LEAST_DEFAULT_TOKENS = 1024


def _head_size(text: Any) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def make_scheme(config: Config, text: Any, node_size: int) -> Scheme:
    width, kv_width = (heads * _head_size(text) for heads in (text.num_attention_heads, text.num_key_value_heads))
    token_cost = text.hidden_size * (2 * width + 2 * kv_width + 3 * text.intermediate_size) / (2 * width)
    return Scheme(config.sequence_parallel_mode, config.team_size or node_size, token_cost)


def measure(
    config: Config,
    adapter: TextAdapter,
    rules: VisionRules | None,
    precision: Precision,
    deepspeed: dict[str, Any] | None,
) -> Sizes:
    """`adapter` must not be inside an engine yet."""

    def count(parameters: Iterable[torch.Tensor]) -> int:
        return sum(parameter.numel() for parameter in parameters)

    text, layers, tower = adapter.decoder.config, adapter.decoder.layers, adapter.tower
    tower_weights = count(tower.parameters()) if tower else 0
    zero: Any = (
        zero_settings(deepspeed) if deepspeed is not None else {"stage": 3 if config.engine_name == "fsdp" else 0}
    )

    def offloads(part: str) -> bool:
        return config.fsdp_offload or (zero.get(f"offload_{part}") or {}).get("device", "none") != "none"

    sizes = Sizes(
        layers=len(layers),
        hidden=text.hidden_size,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_size=_head_size(text),
        mlp=text.intermediate_size,
        vocabulary=1 if adapter.v_head else text.vocab_size,
        layer_weights=count(layers[0].parameters()),
        outer_weights=count(adapter.parameters()) - count(layers.parameters()) - tower_weights,
        trained_weights=count(parameter for parameter in adapter.parameters() if parameter.requires_grad),
        value_bytes=precision.compute.itemsize,
        master_bytes=precision.master.itemsize,
        optimizer_states=0 if config.optim == "sgd" else 2,
        decoder_trains=layers[0].mlp.down_proj.weight.requires_grad,
        recompute=config.recomputes,
        zero_stage=zero["stage"],
        offload_optimizer=offloads("optimizer"),
        offload_activations=config.offloads,
        saves_memory=config.save_memory,
        trades_heads=config.sequence_parallel_mode in ("ulysses", "usp"),
        gathered_ranks=0
        if config.sequence_parallel_mode != "llama3"
        else math.inf
        if config.is_auto
        else config.sp_size,
        offload_weights=offloads("param"),
    )
    if not tower or not rules:
        return sizes
    trains = any(parameter.requires_grad for parameter in tower.parameters())
    features = text.hidden_size * (1 + len(getattr(tower, "deepstack_visual_indexes", ()))) * sizes.value_bytes
    return replace(
        sizes,
        cached_bytes=features if config.feature_cache_gb and not trains else 0,
        tower_weights=tower_weights,
        tower_width=tower.patch_embed.embed_dim,
        tower_blocks=len(tower.blocks),
        tower_full_blocks=len(getattr(tower, "fullatt_block_indexes", tower.blocks)),
        pixel_bytes=rules.patch_values * rules.merge_size**2,
        tower_trains=trains,
        tower_blocks_train=any(parameter.requires_grad for parameter in tower.blocks.parameters()),
        projector_weights=sum(count(module.parameters()) for module in adapter.projectors),
    )


@dataclass(frozen=True)
class Planner:
    cluster: Cluster
    profile: Profile
    sizes: Sizes
    cost: CostModel
    memory: Memory
    max_tokens: int
    sp_size: int | None  # None for `auto`.

    @property
    def room(self) -> int:
        """The most tokens that a group holds in a round."""
        return self.max_tokens * (self.sp_size or self.cluster.ranks)

    def prices(self, samples: Sequence[Workload]) -> Prices:
        return Prices(self.cost, samples, self.cluster)

    def __call__(self, samples: Sequence[Workload]) -> Plan:
        prices = self.prices(samples)
        return plan_fixed(prices, self.sp_size, self.max_tokens) if self.sp_size else plan_auto(prices, self.max_tokens)


def _memory(sizes: Sizes, cluster: Cluster, profile: Profile) -> Memory:
    on_cpu = profile.name == "cpu"
    tile_values = tile_rows(1, on_cpu)
    return memory_model(sizes, cluster.ranks, tile_values, chunk_rows(sizes.vocabulary) * sizes.vocabulary, on_cpu)


def default_tokens(sizes: Sizes, cluster: Cluster, profile: Profile, needed: int) -> int:
    """What a rank holds in a round: what fits with no offloading, which fills the host, or else what is `needed`."""
    fitting = _memory(replace(sizes, offload_activations=False), cluster, profile).most_tokens(profile.memory_bytes)
    return max(fitting, needed, _LEAST_DEFAULT_TOKENS)


def make_planner(config: Config, sizes: Sizes, cluster: Cluster, profile: Profile, longest: int) -> Planner:
    sp_size, mode = None if config.is_auto else config.sp_size, config.sequence_parallel_mode
    needed = math.ceil(longest / (sp_size or cluster.ranks))
    max_tokens = config.max_tokens_per_rank or default_tokens(sizes, cluster, profile, needed)
    team = Scheme(mode, config.team_size or cluster.node_size).team
    cost = cost_model(sizes, profile, cluster, mode, team, max_tokens)
    return Planner(cluster, profile, sizes, cost, _memory(sizes, cluster, profile), max_tokens, sp_size)
