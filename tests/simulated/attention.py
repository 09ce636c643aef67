"""torch's CUDA attention operators, computed on the CPU in fp32, with the real ones' preconditions and layouts."""

from itertools import pairwise

import torch

from simulated.state import STATE

aten = torch.ops.aten
_HALF = (torch.bfloat16, torch.float16)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_tensors(q, k, v, *others):
    for tensor in (q, k, v, *others):
        _require(tensor.dtype == q.dtype, "all tensors must have one type")
        _require(tensor.numel(), "a tensor is empty")
        _require(tensor.stride(-1) == 1, "the last dimension must be contiguous")
        steps = [step for step, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1]
        _require(all(n * tensor.itemsize % 16 == 0 for n in (*steps, tensor.storage_offset())), "rows are not aligned")
    _require(k.shape == v.shape and q.size(1) % k.size(1) == 0, "KV heads must divide the query heads")
    _require(all(tensor.shape == q.shape for tensor in others), "the output and its gradient must be shaped as q")
    _require(q.size(-1) <= 256, "heads are too large")


def _plain(*tensors):
    return [tensor.float().contiguous() for tensor in tensors]


def _spend(kernel, q, k, causal, matmuls):
    """Tensors are [blocks, heads, tokens, head size] from here on."""
    _require(not causal or q.size(2) == k.size(2), "kernels align a causal block that is not square differently")
    pairs = len(q) * q.size(2) * k.size(2) / (2 if causal else 1)
    STATE.seconds += 2 * matmuls * pairs * q.size(1) * q.size(3) / STATE.flops[kernel]
    STATE.pairs[kernel] += pairs if matmuls == 2 else 0


def _forward(kernel, q, k, v, causal, scale, bias=None):
    _spend(kernel, q, k, causal, 2)
    if not STATE.computes:
        return torch.zeros_like(q), torch.zeros(q.shape[:3])
    options = {"attn_mask": None if bias is None else bias.float(), "scale": scale}
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*_plain(q, k, v), 0.0, causal, **options)
    return torch.empty_like(q).copy_(out), lse.contiguous()


def _backward(kernel, grad, q, k, v, out, lse, causal, scale):
    _spend(kernel, q, k, causal, 5)
    _require(lse.dtype == torch.float32, "the log-sum-exp must be fp32")
    if not STATE.computes:
        return [torch.zeros_like(tensor) for tensor in (q, k, v)]
    tensors = _plain(grad, q, k, v, out, lse)
    results = aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal, scale=scale)
    return [torch.empty_like(like).copy_(result) for like, result in zip((q, k, v), results, strict=True)]


def _varlen_blocks(q, k, bounds, longest, may_skip=False):
    """For each block, what gives its rows of a tensor by queries, and of one by keys.

    With `may_skip`, a block may have no queries, and the last queries may be in no block.
    """
    _require(STATE.major >= 8 and q.dtype in _HALF, "FlashAttention needs Ampere, and fp16 or bf16")
    _require(1 < len(bounds[0]) == len(bounds[1]) <= 2**16, "the number of blocks is out of range")
    _require(longest[0] > 1 or q.size(1) == k.size(1), "one query with grouped heads takes the path for decoding")
    for tensor, side, most, is_covered in zip((q, k), bounds, longest, (not may_skip, True), strict=True):
        _require(side.dtype == torch.int32 and side.is_contiguous(), "bounds must be contiguous int32")
        _require(side[0] == 0 and side[-1] <= len(tensor), "bounds must lie in the tensor")
        _require(0 <= side.diff().min() <= side.diff().max() <= most, "a block is longer than stated")
        if is_covered:
            _require(side[-1] == len(tensor) and side.diff().min(), "blocks must cover the tensor, and not be empty")
    for spans in zip(*(pairwise(side.tolist()) for side in bounds), strict=True):
        if spans[0][0] == spans[0][1]:
            continue
        yield [lambda tensor, span=span: tensor[slice(*span)].transpose(0, 1)[None] for span in spans]


def flash_forward(q, k, v, q_bounds, k_bounds, most_q, most_k, dropout, causal, debug, scale):
    _check_tensors(q, k, v)
    out, lse = q.new_full(q.shape, torch.nan), torch.full((q.size(1), len(q)), torch.nan)
    for queries, keys in _varlen_blocks(q, k, (q_bounds, k_bounds), (most_q, most_k), may_skip=True):
        results = _forward("flash", queries(q), keys(k), keys(v), causal, scale)
        for whole, result in zip((out, lse.T), results, strict=True):
            queries(whole).copy_(result)
    return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), q.new_empty(0)


def flash_backward(grad, q, k, v, out, lse, q_bounds, k_bounds, most_q, most_k, dropout, causal, *state, scale):
    _check_tensors(q, k, v, grad, out)
    _require(lse.is_contiguous() and lse.shape == (q.size(1), len(q)), "the log-sum-exp must be [heads, tokens]")
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    for queries, keys in _varlen_blocks(q, k, (q_bounds, k_bounds), (most_q, most_k)):
        tensors = queries(grad), queries(q), keys(k), keys(v), queries(out), queries(lse.T)
        for part, result in zip(
            (queries(dq), keys(dk), keys(dv)), _backward("flash", *tensors, causal, scale), strict=True
        ):
            part.copy_(result)
    return dq, dk, dv


def _token_major(tensor):
    return tensor.transpose(1, 2).is_contiguous()


def _seeds():
    return torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)


def efficient_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale):
    _check_tensors(q, k, v)
    _require(q.size(1) == k.size(1), "it takes no grouped heads")
    if bias is not None:
        _require(bias.dtype == q.dtype and bias.shape == (*q.shape[:3], k.size(2)), "the bias must match the logits")
        _require(bias.stride(3) == 1 and not any(step % 8 for step in bias.stride()[:3]), "the bias is not aligned")
    out, lse = _forward("efficient", q, k, v, causal, scale, bias)
    lse = torch.nn.functional.pad(lse, (0, -q.size(2) % 32), value=torch.inf)
    return out.transpose(1, 2).contiguous().transpose(1, 2), lse, *_seeds()


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale):
    _check_tensors(q, k, v, out)
    _require(q.size(1) == k.size(1) and _token_major(out), "it takes no grouped heads, and assumes the output's layout")
    _require(lse.size(2) % 32 == 0 and lse.is_contiguous(), "the log-sum-exp must be padded to 32")
    return *_backward("efficient", grad, q, k, v, out, lse[..., : q.size(2)], causal, scale), None


def _cudnn_plan(q, k, v, causal):
    """torch keeps a plan for each combination of these."""
    _require(STATE.major >= 8 and q.dtype in _HALF, "cuDNN's attention needs Ampere, and fp16 or bf16")
    STATE.cudnn_shapes.add((tuple(q.shape), tuple(k.shape), q.stride(), k.stride(), v.stride(), causal))


def cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    _check_tensors(q, k, v)
    _cudnn_plan(q, k, v, causal)
    out, lse = _forward("cudnn", q, k, v, causal, scale)
    return out, lse[..., None], None, None, q.size(2), k.size(2), *_seeds(), None


def cudnn_backward(
    grad, q, k, v, out, lse, seed, offset, bias, q_bounds, k_bounds, most_q, most_k, dropout, causal, *, scale
):
    _check_tensors(q, k, v, grad, out)
    _cudnn_plan(q, k, v, causal)
    _require(_token_major(grad) and _token_major(out), "a plan assumes that these have the layout of its first call")
    _require(
        lse.is_contiguous() and lse.shape == (*q.shape[:3], 1), "the log-sum-exp must be [blocks, heads, tokens, 1]"
    )
    _require(lse.storage_offset() % 4 == 0, "the log-sum-exp is not aligned")
    dq, dk, dv = _backward("cudnn", grad, q, k, v, out, lse[..., 0], causal, scale)
    if not causal and k.size(2) % 128 == 64:  # The fault of cuDNN before 9.26.
        dq.masked_fill_(lse < -88.7, torch.nan)
    return dq, dk, dv


OPERATORS = {
    aten._flash_attention_forward: flash_forward,
    aten._flash_attention_backward: flash_backward,
    aten._scaled_dot_product_efficient_attention: efficient_forward,
    aten._scaled_dot_product_efficient_attention_backward: efficient_backward,
    aten._scaled_dot_product_cudnn_attention: cudnn_forward,
    aten._scaled_dot_product_cudnn_attention_backward: cudnn_backward,
}
