"""Which settings to run with, and what to do if none fit."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from pydantic import ValidationError

from mmsp.commands import assembly
from mmsp.commands.plan.job import Job, Trial
from mmsp.config import Config
from mmsp.config.keys import EngineKeys
from mmsp.engines.deepspeed_config import stated_schedule
from mmsp.errors import USER_ERRORS
from mmsp.planning.types import Cluster
from mmsp.sharded_model.building import Model

Keys = dict[str, Any]
ERROR = 0.1  # Of a predicted time. A smaller gain is not worth any memory.
_MOST_STAGES, _MOST_RANKS = 16, 1024
# From the least host memory to the most.
_SAVINGS = [{"save_memory": saves, "fsdp_offload": offloads} for offloads in (False, True) for saves in (False, True)]
_ENGINES: list[Keys] = [{}, {"engine": "fsdp", "deepspeed": None}, {"engine": "replicated", "deepspeed": None}]


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _offloading(trial: Trial) -> int:
    sizes = trial.planner.sizes
    return 2 * sizes.offload_optimizer + sizes.offload_activations


@dataclass(frozen=True)
class Search:
    job: Job
    config: Config  # With the global batch size, which no setting changes.

    @property
    def _models(self) -> list[Model]:
        return [self.job.policy, *filter(None, [self.job.reference])]

    @property
    def _keeps_deepspeed(self) -> bool:
        """Its file may hold the learning rate's schedule, without which the result would change."""
        return bool(stated_schedule(self.config.part(EngineKeys)))

    def changes(self, trial: Trial) -> Keys:
        """The keys that turn the config into the trial's."""
        keys = sorted(trial.config.model_fields_set, key=list(Config.model_fields).index)
        own = {key: value for key in keys if (value := getattr(trial.config, key)) != getattr(self.config, key)}
        unstated = trial.config.model_copy(update={"engine": None})
        if own.get("engine") and not self.config.engine:
            own = {
                k: v for k, v in own.items() if k != "engine" or Trial.of(self.job, unstated).config.engine_name != v
            }
        return own

    def trial(self, keys: Keys) -> Trial | None:
        """None if the keys cannot go together."""
        if keys.get("sequence_parallel_size", size := self.config.sequence_parallel_size) != size:
            keys = keys | dict.fromkeys(["sequence_parallel_ulysses_degree", "sequence_parallel_ring_degree"])
        with suppress(ValidationError, *USER_ERRORS):
            config = Config.model_validate(self.config.stated() | keys)
            config.parallel_sizes.check_divides(self.job.cluster.ranks)
            return Trial.of(self.job, config)
        return None

    def fitting(self, keys: Keys) -> Iterator[Trial]:
        """With those keys, for each sequence-parallel size that fits, from the least."""
        for size in [*divisors(self.job.cluster.ranks), "auto"]:
            if (trial := self.trial(keys | {"sequence_parallel_size": size})) and trial.fits:
                yield trial.limited()

    def shapes(self) -> Iterator[Keys]:
        """Tensor groups within a node, and stages of whole nodes or of whole parts of one."""
        cluster = self.job.cluster
        for tensor, stages in product(divisors(cluster.node_size), divisors(cluster.ranks)):
            keys, each = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}, cluster.ranks // stages
            if (
                stages <= _MOST_STAGES
                and each % tensor == 0
                and 0 in (each % cluster.node_size, cluster.node_size % each)
            ):
                with suppress(*USER_ERRORS):
                    for model in self._models:
                        assembly.check_dividing(self.config.model_copy(update=keys), model)
                    yield keys

    def expert_sizes(self) -> list[int]:
        experts = math.gcd(*(model.source.experts for model in self._models))
        return divisors(math.gcd(experts, self.job.cluster.ranks)) if self.job.policy.source.experts else []

    def _placements(self, shape: Keys) -> Iterator[Keys]:
        """Each way to hold the weights in a shape."""
        ranks = self.job.cluster.ranks // shape["tensor_parallel_size"] // shape["pipeline_parallel_size"]
        spread = [{"expert_parallel_size": size} for size in self.expert_sizes() if ranks % size == 0]
        for experts in spread or [{}]:
            engines: dict[str, Keys] = {}
            for engine in _ENGINES[:1] if self._keeps_deepspeed else _ENGINES:
                keys = shape | experts | engine | {"sequence_parallel_size": ranks}
                if trial := self.trial(keys | {"fsdp_offload": False}):
                    engines.setdefault(trial.config.engine_name, keys)
            yield from engines.values()

    def best(self, shape: Keys) -> list[Trial]:
        """The shape's quickest few, each with no more offloading than it needs to fit, or one kind more."""
        found: list[Trial] = []
        for keys in self._placements(shape):
            possible = (saving for saving in _SAVINGS if (own := self.trial(keys | saving)) and own.fits)
            for saving in islice(possible, 2):
                trials = list(self.fitting(keys | saving))
                found += [*trials[:2], *trials[2:][-2:]]
        least = min((trial.first_seconds for trial in found), default=0)
        near = (trial for trial in found if trial.first_seconds <= (1 + 3 * ERROR) * least)
        return sorted(near, key=lambda trial: trial.first_seconds * (1 + ERROR * _offloading(trial)))[:8]

    def choose(self, trials: Iterable[Trial]) -> Trial | None:
        """Of those that are as quick within the error: the least offloading, the most room, and the fewest changes.

        Only a nearly full device is a reason to divide the model otherwise, which rules out other keys.
        """
        trials = list(trials)
        least = min((trial.seconds for trial in trials), default=0)

        def rank(trial: Trial) -> tuple[float, ...]:
            tenths = max(6, round(10 * trial.fullness))  # Below that there is room enough.
            changes = self.changes(trial)
            divides = bool(changes.keys() & {"tensor_parallel_size", "pipeline_parallel_size"})
            return _offloading(trial), tenths > 9, divides, tenths, len(changes), trial.seconds

        return min((trial for trial in trials if trial.seconds <= (1 + ERROR) * least), key=rank, default=None)

    def in_4_bits(self) -> "Search | None":
        """QLoRA changes the result, so it is offered only to a LoRA run that does not fit otherwise."""
        if self.config.finetuning_type != "lora" or self.config.quantization_bit or self._keeps_deepspeed:
            return None
        with suppress(ValidationError):
            config = Config.model_validate(
                self.config.stated() | {"quantization_bit": 4, "deepspeed": None, "tensor_parallel_size": 1}
            )
            source = replace(self.job.policy.source, quantisation=assembly.open_source(config).quantisation)
            return Search(replace(self.job, policy=replace(self.job.policy, source=source)), config)
        return None

    def _widest(self) -> Iterator[Trial]:
        """Those in which one sample may take all ranks."""
        placements = (keys for shape in self.shapes() for keys in self._placements(shape))
        return filter(None, (self.trial(keys | saving) for keys in placements for saving in _SAVINGS))

    def longest(self) -> Trial | None:
        """The settings that fit the longest sample, as their limit of tokens says."""
        best = max(self._widest(), key=lambda trial: trial.most_tokens * trial.planner.largest_group, default=None)
        return (
            replace(best, planner=replace(best.planner, max_tokens=best.most_tokens))
            if best and best.most_tokens
            else None
        )

    def recommend(self) -> Trial | None:
        return self.choose(trial for shape in self.shapes() for trial in self.best(shape))

    def ranks_needed(self) -> int | None:
        """The fewest with which some settings fit, by doubling."""
        ranks, node_size = self.job.cluster.ranks, self.config.node_size
        while (ranks := min(2 * ranks, node_size) if ranks < node_size else 2 * ranks) <= _MOST_RANKS:
            larger = replace(self, job=replace(self.job, cluster=Cluster(ranks, min(ranks, node_size))))
            if any(trial.fits for trial in larger._widest()):
                return ranks
        return None
