"""Brings each micro-batch to the device, once the ranks have agreed that it decoded and on what it may keep."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mmsp.data.batch import Batch
from mmsp.data.prefetching import Prefetcher
from mmsp.data.shard import HostShard, Shard, Sharder
from mmsp.distributed.memory import is_out_of_memory
from mmsp.errors import RankFailure
from mmsp.planning.types import tokens_per_rank
from mmsp.progress import Task, working
from mmsp.sharded_model.memory_budget import MemoryBudget
from mmsp_models.sizes import Recomputation


class OutOfMemory(RankFailure):
    """A rank's device was full in the middle of a micro-batch."""

    def __init__(self, tokens: int, trains: bool, kept_more: bool) -> None:
        super().__init__(
            f"out of memory in a micro-batch with {tokens} tokens on this rank. Lower max_tokens_per_rank or "
            "cutoff_len, raise sequence_parallel_size, or set save_memory or fsdp_offload."
        )
        self.tokens = tokens
        self.trains = trains  # Whether a backward pass belongs to the micro-batch.
        self.kept_more = kept_more  # Whether it kept anything that could have been recomputed or gathered again.


class Work(NamedTuple):
    """This rank's part of one micro-batch."""

    rows: list[int]  # The rows of the batch that any rank works on in it.
    shard: Shard
    recomputation: Recomputation
    host: HostShard  # What the shard was made from.


class Feed:
    """Iterate over the batches, and take all the `micro_batches` of each, those of its side batch first."""

    def __init__(self, prefetcher: Prefetcher, sharder: Sharder, budget: MemoryBudget) -> None:
        self._prefetcher = prefetcher
        self.sharder = sharder
        self._world = sharder.world
        self._budget = budget
        self._progress: Task | None = None
        self._encoded_tokens = 0
        self.if_full: OutOfMemory | None = None  # It describes the micro-batch under way.

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._prefetcher)

    @contextmanager
    def showing(self, title: str, batch: Batch) -> Iterator[None]:
        """Shows how many of the batch's micro-batches are done, if the body takes long."""
        total = sum(len(part.plan) for part in batch.parts)
        with working(title, total, "micro-batches") as self._progress:
            yield

    def take_counts(self) -> tuple[float, int]:
        """Returns and resets the seconds that this rank waited for data, and its tokens that the tower encoded."""
        encoded_tokens = self._encoded_tokens
        self._encoded_tokens = 0
        return self._prefetcher.take_waited_seconds(), encoded_tokens

    def micro_batches(self, batch: Batch) -> Iterator[Work]:
        """Yields this rank's part of each micro-batch. Every rank must take them all."""
        in_pipeline = self._world.stages > 1
        lengths = [len(sample) for sample in batch.samples]
        fullest = max((tokens_per_rank(groups, lengths) for groups in batch.plan), default=0)
        holds_weights = self._budget.recomputation.holds_weights(fullest)
        error = None
        for groups in batch.plan:
            host = self._prefetcher.next_shard()
            error = error or host.error
            if not in_pipeline:
                self._agree_on(error)
            self._prefetcher.decode_another()
            self._encoded_tokens += host.encoded_tokens

            tokens, media_tokens = self._tokens_to_plan_for(host, batch, fullest)
            recomputation = self._budget.choose(tokens, media_tokens, holds_weights)
            kept_more = self._budget.recomputation.extra_bytes(tokens, media_tokens, recomputation) > 0
            self.if_full = OutOfMemory(len(host.selection.places), torch.is_grad_enabled(), kept_more)
            yield Work(batch.rows_in(groups), Shard(host, batch.counts.size, self._world.device), recomputation, host)
            if self._progress:
                self._progress.advance()
        self.if_full = None
        if in_pipeline:  # A pipeline cannot stop halfway, so it has gone on without the frames.
            self._agree_on(error)

    def _tokens_to_plan_for(self, host: HostShard, batch: Batch, fullest: int) -> tuple[int, int]:
        """Returns the tokens, and those of them that go through the tower, that memory must have room for."""
        world = self._world
        tokens = len(host.selection.places)
        media_tokens = host.fresh_tokens
        if world.stages > 1:  # Any of the step's micro-batches may wait beside this one.
            tokens = max(tokens, fullest)
            media_tokens = max(media_tokens, min(fullest, batch.work.media) // world.tensor_group.size)
        if self._budget.recomputation.needs_agreement:
            tokens = int(world.of_stage.max_over_ranks(tokens))
            media_tokens = int(world.of_stage.max_over_ranks(media_tokens))
        return tokens, media_tokens

    def _agree_on(self, error: Exception | None) -> None:
        """Decoding fails on one rank only, and the others would wait for it forever."""
        with self._world.raising_on_all_ranks():
            if error:
                raise error


@dataclass(frozen=True)
class Feeder:
    sharder: Sharder
    budget: MemoryBudget

    @contextmanager
    def feeding(self, batches: Iterable[Batch]) -> Iterator[Feed]:
        """Builds and decodes the batches ahead of their use. Running out of memory in one raises `OutOfMemory`."""
        with Prefetcher(batches, self.sharder) as prefetcher:
            feed = Feed(prefetcher, self.sharder, self.budget)
            try:
                yield feed
            except Exception as error:
                if feed.if_full and is_out_of_memory(error, self.sharder.world.device):
                    raise feed.if_full from error
                raise
