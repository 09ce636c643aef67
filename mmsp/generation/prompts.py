"""Turns a question into the prompt that generation takes, and finds the tokens that end an answer."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmsp.generation.settings import AnswerSettings
from mmsp_models.weights.source import Source, read_settings
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.rope import highest_position
from mmsp_processors.samples.stream import Record, Stream


@dataclass(frozen=True, eq=False)
class Prompt:
    """What one answer starts from."""

    row: int  # The row of the batch whose cached tokens it continues.
    position: int  # The rope position of the first token after those in the cache.
    rest: list[int]  # The text from there to the prompt's end. The model reads it as it reads new tokens.
    seen: np.ndarray  # The different tokens of the whole prompt's text.
    random: np.random.RandomState
    settings: AnswerSettings


def prompt_ids(stream: Stream) -> np.ndarray:
    """Returns the ids of a question's text, without its label."""
    return stream.text_ids[~stream.supervised]


def cached_part(question: Record) -> Record:
    """Returns the prompt without its last token, whose logits choose the first new one."""
    (stream,) = question.streams
    prompt_length = len(stream) - stream.targets
    return replace(question, streams=(stream.first(prompt_length - 1),))


def make_prompts(
    question: Record,
    row: int,
    cached: Stream,
    rules: VisionRules | None,
    seed: int,
    settings: AnswerSettings,
    samples: Sequence[int],
) -> list[Prompt]:
    """Returns a prompt for each of the numbered samples.

    They go on after `cached`, which is the question's start with all its media, and has this `row` in its batch.
    """
    ids = prompt_ids(question.streams[0])
    steps_per_second = rules.steps_per_second if rules else None
    position = highest_position(len(cached), cached.media_spans, steps_per_second) + 1
    rest = ids[len(cached.text_ids) :].tolist()
    seen = np.unique(ids)
    of_row = [seed, question.row, zlib.crc32(ids.astype("<i4").tobytes())]
    # The first sample is the answer that the row gets when it has only one.
    seeds = [[*of_row, sample] if sample else of_row for sample in samples]
    # NumPy promises never to change the stream of a RandomState.
    return [Prompt(row, position, rest, seen, np.random.RandomState(words), settings) for words in seeds]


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
