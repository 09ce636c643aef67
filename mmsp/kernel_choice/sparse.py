"""Checks the Triton kernels of Qwen4's attention against the plain torch ones."""

from functools import partial

import torch
from torch import Tensor

from mmsp.attention.sparse.kernels import Selected, SparseKernel, TorchSparseKernel
from mmsp.distributed.device import to_device
from mmsp.distributed.world import World
from mmsp.kernel_choice.measuring import on_all_ranks, require_close
from mmsp_models.families.text import Heads
from mmsp_models.sizes import IndexHeads

_TOKENS, _DEPTHS, _BLOCKS = 150, [0, 1, 6, 70, 147, 149], 19


def triton_kernel() -> SparseKernel:
    from mmsp.attention.sparse.triton_kernel import TritonSparseKernel  # Late, since it imports Triton.

    return TritonSparseKernel()


def _results(kernel: SparseKernel, grad: Tensor, q: Tensor, kv: Tensor, selected: Selected) -> list[Tensor]:
    out, lse = kernel.forward(q, kv, selected, scale := q.size(2) ** -0.5)
    return [out, *kernel.backward(grad, q, kv, out, lse, selected, scale)]


def check(kernel: SparseKernel, heads: Heads, index: IndexHeads, device: torch.device, dtype: torch.dtype) -> float:
    """With paths in random rows, unfinished blocks, and several queries that add to one key's gradient."""
    random, plain = partial(torch.randn, device=device, dtype=dtype), TorchSparseKernel()
    queries, keys = random(67, index.heads, index.head_size), random(131, index.head_size)
    require_close("the indexer", [kernel.scores(queries, keys)], [plain.scores(queries, keys)], torch.float32)
    blocks = torch.stack([2 * torch.arange(_BLOCKS)] * len(_DEPTHS))
    places = blocks, torch.tensor(_DEPTHS), torch.arange(len(_DEPTHS)), torch.randperm(_TOKENS + len(_DEPTHS))
    blocks, *others = (to_device(tensor.int(), device) for tensor in places)
    selected = Selected(blocks, index.block, *others)
    inputs = [*random(2, len(_DEPTHS), heads[0], heads[2]), random(_TOKENS + len(_DEPTHS), 2, *heads[1:])]
    grad, q, kv = inputs
    wanted = _results(plain, grad.float(), q.float(), kv.float(), selected)
    require_close("selected blocks", _results(kernel, grad, q, kv, selected), wanted, dtype)
    return 0


def why_not_triton(world: World, heads: Heads, index: IndexHeads, dtype: torch.dtype) -> str | None:
    """All ranks call it, and get the same."""

    def trial() -> float:
        return check(triton_kernel(), heads, index, world.device, dtype)

    return on_all_ranks(world, "the sparse attention kernel", trial).fault
