"""Sets how a rank gets its tensors' memory, and what its libraries must be told before they start."""

import ctypes
import os
import platform

# These are glibc's numbers for two options of `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def prepare_environment() -> None:
    """Sets the libraries' variables, unless the user has. Each is read once, so call it before torch allocates."""
    # On the CPU, faulting in fresh pages costs a tenth of a step, and huge ones avoid most of that.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Lengths change with every step, and fixed segments would fragment a GPU that a plan has nearly filled.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # The engine's and attention's communicators run at once, which can deadlock unless NCCL orders their kernels.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    # torch 2.15 has rewritten its NCCL backend. mmsp's rules for groups and messages were made for the earlier one.
    os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")


def return_freed_tensors(device_type: str) -> None:
    """Makes glibc give large freed tensors back to the system, on the CPU.

    Left alone, it keeps tensors of up to 32 MiB in its heap, whose holes double a rank's growth with length. A tile's
    tensors, of up to 8 MiB, do stay there: mapping each anew would make a step half as slow again.
    """
    if device_type == "cpu" and platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 12 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**28)
