"""The one place that says which device a rank has. Other code asks only whether that is the CPU."""

import torch
from torch import Tensor

from mmsp.distributed.driver import refuse_unusable_gpus


def gpu_type() -> str | None:
    """Returns None only where no GPU is there, or the user has hidden all. One that torch cannot use is an error."""
    if torch.cuda.is_available():
        return "cuda"
    refuse_unusable_gpus()
    return None


def gpu_count() -> int:
    return torch.get_device_module(kind).device_count() if (kind := gpu_type()) else 0


def local_device(local_rank: int) -> torch.device:
    return torch.device(kind, local_rank) if (kind := gpu_type()) else torch.device("cpu")


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Never makes the host wait for a GPU, which even a non-blocking copy may do unless its source is pinned."""
    return tensor.pin_memory().to(device, non_blocking=True) if is_gpu(device) else tensor


def device_name(device: torch.device) -> str:
    return torch.get_device_module(device).get_device_properties(device).name if is_gpu(device) else "CPU"


def compute_capability(device: torch.device) -> int:
    """Of a GPU: 8 is Ampere, and 9 is Hopper."""
    return torch.get_device_module(device).get_device_properties(device).major


def keep_fp32_exact() -> None:
    """Some container images turn TF32 on, whose 10 bits are far from exact."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def release_cached_memory(device: torch.device) -> None:
    if is_gpu(device):
        torch.get_device_module(device).empty_cache()
