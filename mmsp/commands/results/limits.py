"""Gives a config the limits that depend on its model, once that is found."""

from collections.abc import Collection

from mmsp.config import Config
from mmsp.config.keys.limits import PIXEL_KEYS
from mmsp.config.swift.limits import about_small_frames, default_limits, limits_in_pixels
from mmsp.console import say
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.weights.source import Source


def _token_pixels(base: Source) -> int | None:
    """Returns the area that becomes one token, or None for a text model."""
    if not issubclass(base.family, VisionLanguageFamily):
        return None
    vision = base.own_config.vision_config
    return int(vision.patch_size * vision.spatial_merge_size) ** 2


def with_limits_in_pixels(config: Config, base: Source) -> Config:
    has_token_limits = any(getattr(config, key) for key in PIXEL_KEYS)
    token_pixels = _token_pixels(base) if has_token_limits else None
    return config.stating(limits_in_pixels(config, token_pixels)) if token_pixels else config


def with_default_limits(config: Config, base: Source, inherited: Collection[str]) -> Config:
    """Applies `default_limits` to the keys that are neither stated nor `inherited`."""
    if config.default_limits != "ms-swift":
        return config
    token_pixels = _token_pixels(base)
    model_length = base.own_config.get_text_config().max_position_embeddings
    limits = default_limits(config, inherited, token_pixels, model_length)
    if limits:
        listed = ", ".join(f"{key} {value}" for key, value in limits.items())
        say(f"Using ms-swift's limits for this model: {listed}.")
    if token_pixels and (notice := about_small_frames(config, limits, token_pixels)):
        say(notice)
    return config.stating(limits)
