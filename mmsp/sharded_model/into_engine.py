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
    """Loads the policy and its reference in the same way."""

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
        family = model.family
        world = self.world
        fuse(family, self.kernels.fused)
        with world.raising_on_all_ranks():
            filler = Filler(family, model.source, world.device, model.precision.compute, model.given, self.seed)
            cuts, tied = self._divide(family, filler)
            open_tables(family, model.source)
            set_frozen_tower_aside(family, filler)
        spread_experts = []
        if mesh := world.expert_mesh:
            spread_experts = family.experts()
            filler.keep_share(nn.ModuleList(spread_experts).parameters(), mesh.get_local_rank("expert"), mesh.size(0))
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

        blueprint = Blueprint(root, layers, head, fill, model.precision, self.optimizer, spread_experts, cuts, tied)
        engine = make_engine(engine_name, self.engine, blueprint, family.decoder.config.hidden_size, world)
        return ShardedModel(engine, root, world)

    def _divide(self, family: Family, filler: Filler) -> tuple[dict[str, Cut], list[str]]:
        """Cuts the model down to this rank's part, and returns the cut parameters and the tied ones.

        It gives their names, since a parameter that is held on to would stay whole after an engine has sharded it.
        """
        world = self.world
        cuts = keep_columns(family, world.tensor_group) if world.tensor_group.size > 1 else {}
        filler.keep_cuts(cuts)
        tied = set()
        if world.stages > 1:
            tied = set(keep_layers(family, self._local_layers(family.stage.all_layers)))
        parameters = dict(family.named_parameters("family"))
        cuts_by_name = {name: cuts[parameter] for name, parameter in parameters.items() if parameter in cuts}
        tied_names = [name for name, parameter in parameters.items() if parameter in tied]
        return cuts_by_name, tied_names

    def _local_layers(self, layers: int) -> range:
        """Returns this stage's layers. A reference model of another depth than the policy is divided evenly."""
        stages = self.stages if sum(self.stages) == layers else balance_stages(layers, self.world.stages)
        first = sum(stages[: self.world.stage])
        return range(first, first + stages[self.world.stage])

    def load_reference(
        self, policy: Model, reference: Reference, engine: str, cache: FeatureCache | None
    ) -> ShardedModel:
        """The reference is replicated only beside a replicated policy that is as large. DeepSpeed never holds it."""
        model = reference.build(policy)
        is_unpacked = policy.source.quantisation and not reference.source.quantisation
        is_larger = is_unpacked or count_weights(model.family) > count_weights(policy.family)
        is_replicated = engine == "replicated" and not is_larger
        return self.load(model, "replicated" if is_replicated else "fsdp", cache)
