"""Answers a dataset's rows in batches, in which the questions on one video share its prefix."""

from collections import abc
from dataclasses import dataclass

from mmsp.data.batch import Batch, Batcher
from mmsp.data.epochs import Order, bundle_by_media
from mmsp.generation.generator import Generator
from mmsp.generation.prompts import cached_part, make_prompt
from mmsp.generation.questions import Questions
from mmsp.progress import working
from mmsp.sharded_model.feed import Feeder, Work


@dataclass(frozen=True)
class Answerer:
    generator: Generator
    batcher: Batcher
    feeder: Feeder
    batch_size: int
    seed: int

    def answers(self, questions: Questions, done: abc.Collection[int] = ()) -> abc.Generator[dict[int, list[int]]]:
        """Yields the tokens of each micro-batch's answers, by their places in `questions`, except for `done`."""
        rows = questions.rows
        planned = self._batches_of_places(questions, done)
        batches = (self.batcher.batch([cached_part(rows[place]) for place in places]) for places in planned)
        with self.feeder.feeding(batches) as feed, working("Answering", len(rows), "rows") as progress:
            progress.done = len(done)
            for places, batch in zip(planned, feed, strict=True):
                for work in feed.micro_batches(batch):
                    tokens = self._answer(work, batch, places, questions)
                    progress.advance(len(tokens))
                    yield tokens

    def _batches_of_places(self, questions: Questions, done: abc.Collection[int]) -> list[list[int]]:
        """Divides the rows that have no answer yet into batches, in which those about one video stay together."""
        size = self.batch_size
        bundles = []
        for bundle in bundle_by_media(questions.rows.prefix_keys):
            waiting = [place for place in bundle if place not in done]
            bundles += [waiting[start : start + size] for start in range(0, len(waiting), size)]
        order = Order(bundles, size, seed=None)
        return [places for places, _ in order.batches(0, order.count_steps(1))]

    def _answer(self, work: Work, batch: Batch, places: list[int], questions: Questions) -> dict[int, list[int]]:
        """Answers the rows of one micro-batch. `places` says where each row of the batch stands in `questions`."""
        prompts = {}
        for row in work.rows:
            (cached,) = batch.records[row].streams
            prompts[row] = make_prompt(questions.rows[places[row]], cached, self.batcher.rules, self.seed)
        answers: dict[int, list[int]] = {places[row]: [] for row in work.rows}
        cache, cached_rows = self.generator.read(work)
        for chosen in self.generator.tokens(cache, cached_rows, prompts):
            for row, token in chosen.items():
                answers[places[row]].append(token)
        return answers
