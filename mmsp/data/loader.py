"""Builds batches and decodes this rank's frames in a thread, ahead of the rounds that need them."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from mmsp.data.batch import Batch
from mmsp.data.shard import Shard, Sharder
from mmsp.errors import RankFailure, UserError
from mmsp.planning.memory import MICRO_BATCHES_AHEAD
from mmsp_processors.errors import RowError


class Feed:
    """A context manager. Iterate over the batches, and take all the `shards` of each before the next."""

    def __init__(self, batches: Iterable[Batch], sharder: Sharder) -> None:
        self._sharder = sharder
        self._tokens = 0  # Of this rank's latest shard.
        self._waited, self._encoded = 0.0, 0
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._credit = threading.Semaphore(MICRO_BATCHES_AHEAD)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._produce, args=(batches,), daemon=True)

    def __enter__(self) -> "Feed":
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._closed.set()
        self._credit.release()
        self._thread.join(timeout=10)
        if self._sharder.features and error is None:
            self._sharder.features.wait()
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or (
            isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
        ):
            raise RankFailure(
                f"out of memory in a round with {self._tokens} tokens on this rank. Lower max_tokens_per_rank or "
                "cutoff_len, raise sequence_parallel_size, or set save_memory or fsdp_offload."
            ) from None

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
                        self._queue.put(self._sharder.decode(part.samples, groups))
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)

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
        """For each round, the rows of the batch that any rank works on, and this rank's shard."""
        for groups in batch.plan:
            # Decoding fails on one rank only, and the others would wait for it forever.
            with self._sharder.world.raising_on_all_ranks():
                try:
                    decoded = self._take()
                except RowError as error:
                    raise UserError(f"{error}. Mend the file, or list it in skip_media.") from None
            self._credit.release()
            self._tokens = len(decoded.piece.places)
            self._encoded += decoded.encoded_tokens
            yield batch.rows_in(groups), self._sharder.place(decoded, batch.counts.size)
            if self._sharder.features:
                self._sharder.features.wait(pending=1)
