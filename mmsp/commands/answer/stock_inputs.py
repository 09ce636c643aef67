"""Turns messages into the inputs of a `transformers` model, with the tokens, frames and pixels of training."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import BatchFeature

from mmsp.commands import assembly
from mmsp.commands.results.finding import find_answering
from mmsp.config import Config
from mmsp.config.keys import DataKeys, MediaKeys
from mmsp.data.encoding import encoding_settings, vision_rules
from mmsp.data.given_rows import as_json
from mmsp.data.stores import decoding
from mmsp.errors import UserError
from mmsp_processors.errors import RowError
from mmsp_processors.formats.locating import Locator
from mmsp_processors.media.description import Media
from mmsp_processors.media.pixels import Decoding, load_patches, normalise
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.prompting import Prompter, placed_media
from mmsp_processors.samples.sample import Sample

_PIXEL_NAMES = {"image": "pixel_values", "video": "pixel_values_videos"}
_IMAGE_TYPE = 1  # These are the values of `mm_token_type_ids`, in which text has 0.
_VIDEO_TYPE = 2


def stock_inputs(stated: Config, messages: Sequence[Any], tools: Sequence[Any] | None) -> BatchFeature:
    """Returns a batch of one prompt for the model that the config names."""
    try:
        plain_messages = json.loads(json.dumps(messages, default=as_json))
    except TypeError as error:
        raise UserError(f"Cannot make a prompt of the messages: {error}.") from None
    if not isinstance(plain_messages, list):
        raise UserError("messages must be a list, in which each has a role and its content.")
    config = find_answering(stated, refuses_other_base=False).config
    source = assembly.open_source(config)
    settings = encoding_settings(config.part(DataKeys), config.part(MediaKeys), "question")
    prompter = Prompter(source.tokenizer, vision_rules(source), settings)
    with tempfile.TemporaryDirectory() as scratch:
        roots = [Path(config.media_dir or "."), Path.cwd()]
        try:
            prompt = prompter.prompt(plain_messages, tools, Locator(roots, Path(scratch), config.allow_urls))
            return BatchFeature(_tensors(prompt, prompter.rules, decoding(config.part(MediaKeys))))
        except RowError as error:
            raise UserError(f"Cannot make a prompt of this conversation: {error}.") from None


def _tensors(prompt: Sample, rules: VisionRules | None, how: Decoding) -> dict[str, torch.Tensor]:
    ids = torch.from_numpy(prompt.ids)[None]
    tensors = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if rules is None:
        return tensors
    token_types = torch.zeros_like(ids)
    token_types[ids == rules.image_token_id] = _IMAGE_TYPE
    token_types[ids == rules.video_token_id] = _VIDEO_TYPE
    tensors["mm_token_type_ids"] = token_types
    for kind, pixel_name in _PIXEL_NAMES.items():
        media = [placed.media for placed in placed_media(prompt) if placed.media.kind == kind]
        if not media:
            continue
        patches = torch.cat([load_patches(item, range(item.frame_pairs), rules, how) for item in media])
        tensors[pixel_name] = normalise(patches, rules, torch.float32)
        tensors[f"{kind}_grid_thw"] = torch.tensor([_grid(item, rules) for item in media])
        if kind == "video" and rules.steps_per_second is not None:
            tensors["second_per_grid_ts"] = torch.tensor([item.seconds_per_unit for item in media])
    return tensors


def _grid(media: Media, rules: VisionRules) -> list[int]:
    """Returns the frame pairs, and the patches down and across."""
    return [media.frame_pairs, media.rows * rules.merge_size, media.columns * rules.merge_size]
