"""Keeps a frozen tower's features on disk, so that a run need not decode and encode the same frames again."""

import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from mmsp.distributed.world import World
from mmsp_processors.atomic import written_atomically
from mmsp_processors.media.description import Media

FramePairs = Sequence[tuple[Media, Sequence[int]]]


class FeatureCache:
    """The cache lives as long as one run. Ranks that see the same folder read each other's files."""

    def __init__(self, folder: Path, budget_bytes: float, dtype: torch.dtype) -> None:
        self._folder = folder
        self._budget = budget_bytes
        self._dtype = dtype
        self._used = 0
        self._writer = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()

    def read(self, media: Media, frame_pair: int) -> torch.Tensor | None:
        """Returns [tokens of a frame pair, feature width], or None if the cache lacks them."""
        try:
            data = bytearray((self._folder / media.key / str(frame_pair)).read_bytes())
        except OSError:
            return None
        return torch.frombuffer(data, dtype=self._dtype).view(media.frame_pair_tokens, -1)

    def write(self, frame_pairs: FramePairs, features: torch.Tensor) -> None:
        """Starts the features' copy to the host and then to the disk, and waits for neither."""
        self.wait(pending=1)  # Waiting keeps a slow disk from filling the host's memory.
        if self._used < self._budget:
            copy = features.to("cpu", self._dtype, non_blocking=True)
            backend = torch.get_device_module(features.device)
            arrival = backend.current_stream().record_event()
            # Otherwise the thread's waiting would open a context on the first GPU.
            self._writer.submit(backend.set_device, features.device)
            self._writes.append(self._writer.submit(self._write, frame_pairs, copy, arrival))

    def wait(self, pending: int = 0) -> None:
        """Waits until at most `pending` writes are unfinished."""
        while len(self._writes) > pending:
            self._writes.popleft().result()

    def give_way(self) -> bool:
        """Frees the cache's disk space for the rest of the run, and returns whether it held any."""
        self._budget = 0
        was_used = any(self._folder.glob("*"))
        shutil.rmtree(self._folder, ignore_errors=True)
        return was_used

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)

    def _write(self, frame_pairs: FramePairs, features: torch.Tensor, arrival: Any) -> None:
        """Stops for good once the budget or the disk is full. The rest is computed each time."""
        if arrival is not None:
            arrival.synchronize()
        start = 0
        for media, chosen in frame_pairs:
            for frame_pair in chosen:
                part = features[start : start + media.frame_pair_tokens]
                start += media.frame_pair_tokens
                self._used += part.nbytes
                if self._used > self._budget:
                    return
                path = self._folder / media.key / str(frame_pair)
                try:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with written_atomically(path) as partial:
                        partial.write_bytes(part.view(torch.uint8).numpy().data)
                except OSError:
                    self._budget = 0


@contextmanager
def open_cache(output_dir: Path, budget_bytes: float, dtype: torch.dtype, world: World) -> Iterator[FeatureCache]:
    folder = output_dir / "tower_features.tmp"
    if world.local_rank == 0:
        shutil.rmtree(folder, ignore_errors=True)  # A killed run's may be of another model.
        folder.mkdir(parents=True, exist_ok=True)
    world.barrier()
    budget = min(budget_bytes, shutil.disk_usage(output_dir).free / 4)
    try:
        with closing(FeatureCache(folder, budget / world.size, dtype)) as cache:
            yield cache
    finally:
        shutil.rmtree(folder, ignore_errors=True)
