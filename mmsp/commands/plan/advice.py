"""Compares a config's settings with others that change no result, and recommends the best."""

from dataclasses import replace
from typing import Any

from mmsp.commands.plan.job import Trial
from mmsp.commands.plan.needs import needs_of
from mmsp.commands.plan.search import Search
from mmsp.config import Config
from mmsp.progress import counting, working


def search_facts(config: Config, search: Search) -> dict[str, Any]:
    """Compares other settings with the config's, and recommends the best."""
    candidates = list(search.fitting({}))
    step_seconds = {}
    for trial in counting(candidates, "Comparing sequence-parallel sizes", "sizes"):
        step_seconds[str(trial.config.sequence_parallel_size)] = trial.seconds
    facts: dict[str, Any] = {"step_seconds": step_seconds}
    if not config.deepspeed and search.expert_sizes():
        facts["expert_parallel"] = _compare_expert_sizes(search)

    facts["shapes"] = []
    for shape in counting(list(search.shapes()), "Comparing tensor- and pipeline-parallel sizes", "combinations"):
        trials = search.best(shape)
        candidates += trials
        facts["shapes"].append(shape | {"best": _time_and_traffic(search.choose(trials))})

    best = search.choose(candidates)
    if best:
        return facts | recommendation(config, search, best)
    with working("Nothing fits. Searching for what would"):
        return facts | _when_nothing_fits(config, search)


def _compare_expert_sizes(search: Search) -> dict[str, Any]:
    by_size = {}
    for size in counting(search.expert_sizes(), "Comparing expert-parallel sizes", "sizes"):
        trials = search.fitting({"expert_parallel_size": size})
        quickest = min(trials, key=lambda trial: trial.seconds, default=None)
        by_size[str(size)] = _time_and_traffic(quickest)
    return by_size


def _time_and_traffic(trial: Trial | None) -> dict[str, float] | None:
    return {"step_seconds": trial.seconds, "sent_bytes": round(trial.sent_bytes)} if trial else None


def _changes(config: Config, search: Search, trial: Trial) -> dict[str, Any]:
    """Returns the keys that turn the user's config, which may differ from the search's, into the trial's."""
    changes = replace(search, config=config).changes(trial)
    with_users_batch_size = trial.config.stating({"global_batch_size": config.global_batch_size})
    if with_users_batch_size.batch_size(search.job.cluster.ranks) == trial.config.global_batch_size:
        changes.pop("global_batch_size", None)
    unlimited = Trial.of(search.job, trial.config)
    if trial.planner.max_tokens < unlimited.planner.max_tokens:
        changes["max_tokens_per_rank"] = trial.planner.max_tokens
    return changes


def recommendation(config: Config, search: Search, best: Trial) -> dict[str, Any]:
    always_listed: dict[str, Any] = {"sequence_parallel_size": best.config.sequence_parallel_size}
    if search.expert_sizes():
        always_listed["expert_parallel_size"] = best.config.expert_parallel_size
    always_listed["max_tokens_per_rank"] = best.planner.max_tokens
    always_listed["global_batch_size"] = best.config.global_batch_size
    changes = _changes(config, search, best)
    return {"recommended": always_listed | changes, "changes": changes, "with_changes": needs_of(best)}


def _when_nothing_fits(config: Config, search: Search) -> dict[str, Any]:
    """Searches without the user's limit of tokens, and then in 4 bits. If that fails, it says what would fit."""
    without_limit = Config.model_validate(search.config.stated() | {"max_tokens_per_rank": None})
    unlimited = replace(search, config=without_limit)
    wider_searches = [unlimited] if config.max_tokens_per_rank else []
    if quantised := unlimited.in_4_bits():
        wider_searches.append(quantised)
    for wider in wider_searches:
        if best := wider.recommend():
            return recommendation(config, wider, best)

    longest_possible = None
    if roomiest := unlimited.longest():
        longest_possible = {"tokens": roomiest.planner.room, "changes": _changes(config, unlimited, roomiest)}
        if roomiest.rollouts:
            longest_possible["prompt_tokens"] = roomiest.rollouts.job.prompt_tokens(roomiest.planner.room)
    return {"recommended": {}, "longest_possible": longest_possible, "ranks_needed": unlimited.ranks_needed()}
