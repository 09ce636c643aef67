"""Plans and loads a frozen model that has a config of its own, such as a reward model or a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mmsp.commands import assembly
from mmsp.commands.answer.loading import AnsweringModel, build_frozen
from mmsp.config import Config
from mmsp.config.keys import ComputeKeys, ParallelKeys
from mmsp.data.kept_frames import KeptFrames
from mmsp.distributed.world import World
from mmsp.methods.loaded_model import LoadedModel
from mmsp.planning.generation_planner import Demand, GenerationPlanner
from mmsp.planning.hardware import Profile
from mmsp.planning.planner import Planner
from mmsp.sharded_model.building import Model, Reference
from mmsp_processors.store.reading import Store


@dataclass(frozen=True)
class FrozenModel:
    """It has no weights yet. It is sharded wherever there are several ranks."""

    config: Config
    model: Model

    @classmethod
    def of(cls, config: Config, ranks: int, on_host: bool = False) -> "FrozenModel":
        engine = "fsdp" if ranks > 1 or on_host else "replicated"
        config = config.with_values({"engine": engine, "fsdp_offload": on_host, "deepspeed": None})
        return cls(config, build_frozen(config))

    def under(self, of_run: Config) -> "FrozenModel":
        """Returns the same model with the parallel sizes and the memory options of another config."""
        keys = [*ParallelKeys.model_fields, *ComputeKeys.model_fields]
        return replace(self, config=self.config.with_values({key: getattr(of_run, key) for key in keys}))

    def leaves(self, profile: Profile, ranks: int) -> Profile:
        """Returns the profile with the memory that is left beside its weights."""
        return assembly.beside_frozen(self.config, self.model, profile, ranks, on_host=self.config.fsdp_offload)

    def planner_beside(self, of_policy: Planner, profile: Profile, demand: Demand) -> GenerationPlanner:
        """Plans its passes in the memory of `profile`, less what the policy holds between its own."""
        left = replace(profile, memory_bytes=profile.memory_bytes - of_policy.memory.total(0))
        return assembly.plan_generation(self.config, self.model, of_policy.cluster, left, demand)

    def has_tower_of(self, policy: Model) -> bool:
        return Reference(self.model.source, assembly.find_adapter(self.config)).has_tower_of(policy.source)

    def load(self, planner: GenerationPlanner, stores: Sequence[Store], kept: KeptFrames, world: World) -> LoadedModel:
        """All ranks call it. The model decodes only those frames that `kept` lacks."""
        sharded = AnsweringModel(self.config, self.model, planner, identity={}, world=world).load_sharded()
        feeder = assembly.make_feeder(self.config, self.model, stores, planner, world, cache=None)
        return LoadedModel(sharded, feeder, kept)
