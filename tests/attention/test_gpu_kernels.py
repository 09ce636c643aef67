"""A GPU's kernels, simulated and real, against dense attention and the stock modules."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

from mmsp.attention.kernels import tiling
from mmsp.attention.kernels.cudnn import CudnnKernel, FixedShapes
from mmsp.attention.kernels.efficient import EfficientKernel
from mmsp.attention.kernels.flash import FlashAttnKernel, TorchFlashKernel
from mmsp.attention.linear.kernels import fla_delta_rule
from mmsp.distributed.device import local_device
from mmsp.kernel_choice.attention import attend
from mmsp.kernel_choice.delta_rule import check, needed_variants
from mmsp.sharding.blocks import Block
from mmsp_models.sizes import DeltaHeads
from support.attention import assert_blocks_of_three_ranks, assert_close, assert_windows
from support.ranks import on_ranks
from support.trees import forest

pytestmark = pytest.mark.ranks

GENERAL = {
    "efficient-fp32": (EfficientKernel, torch.float32),
    "flash-bf16": (TorchFlashKernel, torch.bfloat16),
    "flash-fp16": (TorchFlashKernel, torch.float16),
    "flash_attn-bf16": (FlashAttnKernel, torch.bfloat16),
}
TREE = forest([(1500, 0), (9, 1), (3, 2), (4, 2), (700, 1), (1, 1), (33, 0)])


def _general(make, dtype):
    for size in (64, 256):
        assert_blocks_of_three_ranks(make(), local_device(0), dtype, size=size)
    for size in (72, 80):
        assert_windows(make(), local_device(0), dtype, size)


@pytest.mark.parametrize("name", GENERAL)
def test_a_kernel_for_any_shape(gpu, name):
    if name.startswith("flash_attn") and not (gpu == "cuda" and find_spec("flash_attn")):
        pytest.skip("needs flash-attn and a GPU")
    on_ranks(1, _general, *GENERAL[name], device=gpu)


def _delta_rule(kernel):
    variants = needed_variants(gradients=True, continued_spans=True)
    check(kernel, DeltaHeads(16, 32, 128, 128, 4), variants, local_device(0), torch.bfloat16)


@pytest.mark.cuda
def test_flash_linear_attention_with_the_heads_of_9b_on_cuda():
    pytest.importorskip("fla")
    on_ranks(1, _delta_rule, fla_delta_rule, device="cuda")


def _cudnn(tiles):
    return FixedShapes(CudnnKernel(), TorchFlashKernel(), tiles)


def _short_tiles():
    assert_blocks_of_three_ranks(_cudnn(tiling.SHORT_TILES), local_device(0), torch.bfloat16, TREE)


def test_cudnn_on_padded_tiles(gpu):
    on_ranks(1, _short_tiles, device=gpu)


def _every_tile():
    """Too large for dense attention, so the reference is the kernel that the tests above have proved."""
    tiles = tiling.TILES
    blocks = [Block(range(queries - 5), range(keys + 192)) for queries, keys in tiles.full]
    blocks += [Block(range(size - 5), range(size - 5), causal=True) for size in tiles.causal]
    random = partial(torch.randn, device=local_device(0), dtype=torch.bfloat16)
    for block in blocks:
        q, grad = (random(len(block.queries), 28, 128) for _ in range(2))
        tensors = q, *(random(len(block.keys), 4, 128) for _ in range(2)), grad
        wanted = [result.cpu().double() for result in attend(TorchFlashKernel(), [block], tensors)]
        assert_close(attend(_cudnn(tiles), [block], tensors), wanted, torch.bfloat16)


def test_cudnn_on_every_tile_shape_with_the_heads_of_7b(gpu):
    on_ranks(1, _every_tile, device=gpu)
