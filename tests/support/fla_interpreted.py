"""A script: mmsp's self-check on flash-linear-attention's real kernels, in Triton's interpreter.

The interpreter is right only in fp32, has no autotuner, and counts loops in plain integers.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from fla.ops.common import chunk_delta_h
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import TensorHandle

from mmsp.attention.linear.kernels import fla_delta_rule
from mmsp.kernel_choice.delta_rule import check, needed_variants
from mmsp_models.sizes import DeltaHeads


def first_config(self, *arguments, **keywords):
    return self.fn.run(*arguments, **keywords, **self.configs[0].all_kwargs())


def counting_in_tensors(*bounds):
    for number in range(*map(int, bounds)):
        yield tl.core.tensor(TensorHandle(np.array([number], dtype=np.int32), tl.int32), tl.int32)


if __name__ == "__main__":
    Autotuner.run, chunk_delta_h.range = first_config, counting_in_tensors
    variants = needed_variants(gradients=True, continued_spans=True)
    check(fla_delta_rule, DeltaHeads(1, 2, 32, 32, 4), variants, torch.device("cpu"), torch.float32)
    print("The self-check passed.")
