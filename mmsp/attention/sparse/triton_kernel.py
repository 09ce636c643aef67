"""Implements Qwen4's attention in Triton. A program serves one query and KV head, and reads its keys where they lie."""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmsp.attention.sparse.kernels import Selected

Value: TypeAlias = tl.tensor  # A pointer or a number.
# A program's tiles lie in shared memory, of which an L40S or an RTX 4090 gives it 99 KiB.
_TILE_BYTES = 32 * 1024
_LEAST_MATMUL_ROWS = 16


@triton.jit(do_not_specialize=["rows", "columns"])
def score_blocks(
    queries: Value, keys: Value, out: Value, rows: Value, columns: Value,
    HEADS: tl.constexpr, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one tile of the scores: those of M queries (rows) for N blocks (columns)."""
    row = tl.program_id(1).to(tl.int64) * M + tl.arange(0, M)
    column = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)
    channels = tl.arange(0, SIZE)
    k = tl.load(keys + column[:, None] * SIZE + channels, mask=column[:, None] < columns, other=0.0)
    total = tl.zeros((M, N), tl.float32)
    for head in range(HEADS):
        q = tl.load(queries + (row[:, None] * HEADS + head) * SIZE + channels, mask=row[:, None] < rows, other=0.0)
        total += tl.maximum(tl.dot(q, tl.trans(k), input_precision="ieee"), 0.0)
    tl.store(out + row[:, None] * columns + column, total, mask=(row[:, None] < rows) & (column < columns))


@triton.jit
def _query_heads(KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr) -> tuple[Value, Value]:
    """Returns the rows of this program's query heads in [queries * heads, ...], and which of them exist."""
    query = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    heads = tl.arange(0, PADDED)
    return (query * KV_HEADS + kv_head) * GROUP + heads, heads < GROUP


@triton.jit
def _key_offsets(
    first: Value, blocks: Value, depths: Value, starts: Value, paths: Value, most: Value,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, N: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """Returns the offsets in `kv` of the query's N keys from its `first`, and which of them it attends to.

    Each query has `most` entries in `blocks`.
    """
    query = tl.program_id(0).to(tl.int64)
    slots = first + tl.arange(0, N)
    is_listed = slots < most * BLOCK
    block = tl.load(blocks + query * most + slots // BLOCK, mask=is_listed, other=0)
    depth = block * BLOCK + slots % BLOCK
    is_seen = is_listed & (depth <= tl.load(depths + query))
    rows = tl.load(paths + tl.load(starts + query) + depth, mask=is_seen, other=0).to(tl.int64)
    return (rows[:, None] * 2 * KV_HEADS + tl.program_id(1)) * SIZE + tl.arange(0, SIZE), is_seen


@triton.jit(do_not_specialize=["most"])
def attend(
    queries: Value, kv: Value, out: Value, lse: Value,
    blocks: Value, depths: Value, starts: Value, paths: Value, most: Value, scale: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    N: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the output and the log-sum-exp of one query's heads, by an online softmax over N keys at a time."""
    heads, is_head = _query_heads(KV_HEADS, GROUP, PADDED)
    head_offsets = heads[:, None] * SIZE + tl.arange(0, SIZE)
    q = tl.load(queries + head_offsets, mask=is_head[:, None], other=0.0)
    # The first slot is always attended to, so the maximum is finite from the first round on.
    max_logit = tl.full((PADDED,), -float("inf"), tl.float32)
    weight_sum = tl.zeros((PADDED,), tl.float32)
    total = tl.zeros((PADDED, SIZE), tl.float32)
    for first in range(0, most * BLOCK, N):
        offsets, is_seen = _key_offsets(first, blocks, depths, starts, paths, most, KV_HEADS, SIZE, BLOCK, N)
        k = tl.load(kv + offsets, mask=is_seen[:, None], other=0.0)
        v = tl.load(kv + offsets + KV_HEADS * SIZE, mask=is_seen[:, None], other=0.0)
        logits = tl.where(is_seen, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        new_max = tl.maximum(max_logit, tl.max(logits, 1))
        weights = tl.exp(logits - new_max[:, None])
        rescale = tl.exp(max_logit - new_max)
        total = total * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        max_logit = new_max
    tl.store(out + head_offsets, total / weight_sum[:, None], mask=is_head[:, None])
    tl.store(lse + heads, max_logit + tl.log(weight_sum), mask=is_head)


@triton.jit(do_not_specialize=["most"])
def attend_backward(
    grads: Value, queries: Value, kv: Value, out: Value, lse: Value, dq: Value, dkv: Value,
    blocks: Value, depths: Value, starts: Value, paths: Value, most: Value, scale: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    N: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `dq` of one query's heads, and adds their share to `dkv` by atomics."""
    heads, is_head = _query_heads(KV_HEADS, GROUP, PADDED)
    head_offsets = heads[:, None] * SIZE + tl.arange(0, SIZE)
    q = tl.load(queries + head_offsets, mask=is_head[:, None], other=0.0)
    grad = tl.load(grads + head_offsets, mask=is_head[:, None], other=0.0)
    head_out = tl.load(out + head_offsets, mask=is_head[:, None], other=0.0)
    mean_weights_grad = tl.sum(grad.to(tl.float32) * head_out.to(tl.float32), 1)
    head_lse = tl.load(lse + heads, mask=is_head, other=0.0)
    total = tl.zeros((PADDED, SIZE), tl.float32)
    for first in range(0, most * BLOCK, N):
        offsets, is_seen = _key_offsets(first, blocks, depths, starts, paths, most, KV_HEADS, SIZE, BLOCK, N)
        k = tl.load(kv + offsets, mask=is_seen[:, None], other=0.0)
        v = tl.load(kv + offsets + KV_HEADS * SIZE, mask=is_seen[:, None], other=0.0)
        logits = tl.where(is_seen, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        weights = tl.exp(logits - head_lse[:, None])
        weights_grad = tl.dot(grad, tl.trans(v), input_precision="ieee")
        logits_grad = (weights * (weights_grad - mean_weights_grad[:, None]) * scale).to(k.dtype)
        total += tl.dot(logits_grad, k, input_precision="ieee")
        dk = tl.dot(tl.trans(logits_grad), q, input_precision="ieee")
        tl.atomic_add(dkv + offsets, dk, mask=is_seen[:, None], sem="relaxed")
        dv = tl.dot(tl.trans(weights.to(v.dtype)), grad, input_precision="ieee")
        tl.atomic_add(dkv + offsets + KV_HEADS * SIZE, dv, mask=is_seen[:, None], sem="relaxed")
    tl.store(dq + head_offsets, total, mask=is_head[:, None])


def constants(heads: int, kv_heads: int, head_size: int, block: int, dtype: torch.dtype) -> dict[str, int]:
    """Returns the compile-time arguments of `attend` and `attend_backward`."""
    heads_per_kv_head = heads // kv_heads
    fitting_keys = _TILE_BYTES // (2 * head_size * dtype.itemsize)  # Each comes with its value.
    return {
        "GROUP": heads_per_kv_head,
        "PADDED": max(_LEAST_MATMUL_ROWS, triton.next_power_of_2(heads_per_kv_head)),
        "KV_HEADS": kv_heads,
        "SIZE": head_size,
        "BLOCK": block,
        "N": max(_LEAST_MATMUL_ROWS, min(32, fitting_keys)),
    }


def score_tiles(head_size: int, dtype: torch.dtype) -> dict[str, int]:
    """Returns how many queries (M) and blocks (N) a program of `score_blocks` handles."""
    rows = _TILE_BYTES // (head_size * dtype.itemsize)
    return {"M": min(64, rows), "N": min(128, rows)}


class TritonSparseKernel:
    """Serves head sizes that are powers of two, from 16 up."""

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        rows, heads, size = queries.shape
        columns = len(keys)
        out = queries.new_empty(rows, columns, dtype=torch.float32)
        tiles = score_tiles(size, queries.dtype)
        grid = triton.cdiv(columns, tiles["N"]), triton.cdiv(rows, tiles["M"])
        tensors = queries.contiguous(), keys.contiguous(), out
        score_blocks[grid](*tensors, rows, columns, heads, size, **tiles)
        return out

    def _launch(
        self, kernel: Any, tensors: list[Tensor], q: Tensor, kv: Tensor, selected: Selected, scale: float
    ) -> None:
        queries, heads, head_size = q.shape
        kv_heads = kv.size(2)
        selection = selected.blocks, selected.depths, selected.starts, selected.paths
        pointers = [tensor.contiguous() for tensor in (*tensors, *selection)]
        most_blocks = selected.blocks.size(1)
        compile_time = constants(heads, kv_heads, head_size, selected.size, q.dtype)
        kernel[queries, kv_heads](*pointers, most_blocks, scale, **compile_time)

    def forward(self, q: Tensor, kv: Tensor, selected: Selected, scale: float) -> tuple[Tensor, Tensor]:
        out = q.new_empty(q.shape)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        self._launch(attend, [q, kv, out, lse], q, kv, selected, scale)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, selected: Selected, scale: float
    ) -> tuple[Tensor, Tensor]:
        dq = q.new_empty(q.shape)
        dkv = kv.new_zeros(kv.shape, dtype=torch.float32)
        self._launch(attend_backward, [grad, q, kv, out, lse, dq, dkv], q, kv, selected, scale)
        return dq, dkv
