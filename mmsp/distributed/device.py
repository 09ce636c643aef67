"""Says which device a rank has, as no other code does. The rest asks only whether that is the CPU."""

import torch
from torch import Tensor

from mmsp.distributed.driver import refuse_unusable_gpus


def gpu_type() -> str | None:
    """Returns the GPUs' device type, or None if there is none or the user has hidden all.

    A GPU that torch cannot use is an error.
    """
    if torch.cuda.is_available():
        return "cuda"
    refuse_unusable_gpus()
    return None


def gpu_count() -> int:
    device_type = gpu_type()
    return torch.get_device_module(device_type).device_count() if device_type else 0


def local_device(local_rank: int) -> torch.device:
    device_type = gpu_type()
    return torch.device(device_type, local_rank) if device_type else torch.device("cpu")


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to the device without making the host wait, which only a pinned source guarantees."""
    return tensor.pin_memory().to(device, non_blocking=True) if is_gpu(device) else tensor


def device_name(device: torch.device) -> str:
    return torch.get_device_module(device).get_device_properties(device).name if is_gpu(device) else "CPU"


def compute_capability(device: torch.device) -> int:
    """Returns a GPU's major compute capability: 8 is Ampere, and 9 is Hopper."""
    return torch.get_device_module(device).get_device_properties(device).major


def keep_fp32_exact() -> None:
    """Turns TF32 off. Some container images turn it on, and its 10 bits are far from exact."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def release_cached_memory(device: torch.device) -> None:
    if is_gpu(device):
        torch.get_device_module(device).empty_cache()
