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

_TOKENS = 150  # The length of a path.
_DEPTHS = [0, 1, 6, 70, 147, 149]  # The depth of each query.
_BLOCKS = 19  # The blocks that a query selects.


def triton_kernel() -> SparseKernel:
    from mmsp.attention.sparse.triton_kernel import TritonSparseKernel  # Late, since it imports Triton.

    return TritonSparseKernel()


def _results(kernel: SparseKernel, grad: Tensor, q: Tensor, kv: Tensor, selected: Selected) -> list[Tensor]:
    scale = q.size(2) ** -0.5
    out, lse = kernel.forward(q, kv, selected, scale)
    return [out, *kernel.backward(grad, q, kv, out, lse, selected, scale)]


def _awkward_selection(block_size: int, device: torch.device) -> Selected:
    """Returns paths in random rows, with unfinished blocks, and several queries that add to one key's gradient."""

    def on_device(tensor: Tensor) -> Tensor:
        return to_device(tensor.int(), device)

    queries = len(_DEPTHS)
    even_blocks = 2 * torch.arange(_BLOCKS)
    return Selected(
        blocks=on_device(torch.stack([even_blocks] * queries)),
        size=block_size,
        depths=on_device(torch.tensor(_DEPTHS)),
        starts=on_device(torch.arange(queries)),
        paths=on_device(torch.randperm(_TOKENS + queries)),
    )


def check(kernel: SparseKernel, heads: Heads, index: IndexHeads, device: torch.device, dtype: torch.dtype) -> float:
    """Raises `Rejected` unless the kernel's scores, output and gradients are those of plain torch in fp32."""
    random = partial(torch.randn, device=device, dtype=dtype)
    plain = TorchSparseKernel()
    index_queries = random(67, index.heads, index.head_size)
    block_keys = random(131, index.head_size)
    found_scores = kernel.scores(index_queries, block_keys)
    require_close("the indexer", [found_scores], [plain.scores(index_queries, block_keys)], torch.float32)

    query_heads, kv_heads, head_size = heads
    selected = _awkward_selection(index.block, device)
    grad, q = random(2, len(_DEPTHS), query_heads, head_size)
    kv = random(len(selected.paths), 2, kv_heads, head_size)
    wanted = _results(plain, grad.float(), q.float(), kv.float(), selected)
    require_close("selected blocks", _results(kernel, grad, q, kv, selected), wanted, dtype)
    return 0


def why_not_triton(world: World, heads: Heads, index: IndexHeads, dtype: torch.dtype) -> str | None:
    """Checks the Triton kernels, and returns any fault. All ranks call it, and get the same."""

    def trial() -> float:
        return check(triton_kernel(), heads, index, world.device, dtype)

    return on_all_ranks(world, "the sparse attention kernel", trial).fault
