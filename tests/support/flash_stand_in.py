"""Stands in for flash-attn's two varlen functions, on the CPU kernel, so that ring-flash-attn runs without a GPU."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from mmsp.parallel.kernels import CpuKernel, Shapes


def _shapes(queries, keys, causal):
    return Shapes(list(zip(queries.diff().tolist(), keys.diff().tolist(), strict=True)), causal, torch.device("cpu"))


def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, **_
):
    out, lse = CpuKernel().forward(q, k, v, _shapes(cu_seqlens_q, cu_seqlens_k, causal), softmax_scale)
    return out, lse.T.contiguous(), None, None


def _flash_attn_varlen_backward(
    dout,
    q,
    k,
    v,
    out,
    softmax_lse,
    dq,
    dk,
    dv,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p,
    softmax_scale,
    causal,
    **_,
):
    shapes = _shapes(cu_seqlens_q, cu_seqlens_k, causal)
    gradients = CpuKernel().backward(dout, q, k, v, out, softmax_lse.T, shapes, softmax_scale)
    for buffer, gradient in zip((dq, dk, dv), gradients, strict=True):
        buffer.copy_(gradient)


def install():
    for name in ("flash_attn", "flash_attn.flash_attn_interface"):
        module = sys.modules[name] = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
    module._flash_attn_varlen_forward = _flash_attn_varlen_forward
    module._flash_attn_varlen_backward = _flash_attn_varlen_backward
    module._flash_attn_forward = module._flash_attn_backward = None
    sys.modules["flash_attn"].flash_attn_interface = module
