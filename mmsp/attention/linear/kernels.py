"""Computes the gated delta rule on one tile, which holds pieces of several sequences. Autograd differentiates it.

For each value head, a token first decays the state S, [key size, value size], by exp(g), and then moves what S gives
for its key towards its value: S += beta k (v - S'k)'. Its output is S'q. Queries and keys first get unit length.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmsp.distributed.device import to_device

_CHUNK = 64  # The updates of this many tokens are solved for together.

# A kernel takes q and k [tokens, key heads, key size], v [tokens, heads, value size], g and beta [tokens, heads], each
# piece's first state in fp32, and each piece's length. It returns the output and each piece's last state.
DeltaKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Sequence[int]], tuple[Tensor, Tensor]]


class _Chunks(NamedTuple):
    """Holds all of the chunks' work that needs no state. Tensors are [chunks, heads, chunk, ...]."""

    # A chunk's updates are `updates_from_zero - recalling @ state`, for the state before it.
    updates_from_zero: Tensor
    recalling: Tensor
    queries: Tensor  # They are decayed from the chunk's start.
    keys_at_end: Tensor  # The keys, decayed to the chunk's end.
    scores: Tensor  # The causal products of queries and keys, decayed from the key to the query.
    decay: Tensor  # The decay over the whole chunk.


class _Inverse(torch.autograd.Function):
    """Inverts the identity plus strictly lower triangular matrices. Its backward pass solves no second system."""

    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        identity = torch.eye(lower.size(-1), device=lower.device).expand_as(lower)
        # The solver wants columns to be contiguous, which those of the transposed system are.
        inverse = torch.linalg.solve_triangular(lower.mT, identity, upper=True, unitriangular=True).mT
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return (inverse.mT @ grad @ inverse.mT).neg_().tril_(-1)


def _in_chunks(tensor: Tensor, lengths: Sequence[int], chunk: int) -> Tensor:
    """Returns fp32 [chunks, heads, chunk, ...]. Pieces are padded with zeros, which leave a state as it is."""
    if any(length % chunk for length in lengths):
        zeros = tensor.new_zeros(chunk, *tensor.shape[1:])
        parts = []
        for piece in tensor.split(lengths):
            parts += [piece, zeros[: -len(piece) % chunk]]
        tensor = torch.cat(parts)
    return tensor.unflatten(0, (-1, chunk)).transpose(1, 2).contiguous().float()


def _in_pieces(tensor: Tensor, lengths: Sequence[int]) -> Tensor:
    """Undoes `_in_chunks`."""
    chunk = tensor.size(2)
    tokens = tensor.transpose(1, 2).flatten(0, 1)
    if not any(length % chunk for length in lengths):
        return tokens
    pieces_and_padding = tokens.split([size for length in lengths for size in (length, -length % chunk)])
    return torch.cat(pieces_and_padding[::2])


def _unit(tensor: Tensor, scale: float = 1) -> Tensor:
    """Scales the vectors along the last dimension to the length `scale`."""
    return tensor * (torch.rsqrt(torch.linalg.vecdot(tensor, tensor) + 1e-6) * scale)[..., None]


def _prepare_chunks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> _Chunks:
    """Does the work that needs no state, for all chunks at once."""
    _, key_heads, chunk, key_size = k.shape
    # A new axis stands for the value heads that share a key head, whose products of keys are computed once.
    q = _unit(q, scale=key_size**-0.5)[:, :, None]
    k = _unit(k)[:, :, None]
    v, beta, log_decay = (
        tensor.unflatten(1, (key_heads, -1)) for tensor in (v, beta[..., None], g.cumsum(2)[..., None])
    )

    causal = torch.ones(chunk, chunk, device=v.device).tril()
    decay_between = ((log_decay - log_decay.mT) * causal).exp()  # Only the causal half is used.
    # A token's update depends on the earlier ones of its chunk, which is a triangular system.
    solver = _Inverse.apply((k @ k.mT) * decay_between * beta) * beta.mT

    decay_since_start = log_decay.exp()
    chunk_log_decay = log_decay[..., -1:, :]
    by_key_head = _Chunks(
        updates_from_zero=solver @ v,
        recalling=solver @ (k * decay_since_start),
        queries=q * decay_since_start,
        keys_at_end=k * (chunk_log_decay - log_decay).exp(),
        scores=(q @ k.mT * causal) * decay_between,
        decay=chunk_log_decay.exp(),
    )
    return _Chunks(*(tensor.flatten(1, 2) for tensor in by_key_head))


def torch_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Implements a `DeltaKernel` in fp32, on any device."""
    chunk = min(_CHUNK, k.size(2))  # Work within a chunk grows with its size, and is wasted beyond a key's.
    chunks = _prepare_chunks(*(_in_chunks(tensor, lengths, chunk) for tensor in (q, k, v, g, beta)))
    steps = zip(chunks.updates_from_zero, chunks.recalling, chunks.keys_at_end.mT, chunks.decay, strict=True)
    states_before = []
    updates = []
    last_states = []
    for state, length in zip(states, lengths, strict=True):
        for from_zero, recalling, keys_at_end, decay in islice(steps, math.ceil(length / chunk)):
            states_before.append(state)
            updates.append(torch.baddbmm(from_zero, recalling, state, alpha=-1))
            state = torch.baddbmm(state * decay, keys_at_end, updates[-1])
        last_states.append(state)
    out = chunks.queries @ torch.stack(states_before) + chunks.scores @ torch.stack(updates)
    return _in_pieces(out, lengths).to(v.dtype), torch.stack(last_states)


def one_token_each(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> Tensor:
    """Returns the output of a `DeltaKernel` for pieces of a single token, and updates the states in place."""
    key_heads, key_size = k.shape[1:]
    heads_per_key_head = v.size(1) // key_heads
    q = _unit(q.float(), scale=key_size**-0.5).repeat_interleave(heads_per_key_head, 1)[:, :, None]
    k = _unit(k.float()).repeat_interleave(heads_per_key_head, 1)[:, :, None]
    decay = g.exp()[..., None, None]
    # The states are most of what this moves, so one matmul reads them for both the key and the query.
    recalled, read = (torch.cat([k, q], dim=2) @ states * decay).split(1, dim=2)
    updates = (v[:, :, None] - recalled) * beta[..., None, None]
    states.mul_(decay).addcmul_(k.mT, updates)
    out = read + (q * k).sum(3, keepdim=True) * updates
    return out.squeeze(2).to(v.dtype)


def fla_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Implements a `DeltaKernel` by flash-linear-attention's Triton kernels, for bf16 and fp16 on a GPU."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    piece_arguments = {}
    if len(lengths) > 1:
        bounds = torch.tensor(list(accumulate(lengths, initial=0)))
        # Left to itself, the library would copy this list to the GPU in a way that makes the host wait.
        chunks = [(piece, chunk) for piece, length in enumerate(lengths) for chunk in range(math.ceil(length / _CHUNK))]
        piece_arguments = {
            "cu_seqlens": to_device(bounds, v.device),
            "cu_seqlens_cpu": bounds,
            "chunk_indices": to_device(torch.tensor(chunks), v.device),
        }
    out, last_states = chunk_gated_delta_rule(
        q[None],
        k[None],
        v[None],
        g[None],
        beta[None],
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        disable_recompute=True,  # A tile's backward pass follows at once, so what it keeps costs little.
        **piece_arguments,
    )
    return out.squeeze(0), last_states
