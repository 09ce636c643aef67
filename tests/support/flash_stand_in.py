"""Stands in for flash-attn's two varlen functions, on torch's kernels, so that ring-flash-attn runs without a GPU."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from mmsp.attention.kernels.base import Shapes
from mmsp.attention.kernels.cpu import CpuKernel
from mmsp.attention.kernels.flash import TorchFlashKernel
from simulated.tensor import values


def _kernel(q):
    return CpuKernel() if q.is_cpu else TorchFlashKernel()


def _shapes(queries, keys, causal):
    sizes = zip(*(values(bounds).diff().tolist() for bounds in (queries, keys)), strict=True)
    return Shapes(list(sizes), causal, queries.device)


def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, **_
):
    out, lse = _kernel(q).forward(q, k, v, _shapes(cu_seqlens_q, cu_seqlens_k, causal), softmax_scale)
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
    gradients = _kernel(q).backward(dout, q, k, v, out, softmax_lse.T, shapes, softmax_scale)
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
