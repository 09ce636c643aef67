"""Copies from the host to a device."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Never makes the host wait for a GPU, which even a non-blocking copy may do unless its source is pinned."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
