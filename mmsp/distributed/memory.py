"""Measures the memory that a rank may use and has used, on its GPU and on its host."""

import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from mmsp.distributed.device import is_gpu

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_GPU_MESSAGES = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    file_cache: tuple[str, str]  # The lines of `memory.stat` with usage that the kernel gives back when asked.


_VERSION_1 = _CgroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _CgroupFiles("memory.max", "memory.current", ("active_file", "inactive_file"))


def _memory_cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yields this process's cgroups and their ancestors, since Slurm and Kubernetes set their limits further up."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        inner = Path(name.lstrip("/"))
        for group in (inner, *inner.parents):
            yield CGROUPS / controllers / group, files


def free_host_bytes() -> int:
    """Returns what the node's processes can still get, within any limit of their container or job."""
    free = psutil.virtual_memory().available
    for folder, files in _memory_cgroups():
        with suppress(OSError, ValueError):  # The group is hidden, or its limit reads "max".
            limit = int((folder / files.limit).read_text())
            usage = int((folder / files.usage).read_text())
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            file_cache = sum(int(statistics.get(name, 0)) for name in files.file_cache)
            free = min(free, limit - usage + file_cache)
    return max(0, free)


def host_capacity(node_size: int) -> int:
    """Returns the host memory that this rank holds, plus its share of what is free."""
    return psutil.Process().memory_info().rss + free_host_bytes() // node_size


def device_capacity(device: torch.device, node_size: int) -> int:
    """Returns the bytes that this rank's tensors can fill: what they have, and what no other program has taken."""
    if not is_gpu(device):
        return host_capacity(node_size)
    gpu = torch.get_device_module(device)
    free, total = gpu.mem_get_info(device)
    allowed = gpu.get_per_process_memory_fraction(device) * total
    return int(min(free + gpu.memory_reserved(device), allowed))


def take_peak(device: torch.device) -> int:
    """Returns a GPU's peak since the last call, in bytes. On the CPU it is the peak since the process started."""
    if not is_gpu(device):
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    gpu = torch.get_device_module(device)
    peak = gpu.max_memory_allocated(device)
    gpu.reset_peak_memory_stats(device)
    return peak


def is_out_of_memory(error: BaseException | None, device: torch.device) -> bool:
    """Returns whether the error says that the device is full. NCCL, cuBLAS and Triton each have their own words."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    if is_gpu(device):
        return isinstance(error, RuntimeError) and any(text in str(error) for text in _GPU_MESSAGES)
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)


def out_of_memory_message(error: BaseException) -> str:
    """Explains running out of memory outside a micro-batch, where the weights and the optimiser fill the device."""
    reason = str(error).strip().partition(". ")[0].rstrip(".")
    return f"the weights and the optimiser do not fit ({reason}). Use more GPUs, LoRA, or fsdp_offload."
