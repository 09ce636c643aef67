"""Chooses a GPU's attention kernels: one for blocks of any shape, and cuDNN for long blocks if it is faster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
    """Returns torch's FlashAttention, after routing the whole process to an installed `version` or to its own."""
    if torch.nn.attention.current_flash_attention_impl():
        torch.nn.attention.restore_flash_attention_impl()
    if version:
        torch.nn.attention.activate_flash_attention_impl(version)
    return TorchFlashKernel()


class _Candidate(NamedTuple):
    make: Callable[[], Kernel]
    capability: int = 0  # The least compute capability that it needs. Above 0 it also needs bf16 or fp16.
    module: str = "torch"  # The module that must be installed.


_CANDIDATES = {
    "flash": _Candidate(_torch_flash, capability=8),
    "flash-attn": _Candidate(FlashAttnKernel, capability=8, module="flash_attn_2_cuda"),
    "fa3": _Candidate(partial(_torch_flash, "FA3"), capability=9, module="flash_attn_interface"),
    "fa4": _Candidate(partial(_torch_flash, "FA4"), capability=9, module="flash_attn.cute"),
    "efficient": _Candidate(EfficientKernel),
    "cudnn": _Candidate(CudnnKernel, capability=8),
}
_FLASH_KERNELS = "flash", "flash-attn", "fa3", "fa4"


def attend(backend: Backend, blocks: Sequence[Block], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the output and the gradients of q, k and v. `tensors` are q, k, v and the output's gradient."""
    q, k, v, grad = tensors
    attention = LocalAttention(BlockSet(blocks, backend, q.device))
    scale = q.size(2) ** -0.5
    out, lse = attention.forward(q, k, v, scale)
    return [out, *attention.backward(grad, q, k, v, out, lse, scale)]


def _random_inputs(blocks: Sequence[Block], heads: Heads, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Returns q, k, v and the output's gradient, with as many rows as the blocks need."""
    query_heads, kv_heads, head_size = heads
    query_shape = max(block.queries.stop for block in blocks), query_heads, head_size
    key_shape = max(block.keys.stop for block in blocks), kv_heads, head_size
    shapes = query_shape, key_shape, key_shape, query_shape
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


@torch.enable_grad()
def _dense(blocks: Sequence[Block], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns what `attend` does, by a mask and plain fp32 matmuls, one head at a time."""
    q, k, v, grad = (tensor.to(torch.float32, copy=True).requires_grad_() for tensor in tensors)
    is_masked = q.new_ones(len(q), len(k), dtype=torch.bool)
    for queries, keys, causal in blocks:
        block_mask = is_masked[queries.start : queries.stop, keys.start : keys.stop]
        if causal:
            block_mask.triu_(1)
        else:
            block_mask.zero_()
    outputs = []
    for head in range(q.size(1)):
        kv_head = head * k.size(1) // q.size(1)
        logits = q[:, head] @ k[:, kv_head].T * q.size(2) ** -0.5
        out = logits.masked_fill(is_masked, -torch.inf).softmax(1) @ v[:, kv_head]
        out.backward(grad[:, head].detach())
        outputs.append(out.detach())
    assert q.grad is not None and k.grad is not None and v.grad is not None
    return [torch.stack(outputs, dim=1), q.grad, k.grad, v.grad]


def _causal(*lengths: int) -> list[Block]:
    """Returns the blocks of one causal sample that is cut into pieces of these lengths."""
    blocks = []
    start = 0
    for length in lengths:
        rows = range(start, start + length)
        blocks.append(Block(rows, rows, causal=True))
        if start > 0:
            blocks.append(Block(rows, range(start)))
        start += length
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
    _, _, head_size = heads
    for name, blocks in cases.items():
        case = f"{name} with heads of size {head_size}"
        tensors = _random_inputs(blocks, heads, device, dtype)
        require_close(case, attend(backend, blocks, tensors), _dense(blocks, tensors), dtype)

        # One channel lowers every logit alike. Such logits are rounded more coarsely, in the reference too.
        q, k, _, _ = tensors
        q[..., 0].fill_(_LOW_LOGIT * head_size**0.5)
        k[..., 0].fill_(1)
        case += " and low logits"
        require_close(case, attend(backend, blocks, tensors), _dense(blocks, tensors), dtype, slack=10)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # Its parent package is missing.
        return False


def _make(name: str, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Returns the kernel of that name, or raises `Rejected` if it cannot run here."""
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


@dataclass(frozen=True)
class _Trials:
    """Checks and times kernels on all ranks. `all_heads` are the decoder's heads and then any tower's."""

    world: World
    dtype: torch.dtype
    all_heads: Sequence[Heads]
    tiling: Tiling

    def of_general(self, name: str) -> Outcome:
        """Tries a kernel for blocks of any shape."""
        return on_all_ranks(self.world, f"the attention kernel {name}", partial(self._try_general, name))

    def of_cudnn(self, general: Kernel) -> Outcome:
        """Tries cuDNN on the tiles, with `general` for the rest."""
        return on_all_ranks(self.world, "the attention kernel cudnn", partial(self._try_cudnn, general))

    @property
    def _typical_tile(self) -> tuple[int, int]:
        return self.tiling.full[len(self.tiling.full) // 2]

    @property
    def _long_block(self) -> list[Block]:
        queries, keys = self._typical_tile
        return [Block(range(queries), range(keys + _AWKWARD_KEYS))]

    def _seconds(self, backend: Backend) -> float:
        tensors = _random_inputs(self._long_block, self.all_heads[0], self.world.device, self.dtype)
        return gpu_seconds(partial(attend, backend, self._long_block, tensors), self.world.device)

    def _try_general(self, name: str) -> float:
        kernel = _make(name, self.world.device, self.dtype)
        for heads in self.all_heads:
            check(kernel, _SHORT_CASES, heads, self.world.device, self.dtype)
        return self._seconds(kernel)

    def _try_cudnn(self, general: Kernel) -> float:
        backend = FixedShapes(_make("cudnn", self.world.device, self.dtype), general, self.tiling)
        queries, keys = self._typical_tile
        cases = {
            "a long block": self._long_block,
            "a long causal block": _causal(self.tiling.causal[0] - 3),
            # A packed sample starts at any row.
            "a long block after a short one": [*_causal(3), Block(range(3, 3 + queries), range(3, 3 + keys))],
        }
        # Some modes hand over one KV head at a time, or a single head.
        query_heads, kv_heads, head_size = self.all_heads[0]
        variants = self.all_heads[0], (query_heads // kv_heads, 1, head_size), (1, 1, head_size)
        for heads in dict.fromkeys(variants):
            check(backend, cases, heads, self.world.device, self.dtype)
        return self._seconds(backend)


def choose_attention(
    world: World, dtype: torch.dtype, all_heads: Sequence[Heads], asked: str, tiling: Tiling
) -> AttentionChoice:
    """Returns the `asked` kernel, or with `auto` the fastest that works. All ranks call it, and get the same.

    `all_heads` are the decoder's heads and then any tower's.
    """
    trials = _Trials(world, dtype, all_heads, tiling)
    may_use_cudnn = asked in ("auto", "cudnn")
    if may_use_cudnn:
        outcomes = {name: trials.of_general(name) for name in _FLASH_KERNELS}
        if all(outcome.fault for outcome in outcomes.values()):
            outcomes["efficient"] = trials.of_general("efficient")  # The last resort.
    else:
        outcomes = {asked: trials.of_general(asked)}
    best = min(outcomes, key=lambda name: outcomes[name].value)
    best_seconds = outcomes[best].value
    if outcomes[best].fault:
        raise _none_works(asked, outcomes)
    general = _make(best, world.device, dtype)
    del outcomes[best]

    if may_use_cudnn:
        cudnn = trials.of_cudnn(general)
        if asked == "cudnn" and cudnn.fault:
            raise _none_works(asked, {"cudnn": cudnn})
        if asked == "cudnn" or cudnn.value < best_seconds:
            gain = best_seconds / cudnn.value
            summary = f"cudnn for long blocks ({gain:.2f} times as fast as {best}), and {best} for the rest"
            decoder = FixedShapes(CudnnKernel(), general, tiling)
            return AttentionChoice(decoder, general, summary, _reasons(outcomes, best, best_seconds))
        outcomes["cudnn"] = cudnn
    return AttentionChoice(general, general, best, _reasons(outcomes, best, best_seconds))


def _reasons(unused: dict[str, Outcome], best: str, best_seconds: float) -> dict[str, str]:
    """Returns why each of the `unused` kernels is not used."""
    reasons = {}
    for name, outcome in unused.items():
        reasons[name] = outcome.fault or f"took {outcome.value / best_seconds:.2f} times as long as {best}"
    return reasons


def _none_works(asked: str, outcomes: dict[str, Outcome]) -> UserError:
    reasons = "; ".join(f"{name} {outcome.fault}" for name, outcome in outcomes.items())
    if asked in outcomes:
        return UserError(f"attention_kernel is {asked}, but {reasons}. Remove the key to let mmsp choose.")
    return UserError(f"No attention kernel works on this GPU: {reasons}.")
