"""Computes the gated delta rule on one tile, which holds pieces of several sequences. Autograd differentiates it.

For each value head, a token first decays the state S, [key size, value size], by exp(g), and then moves what S gives
for its key towards its value: S += beta k (v - S'k)'. Its output is S'q. Queries and keys first get unit length.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

import torch
from torch import Tensor

from mmsp.distributed.device import to_device

_CHUNK = 64  # The updates of this many tokens are solved for together.

# A kernel takes q and k [tokens, key heads, key size], v [tokens, heads, value size], g and beta [tokens, heads], each
# piece's first state in fp32, and each piece's length. It returns the output and each piece's last state.
DeltaKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Sequence[int]], tuple[Tensor, Tensor]]


class _Chunk(NamedTuple):
    """Holds all of one chunk's work that does not depend on the state before it. Tensors are [heads, chunk, ...]."""

    values: Tensor
    solver: Tensor  # Turns each value's difference from what the earlier state gives into the token's update.
    keys: Tensor  # These and the queries are decayed from the chunk's start.
    queries: Tensor
    keys_at_end: Tensor  # The keys, decayed to the chunk's end.
    scores: Tensor  # The causal products of queries and keys, decayed from the key to the query.
    decay: Tensor  # The decay over the whole chunk.


def _count_chunks(length: int) -> int:
    return math.ceil(length / _CHUNK)


def _in_chunks(tensor: Tensor, lengths: Sequence[int]) -> Tensor:
    """Returns fp32 [chunks, heads, chunk, ...]. Pieces are padded with zeros, which leave a state as it is."""
    if any(length % _CHUNK for length in lengths):
        zeros = tensor.new_zeros(_CHUNK, *tensor.shape[1:])
        parts = []
        for piece in tensor.split(lengths):
            parts += [piece, zeros[: -len(piece) % _CHUNK]]
        tensor = torch.cat(parts)
    return tensor.unflatten(0, (-1, _CHUNK)).transpose(1, 2).contiguous().float()


def _unit(tensor: Tensor, scale: float = 1) -> Tensor:
    """Scales the vectors along the last dimension to the length `scale`."""
    return tensor * (torch.rsqrt(torch.linalg.vecdot(tensor, tensor) + 1e-6) * scale)[..., None]


def _prepare_chunks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lengths: Sequence[int]) -> list[_Chunk]:
    """Does the work that needs no state, for all chunks at once."""
    key_heads, key_size = k.shape[1:]
    q, k, v, g, beta = (_in_chunks(tensor, lengths) for tensor in (q, k, v, g, beta))
    # A new axis stands for the value heads that share a key head, whose products of keys are computed once.
    q = _unit(q, scale=key_size**-0.5)[:, :, None]
    k = _unit(k)[:, :, None]
    log_decay = g.cumsum(2).unflatten(1, (key_heads, -1))[..., None]
    beta = beta.unflatten(1, (key_heads, -1))[..., None]

    is_later = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=v.device).triu(1)
    decay_between = (log_decay - log_decay.mT).masked_fill(is_later, -torch.inf).exp()
    # A token's update depends on the earlier ones of its chunk, which is a triangular system.
    system = (k @ k.mT) * decay_between * beta
    solver = torch.linalg.solve_triangular(system, beta[..., 0].diag_embed(), upper=False, unitriangular=True)

    decay_since_start = log_decay.exp()
    chunk_log_decay = log_decay[..., -1:, :]
    keys = k * decay_since_start
    queries = q * decay_since_start
    keys_at_end = k * (chunk_log_decay - log_decay).exp()
    scores = (q @ k.mT) * decay_between
    decay = chunk_log_decay.exp()
    by_value_head = [tensor.flatten(1, 2) for tensor in (solver, keys, queries, keys_at_end, scores, decay)]
    return [_Chunk(*tensors) for tensors in zip(v, *by_value_head, strict=True)]


def torch_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Implements a `DeltaKernel` in fp32, on any device."""
    chunks = iter(_prepare_chunks(q, k, v, g, beta, lengths))
    outputs = []
    last_states = []
    for state, length in zip(states, lengths, strict=True):
        for chunk in islice(chunks, _count_chunks(length)):
            updates = chunk.solver @ torch.baddbmm(chunk.values, chunk.keys, state, alpha=-1)
            outputs.append(torch.baddbmm(chunk.scores @ updates, chunk.queries, state).transpose(0, 1))
            state = torch.baddbmm(state * chunk.decay, chunk.keys_at_end.mT, updates)
        tokens_in_last_chunk = (length - 1) % _CHUNK + 1
        outputs[-1] = outputs[-1][:tokens_in_last_chunk]
        last_states.append(state)
    return torch.cat(outputs).to(v.dtype), torch.stack(last_states)


def one_token_each(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """Computes what a `DeltaKernel` does, for pieces of a single token."""
    key_heads, key_size = k.shape[1:]
    heads_per_key_head = v.size(1) // key_heads
    q = _unit(q.float(), scale=key_size**-0.5).repeat_interleave(heads_per_key_head, 1)[:, :, None]
    k = _unit(k.float()).repeat_interleave(heads_per_key_head, 1)[:, :, None]
    states = states * g.exp()[..., None, None]
    updates = (v[:, :, None] - k @ states) * beta[..., None, None]
    states.addcmul_(k.mT, updates)
    return (q @ states).squeeze(2).to(v.dtype), states


def fla_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Implements a `DeltaKernel` by flash-linear-attention's Triton kernels, for bf16 and fp16 on a GPU."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    piece_arguments = {}
    if len(lengths) > 1:
        bounds = torch.tensor(list(accumulate(lengths, initial=0)))
        # Left to itself, the library would copy this list to the GPU in a way that makes the host wait.
        chunks = [(piece, chunk) for piece, length in enumerate(lengths) for chunk in range(_count_chunks(length))]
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
        **piece_arguments,
    )
    return out[0], last_states
