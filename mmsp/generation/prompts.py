"""Turns a question into the prompt that generation takes, and finds the tokens that end an answer."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from mmsp_models.weights.source import Source, read_settings
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.rope import highest_position
from mmsp_processors.samples.stream import Record, Stream


@dataclass(frozen=True, eq=False)
class Prompt:
    position: int  # The rope position of the first token after those in the cache.
    rest: list[int]  # The text from there to the prompt's end. The model reads it as it reads new tokens.
    seen: np.ndarray  # The different tokens of the whole prompt's text.
    random: np.random.RandomState


def prompt_ids(stream: Stream) -> np.ndarray:
    """Returns the ids of a question's text, without its label."""
    return stream.text_ids[~stream.supervised]


def cached_part(question: Record) -> Record:
    """Returns the prompt without its last token, whose logits choose the first new one."""
    (stream,) = question.streams
    prompt_length = len(stream) - stream.targets
    return replace(question, streams=(stream.first(prompt_length - 1),))


def make_prompt(question: Record, cached: Stream, rules: VisionRules | None, seed: int) -> Prompt:
    """Returns the prompt that goes on after `cached`, which is the question's start with all its media."""
    ids = prompt_ids(question.streams[0])
    steps_per_second = rules.steps_per_second if rules else None
    checksum = zlib.crc32(ids.astype("<i4").tobytes())
    return Prompt(
        position=highest_position(len(cached), cached.media_spans, steps_per_second) + 1,
        rest=ids[len(cached.text_ids) :].tolist(),
        seen=np.unique(ids),
        # NumPy promises never to change the stream of a RandomState.
        random=np.random.RandomState([seed, question.row, checksum]),
    )


def stop_tokens(source: Source) -> frozenset[int]:
    """Returns the model's EOS tokens, and the token that ends a turn.

    A base model does not list the latter, and would not stop at it once it is fine-tuned.
    """
    listed = read_settings(source.folder / "generation_config.json").get("eos_token_id")
    if not isinstance(listed, list):
        listed = [listed]
    end_of_turn = source.tokenizer.get_added_vocab().get("<|im_end|>")
    stops = [*listed, source.tokenizer.eos_token_id, end_of_turn]
    return frozenset(token for token in stops if token is not None)
