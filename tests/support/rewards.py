"""Reward functions for a model that says nothing that makes sense."""

import time


def even_share(completion_ids, **_):
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in completion_ids]


def unless_flat(completion_ids, prompts, **_):
    """All completions of a question with the word `flat` get the same reward."""
    shares = even_share(completion_ids)
    return [0.1 if "flat" in prompt[-1]["content"] else share for prompt, share in zip(prompts, shares, strict=True)]


def of_level(level, **_):
    return level


def fails_on_level_2(level, **_):
    return [1 / (value - 2) for value in level]


def sleeps(**_):
    time.sleep(5)
