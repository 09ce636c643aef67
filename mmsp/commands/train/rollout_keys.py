"""Reads from a config how its completions are sampled."""

from mmsp.config import Config
from mmsp.config.keys import GenerationKeys
from mmsp.generation.settings import AnswerSettings


def rollout_settings(config: Config) -> AnswerSettings:
    fixed = {"do_sample": True, "max_new_tokens": config.max_completion_length}
    return AnswerSettings.of(config.part(GenerationKeys).stating(config.rollout_defaults | fixed))
