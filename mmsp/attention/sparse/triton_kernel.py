"""Qwen4's attention in Triton. One program serves one query and KV head, and reads its selected keys where they lie."""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmsp.attention.sparse.kernels import Selected

Value: TypeAlias = tl.tensor  # A pointer or a number.
# A program's tiles lie in shared memory, of which an L40S or an RTX 4090 gives it 99 KiB.
_TILE_BYTES = 32 * 1024


@triton.jit(do_not_specialize=["rows", "columns"])
def score_blocks(
    queries: Value, keys: Value, out: Value, rows: Value, columns: Value,
    HEADS: tl.constexpr, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    row, column = (
        tl.program_id(1).to(tl.int64) * M + tl.arange(0, M),
        tl.program_id(0).to(tl.int64) * N + tl.arange(0, N),
    )
    values = tl.arange(0, SIZE)
    k = tl.load(keys + column[:, None] * SIZE + values, mask=column[:, None] < columns, other=0.0)
    total = tl.zeros((M, N), tl.float32)
    for head in range(HEADS):
        q = tl.load(queries + (row[:, None] * HEADS + head) * SIZE + values, mask=row[:, None] < rows, other=0.0)
        total += tl.maximum(tl.dot(q, tl.trans(k), input_precision="ieee"), 0.0)
    tl.store(out + row[:, None] * columns + column, total, mask=(row[:, None] < rows) & (column < columns))


@triton.jit
def _own_heads(KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr) -> tuple[Value, Value]:
    """The rows of this program's query heads in [queries * heads, ...], and which of them exist."""
    heads = tl.arange(0, PADDED)
    return (tl.program_id(0).to(tl.int64) * KV_HEADS + tl.program_id(1)) * GROUP + heads, heads < GROUP


@triton.jit
def _key_offsets(
    first: Value, blocks: Value, depths: Value, starts: Value, paths: Value, most: Value,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, N: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """In `kv`, of the query's next N keys from its `first`, and which of them it attends to."""
    query, slots = tl.program_id(0).to(tl.int64), first + tl.arange(0, N)
    is_listed = slots < most * BLOCK
    depth = tl.load(blocks + query * most + slots // BLOCK, mask=is_listed, other=0) * BLOCK + slots % BLOCK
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
    heads, is_head = _own_heads(KV_HEADS, GROUP, PADDED)
    own = heads[:, None] * SIZE + tl.arange(0, SIZE)
    q = tl.load(queries + own, mask=is_head[:, None], other=0.0)
    # The first slot is always attended to, so the maximum is finite from the first round on.
    top, mass = tl.full((PADDED,), -float("inf"), tl.float32), tl.zeros((PADDED,), tl.float32)
    total = tl.zeros((PADDED, SIZE), tl.float32)
    for first in range(0, most * BLOCK, N):
        offsets, is_seen = _key_offsets(first, blocks, depths, starts, paths, most, KV_HEADS, SIZE, BLOCK, N)
        k = tl.load(kv + offsets, mask=is_seen[:, None], other=0.0)
        v = tl.load(kv + offsets + KV_HEADS * SIZE, mask=is_seen[:, None], other=0.0)
        logits = tl.where(is_seen, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights, shrink = tl.exp(logits - new_top[:, None]), tl.exp(top - new_top)
        total = total * shrink[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top, mass = new_top, mass * shrink + tl.sum(weights, 1)
    tl.store(out + own, total / mass[:, None], mask=is_head[:, None])
    tl.store(lse + heads, top + tl.log(mass), mask=is_head)


@triton.jit(do_not_specialize=["most"])
def attend_backward(
    grads: Value, queries: Value, kv: Value, out: Value, lse: Value, dq: Value, dkv: Value,
    blocks: Value, depths: Value, starts: Value, paths: Value, most: Value, scale: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    N: tl.constexpr,
) -> None:  # fmt: skip
    heads, is_head = _own_heads(KV_HEADS, GROUP, PADDED)
    own = heads[:, None] * SIZE + tl.arange(0, SIZE)
    q = tl.load(queries + own, mask=is_head[:, None], other=0.0)
    grad = tl.load(grads + own, mask=is_head[:, None], other=0.0)
    mean = tl.sum(grad.to(tl.float32) * tl.load(out + own, mask=is_head[:, None], other=0.0).to(tl.float32), 1)
    log_mass, total = tl.load(lse + heads, mask=is_head, other=0.0), tl.zeros((PADDED, SIZE), tl.float32)
    for first in range(0, most * BLOCK, N):
        offsets, is_seen = _key_offsets(first, blocks, depths, starts, paths, most, KV_HEADS, SIZE, BLOCK, N)
        k = tl.load(kv + offsets, mask=is_seen[:, None], other=0.0)
        v = tl.load(kv + offsets + KV_HEADS * SIZE, mask=is_seen[:, None], other=0.0)
        logits = tl.where(is_seen, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        weights = tl.exp(logits - log_mass[:, None])
        logits_grad = (weights * (tl.dot(grad, tl.trans(v), input_precision="ieee") - mean[:, None]) * scale).to(
            k.dtype
        )
        total += tl.dot(logits_grad, k, input_precision="ieee")
        dk = tl.dot(tl.trans(logits_grad), q, input_precision="ieee")
        tl.atomic_add(dkv + offsets, dk, mask=is_seen[:, None], sem="relaxed")
        dv = tl.dot(tl.trans(weights.to(v.dtype)), grad, input_precision="ieee")
        tl.atomic_add(dkv + offsets + KV_HEADS * SIZE, dv, mask=is_seen[:, None], sem="relaxed")
    tl.store(dq + own, total, mask=is_head[:, None])


def constants(heads: int, kv_heads: int, head_size: int, block: int, dtype: torch.dtype) -> dict[str, int]:
    """Those of `attend` and `attend_backward`. A matmul needs at least 16 rows."""
    group = {"GROUP": heads // kv_heads, "PADDED": max(16, triton.next_power_of_2(heads // kv_heads))}
    fitting_keys = _TILE_BYTES // (2 * head_size * dtype.itemsize)  # Each comes with its value.
    keys = max(16, min(32, fitting_keys))
    return group | {"KV_HEADS": kv_heads, "SIZE": head_size, "BLOCK": block, "N": keys}


def score_tiles(head_size: int, dtype: torch.dtype) -> dict[str, int]:
    """Returns how many queries (M) and blocks (N) a program of `score_blocks` handles."""
    rows = _TILE_BYTES // (head_size * dtype.itemsize)
    return {"M": min(64, rows), "N": min(128, rows)}


class TritonSparseKernel:
    """For head sizes that are powers of two, from 16."""

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        (rows, heads, size), columns = queries.shape, len(keys)
        out = queries.new_empty(rows, columns, dtype=torch.float32)
        tiles = score_tiles(size, queries.dtype)
        grid = triton.cdiv(columns, tiles["N"]), triton.cdiv(rows, tiles["M"])
        tensors = queries.contiguous(), keys.contiguous(), out
        score_blocks[grid](*tensors, rows, columns, heads, size, **tiles)
        return out

    def _launch(
        self, kernel: Any, tensors: list[Tensor], q: Tensor, kv: Tensor, selected: Selected, scale: float
    ) -> None:
        blocks, size, *places = selected
        arguments = [tensor.contiguous() for tensor in (*tensors, blocks, *places)]
        kernel[len(q), kv.size(2)](
            *arguments, blocks.size(1), scale, **constants(q.size(1), kv.size(2), kv.size(3), size, q.dtype)
        )

    def forward(self, q: Tensor, kv: Tensor, selected: Selected, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        self._launch(attend, [q, kv, out, lse], q, kv, selected, scale)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, selected: Selected, scale: float
    ) -> tuple[Tensor, Tensor]:
        dq, dkv = q.new_empty(q.shape), kv.new_zeros(kv.shape, dtype=torch.float32)
        self._launch(attend_backward, [grad, q, kv, out, lse, dq, dkv], q, kv, selected, scale)
        return dq, dkv
