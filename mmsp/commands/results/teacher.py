"""Finds a run's teacher, and gives it a config of its own."""

import math
from dataclasses import replace
from typing import Any

from mmsp.commands.results.finding import Found, find_result
from mmsp.config import Config
from mmsp.config.effects import MEDIA_LIMITS
from mmsp.config.keys import LimitKeys, ModelKeys
from mmsp.errors import UserError
from mmsp_models.weights.source import Source

# These keys describe the student, and say nothing about another model. Long prompts need the same rope scaling in both.
_OF_THE_STUDENT = {
    *(ModelKeys.model_fields.keys() - {"cache_dir", "rope_scaling"}),
    *LimitKeys.model_fields,
    *("output_dir", "resume_from_checkpoint"),
}
_VIDEO_LIMITS = ("video_fps", "video_maxlen", "video_max_pixels")


def find_teacher(start: Found) -> Found:
    """The teacher has the student's limits and its way of thinking, unless a key of its own says otherwise."""
    config = start.config
    values = _view(config) | {"tokenized_path": None}
    if config.teacher_quantization_bit:
        values["quantization_bit"] = config.teacher_quantization_bit
    found = _find_named(start, values) if config.names_a_teacher else replace(start, config=config.stating(values))
    if found.config.quantization_bit and found.config.merged_adapters:
        raise UserError(
            f"The teacher must merge {found.config.merged_adapters[0]}, and 4 bits would lose most of it. Export the "
            "teacher first, or remove teacher_quantization_bit."
        )
    return found


def _view(config: Config) -> dict[str, Any]:
    values = {key: getattr(config, key) for key in (*MEDIA_LIMITS, "enable_thinking")}
    values |= {key: getattr(config, f"teacher_{key}") or getattr(config, key) for key in _VIDEO_LIMITS}
    values["video_min_pixels"] = min(config.video_min_pixels, values["video_max_pixels"])
    more_frames = max(1, values["video_fps"] / config.video_fps, values["video_maxlen"] / config.video_maxlen)
    more_pixels = max(1, values["video_max_pixels"] / config.video_max_pixels)
    values["cutoff_len"] = config.teacher_cutoff_len or math.ceil(config.cutoff_len * more_frames * more_pixels)
    return values


def _find_named(start: Found, values: dict[str, Any]) -> Found:
    config = start.config
    defaults = {key: Config.model_fields[key].default for key in _OF_THE_STUDENT}
    defaults |= {key: None for key in ("template", "default_system") if key in start.inherited}
    named = {
        "model_name_or_path": config.teacher_model or config.model_name_or_path,
        "model_revision": config.teacher_model_revision if config.teacher_model else config.model_revision,
        "adapter_name_or_path": ",".join(config.teacher_adapters) or None,
    }
    stated = (config.model_fields_set - defaults.keys()) | named.keys() | values.keys()
    own = Config.model_construct(stated, **dict(config) | defaults | named | values)
    found = find_result(own, refuses_other_base=False)
    if found.settings.get("stage") == "rm":
        raise UserError(f"The teacher {found.folder} is a reward model, which predicts no tokens.")
    return found


def common_words(student: Source, teacher: Source) -> int:
    """Returns how many words the distributions cover, and refuses a teacher that reads a token otherwise.

    The teacher may know further tokens. Either head may have more rows than its tokenizer has tokens.
    """
    ours = student.tokenizer.get_vocab()
    theirs = teacher.tokenizer.get_vocab()
    for token, number in sorted(ours.items(), key=lambda item: item[1]):
        if theirs.get(token) != number:
            there = f"the id {theirs[token]}" if token in theirs else "none"
            raise UserError(
                f"The tokenizers disagree: the token {token!r} has the id {number} in {student.name}, and {there} in "
                f"the teacher {teacher.name}. Choose a teacher that has all of the student's tokens."
            )
    heads = [source.config.get_text_config().vocab_size for source in (student, teacher)]
    return min(heads) if len(ours) == len(theirs) else min(*heads, max(ours.values()) + 1)
