"""Holds the smallest Triton kernel. Triton reads a kernel's source from the file that defines it."""

import triton
import triton.language as tl


@triton.jit
def write_one(out: tl.tensor) -> None:
    tl.store(out, 1.0)
