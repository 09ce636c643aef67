"""Plans a teacher's memory and its passes, and loads it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from mmsp.checkpoints.identity import identify_frozen
from mmsp.commands import assembly
from mmsp.commands.frozen.model import FrozenModel
from mmsp.config import Config
from mmsp.data.batch import Batcher
from mmsp.data.kept_frames import KeptFrames
from mmsp.data.sampler import Sampler
from mmsp.data.teacher_rows import TeacherRows
from mmsp.distributed.device import release_cached_memory
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.methods.teacher import Teacher
from mmsp.planning.generation_planner import Demand, GenerationPlanner
from mmsp.planning.hardware import Profile
from mmsp.planning.planner import Planner
from mmsp_processors.store.recipe import digest


@dataclass(frozen=True)
class TeacherModel:
    """A teacher without its weights. It stays beside a policy that samples, and else is freed before that loads."""

    frozen: FrozenModel
    words: int

    @classmethod
    def of(cls, config: Config, words: int, ranks: int) -> "TeacherModel":
        """`config` is the teacher's own."""
        return cls(FrozenModel.of(config, ranks, on_host=config.offload_teacher_model), words)

    @property
    def stays(self) -> bool:
        return self.frozen.config.samples_completions

    @property
    def width(self) -> int:
        return int(self.frozen.model.family.head_weight.size(1))

    @property
    def head_bytes(self) -> int:
        """In distillation, each rank keeps the whole head."""
        value_bytes = self.frozen.model.precision.compute.itemsize
        return self.words * self.width * value_bytes if self.frozen.config.distils else 0

    def leaves(self, profile: Profile, ranks: int) -> Profile:
        """Returns the profile with the memory that is left while the policy trains."""
        left = self.frozen.leaves(profile, ranks) if self.stays else profile
        return replace(left, memory_bytes=left.memory_bytes - self.head_bytes)

    def demand(self, rows: TeacherRows, sampler: Sampler) -> Demand:
        config = self.frozen.config
        parts = (sampler.training, sampler.evaluation)
        longest_row, name = max(rows.counterparts(part).longest(config.shares) for part in parts)
        longest = assembly.make_method(config).longest_sample(longest_row, config.shares)
        return Demand(longest, f"For the teacher, {name}", new_tokens=0)

    def planner(self, of_policy: Planner, profile: Profile, demand: Demand) -> GenerationPlanner:
        """`profile` has the memory that the policy and the teacher have together."""
        frozen = self.frozen
        profile = replace(profile, memory_bytes=profile.memory_bytes - self.head_bytes)
        if self.stays:
            return frozen.planner_beside(of_policy, profile, demand)
        return assembly.plan_generation(frozen.config, frozen.model, of_policy.cluster, profile, demand)

    def batcher(self, planner: GenerationPlanner) -> Batcher:
        of_prompts = assembly.make_prompt_batcher(self.frozen.config, self.frozen.model, planner)
        return replace(of_prompts, last_token_only=False, room_taken=len)


def require_room(planner: GenerationPlanner) -> None:
    demand = planner.demand
    if demand.longest <= planner.room:
        return
    limit = "max_tokens_per_rank" if planner.limit else "its predicted memory"
    raise UserError(
        f"{demand.longest_name} has {demand.longest} tokens, and {limit} lets a group hold at most {planner.room}. "
        "Raise sequence_parallel_size or max_tokens_per_rank, lower teacher_cutoff_len, or set offload_teacher_model "
        "or teacher_quantization_bit."
    )


@dataclass(frozen=True)
class PlannedTeacher:
    """Implements `mmsp.methods.teacher.TeacherOnDisk` for a training run."""

    model: TeacherModel
    rows: TeacherRows
    planner: GenerationPlanner
    world: World

    @property
    def width(self) -> int:
        return self.model.width

    @property
    def dtype(self) -> torch.dtype:
        return self.model.frozen.model.precision.compute

    def identity(self) -> dict[str, Any]:
        """Returns the digests that a resumed run must have too."""
        frozen = self.model.frozen
        of_model = identify_frozen(frozen.model, assembly.find_adapter(frozen.config))
        del of_model["the precision"]
        return {"the teacher": digest(of_model), "what the teacher reads": self.rows.store.manifest["content"]}

    def identify(self) -> str:
        model = self.model.frozen.model
        # A row's own key holds the paths of its media, and not what is in them.
        media = self.rows.store.manifest["identities"] if model.rules else None
        return digest([self.identity()["the teacher"], self.dtype, self.model.words, model.rules, media])

    def load(self, kept: KeptFrames) -> Teacher:
        """All ranks call it. The teacher decodes only those frames that `kept` lacks."""
        loaded = self.model.frozen.load(self.planner, [self.rows.store], kept, self.world)
        return Teacher(loaded, self.model.batcher(self.planner), self.rows, self.model.words)

    @contextmanager
    def loading(self) -> Iterator[Teacher]:
        # This module is built anew, since the one that the run keeps would hold on to the weights.
        frozen = self.model.frozen
        anew = FrozenModel.of(frozen.config, self.world.size, frozen.config.fsdp_offload)
        yield replace(self, model=replace(self.model, frozen=anew)).load(KeptFrames(self.world, are_features=False))
        del anew
        gc.collect()
        release_cached_memory(self.world.device)
