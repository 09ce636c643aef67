"""Paged attention, experts and linear attention in plain torch. The caches are [blocks, heads, block size, width]."""

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import _resolve_layer_name

_QUERIES_AT_ONCE = 1024


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, cache_places, _isa, **_):
    (tokens,) = torch.nonzero(cache_places >= 0, as_tuple=True)
    block_size = key_cache.size(2)
    blocks = cache_places[tokens] // block_size
    within = cache_places[tokens] % block_size
    key_cache[blocks, :, within] = keys[tokens]
    value_cache[blocks, :, within] = values[tokens]


def _unpaged(cache, blocks, length):
    """Returns [1, heads, length, width]."""
    used = blocks[: -(-length // cache.size(2))].long()
    return cache[used].transpose(0, 1).flatten(1, 2)[None, :, :length]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, **_
):
    for place, length in enumerate(seq_lens.tolist()):
        start, stop = query_start_loc[place : place + 2].tolist()
        keys = _unpaged(key_cache, block_table[place], length)
        values = _unpaged(value_cache, block_table[place], length)
        reach = sliding_window if sliding_window > 0 else length
        for tokens in torch.arange(start, stop).split(_QUERIES_AT_ONCE):
            distance = (tokens - stop + length)[:, None] - torch.arange(length)
            is_seen = (distance >= 0) & (distance < reach)
            queries = query[tokens].transpose(0, 1)[None]
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, is_seen, scale=scale, enable_gqa=True
            )
            output[tokens] = mixed[0].transpose(0, 1)


def cpu_prepack_moe_weight(weight, _isa):
    return weight.data


def cpu_fused_moe(output, hidden, gate_and_up, down, _first_bias, _second_bias, weights, experts, *_):
    total = torch.zeros_like(hidden)
    for expert in experts.unique().tolist():
        tokens, picks = torch.nonzero(experts == expert, as_tuple=True)
        gate, up = functional.linear(hidden[tokens], gate_and_up[expert]).chunk(2, dim=-1)
        of_expert = functional.linear(functional.silu(gate) * up, down[expert])
        total.index_add_(0, tokens, (of_expert * weights[tokens, picks, None]).to(hidden.dtype))
    output.copy_(total)


KERNELS = (
    cpu_attn_get_scheduler_metadata,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
    cpu_prepack_moe_weight,
    cpu_fused_moe,
)


def _convolved(layer, tail, qkv):
    """Returns the convolution of a request's new tokens, and leaves the latest inputs in `tail`."""
    inputs = torch.cat([tail.to(qkv.dtype), qkv.T], dim=1)
    tail.copy_(inputs[:, -tail.size(1) :])
    convolved = functional.conv1d(inputs[None], layer.conv1d.weight, groups=len(inputs))
    return functional.silu(convolved)[0].T.contiguous()


def _unit_heads(vectors, heads):
    unit = vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)
    return unit.repeat_interleave(heads // vectors.size(1), dim=1)


def _delta_rule(layer, stored_state, qkv, b, a):
    """Returns [tokens, heads, value width], and updates the state, which is [heads, value width, key width]."""
    queries, keys, values = (part[0].float() for part in layer.rearrange_mixed_qkv(qkv))
    queries = _unit_heads(queries, values.size(1)) * queries.size(-1) ** -0.5
    keys = _unit_heads(keys, values.size(1))
    decays = torch.exp(-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias))
    state = stored_state.float()
    outputs = []
    for query, key, value, decay, beta in zip(queries, keys, values, decays, b.float().sigmoid(), strict=True):
        state = state * decay[:, None, None]
        error = value - torch.einsum("hvk,hk->hv", state, key)
        state = state + torch.einsum("hv,hk->hvk", beta[:, None] * error, key)
        outputs.append(torch.einsum("hvk,hk->hv", state, query))
    stored_state.copy_(state)
    return torch.stack(outputs)


# vLLM makes a torch operator of this, whose schema it reads from the annotations.
def _linear_attention(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: gdn_attention.LayerNameType,
) -> None:
    context = get_forward_context()
    if not context.attn_metadata:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    tails, states = layer.kv_cache
    if not is_conv_state_dim_first():
        tails = tails.transpose(1, 2)
    for place in range(batch.num_decodes + batch.num_prefills):
        tokens = slice(*batch.non_spec_query_start_loc[place : place + 2].tolist())
        slot = int(batch.non_spec_state_indices_tensor[place])
        if place >= batch.num_decodes and not batch.has_initial_state[place]:
            tails[slot] = 0
            states[slot] = 0
        qkv = _convolved(layer, tails[slot], mixed_qkv[tokens])
        core_attn_out[tokens] = _delta_rule(layer, states[slot], qkv, b[tokens], a[tokens])


def replace_linear_attention():
    gdn_attention.cpu_gdn_attention_core = _linear_attention
