"""A script: the self-check on the sparse kernels in Triton's interpreter, or else their compilation for two GPUs."""

import os

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mmsp.attention.sparse import triton_kernel as kernels
from mmsp.kernel_choice.triton_probe_kernel import write_one

SHARED_BYTES = {89: 101376, 90: 232448}  # What a program may have on an L40S, and on an H100.
TYPES = dict.fromkeys(["queries", "keys", "kv", "out", "grads", "dq"], "*bf16") | {"scale": "fp32"}
TYPES |= dict.fromkeys(["blocks", "depths", "starts", "paths"], "*i32") | dict.fromkeys(["lse", "dkv"], "*fp32")


def compile_for(capability, kernel, constants, **types):
    signature = {
        name: "constexpr" if name in constants else (TYPES | types).get(name, "i32") for name in kernel.arg_names
    }
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(signature.values()) if kind.startswith("*")}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned), target=GPUTarget("cuda", capability, 32)
    )
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES[capability], compiled.metadata


if __name__ == "__main__":
    if os.environ["TRITON_INTERPRET"] == "1":
        from mmsp.kernel_choice.sparse import check
        from mmsp_models.sizes import IndexHeads

        check(kernels.TritonSparseKernel(), (6, 2, 32), IndexHeads(3, 16, 72, 4), torch.device("cpu"), torch.float32)
        write_one[(1,)](out := torch.zeros(1))
        assert out == 1
        print("All interpreted.")
    else:
        tiles = kernels.score_tiles(256, torch.bfloat16)
        for capability in SHARED_BYTES:
            compile_for(capability, kernels.score_blocks, {"HEADS": 4, "SIZE": 256} | tiles, out="*fp32")
            for kernel in (kernels.attend, kernels.attend_backward):
                compile_for(capability, kernel, kernels.constants(16, 2, 256, 4, torch.bfloat16))
        print("All compiled for sm_89 and sm_90.")
