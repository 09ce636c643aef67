"""Fills a model with its weights, one layer at a time, as an engine takes it over."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from mmsp.attention.modes.base import Mode
from mmsp.config.keys import ComputeKeys, EngineKeys, OptimizerKeys
from mmsp.data.feature_cache import FeatureCache
from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint
from mmsp.engines.choice import make_engine
from mmsp.kernel_choice.choice import Kernels
from mmsp.planning.pipeline_stages import balance_stages
from mmsp.progress import Task, working
from mmsp.sharded_model.building import Model, Reference
from mmsp.sharded_model.passes import ShardedModel
from mmsp.sharded_model.scorer import Scorer
from mmsp_models.families.text import Family, count_weights
from mmsp_models.layers.fusing import fuse
from mmsp_models.loading.filling import Filler, open_tables, set_frozen_tower_aside
from mmsp_models.model_parallel.columns import keep_columns
from mmsp_models.model_parallel.cuts import Cut
from mmsp_models.model_parallel.stages import keep_layers


@dataclass(frozen=True)
class ModelLoader:
    """What the policy and its reference have in common."""

    world: World
    mode: Mode
    kernels: Kernels
    compute: ComputeKeys
    engine: EngineKeys
    optimizer: OptimizerKeys
    seed: int
    stages: Sequence[int] = ()  # The policy's layers in each stage of a pipeline.

    def load(self, model: Model, engine_name: str, cache: FeatureCache | None) -> ShardedModel:
        with working(f"Loading {model.source.name}", unit="tensors") as progress:
            return self._load(model, engine_name, cache, progress)

    def _load(self, model: Model, engine_name: str, cache: FeatureCache | None, progress: Task) -> ShardedModel:
        family, world = model.family, self.world
        fuse(family, self.kernels.fused)
        with world.raising_on_all_ranks():
            filler = Filler(family, model.source, world.device, model.precision.compute, model.given, self.seed)
            cuts, tied = self._divide(family, filler)
            open_tables(family, model.source)
            set_frozen_tower_aside(family, filler)
        spread = []
        if mesh := world.expert_mesh:
            spread = family.experts()
            filler.keep_share(nn.ModuleList(spread).parameters(), mesh.get_local_rank("expert"), mesh.size(0))
        if model.source.quantisation:
            filler.quantise(family.decoder.layers, model.source.quantisation)
        for module in family.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(world.device))
        layers = [layer for layer in (family.tower, *family.decoder.layers) if layer and list(layer.parameters())]
        root = Scorer(model, self.mode, self.kernels, world, self.compute, cache)
        head = [family.head_weight] if family.stage.is_last and not family.v_head else []
        progress.total = sum(parameter.is_meta for parameter in root.parameters())

        def fill(parameters: Iterable[nn.Parameter], trained: torch.dtype) -> None:
            for parameter in parameters:
                if parameter.is_meta:
                    filler.fill([parameter], trained)
                    progress.advance()

        blueprint = Blueprint(root, layers, head, fill, model.precision, self.optimizer, spread, cuts, tied)
        engine = make_engine(engine_name, self.engine, blueprint, family.decoder.config.hidden_size, world)
        return ShardedModel(engine, root, world)

    def _divide(self, family: Family, filler: Filler) -> tuple[dict[str, Cut], list[str]]:
        """By name, since a parameter that is held on to would stay whole in memory after an engine has sharded it."""
        world = self.world
        filler.keep_cuts(cuts := keep_columns(family, world.tensor_group) if world.tensor_group.size > 1 else {})
        tied = set(keep_layers(family, self._own_layers(family.stage.all_layers)) if world.stages > 1 else ())
        named = dict(family.named_parameters("family"))
        cuts_by_name = {name: cuts[own] for name, own in named.items() if own in cuts}
        return cuts_by_name, [name for name, own in named.items() if own in tied]

    def _own_layers(self, layers: int) -> range:
        """A reference model of another depth is divided evenly."""
        stages = self.stages if sum(self.stages) == layers else balance_stages(layers, self.world.stages)
        return range(sum(stages[: self.world.stage]), sum(stages[: self.world.stage + 1]))

    def load_reference(
        self, policy: Model, reference: Reference, engine: str, cache: FeatureCache | None
    ) -> ShardedModel:
        """It is replicated only beside a policy that is, and no smaller. DeepSpeed needs something to train."""
        model, is_unpacked = reference.build(policy), policy.source.quantisation and not reference.source.quantisation
        is_larger = is_unpacked or count_weights(model.family) > count_weights(policy.family)
        return self.load(model, "replicated" if engine == "replicated" and not is_larger else "fsdp", cache)
