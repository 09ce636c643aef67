"""Builds batches and decodes this rank's frames in a thread, ahead of the micro-batches that need them."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from mmsp.data.batch import Batch
from mmsp.data.shard import HostShard, Sharder
from mmsp.errors import USER_ERRORS, UserError
from mmsp.planning.memory import MICRO_BATCHES_AHEAD
from mmsp.planning.types import MicroBatch
from mmsp_processors.errors import RowError

_SECONDS_TO_END = 10


class Prefetcher:
    """A context manager. After each batch that it yields, `next_shard` gives that batch's shards in order."""

    def __init__(self, batches: Iterable[Batch], sharder: Sharder) -> None:
        self._sharder = sharder
        self._waited_seconds = 0.0
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._credit = threading.Semaphore(MICRO_BATCHES_AHEAD)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._produce, args=(batches,), daemon=True)

    def __enter__(self) -> "Prefetcher":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._credit.release()
        self._thread.join(timeout=_SECONDS_TO_END)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._take, None)

    def next_shard(self) -> HostShard:
        return self._take()

    def decode_another(self) -> None:
        """Lets the thread go one micro-batch further ahead. Call it once for each shard that was taken."""
        self._credit.release()

    def take_waited_seconds(self) -> float:
        """Returns the time spent waiting for the thread since the last call."""
        seconds = self._waited_seconds
        self._waited_seconds = 0.0
        return seconds

    def _take(self) -> Any:
        started = time.perf_counter()
        item = self._queue.get()
        self._waited_seconds += time.perf_counter() - started
        if isinstance(item, Exception):
            raise item
        return item

    def _produce(self, batches: Iterable[Batch]) -> None:
        device = self._sharder.world.device
        try:
            # A new thread would pin memory through the first GPU, and take some of that one's own for a context.
            torch.get_device_module(device).set_device(device)
            for batch in batches:
                self._queue.put(batch)
                for part in batch.parts:
                    for groups in part.plan:
                        self._credit.acquire()
                        if self._closed.is_set():
                            return
                        self._queue.put(self._decode(part, groups))
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)

    def _decode(self, batch: Batch, groups: MicroBatch) -> HostShard:
        """A shard whose frames cannot be decoded has none, and carries the error for all ranks to agree on."""
        try:
            return self._sharder.decode(batch.samples, groups)
        except RowError as error:
            reason: Exception = UserError(f"{error}. Repair the file, or list it in skip_media.")
        except (*USER_ERRORS, OSError) as error:
            reason = error
        host = self._sharder.decode(batch.samples, groups, without_frames=True)
        return replace(host, error=reason)
