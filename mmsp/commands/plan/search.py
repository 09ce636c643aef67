"""Searches for the settings to run a job with, and for what would help if none fit."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from pydantic import ValidationError

from mmsp.commands import assembly
from mmsp.commands.plan.job import Job, Trial
from mmsp.config import Config
from mmsp.config.keys import EngineKeys
from mmsp.config.keys.training import USP_DEGREES
from mmsp.engines.deepspeed_config import stated_schedule
from mmsp.errors import USER_ERRORS
from mmsp.planning.types import Cluster
from mmsp.sharded_model.building import Model

Keys = dict[str, Any]
ERROR = 0.1  # The relative error of a predicted time. A smaller gain is not worth any memory.
_MOST_STAGES = 16
_MOST_RANKS = 1024
_MOST_TRIALS_PER_SHAPE = 8
_ROOMY_TENTHS = 6  # Below this many tenths of the memory, more room is no advantage.
_NEARLY_FULL_TENTHS = 9
# These go from the least host memory to the most.
_MEMORY_SAVINGS = [
    {"save_memory": False, "fsdp_offload": False},
    {"save_memory": True, "fsdp_offload": False},
    {"save_memory": False, "fsdp_offload": True},
    {"save_memory": True, "fsdp_offload": True},
]
_OTHER_ENGINES: list[Keys] = [{"engine": "fsdp", "deepspeed": None}, {"engine": "replicated", "deepspeed": None}]


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _offloading(trial: Trial) -> int:
    """Grades how much a trial offloads, from 0 to 3. The optimiser counts for more than the activations."""
    sizes = trial.planner.sizes
    grade = 2 if sizes.offload_optimizer else 0
    if sizes.offload_activations:
        grade += 1
    return grade


@dataclass(frozen=True)
class Search:
    """Tries other keys on a config. A shape is a pair of tensor- and pipeline-parallel sizes."""

    job: Job
    config: Config  # It states the global batch size, so that no setting changes that.

    @classmethod
    def of(cls, job: Job, config: Config) -> "Search":
        batch_size = config.batch_size(job.cluster.ranks)
        return cls(job, Config.model_validate(config.stated() | {"global_batch_size": batch_size}))

    @property
    def _models(self) -> list[Model]:
        teacher = self.job.teacher.model.frozen.model if self.job.teacher else None
        return [model for model in (self.job.policy, self.job.reference, teacher) if model]

    @property
    def _must_keep_deepspeed(self) -> bool:
        """Whether DeepSpeed's file holds the learning rate's schedule, without which the result would change."""
        return bool(stated_schedule(self.config.part(EngineKeys)))

    def changes(self, trial: Trial) -> Keys:
        """Returns the keys that turn the config into the trial's."""
        changes = {}
        for key in sorted(trial.config.model_fields_set, key=list(Config.model_fields).index):
            value = getattr(trial.config, key)
            if value != getattr(self.config, key):
                changes[key] = value
        if changes.get("engine") and not self.config.engine:
            automatic = Trial.of(self.job, trial.config.stating({"engine": None}))
            if automatic.config.engine_name == changes["engine"]:
                del changes["engine"]
        return changes

    def trial(self, keys: Keys) -> Trial | None:
        """Returns the trial of the config with these keys, or None if they cannot go together."""
        sp_size = self.config.sequence_parallel_size
        if keys.get("sequence_parallel_size", sp_size) != sp_size:
            keys = keys | dict.fromkeys(USP_DEGREES)
        try:
            config = Config.model_validate(self.config.stated() | keys)
            config.parallel_sizes.check_divides(self.job.cluster.ranks)
            return Trial.of(self.job, config)
        except (ValidationError, *USER_ERRORS):
            return None

    def fitting(self, keys: Keys) -> Iterator[Trial]:
        """Yields a trial with these keys for each sequence-parallel size that fits, from the smallest to `auto`."""
        for size in [*divisors(self.job.cluster.ranks), "auto"]:
            trial = self.trial(keys | {"sequence_parallel_size": size})
            if trial and trial.fits:
                yield trial.limited()

    def shapes(self) -> Iterator[Keys]:
        """Yields the shapes whose tensor groups lie within a node, and whose stages are nodes or even parts of one."""
        if self.job.rollouts or self.job.teacher:  # Such a stage refuses all other shapes.
            yield {"tensor_parallel_size": 1, "pipeline_parallel_size": 1}
            return
        cluster = self.job.cluster
        for tp_size, stages in product(divisors(cluster.node_size), divisors(cluster.ranks)):
            stage_ranks = cluster.ranks // stages
            aligns_with_nodes = stage_ranks % cluster.node_size == 0 or cluster.node_size % stage_ranks == 0
            if stages > _MOST_STAGES or stage_ranks % tp_size or not aligns_with_nodes:
                continue
            shape = {"tensor_parallel_size": tp_size, "pipeline_parallel_size": stages}
            if self._suits_the_models(shape):
                yield shape

    def _suits_the_models(self, shape: Keys) -> bool:
        try:
            for model in self._models:
                assembly.check_model_parallelism(self.config.stating(shape), model)
        except USER_ERRORS:
            return False
        return True

    def expert_sizes(self) -> list[int]:
        """Returns the possible expert-parallel sizes. A model without experts has none."""
        if not self.job.policy.source.experts:
            return []
        expert_counts = [model.source.experts for model in self._models]
        return divisors(math.gcd(*expert_counts, self.job.cluster.ranks))

    def _placements(self, shape: Keys) -> Iterator[Keys]:
        """Yields the keys of each way to hold the weights in a shape: an expert-parallel size and an engine."""
        ranks = self.job.cluster.ranks // shape["tensor_parallel_size"] // shape["pipeline_parallel_size"]
        expert_choices = [{"expert_parallel_size": size} for size in self.expert_sizes() if ranks % size == 0]
        if not expert_choices:
            expert_choices = [{}]
        engine_choices: list[Keys] = [{}] if self._must_keep_deepspeed else [{}, *_OTHER_ENGINES]
        for experts in expert_choices:
            keys_by_engine: dict[str, Keys] = {}
            for engine in engine_choices:
                keys = shape | experts | engine | {"sequence_parallel_size": ranks}
                if trial := self.trial(keys | {"fsdp_offload": False}):
                    keys_by_engine.setdefault(trial.config.engine_name, keys)
            yield from keys_by_engine.values()

    def _fitting_savings(self, keys: Keys) -> Iterator[Keys]:
        for saving in _MEMORY_SAVINGS:
            trial = self.trial(keys | saving)
            if trial and trial.fits:
                yield saving

    def best(self, shape: Keys) -> list[Trial]:
        """Returns the shape's quickest few trials. Each offloads no more than it needs to fit, or one kind more."""
        candidates: list[Trial] = []
        for keys in self._placements(shape):
            for saving in islice(self._fitting_savings(keys), 2):
                by_sp_size = list(self.fitting(keys | saving))
                smallest = by_sp_size[:2]
                largest = by_sp_size[2:][-2:]
                candidates += smallest + largest
        least_seconds = min((trial.first_seconds for trial in candidates), default=0)
        quick = [trial for trial in candidates if trial.first_seconds <= (1 + 3 * ERROR) * least_seconds]
        quick.sort(key=lambda trial: trial.first_seconds * (1 + ERROR * _offloading(trial)))
        return quick[:_MOST_TRIALS_PER_SHAPE]

    def choose(self, trials: Iterable[Trial]) -> Trial | None:
        """Returns the most attractive of the trials that are the quickest within the error."""
        trials = list(trials)
        least_seconds = min((trial.seconds for trial in trials), default=0)
        quickest = [trial for trial in trials if trial.seconds <= (1 + ERROR) * least_seconds]
        return min(quickest, key=self._drawbacks, default=None)

    def _drawbacks(self, trial: Trial) -> tuple[float, ...]:
        """Orders trials by the least offloading, then the most room, and then the fewest changes.

        Only a nearly full device is a reason to change the model parallelism, which rules out other keys.
        """
        tenths_used = max(_ROOMY_TENTHS, round(10 * trial.fullness))
        is_nearly_full = tenths_used > _NEARLY_FULL_TENTHS
        changes = self.changes(trial)
        changes_shape = "tensor_parallel_size" in changes or "pipeline_parallel_size" in changes
        return _offloading(trial), is_nearly_full, changes_shape, tenths_used, len(changes), trial.seconds

    def recommend(self) -> Trial | None:
        return self.choose(trial for shape in self.shapes() for trial in self.best(shape))

    def in_4_bits(self) -> "Search | None":
        """Returns the search with QLoRA, which changes the result. It is only for a LoRA run that does not fit."""
        if self.config.finetuning_type != "lora" or self.config.quantization_bit or self._must_keep_deepspeed:
            return None
        keys = {"quantization_bit": 4, "deepspeed": None, "tensor_parallel_size": 1}
        try:
            config = Config.model_validate(self.config.stated() | keys)
        except ValidationError:
            return None
        source = replace(self.job.policy.source, quantisation=assembly.open_source(config).quantisation)
        policy = replace(self.job.policy, source=source)
        reference = self.job.reference
        if reference and not config.ref_model:  # The policy's own base is rounded with it.
            reference = replace(reference, source=replace(reference.source, quantisation=source.quantisation))
        return Search(replace(self.job, policy=policy, reference=reference), config)

    def _widest(self) -> Iterator[Trial]:
        """Yields the trials in which one sample may take all ranks."""
        for shape in self.shapes():
            for keys in self._placements(shape):
                for saving in _MEMORY_SAVINGS:
                    if trial := self.trial(keys | saving):
                        yield trial

    def longest(self) -> Trial | None:
        """Returns the trial that would hold the longest sample, with its limit of tokens set to what fits."""
        best = max(self._widest(), key=lambda trial: trial.reach * trial.planner.largest_group, default=None)
        if not best or not best.reach:
            return None
        return best.with_max_tokens(best.reach)

    def ranks_needed(self) -> int | None:
        """Doubles the ranks until some settings fit, and returns their number."""
        ranks = self.job.cluster.ranks
        node_size = self.config.node_size
        while True:
            ranks = min(2 * ranks, node_size) if ranks < node_size else 2 * ranks
            if ranks > _MOST_RANKS:
                return None
            cluster = Cluster(ranks, min(ranks, node_size))
            host_bytes = self.job.host_bytes
            if self.config.host_memory_gib:  # That is a node's, however many GPUs it has.
                host_bytes *= self.job.cluster.node_size / cluster.node_size
            larger = replace(self, job=replace(self.job, cluster=cluster, host_bytes=host_bytes))
            if any(trial.fits for trial in larger._widest()):
                return ranks
