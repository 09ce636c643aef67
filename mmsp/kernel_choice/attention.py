"""Chooses a GPU's attention kernels: one for blocks of any shape, and cuDNN for long blocks if it is faster."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.attention
from torch import Tensor

from mmsp.attention.kernels.base import Backend, Kernel
from mmsp.attention.kernels.cudnn import CudnnKernel, FixedShapes
from mmsp.attention.kernels.efficient import EfficientKernel
from mmsp.attention.kernels.flash import FlashAttnKernel, TorchFlashKernel
from mmsp.attention.kernels.tiling import Tiling
from mmsp.attention.online_softmax import BlockSet, LocalAttention
from mmsp.distributed.device import compute_capability
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.kernel_choice.measuring import Outcome, Rejected, gpu_seconds, on_all_ranks, require_close
from mmsp.sharding.blocks import Block
from mmsp_models.families.text import Heads

_LOW_LOGIT = -120  # Below -88.7, exp(0 - log-sum-exp) overflows, so a key that a kernel fails to mask gives NaN.
_AWKWARD_KEYS = 192  # cuDNN before 9.26 fails to mask where the count of keys is 64 more than a multiple of 128.


def _torch_flash(version: str | None = None) -> Kernel:
    """torch can route its FlashAttention operators to an installed version 3 or 4, for the whole process."""
    if torch.nn.attention.current_flash_attention_impl():
        torch.nn.attention.restore_flash_attention_impl()
    if version:
        torch.nn.attention.activate_flash_attention_impl(version)
    return TorchFlashKernel()


class _Candidate(NamedTuple):
    make: Callable[[], Kernel]
    capability: int = 0  # The least that it needs. Above 0 it also needs bf16 or fp16.
    module: str = "torch"


_CANDIDATES = {
    "flash": _Candidate(_torch_flash, 8),
    "flash-attn": _Candidate(FlashAttnKernel, 8, "flash_attn_2_cuda"),
    "fa3": _Candidate(partial(_torch_flash, "FA3"), 9, "flash_attn_interface"),
    "fa4": _Candidate(partial(_torch_flash, "FA4"), 9, "flash_attn.cute"),
    "efficient": _Candidate(EfficientKernel),
    "cudnn": _Candidate(CudnnKernel, 8),
}


def attend(backend: Backend, blocks: Sequence[Block], tensors: Sequence[Tensor]) -> list[Tensor]:
    """From q, k, v and the output's gradient, to the output and the gradients of q, k and v."""
    q, k, v, grad = tensors
    attention, scale = LocalAttention(BlockSet(blocks, backend, q.device)), q.size(2) ** -0.5
    out, lse = attention.forward(q, k, v, scale)
    return [out, *attention.backward(grad, q, k, v, out, lse, scale)]


def _random(blocks: Sequence[Block], heads: Heads, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    queries = max(block.queries.stop for block in blocks), heads[0], heads[2]
    keys = max(block.keys.stop for block in blocks), heads[1], heads[2]
    return [torch.randn(shape, device=device, dtype=dtype) for shape in (queries, keys, keys, queries)]


@torch.enable_grad()
def _dense(blocks: Sequence[Block], tensors: Sequence[Tensor]) -> list[Tensor]:
    """As `attend`, by a mask and plain fp32 matmuls, one head at a time."""
    q, k, v, grad = (tensor.to(torch.float32, copy=True).requires_grad_() for tensor in tensors)
    hidden = q.new_ones(len(q), len(k), dtype=torch.bool)
    for queries, keys, causal in blocks:
        part = hidden[queries.start : queries.stop, keys.start : keys.stop]
        part.triu_(1) if causal else part.zero_()
    outs = []
    for head in range(q.size(1)):
        owner = head * k.size(1) // q.size(1)
        logits = q[:, head] @ k[:, owner].T * q.size(2) ** -0.5
        out = logits.masked_fill(hidden, -torch.inf).softmax(1) @ v[:, owner]
        out.backward(grad[:, head].detach())
        outs.append(out.detach())
    assert q.grad is not None and k.grad is not None and v.grad is not None
    return [torch.stack(outs, dim=1), q.grad, k.grad, v.grad]


def _causal(*lengths: int) -> list[Block]:
    """One causal sample, in pieces of these lengths."""
    blocks, start = [], 0
    for length in lengths:
        rows, start = range(start, start + length), start + length
        blocks += [Block(rows, rows, causal=True), *[Block(rows, range(rows.start))] * (rows.start > 0)]
    return blocks


_SHORT_CASES = {
    "blocks of odd sizes": _causal(77, 131),
    "a block of one query": _causal(40, 1),
    f"{_AWKWARD_KEYS} keys": [Block(range(150), range(_AWKWARD_KEYS))],
}


def check(
    backend: Backend, cases: dict[str, list[Block]], heads: Heads, device: torch.device, dtype: torch.dtype
) -> None:
    """Raises `Rejected` unless the output and the gradients are right, with ordinary logits and with very low ones."""
    for name, blocks in cases.items():
        case, tensors = f"{name} with heads of size {heads[2]}", _random(blocks, heads, device, dtype)
        require_close(case, attend(backend, blocks, tensors), _dense(blocks, tensors), dtype)
        tensors[0][..., 0].fill_(_LOW_LOGIT * heads[2] ** 0.5)
        tensors[1][..., 0].fill_(1)
        # Such logits are rounded more coarsely, in the reference too.
        require_close(f"{case} and low logits", attend(backend, blocks, tensors), _dense(blocks, tensors), dtype, 10)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # Its parent package is missing.
        return False


def _make(name: str, device: torch.device, dtype: torch.dtype) -> Kernel:
    make, capability, module = _CANDIDATES[name]
    if capability and dtype == torch.float32:
        raise Rejected("needs bf16 or fp16")
    if compute_capability(device) < capability:
        raise Rejected(f"needs a GPU of compute capability {capability}.0 or higher")
    if not _is_installed(module):
        raise Rejected("is not installed")
    return make()


class AttentionChoice(NamedTuple):
    decoder: Backend
    tower: Kernel
    summary: str
    rejected: dict[str, str]  # The reason, by a kernel's name.


def choose_attention(
    world: World, dtype: torch.dtype, all_heads: Sequence[Heads], asked: str, tiling: Tiling
) -> AttentionChoice:
    """All ranks call it, and get the same. `all_heads` are the decoder's and then any tower's."""
    device, (queries, keys) = world.device, tiling.full[len(tiling.full) // 2]
    timed = [Block(range(queries), range(keys + _AWKWARD_KEYS))]
    outcomes: dict[str, Outcome] = {}

    def seconds(backend: Backend) -> float:
        return gpu_seconds(partial(attend, backend, timed, _random(timed, all_heads[0], device, dtype)), device)

    def try_general(name: str) -> float:
        kernel = _make(name, device, dtype)
        for heads in all_heads:
            check(kernel, _SHORT_CASES, heads, device, dtype)
        return seconds(kernel)

    def try_cudnn() -> float:
        backend = FixedShapes(_make("cudnn", device, dtype), general, tiling)
        cases = {"a long block": timed, "a long causal block": _causal(tiling.causal[0] - 3)}
        # Some modes hand over one KV head at a time, or a single head, and a packed sample starts at any row.
        cases["a long block after a short one"] = [*_causal(3), Block(range(3, 3 + queries), range(3, 3 + keys))]
        heads, kv_heads, size = all_heads[0]
        for counts in dict.fromkeys([(heads, kv_heads), (heads // kv_heads, 1), (1, 1)]):
            check(backend, cases, (*counts, size), device, dtype)
        return seconds(backend)

    def fastest() -> str:
        return min(outcomes, key=lambda name: outcomes[name].value)

    is_free = asked in ("auto", "cudnn")
    for name in ("flash", "flash-attn", "fa3", "fa4", "efficient") if is_free else (asked,):
        if name != "efficient" or all(outcome.fault for outcome in outcomes.values()):  # It is the last resort.
            outcomes[name] = on_all_ranks(world, f"the attention kernel {name}", partial(try_general, name))
    if outcomes[best := fastest()].fault:
        raise _none_works(asked, outcomes)
    general = _make(best, device, dtype)
    if is_free:
        outcomes["cudnn"] = on_all_ranks(world, "the attention kernel cudnn", try_cudnn)
    if asked == "cudnn" and outcomes["cudnn"].fault:
        raise _none_works(asked, {"cudnn": outcomes["cudnn"]})
    tiled = asked == "cudnn" or fastest() == "cudnn"
    rejected = {
        name: outcome.fault or f"took {outcome.value / outcomes[best].value:.2f} times as long as {best}"
        for name, outcome in outcomes.items()
        if name != best and not (tiled and name == "cudnn")
    }
    if not tiled:
        return AttentionChoice(general, general, best, rejected)
    gain = outcomes[best].value / outcomes["cudnn"].value
    summary = f"cudnn for long blocks ({gain:.2f} times as fast as {best}), and {best} for the rest"
    return AttentionChoice(FixedShapes(CudnnKernel(), general, tiling), general, summary, rejected)


def _none_works(asked: str, outcomes: dict[str, Outcome]) -> UserError:
    reasons = "; ".join(f"{name} {outcome.fault}" for name, outcome in outcomes.items())
    if asked in outcomes:
        return UserError(f"attention_kernel is {asked}, but {reasons}. Remove the key to let mmsp choose.")
    return UserError(f"No attention kernel works on this GPU: {reasons}.")
