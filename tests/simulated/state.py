"""The device's settings, its clock, and what it records."""

import os
import threading
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


@dataclass
class Memory:
    """The device's memory, in bytes. Tensors are counted only where it has a capacity, since that takes time."""

    capacity: int | None = None
    taken: int = 0  # By other programs.
    allowed_fraction: float = 1.0
    allocated: int = 0
    peak: int = 0
    refused: int = 0  # An allocation within a backward pass, which fails when that returns.

    @property
    def total(self):
        return self.capacity or 80 << 30

    @property
    def free(self):
        return self.total - self.taken - self.allocated

    def allocate(self, storage):
        if not self.capacity or hasattr(storage, "simulated_bytes"):
            return
        size = storage.nbytes()
        if size > min(self.free, self.allowed_fraction * self.total - self.allocated):
            self.refused = size
            # torch aborts the process if an error passes the guard of a device that is written in Python.
            if torch._C._current_graph_task_id() == -1:
                self.raise_if_refused()
        storage.simulated_bytes = size
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._release, size)

    def raise_if_refused(self):
        size, self.refused = self.refused, 0
        if size:
            raise torch.OutOfMemoryError(f"Simulated GPU out of memory. Tried to allocate {size} bytes.")

    def _release(self, size):
        self.allocated -= size

    def reset_peak(self, device=None):
        self.peak = self.allocated


@dataclass
class State:
    name: str = "Simulated H100"
    major: int = 9
    # An H100's FLOP/s. Its memory is made much faster, so that attention dominates at the tests' sizes too.
    flops: dict = field(default_factory=lambda: {"flash": 350e12, "cudnn": 530e12, "efficient": 100e12})
    bytes_per_second: float = 1e16
    compiler: object = None  # A backend of torch.compile. With none, functions run as they are.
    computes: bool = True  # Otherwise attention only checks its arguments and counts.
    memory: Memory = field(default_factory=lambda: Memory(int(os.environ.get("SIMULATED_BYTES", 0)) or None))

    seconds: float = 0.0
    pairs: Counter = field(default_factory=Counter)  # Query-key pairs of the forward passes, by kernel.
    cudnn_shapes: set = field(default_factory=set)
    compiled_calls: Counter = field(default_factory=Counter)
    unaligned_widths: Counter = field(default_factory=Counter)  # Of half-precision matrices in matmuls.

    def spend(self, values):
        self.seconds += sum(v.nbytes for v in values if isinstance(v, torch.Tensor)) / self.bytes_per_second


STATE = State()
_guard = threading.local()


class HostWait(AssertionError):
    pass


@contextmanager
def no_host_waits():
    earlier, _guard.on = getattr(_guard, "on", False), True
    try:
        yield
    finally:
        _guard.on = earlier


def host_wait(what):
    if getattr(_guard, "on", False):
        files = " ".join(frame.filename for frame in traceback.extract_stack())
        # FSDP's offloading adds a step's later gradients on the host, and ring-flash-attn indexes by masks.
        is_offloading = "_fully_shard" in files and what in ("a blocking copy to the host", "synchronize")
        reads_counts = what == "tolist" and "/experts/dispatch.py" in files  # Of the tokens for other ranks' experts.
        if not is_offloading and not reads_counts and "/ring_flash_attn/" not in files:
            raise HostWait(f"{what} makes the host wait for the GPU")
