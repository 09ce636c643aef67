"""Reads from a config and a model's files what decides the tokens of a row. A server needs no more of mmsp's data."""

from typing import Any

from mmsp.config.keys import DataKeys, MediaKeys
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.weights.source import Source, read_settings
from mmsp_processors.conversation import RowKind
from mmsp_processors.media.description import MediaLimits
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.text.encoder import EncodingSettings


def media_limits(keys: MediaKeys) -> MediaLimits:
    return MediaLimits(**keys.model_dump(include=set(MediaLimits.__annotations__)))


def encoding_settings(keys: DataKeys, media: MediaKeys, kind: RowKind, packs: bool = False) -> EncodingSettings:
    stated = keys.model_dump(include=set(EncodingSettings.__annotations__))
    return EncodingSettings(kind, limits=media_limits(media), split_documents=kind == "text" and packs, **stated)


def vision_rules(source: Source) -> VisionRules | None:
    """Returns None for a text model."""
    if not issubclass(source.family, VisionLanguageFamily):
        return None
    config = source.config
    joint = read_settings(source.folder / "processor_config.json")
    processor = joint.get("image_processor") or read_settings(source.folder / "preprocessor_config.json")
    rules: Any = dict(source.family.media_rules(config))
    for name in ("mean", "std"):
        if f"image_{name}" in processor:
            rules[name] = tuple(processor[f"image_{name}"])
    vision = config.vision_config
    return VisionRules(
        config.image_token_id, config.video_token_id, vision.patch_size, vision.spatial_merge_size, **rules
    )
