"""Answers a dataset's rows in batches, in which the questions on one video share its prefix."""

from collections import abc
from dataclasses import dataclass

from mmsp.data.batch import Batcher
from mmsp.data.epochs import Order, bundle_by_media
from mmsp.data.loader import Prefetcher
from mmsp.data.shard import Sharder
from mmsp.generation.generator import Generator
from mmsp.generation.prompts import cached_part, make_prompt
from mmsp.generation.questions import Questions
from mmsp.progress import working


@dataclass(frozen=True)
class Answerer:
    generator: Generator
    batcher: Batcher
    sharder: Sharder
    batch_size: int
    seed: int

    def answers(self, questions: Questions, done: abc.Collection[int] = ()) -> abc.Generator[dict[int, list[int]]]:
        """For each micro-batch, the tokens of its answers, by their places in `questions`."""
        size, rows = self.batch_size, questions.rows
        waiting = ([row for row in bundle if row not in done] for bundle in bundle_by_media(rows.prefix_keys))
        order = Order(
            [bundle[start : start + size] for bundle in waiting for start in range(0, len(bundle), size)], size, None
        )
        listed = [places for places, _ in order.batches(0, order.count_steps(1))]
        batches = (self.batcher.for_scores([cached_part(rows[place]) for place in places]) for places in listed)
        with Prefetcher(batches, self.sharder) as prefetcher, working("Answering", len(rows), "rows") as progress:
            progress.done = len(done)
            for places, batch in zip(listed, prefetcher, strict=True):
                for numbers, shard in prefetcher.shards(batch):
                    prompts = {
                        n: make_prompt(rows[places[n]], batch.records[n].streams[0], self.batcher.rules, self.seed)
                        for n in numbers
                    }
                    answers: dict[int, list[int]] = {places[n]: [] for n in numbers}
                    for chosen in self.generator.tokens(*self.generator.read(shard), prompts):
                        for number, token in chosen.items():
                            answers[places[number]].append(token)
                    progress.advance(len(answers))
                    yield answers
