"""Works out the limits that depend on the model: those stated in tokens, and ms-swift's defaults."""

from collections.abc import Collection

from mmsp.config.keys.limits import PIXEL_KEYS
from mmsp.config.settings import Config
from mmsp.config.swift import table
from mmsp.config.swift.request import Values

_ABOVE_THE_LEAST = 1.05  # qwen-vl-utils keeps a frame's upper limit at least this far above its lower one.


def limits_in_pixels(config: Config, token_pixels: int) -> Values:
    """Returns the limits that the config states in tokens, each of which covers `token_pixels` pixels."""
    limits = {}
    for token_key, pixel_key in PIXEL_KEYS.items():
        tokens = getattr(config, token_key)
        if not tokens:
            continue
        areas = [tokens * token_pixels]
        if config.states(pixel_key):
            areas.append(getattr(config, pixel_key))
        limits[pixel_key] = min(areas) if "_max_" in pixel_key else max(areas)
    return limits


def default_limits(config: Config, inherited: Collection[str], token_pixels: int | None, model_length: int) -> Values:
    """Returns ms-swift's value of each limit that is neither stated nor inherited. A text model has no pixels."""
    limits = {"cutoff_len": model_length}
    if token_pixels:
        for key, value in table.MEDIA_DEFAULTS.items():
            limits[PIXEL_KEYS.get(key, key)] = value * token_pixels if key in PIXEL_KEYS else value
    limits = {key: value for key, value in limits.items() if key not in inherited and not config.states(key)}
    for kind in ("image", "video"):
        least_key = f"{kind}_min_pixels"
        most_key = f"{kind}_max_pixels"
        if least_key in limits:
            limits[least_key] = min(limits[least_key], limits.get(most_key, getattr(config, most_key)))
    return limits


def about_small_frames(config: Config, limits: Values, token_pixels: int) -> str | None:
    """Says where ms-swift would not have kept to the stated size of a frame. `limits` are the defaults taken."""
    least_tokens = table.MEDIA_DEFAULTS["video_min_token_num"]
    enforced = int(least_tokens * token_pixels * _ABOVE_THE_LEAST)
    if "video_min_pixels" not in limits or "video_max_pixels" in limits or config.video_max_pixels >= enforced:
        return None
    return (
        f"A frame has at most the stated {config.video_max_pixels} pixels. With qwen-vl-utils 0.0.14, ms-swift raises "
        f"that limit to {enforced}, so state that for its sizes."
    )
