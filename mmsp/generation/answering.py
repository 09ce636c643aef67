"""Answers a dataset's rows in batches, in which the questions on one video share its prefix."""

import math
from collections import abc
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from mmsp.data.batch import Batch, Batcher
from mmsp.data.epochs import Order, bundle_by_media
from mmsp.generation.answers import Answer, AnswerId
from mmsp.generation.generator import Generator
from mmsp.generation.prompts import Prompt, cached_part, make_prompts
from mmsp.generation.questions import Questions
from mmsp.progress import Task, working
from mmsp.sharded_model.feed import Feeder, Work

ANSWERS_PER_SLOT = 4  # A batch has this many answers for each slot, so that one waits whenever another ends.
_Missing = dict[int, list[int]]  # The numbers of the samples to generate, by place in the rows.


@dataclass(frozen=True)
class Answerer:
    generator: Generator
    batcher: Batcher
    feeder: Feeder
    at_once: int  # The answers that all ranks together generate at a time.
    seed: int
    holds_weights: bool  # Whether sharded weights stay gathered until all answers are generated.

    def answers(
        self, questions: Questions, done: abc.Collection[AnswerId] = ()
    ) -> abc.Generator[dict[AnswerId, Answer]]:
        """Yields the answers, some at a time, except for those that are `done`. All ranks get the same."""
        missing = _missing_samples(questions, done)
        unanswered = {place for place, samples in missing.items() if samples}
        planned = batches_of_places(questions, unanswered, self.at_once)
        batches = (self.batcher.batch([cached_part(questions.rows[place]) for place in places]) for places in planned)
        total = len(questions) * questions.samples_per_row
        with (
            self.holding_weights(),
            self.feeder.feeding(batches) as feed,
            working("Answering", total, "rows" if total == len(questions) else "answers") as progress,
        ):
            progress.done = total - sum(map(len, missing.values()))
            for places, batch in zip(planned, feed, strict=True):
                for work in feed.micro_batches(batch):
                    yield from self._generate(work, self._prompts(work, batch, places, questions, missing), progress)

    def holding_weights(self) -> AbstractContextManager[None]:
        return self.generator.engine.holding_weights() if self.holds_weights else nullcontext()

    def _prompts(
        self, work: Work, batch: Batch, places: list[int], questions: Questions, missing: _Missing
    ) -> dict[AnswerId, Prompt]:
        """Returns the prompts of one micro-batch. `places` says where each row of the batch stands in `questions`."""
        prompts: dict[AnswerId, Prompt] = {}
        for row in work.rows:
            (cached,) = batch.records[row].streams
            place = places[row]
            settings = questions.settings[place]
            samples = missing[place]
            of_row = make_prompts(questions.rows[place], row, cached, self.batcher.rules, self.seed, settings, samples)
            prompts |= {AnswerId(place, sample): prompt for sample, prompt in zip(samples, of_row, strict=True)}
        return prompts

    def _generate(
        self, work: Work, prompts: dict[AnswerId, Prompt], progress: Task
    ) -> abc.Iterator[dict[AnswerId, Answer]]:
        """Yields whenever as many answers have ended as there are slots, and at the end."""
        names = list(prompts)
        answers = [Answer() for _ in names]
        ended = {}
        cache = self.generator.read(work)
        for new_tokens in self.generator.tokens(cache, list(prompts.values()), self.at_once):
            for new in new_tokens:
                answer = answers[new.answer]
                answer.tokens.append(new.token)
                answer.log_probabilities.append(new.log_probability)
                if new.is_last:
                    ended[names[new.answer]] = answer
                    progress.advance()
            if len(ended) >= self.at_once:
                yield ended
                ended = {}
        if ended:
            yield ended


def rows_per_batch(at_once: int, samples_per_row: int) -> int:
    return math.ceil(ANSWERS_PER_SLOT * at_once / samples_per_row)


def batches_of_places(questions: Questions, places: abc.Container[int], at_once: int) -> list[list[int]]:
    """Divides the rows at these `places` into batches, in which those about one video stay together."""
    size = rows_per_batch(at_once, questions.samples_per_row)
    bundles = []
    for bundle in bundle_by_media(questions.rows.prefix_keys):
        waiting = [place for place in bundle if place in places]
        bundles += [waiting[start : start + size] for start in range(0, len(waiting), size)]
    order = Order(bundles, size, seed=None)
    return [of_batch for of_batch, _ in order.batches(0, order.count_steps(1))]


def _missing_samples(questions: Questions, done: abc.Collection[AnswerId]) -> _Missing:
    samples = range(questions.samples_per_row)
    return {
        place: [sample for sample in samples if AnswerId(place, sample) not in done] for place in range(len(questions))
    }
