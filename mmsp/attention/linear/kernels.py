"""The gated delta rule on one tile, which holds pieces of several sequences end to end. Autograd differentiates it.

For each value head, a token first decays the state S, [key size, value size], by exp(g), and then moves what S gives
for its key towards its value: S += beta k (v - S'k)'. Its output is S'q. Queries and keys first get unit length.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, islice

import torch
from torch import Tensor

from mmsp.distributed.device import to_device

_CHUNK = 64  # Tokens whose updates are solved for together.

# From q and k [tokens, key heads, key size], v [tokens, heads, value size], g and beta [tokens, heads], each piece's
# first state in fp32 and its length, to the output and each piece's last state.
DeltaKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Sequence[int]], tuple[Tensor, Tensor]]


def _in_chunks(tensor: Tensor, lengths: Sequence[int]) -> Tensor:
    """[chunks, heads, chunk, ...] in fp32. Pieces are padded with zeros, which leave a state as it is."""
    if any(length % _CHUNK for length in lengths):
        zeros = tensor.new_zeros(_CHUNK, *tensor.shape[1:])
        tensor = torch.cat([part for piece in tensor.split(lengths) for part in (piece, zeros[: -len(piece) % _CHUNK])])
    return tensor.unflatten(0, (-1, _CHUNK)).transpose(1, 2).contiguous().float()


def _unit(tensor: Tensor, scale: float = 1) -> Tensor:
    return tensor * (torch.rsqrt(torch.linalg.vecdot(tensor, tensor) + 1e-6) * scale)[..., None]


def torch_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """In fp32, on any device."""
    dtype, key_heads = v.dtype, k.size(1)
    q, k, v, g, beta = (_in_chunks(tensor, lengths) for tensor in (q, k, v, g, beta))
    # A new axis stands for the value heads that share a key head, whose products of keys are computed once.
    q, k = _unit(q, q.size(3) ** -0.5)[:, :, None], _unit(k)[:, :, None]
    log_decay, beta = (tensor.unflatten(1, (key_heads, -1))[..., None] for tensor in (g.cumsum(2), beta))
    is_later = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=v.device).triu(1)
    decays = (log_decay - log_decay.mT).masked_fill(is_later, -torch.inf).exp()
    # A token's update depends on the earlier ones of its chunk, which is a triangular system.
    system = (k @ k.mT) * decays * beta
    solved = torch.linalg.solve_triangular(system, beta[..., 0].diag_embed(), upper=False, unitriangular=True)
    since_start, whole = log_decay.exp(), log_decay[..., -1:, :]
    parts = solved, k * since_start, q * since_start, k * (whole - log_decay).exp(), (q @ k.mT) * decays, whole.exp()
    chunks = zip(v, *(part.flatten(1, 2) for part in parts), strict=True)
    outs, last_states = [], []
    for state, length in zip(states, lengths, strict=True):
        own = []
        for values, solve, keys, queries, keys_at_end, scores, decay in islice(chunks, -(-length // _CHUNK)):
            updates = solve @ torch.baddbmm(values, keys, state, alpha=-1)
            own.append(torch.baddbmm(scores @ updates, queries, state).transpose(0, 1))
            state = torch.baddbmm(state * decay, keys_at_end.mT, updates)
        outs += [*own[:-1], own[-1][: (length - 1) % _CHUNK + 1]]
        last_states.append(state)
    return torch.cat(outs).to(dtype), torch.stack(last_states)


def one_token_each(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """As a `DeltaKernel`, for pieces of a single token."""
    repeats = v.size(1) // k.size(1)
    q, k = (
        _unit(t.float(), scale).repeat_interleave(repeats, 1)[:, :, None]
        for t, scale in ((q, q.size(2) ** -0.5), (k, 1))
    )
    states = states * g.exp()[..., None, None]
    states.addcmul_(k.mT, (v[:, :, None] - k @ states) * beta[..., None, None])
    return (q @ states).squeeze(2).to(v.dtype), states


def fla_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's Triton kernels, for bf16 and fp16 on a GPU."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    pieces = {}
    if len(lengths) > 1:
        bounds = torch.tensor(list(accumulate(lengths, initial=0)))
        # Left to itself it would copy this list to the GPU in a way that makes the host wait.
        chunks = [(piece, chunk) for piece, length in enumerate(lengths) for chunk in range(-(-length // _CHUNK))]
        pieces = {"cu_seqlens": to_device(bounds, v.device), "cu_seqlens_cpu": bounds}
        pieces["chunk_indices"] = to_device(torch.tensor(chunks), v.device)
    options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, last_states = chunk_gated_delta_rule(q[None], k[None], v[None], g[None], beta[None], **options, **pieces)
    return out[0], last_states
