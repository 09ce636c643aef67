"""A script: the self-check on the sparse kernels in Triton's interpreter, or else their compilation for an H100."""

import os

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mmsp.attention.sparse import triton_kernel as kernels

H100_SHARED_BYTES = 232448
TYPES = dict.fromkeys(["queries", "keys", "kv", "out", "grads", "dq"], "*bf16") | {"scale": "fp32"}
TYPES |= dict.fromkeys(["blocks", "depths", "starts", "paths"], "*i32") | dict.fromkeys(["lse", "dkv"], "*fp32")


def compile_for_h100(kernel, constants, **types):
    signature = {
        name: "constexpr" if name in constants else (TYPES | types).get(name, "i32") for name in kernel.arg_names
    }
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(signature.values()) if kind.startswith("*")}
    compiled = triton.compile(ASTSource(kernel, signature, constants, aligned), target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"] and compiled.metadata.shared <= H100_SHARED_BYTES, compiled.metadata


if __name__ == "__main__":
    if os.environ["TRITON_INTERPRET"] == "1":
        from mmsp.selfcheck.sparse import check
        from mmsp_models.sizes import IndexHeads

        check(kernels.TritonSparseKernel(), (6, 2, 32), IndexHeads(3, 16, 72, 4), torch.device("cpu"), torch.float32)
        print("All interpreted.")
    else:
        tiles = {"M": kernels.SCORED_QUERIES, "N": kernels.SCORED_BLOCKS}
        compile_for_h100(kernels.score_blocks, {"HEADS": 4, "SIZE": 256} | tiles, out="*fp32")
        for kernel in (kernels.attend, kernels.attend_backward):
            compile_for_h100(kernel, kernels.constants(16, 2, 256, 4))
        print("All compiled for sm_90.")
