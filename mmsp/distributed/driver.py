"""Explains why torch cannot use a node's NVIDIA GPUs, so that a run never goes on with the CPU by accident."""

import os
import subprocess
from functools import cache
from pathlib import Path

import torch

from mmsp.errors import UserError

_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
_DEVICE_FILES = Path("/dev")
_LEAST_DRIVERS = {12: 525, 13: 580}  # The oldest driver that each major version of CUDA runs on.
# 2.14 is the last release that has a build for CUDA 12.
_CUDA_12_WHEELS = "torch==2.14.1+cu126 and torchvision==0.29.1+cu126 from PyTorch's index for CUDA 12.6"
_CUDA_13_WHEELS = "torch and torchvision from PyPI, which are built for CUDA 13"
_SECONDS_TO_ANSWER = 60


@cache
def refuse_unusable_gpus() -> None:
    """Raises an error if this node has a GPU that the user has not hidden. Call it where torch has no CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    problem = _find_problem()
    if problem:
        raise UserError(f'{problem} To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".')


def _find_problem() -> str | None:
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER)
    except (OSError, subprocess.TimeoutExpired) as error:
        return _about_silent_driver(str(error))
    first_line = (answer.stdout or answer.stderr).strip().partition("\n")[0]
    if answer.returncode or not first_line:
        return _about_silent_driver(first_line)
    name, _, driver = first_line.rpartition(", ")
    return f"This node has a GPU ({name}, with driver {driver}), but torch cannot use it. {_advice(driver)}"


def _about_silent_driver(reason: str) -> str | None:
    """Explains a driver that does not answer. Returns None on a node, or in a job or container, without a GPU."""
    if not any(os.access(file, os.R_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*")):
        return None
    return (
        f"This node has an NVIDIA GPU, but its driver does not answer (nvidia-smi: {reason}). Reinstall the driver or "
        "restart the node. A container must be started with NVIDIA's container toolkit."
    )


def _advice(driver: str) -> str:
    driver_major = int(driver.partition(".")[0])
    if driver_major < _LEAST_DRIVERS[12]:
        return f"mmsp needs driver {_LEAST_DRIVERS[12]} or later. Install driver {_LEAST_DRIVERS[13]} or later."
    wheels = _CUDA_13_WHEELS if driver_major >= _LEAST_DRIVERS[13] else _CUDA_12_WHEELS
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install {wheels}."
    needed = _LEAST_DRIVERS.get(int(torch.version.cuda.partition(".")[0]), 0)
    build = f"torch {torch.__version__} is built for CUDA {torch.version.cuda}"
    if driver_major < needed:
        return f"{build}, which needs driver {needed} or later. Update the driver, or install {wheels}."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return f"{build}, which suits that driver. Check that CUDA_VISIBLE_DEVICES, now {visible}, names its GPUs."
    return (
        f"{build}, which suits that driver. To see CUDA's own error, run: python -c 'import torch; torch.cuda.init()'."
    )
