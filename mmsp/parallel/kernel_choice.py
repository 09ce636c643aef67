"""Picks the attention kernel at start-up: the fastest of those that prove right on this device."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec

import torch
import torch.nn.attention

from mmsp.errors import RankFailure
from mmsp.parallel.blocks import Block
from mmsp.parallel.blockwise import BlockSet, RowSum, Softmax
from mmsp.parallel.kernels import (
    CpuKernel,
    CudnnKernel,
    EfficientKernel,
    FlashAttnKernel,
    Kernel,
    LargeBlocksTo,
    TorchFlashKernel,
)

Heads = tuple[int, int, int]  # Query heads, key heads, and their size.
_TIMED_TOKENS = {"cpu": 256, "cuda": 16384}


def attend(kernel: Kernel, blocks: Sequence[Block], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """From q, k, v and the output's gradient, to the output and the gradients of q, k and v."""
    q, k, v, grad = tensors
    prepared = BlockSet(blocks, kernel, q.device)
    softmax = Softmax(q)
    sums = [RowSum(t) for t in (q, k, v)]
    scale = q.size(2) ** -0.5
    prepared.forward(q, k, v, scale, softmax)
    out, lse = softmax.result()
    prepared.backward(grad, q, k, v, out, lse, scale, sums)
    return [out, *(total.result() for total in sums)]


def _random(tokens: int, heads: Heads, device: torch.device, dtype: torch.dtype) -> list[torch.Tensor]:
    return [
        torch.randn(tokens, count, heads[2], device=device, dtype=dtype)
        for count in (heads[0], heads[1], heads[1], heads[0])
    ]


def is_right(kernel: Kernel, heads: Heads, device: torch.device, dtype: torch.dtype) -> bool:
    """Causal attention in three blocks of odd sizes, against the same in one dense fp32 piece."""
    first, second = range(77), range(77, 208)
    tensors = _random(208, heads, device, dtype)
    found = attend(kernel, [Block(first, first, True), Block(second, second, True), Block(second, first)], tensors)
    q, k, v, grad = (tensor.detach().float().transpose(0, 1).requires_grad_() for tensor in tensors)
    with torch.enable_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        wanted = [out, *torch.autograd.grad(out, (q, k, v), grad)]
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    return all((a.transpose(0, 1) - b).norm() <= tolerance * b.norm() for a, b in zip(found, wanted, strict=True))


def _seconds(make: Callable[[], Kernel], heads: Heads, device: torch.device, dtype: torch.dtype) -> float:
    """Infinite for a kernel that is missing, fails or is wrong."""
    with suppress(Exception):
        if is_right(kernel := make(), heads, device, dtype):
            rows, tensors = range(_TIMED_TOKENS[device.type]), _random(_TIMED_TOKENS[device.type], heads, device, dtype)
            for _ in range(2):
                started = time.perf_counter()
                attend(kernel, [Block(rows, rows, True)], tensors)[1].sum().item()
            return time.perf_counter() - started
    return torch.inf


def fastest(makers: Sequence[Callable[[], Kernel]], heads: Heads, device: torch.device, dtype: torch.dtype) -> Kernel:
    times = [_seconds(make, heads, device, dtype) for make in makers]
    if min(times) == torch.inf:
        raise RankFailure(f"no attention kernel gives right results for {dtype} on {device}.")
    return makers[times.index(min(times))]()


def _torch_flash(version: str | None) -> Callable[[], Kernel]:
    """torch can route its FlashAttention operators to an installed version 3 or 4, for the whole process."""

    def make() -> Kernel:
        if torch.nn.attention.current_flash_attention_impl():
            torch.nn.attention.restore_flash_attention_impl()
        if version:
            torch.nn.attention.activate_flash_attention_impl(version)
        return TorchFlashKernel()

    return make


def choose_kernel(device: torch.device, dtype: torch.dtype, heads: Heads) -> Kernel:
    if device.type == "cpu":
        return CpuKernel()
    if dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return fastest([EfficientKernel], heads, device, dtype)
    makers = [_torch_flash(None), *([FlashAttnKernel] if find_spec("flash_attn_2_cuda") else [])]
    if torch.cuda.get_device_capability(device) < (9, 0):
        return fastest(makers, heads, device, dtype)
    general = fastest([*makers, _torch_flash("FA3"), _torch_flash("FA4")], heads, device, dtype)
    large = fastest([lambda: general, CudnnKernel], heads, device, dtype)
    return general if large is general else LargeBlocksTo(large, general)
