"""Checks the kernels that generation uses on a GPU, with the shapes that only generation gives them."""

from functools import partial

import torch
from torch import Tensor

from mmsp.attention.cached.attending import DecodingKernels
from mmsp.attention.kernels.base import Kernel, Shapes
from mmsp.attention.kernels.efficient import EfficientKernel
from mmsp.attention.kernels.masked import efficient_masked, make_bias, plain_masked
from mmsp.distributed.world import World
from mmsp.kernel_choice.measuring import on_all_ranks, require_close
from mmsp_models.families.text import Heads

_PIECES = (7, 130), (0, 77), (1, 1), (0, 64), (24, 192), (0, 3)  # The queries and the keys of each.
_SPARE_QUERIES = 9
_MASKED_SHAPE = 3, 7, 77  # The batch, the queries and the keys.


def _check_pieces(kernel: Kernel, heads: Heads, device: torch.device, dtype: torch.dtype) -> float:
    _, kv_heads, head_size = heads
    query_counts = [queries for queries, _ in _PIECES]
    key_counts = [keys for _, keys in _PIECES]
    queries = sum(query_counts)
    q = torch.randn(queries + _SPARE_QUERIES, kv_heads, head_size, device=device, dtype=dtype)
    k, v = torch.randn(2, sum(key_counts), kv_heads, head_size, device=device, dtype=dtype)
    scale = head_size**-0.5
    out, lse = kernel.forward(q, k, v, Shapes(_PIECES, False, device, most_queries=len(q)), scale)

    def by_head(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1)[None]

    visible = torch.block_diag(*(torch.ones(size, dtype=torch.bool) for size in _PIECES)).to(device)
    bias = make_bias(visible[None], torch.float32)
    wanted = plain_masked(by_head(q[:queries].float()), by_head(k), by_head(v), bias, scale)
    for found, expected in zip((out, lse), wanted, strict=True):
        require_close("pieces without queries", [by_head(found[:queries])], [expected], dtype)
    return 0.0


def _check_masked(heads: Heads, device: torch.device, dtype: torch.dtype) -> float:
    _, kv_heads, head_size = heads
    batch, queries, keys = _MASKED_SHAPE
    q = torch.randn(batch, kv_heads, queries, head_size, device=device, dtype=dtype)
    # As in a slot, the keys are the first of more cells.
    k, v = torch.randn(2, batch, keys + 5, kv_heads, head_size, device=device, dtype=dtype)[:, :, :keys].transpose(2, 3)
    visible = torch.rand(_MASKED_SHAPE, device=device) < 0.5
    visible[-1].zero_()
    bias = make_bias(visible, dtype)
    scale = head_size**-0.5
    out, lse = efficient_masked(q, k, v, bias, scale)
    wanted_out, wanted_lse = plain_masked(q.float(), k, v, bias, scale)

    # A query that sees no key may get any finite output, as long as that has no weight.
    require_close("a mask", [out * lse.exp()[..., None]], [wanted_out * wanted_lse.exp()[..., None]], dtype)
    return 0.0


def choose_decoding(
    world: World, dtype: torch.dtype, heads: Heads, general: Kernel
) -> tuple[DecodingKernels, dict[str, str]]:
    """Returns the kernels, and why any faster one is not used. `general` is training's for blocks of any shape."""
    trials = {
        "that kernel in generation": partial(_check_pieces, general, heads, world.device, dtype),
        "efficient with a mask": partial(_check_masked, heads, world.device, dtype),
    }
    faults = {name: on_all_ranks(world, name, trial, in_log=False).fault for name, trial in trials.items()}
    of_pieces, of_masks = faults.values()
    kernels = DecodingKernels(
        # This one is never handed a piece without queries.
        pieces=EfficientKernel() if of_pieces else general,
        masked=plain_masked if of_masks else efficient_masked,
    )
    return kernels, {name: fault for name, fault in faults.items() if fault}
