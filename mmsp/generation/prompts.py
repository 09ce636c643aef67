"""A prompt as generation takes it, and the tokens that end an answer."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from mmsp_models.weights.source import Source, read_settings
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.rope import highest_position
from mmsp_processors.samples.stream import Record, Stream


@dataclass(frozen=True, eq=False)
class Prompt:
    position: int  # Of the first token after those in the cache.
    rest: list[int]  # The text from there to the prompt's end. The model reads it as it reads new tokens.
    seen: np.ndarray  # The different tokens of the whole prompt's text.
    random: np.random.RandomState


def prompt_ids(stream: Stream) -> np.ndarray:
    """A question's text, without its label."""
    return stream.text_ids[~stream.supervised]


def cached_part(question: Record) -> Record:
    """All but the prompt's last token, whose logits choose the first new one."""
    (stream,) = question.streams
    return replace(question, streams=(stream.first(len(stream) - stream.targets - 1),))


def make_prompt(question: Record, cached: Stream, rules: VisionRules | None, seed: int) -> Prompt:
    """`cached` is the start of the question, with all its media."""
    ids = prompt_ids(question.streams[0])
    position = highest_position(len(cached), cached.media_spans, rules.steps_per_second if rules else None) + 1
    # RandomState, whose stream NumPy promises never to change.
    random = np.random.RandomState([seed, question.row, zlib.crc32(ids.astype("<i4").tobytes())])
    return Prompt(position, ids[len(cached.text_ids) :].tolist(), np.unique(ids), random)


def stop_tokens(source: Source) -> frozenset[int]:
    """A base model does not list the token that ends a turn, and would not stop at it once it is fine-tuned."""
    listed = read_settings(source.folder / "generation_config.json").get("eos_token_id")
    stops = [*(listed if isinstance(listed, list) else [listed]), source.tokenizer.eos_token_id]
    return frozenset(
        token for token in (*stops, source.tokenizer.get_added_vocab().get("<|im_end|>")) if token is not None
    )
