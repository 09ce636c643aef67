"""Predicts the memory and the time of `mmsp predict` on a cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from mmsp.commands import assembly
from mmsp.commands.answer.loading import build_frozen
from mmsp.commands.answer.parts import demand_of, questions_to_predict
from mmsp.commands.plan.reading import assumed_row, stated_cluster, stated_profile
from mmsp.commands.plan.search import divisors
from mmsp.commands.results.finding import Found, find_answering
from mmsp.config import Config
from mmsp.config.keys.training import USP_DEGREES
from mmsp.data.batch import workload
from mmsp.errors import USER_ERRORS
from mmsp.generation.answering import batches_of_places, rows_per_batch
from mmsp.generation.prompts import cached_part
from mmsp.generation.questions import Questions
from mmsp.planning.generation_planner import Demand, GenerationPlanner
from mmsp.planning.generation_time import MicroBatchForecast, forecast_micro_batch, fullest_load
from mmsp.planning.hardware import Profile
from mmsp.planning.memory import USABLE
from mmsp.planning.types import Cluster, Workload
from mmsp.progress import counting, working
from mmsp.sharded_model.building import Model

Facts = dict[str, Any]
_SAMPLED_BATCHES = 8
_MOST_RANKS = 1024


class _Batches(NamedTuple):
    """Holds some of a prediction's batches, and says how the whole job compares with them."""

    samples: list[list[Workload]]
    prefill_factor: float = 1
    decoding_factor: float = 1


@dataclass(frozen=True)
class _Prediction:
    """The model, rows and hardware of a prediction. Without `questions`, every prompt has `cutoff_len` tokens."""

    model: Model
    cluster: Cluster
    profile: Profile
    demand: Demand
    questions: Questions | None

    def planner(self, config: Config) -> tuple[Config, GenerationPlanner]:
        """Returns the config with the engine that the prediction would choose, and its planner."""
        arguments = self.model, self.cluster, self.profile, self.demand
        config = assembly.with_answering_engine(config, *arguments)
        return config, assembly.plan_generation(config, *arguments)

    def batches(self, config: Config, planner: GenerationPlanner) -> _Batches:
        if not self.questions:
            prompt = assumed_row(config, self.model)._replace(scored=1)
            return _Batches([[prompt] * rows_per_batch(planner.answers_at_once, self.demand.answers_per_prompt)])
        rows = self.questions.rows
        all_batches = batches_of_places(self.questions, range(len(rows)), planner.answers_at_once)
        sampled = all_batches[:: math.ceil(len(all_batches) / _SAMPLED_BATCHES)]
        batcher = assembly.make_prompt_batcher(config, self.model, planner)
        samples = [batcher.samples([cached_part(rows[place]) for place in places]) for places in sampled]

        lengths = rows.lengths.astype(float)
        costs = planner.cost.token * lengths + planner.cost.pair * lengths**2 / 2
        sampled_places = np.concatenate(sampled)
        return _Batches(
            samples=[[workload(sample) for sample in of_batch] for of_batch in samples],
            prefill_factor=float(costs.sum() / costs[sampled_places].sum()),
            decoding_factor=len(rows) / len(sampled_places),
        )


def forecast_prediction(stated: Config) -> Facts:
    """Returns the content of `plan.json` for `mmsp predict` with this config."""
    found = find_answering(stated, refuses_other_base=False)
    sizes = stated.answering_sizes(stated.planned_ranks) if stated.planned_ranks else stated.parallel_sizes
    config = found.config.with_values({"tensor_parallel_size": sizes.tensor})
    with working("Reading the model's sizes and the questions"):
        prediction = _read(replace(found, config=config))
    with working("Planning the prediction"):
        facts = _facts_as_configured(prediction, config)

    by_size = {}
    ranks = prediction.cluster.ranks // config.tensor_parallel_size
    sp_sizes: list[int | str] = [*divisors(ranks), "auto"] if ranks > 1 else []
    for size in counting(sp_sizes, "Comparing sequence-parallel sizes", "sizes"):
        by_size[str(size)] = _seconds_per_row(prediction, config, size)
    fits_these_ranks = facts["fits"] or any(by_size.values())
    ranks_needed = None if fits_these_ranks else _ranks_needed(prediction, config)
    return facts | {"seconds_per_row_by_size": by_size, "ranks_needed": ranks_needed}


def _read(found: Found) -> _Prediction:
    config = found.config
    model = build_frozen(config)
    questions = None
    demand = Demand(
        longest=config.cutoff_len,
        longest_name="A prompt",
        new_tokens=config.max_new_tokens,
        answers_per_prompt=config.num_return_sequences,
        answers_at_once=config.generation_batch_size,
    )
    if config.eval_dataset or config.dataset:
        questions = questions_to_predict(found, model.source)
        demand = demand_of(config, questions)
    return _Prediction(model, stated_cluster(config), stated_profile(config), demand, questions)


def _has_room(planner: GenerationPlanner) -> bool:
    return planner.fits and planner.demand.longest <= planner.room


def _facts_as_configured(prediction: _Prediction, stated: Config) -> Facts:
    config, planner = prediction.planner(stated)
    demand = prediction.demand
    facts = {
        "command": "predict",
        "profile": prediction.profile.name,
        "world_size": prediction.cluster.ranks,
        "data": "the dataset" if prediction.questions else "every prompt at cutoff_len",
        "rows": len(prediction.questions) if prediction.questions else None,
        "answers_per_row": demand.answers_per_prompt,
        "max_new_tokens": demand.new_tokens,
        "answers_at_once": planner.answers_at_once,
        "engine": config.engine_name,
        "holds_weights": planner.holds_weights,
        "fits": _has_room(planner),
        "max_tokens_per_rank": planner.max_tokens,
        "longest_prompt": demand.longest,
        "group_size": planner.largest_group,
        "longest_that_fits": planner.fitting_tokens * planner.largest_group,
        "device_bytes": round(prediction.profile.memory_bytes),
        "usable_device_bytes": round(USABLE * prediction.profile.memory_bytes),
    }
    if not facts["fits"]:
        return facts | _memory(planner, [])
    batches = prediction.batches(config, planner)
    micro_batches = _micro_batches(planner, batches)
    return facts | _memory(planner, micro_batches) | _times(prediction, batches, micro_batches)


def _micro_batches(planner: GenerationPlanner, batches: _Batches) -> list[MicroBatchForecast]:
    forecasts = []
    for samples in batches.samples:
        forecasts += [forecast_micro_batch(planner, samples, groups) for groups in planner(samples)]
    return forecasts


def _memory(planner: GenerationPlanner, micro_batches: Sequence[MicroBatchForecast]) -> Facts:
    fullest = fullest_load(planner, micro_batches)
    return {
        "tokens_per_rank": fullest.share.tokens,
        "slots_per_rank": fullest.slots,
        "memory_bytes": {name: round(size) for name, size in planner.memory.parts(*fullest).items()},
    }


def _times(prediction: _Prediction, batches: _Batches, micro_batches: Sequence[MicroBatchForecast]) -> Facts:
    prefill = batches.prefill_factor * sum(micro_batch.prefill_seconds for micro_batch in micro_batches)
    decoding = batches.decoding_factor * sum(micro_batch.decoding_seconds for micro_batch in micro_batches)
    rows = len(prediction.questions or batches.samples[0])

    new_tokens = [micro_batch.new_token for micro_batch in micro_batches]
    passes = [micro_batch.passes for micro_batch in micro_batches]
    new_token = {}
    for name in ("read_bytes", "device_seconds", "launch_seconds", "gather_seconds", "seconds"):
        new_token[name] = fmean([getattr(each, name) for each in new_tokens], weights=passes)
    return {
        "prefill_seconds_per_row": prefill / rows,
        "new_token": new_token,
        "seconds_per_row": (prefill + decoding) / rows,
        "run_seconds": prefill + decoding if prediction.questions else None,
    }


def _in_groups_of(prediction: _Prediction, config: Config, size: int | str) -> tuple[Config, GenerationPlanner] | None:
    """Plans with this `sequence_parallel_size`. Returns None if other keys rule it out, or if a prompt does not fit."""
    keys = dict.fromkeys(USP_DEGREES) | {"sequence_parallel_size": size}
    try:
        changed, planner = prediction.planner(Config.model_validate(config.stated() | keys))
    except (ValidationError, *USER_ERRORS):
        return None
    return (changed, planner) if _has_room(planner) else None


def _seconds_per_row(prediction: _Prediction, stated: Config, size: int | str) -> float | None:
    planned = _in_groups_of(prediction, stated, size)
    if not planned:
        return None
    config, planner = planned
    batches = prediction.batches(config, planner)
    return _times(prediction, batches, _micro_batches(planner, batches))["seconds_per_row"]


def _ranks_needed(prediction: _Prediction, config: Config) -> int | None:
    """Doubles the ranks until the longest prompt fits one group of them all, and returns their number."""
    ranks = prediction.cluster.ranks
    while 2 * ranks <= _MOST_RANKS:
        ranks *= 2
        larger = replace(prediction, cluster=Cluster(ranks, min(ranks, config.node_size)))
        if _in_groups_of(larger, config, ranks // config.tensor_parallel_size):
            return ranks
    return None
