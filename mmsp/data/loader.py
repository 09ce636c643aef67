"""Builds batches and decodes this rank's frames in a thread, ahead of the micro-batches that need them."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import torch

from mmsp.data.batch import Batch, Batcher, workload
from mmsp.data.sampler import Sampler
from mmsp.data.shard import HostShard, Shard, Sharder
from mmsp.distributed.memory import is_out_of_memory
from mmsp.errors import USER_ERRORS, RankFailure, UserError
from mmsp.planning.memory import MICRO_BATCHES_AHEAD
from mmsp.planning.milp_thread import SolverAhead
from mmsp.planning.planner import Planner
from mmsp.planning.types import MicroBatch, tokens_per_rank
from mmsp.progress import Task, working
from mmsp_processors.errors import RowError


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


class Prefetcher:
    """A context manager. Iterate over the batches, and take all the `shards` of each before the next."""

    def __init__(self, batches: Iterable[Batch], sharder: Sharder) -> None:
        self._sharder = sharder
        self._if_full: OutOfMemory | None = None  # Describes the micro-batch under way.
        self._progress: Task | None = None
        self._waited, self._encoded = 0.0, 0
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._credit = threading.Semaphore(MICRO_BATCHES_AHEAD)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._produce, args=(batches,), daemon=True)

    def __enter__(self) -> "Prefetcher":
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._closed.set()
        self._credit.release()
        self._thread.join(timeout=10)
        if self._if_full and is_out_of_memory(error, self._sharder.world.device):
            raise self._if_full

    @contextmanager
    def showing(self, title: str, batch: Batch) -> Iterator[None]:
        """Shows how many of the batch's micro-batches are done, if the body takes long."""
        parts = filter(None, (batch.mismatched, batch))
        with working(title, sum(len(part.plan) for part in parts), "micro-batches") as self._progress:
            yield

    def _produce(self, batches: Iterable[Batch]) -> None:
        try:
            # A new thread would pin memory through the first GPU, and take some of that one's own for a context.
            torch.get_device_module(self._sharder.world.device).set_device(self._sharder.world.device)
            for batch in batches:
                self._queue.put(batch)
                for part in filter(None, (batch.mismatched, batch)):
                    for groups in part.plan:
                        self._credit.acquire()
                        if self._closed.is_set():
                            return
                        self._queue.put(self._decode(part, groups))
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)

    def _decode(self, batch: Batch, groups: MicroBatch) -> HostShard:
        try:
            return self._sharder.decode(batch.samples, groups)
        except (*USER_ERRORS, OSError) as error:
            explained = UserError(f"{error}. Repair the file, or list it in skip_media.")
            host = self._sharder.decode(batch.samples, groups, without_frames=True)
            return replace(host, error=explained if isinstance(error, RowError) else error)

    def _take(self) -> Any:
        started, item = time.perf_counter(), self._queue.get()
        self._waited += time.perf_counter() - started
        if isinstance(item, Exception):
            raise item
        return item

    def take_counts(self) -> tuple[float, int]:
        """Since the last call: the seconds that this rank waited for data, and its tokens that the tower encoded."""
        counts, self._waited, self._encoded = (self._waited, self._encoded), 0.0, 0
        return counts

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._take, None)

    def shards(self, batch: Batch) -> Iterator[tuple[list[int], Shard]]:
        """For each micro-batch, the rows of the batch that any rank works on, and this rank's shard."""
        world, budget, lengths = self._sharder.world, self._sharder.budget, list(map(len, batch.samples))
        fullest = max((tokens_per_rank(groups, lengths) for groups in batch.plan), default=0)
        holds_weights, error = budget.keeper.holds_weights(fullest), None
        for groups in batch.plan:
            host: HostShard = self._take()
            error = error or host.error
            if world.stages == 1:
                self._agree_on(error)
            self._credit.release()
            self._encoded += host.encoded_tokens
            tokens, media = len(host.selection.places), host.fresh_tokens
            if world.stages > 1:  # Any of the step's micro-batches may wait beside this one.
                tokens, media = max(tokens, fullest), max(media, min(fullest, batch.work.media) // world.peers.size)
            if budget.keeper.needs_agreement:
                tokens, media = (int(world.of_stage.max_over_ranks(count)) for count in (tokens, media))
            keeping = budget.choose(tokens, media, holds_weights)
            kept_more = budget.keeper.extra_bytes(tokens, media, keeping) > 0
            self._if_full = OutOfMemory(len(host.selection.places), torch.is_grad_enabled(), kept_more)
            yield batch.rows_in(groups), Shard(host, batch.counts.size, world.device, keeping)
            if self._progress:
                self._progress.advance()
        self._if_full = None
        if world.stages > 1:  # A pipeline cannot stop halfway, so it has gone on without the frames.
            self._agree_on(error)

    def _agree_on(self, error: Exception | None) -> None:
        """Decoding fails on one rank only, and the others would wait for it forever."""
        with self._sharder.world.raising_on_all_ranks():
            if error:
                raise error


@dataclass(frozen=True)
class DataLoader:
    sampler: Sampler
    batcher: Batcher
    sharder: Sharder
    milp_planner: Planner | None = None  # Where the integer program is to improve on its plans.

    @contextmanager
    def training(self, first_step: int) -> Iterator[Prefetcher]:
        batcher, world = self.batcher, self.sharder.world
        with ExitStack() as stack:
            if self.milp_planner:
                steps = (records for records, _ in self.sampler.training_rows(first_step) if records)
                workloads = (list(map(workload, self.batcher.samples(records))) for records in steps)
                solver = stack.enter_context(SolverAhead(self.milp_planner, workloads, world.store, world.rank))
                batcher = replace(batcher, planner=solver)
            batches = starmap(batcher.for_loss, self.sampler.training_rows(first_step))
            yield stack.enter_context(Prefetcher(batches, self.sharder))

    def evaluation(self) -> Prefetcher:
        return Prefetcher(map(self.batcher.for_loss, self.sampler.evaluation_rows()), self.sharder)
