"""Advises the keys that change what a step trains on: `group_by_media`, and a lower `video_fps` where nothing fits.

Each piece of advice is planned in full, on the data as those keys make it.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from mmsp.commands.plan.advice import recommendation
from mmsp.commands.plan.job import Job, Trial
from mmsp.commands.plan.needs import needs_of
from mmsp.commands.plan.reading import read_job
from mmsp.commands.plan.search import ERROR, Keys, Search
from mmsp.config import Config
from mmsp.data.datasets import Rows
from mmsp.errors import USER_ERRORS
from mmsp.progress import working
from mmsp_processors.media.rules import FRAMES_PER_PAIR

Facts = dict[str, Any]
_TRIED_SHARES = (1, 0.8, 0.5)  # Of the estimated frame rate. Fewer frames may each get more pixels.


def regrouped(config: Config, changes: Keys, stores_home: Path | None) -> Facts:
    """Returns the needs with these changes. With `group_by_media`, they decide how many rows join in one sample."""
    changed = Config.model_validate(config.stated() | changes)
    return needs_of(Trial.of(read_job(changed, stores_home), changed))


def _advice(config: Config, keys: Keys, stores_home: Path | None = None) -> Facts | None:
    """Returns the best settings with these further keys, or None if none fit."""
    changed = Config.model_validate(config.stated() | keys)
    search = Search.of(read_job(changed, stores_home), changed)
    best = search.recommend()
    if not best:
        return None
    advice = recommendation(changed, search, best)
    needs = advice["with_changes"]
    if changed.group_by_media and advice["changes"]:
        needs = regrouped(changed, advice["changes"], stores_home)
    return {"changes": keys | advice["changes"], "with_changes": needs}


def _advice_on_new_store(config: Config, keys: Keys) -> Facts | None:
    """The rows are preprocessed again in a folder of their own, so that the user's store stays as it is."""
    if not config.dataset or config.allow_urls:  # A store of its own would download all media again.
        return None
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return _advice(config.stating({"tokenized_path": str(Path(scratch, "store"))}), keys)
        except USER_ERRORS:  # Training would refuse these keys too.
            return None


def _repeats_media(rows: Rows) -> bool:
    seen: set[tuple[str, ...]] = set()
    for media in Rows(rows.store, np.unique(rows.numbers), rows.datasets).media():
        if media and media[0].sources in seen:
            return True
        seen.update(medium.sources for medium in media[:1])
    return False


def _seconds_per_row(needs: Facts) -> float:
    return needs["run_seconds"] / needs["steps"] / needs["rows_per_step"]


def with_grouping(config: Config, job: Job, recommended: Facts, stores_home: Path | None) -> Facts | None:
    """Returns the advice with `group_by_media`, if that is clearly faster than the `recommended` settings."""
    may_gain = job.step_count and config.shares and not config.group_by_media
    if not (may_gain and job.rows and _repeats_media(job.rows)):
        return None
    # A recommended limit of tokens would leave no room for a video's further rows.
    keys = {key: value for key, value in recommended["changes"].items() if key != "max_tokens_per_rank"}
    keys["group_by_media"] = True
    with working("Planning with group_by_media"):
        if job.rows.store.report["shortened"]:  # The rows of one video are then shortened alike.
            advice = _advice_on_new_store(config, keys)
        else:
            advice = _advice(config, keys, stores_home)
    if not advice:
        return None
    speed_up = _seconds_per_row(recommended["with_changes"]) / _seconds_per_row(advice["with_changes"])
    return advice | {"speed_up": speed_up} if speed_up > 1 + ERROR else None


def _estimated_frame_rate(rows: Rows, most_tokens: int) -> float:
    """Returns a rate at which no row has more tokens, or 0. A video's timestamps are taken to be as many as now."""
    rates = []
    for number in np.flatnonzero(rows.store.lengths > most_tokens).tolist():
        record = rows.store[number]
        excess = record.shared_length - most_tokens
        if excess <= 0:
            continue
        videos = [media for media in record.media if media.frames]
        video_tokens = sum(video.frame_pairs * video.frame_pair_tokens for video in videos)
        if video_tokens <= excess:
            return 0
        slowest_rate = min(FRAMES_PER_PAIR / video.seconds_per_unit for video in videos)
        rates.append(slowest_rate * (1 - excess / video_tokens))
    return min(rates, default=0)


def _rounded_down(value: float) -> float:
    """Keeps two significant digits."""
    decimals = 1 - math.floor(math.log10(value))
    return math.floor(value * 10**decimals) / 10**decimals


def with_lower_frame_rate(config: Config, job: Job, longest_possible: Facts) -> Facts | None:
    """Returns the advice with a `video_fps` at which the data fits, if there is one."""
    most_tokens = longest_possible.get("prompt_tokens") or longest_possible["tokens"]
    rate = _estimated_frame_rate(job.rows, most_tokens) if job.rows else 0
    if not rate:
        return None
    with working("Searching for a frame rate that fits"):
        for share in _TRIED_SHARES:
            if advice := _advice_on_new_store(config, {"video_fps": _rounded_down(share * rate)}):
                return advice
    return None
