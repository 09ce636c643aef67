"""How a CPU rank gets its tensors' memory from the system."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def use_huge_pages() -> None:
    """Faulting in fresh pages costs a tenth of a step, and huge ones avoid most of that. torch reads this only once."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def return_freed_tensors(device_type: str) -> None:
    """Left alone, glibc keeps tensors of up to 32 MiB in its heap, whose holes double a rank's growth with length."""
    if device_type == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**25)
