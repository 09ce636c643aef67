"""A simulated GPU, on which mmsp's CUDA code runs with real values.

It is a torch device of its own, whose tensors keep their values in CPU tensors. It fails where a GPU would fail or
stall: on mixed devices, on an attention kernel's broken precondition, on reading memory that was never written or
that FSDP has freed (both hold NaN), and on a host wait inside the forward or backward pass. It knows nothing of races
between streams, of NCCL, or of what the real kernels compute. DeepSpeed has its own device layer, so cannot run on it.

`install()` makes it the device of this process. With `site/` and `tests/` on PYTHONPATH, every Python process has it.
With SIMULATED_FLA=1, it also has a stand-in for flash-linear-attention.
"""

import os

import torch
import torch.distributed as dist

from simulated.state import STATE, no_host_waits


def install():
    """Returns what the device records, which also holds its settings."""
    from simulated import runtime

    if not hasattr(torch, runtime.NAME):
        runtime.register()
        _adapt_distributed(runtime.NAME)
        _adapt_compile()
        _attach_to_mmsp(runtime.NAME)
        if os.environ.get("SIMULATED_FLA"):
            from support import fla_stand_in

            fla_stand_in.install()
    return STATE


def _adapt_distributed(name):
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param

    from simulated.tensor import poison, values

    dist.Backend.default_device_backend_map[name] = "gloo"
    operation = dist.P2POp.__init__
    dist.P2POp.__init__ = lambda self, op, tensor, *rest, **keys: operation(self, op, values(tensor), *rest, **keys)
    # In torch 2.16 this asks for a stream's id, for an operator that does nothing on CUDA either.
    _fsdp_collectives.record_grad_output_stream = lambda tensor, stream: None
    _fsdp_param.alloc_storage = lambda tensor: None
    _fsdp_param.free_storage = lambda tensor: poison(values(tensor))


def _adapt_compile():
    """A compiled function runs on the values, and takes the time of one pass over its inputs and outputs."""
    from torch.utils._pytree import tree_leaves, tree_map_only

    from simulated.tensor import DeviceTensor

    real_compile = torch.compile

    def unwrapped(tensor):
        assert isinstance(tensor, DeviceTensor), "a compiled function got tensors of two devices"
        value = tensor.value.data
        vars(value).update({key: mark for key, mark in vars(tensor).items() if "dynamo" in key})
        return value

    def compile_for_device(function, **options):
        inner = real_compile(function, backend=STATE.compiler, **options) if STATE.compiler else function

        def call(*arguments):
            results = inner(*tree_map_only(torch.Tensor, unwrapped, arguments))
            STATE.spend(tree_leaves((arguments, results)))
            STATE.compiled_calls[function.__name__] += 1
            return tree_map_only(torch.Tensor, DeviceTensor, results)

        return call

    torch.compile = compile_for_device


def _attach_to_mmsp(name):
    from mmsp.attention.kernels import tiling
    from mmsp.data.shard import Shard
    from mmsp.distributed import device
    from mmsp.engines.fsdp import FsdpEngine
    from mmsp.engines.replicated import ReplicatedEngine
    from mmsp.kernel_choice import triton_probe

    device.gpu_type = lambda: None if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else name
    triton_probe.launch = lambda device: None  # Nothing that runs here is really compiled by Triton.
    tiling.TILES = tiling.SHORT_TILES  # The real ones need samples too long for a test.
    Shard.__init__ = no_host_waits()(Shard.__init__)
    for engine in (FsdpEngine, ReplicatedEngine):
        engine.forward, engine.backward = map(no_host_waits(), (engine.forward, engine.backward))
