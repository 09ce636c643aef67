"""Stands in for the compiled CPU kernels that vLLM's official wheel lacks. It decodes greedily, whatever is asked.

The server, its media handling, its processors, its scheduler and its model classes all stay vLLM's own.
"""

import os

_CACHE_BYTES = 400 * 2**20


def install():
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CPU_CI_ENV="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_WORKER_MULTIPROC_METHOD="fork",
        TORCHDYNAMO_DISABLE="1",
        OMP_NUM_THREADS="1",
    )
    _choose_plain_platform()

    from vllm import _cpu_ops

    from vllm_on_cpu import bookkeeping, layers, recording

    for module in (bookkeeping, layers):
        for kernel in module.KERNELS:
            setattr(_cpu_ops, kernel.__name__, kernel)
    layers.replace_linear_attention()
    _keep_to_this_process_image()
    if path := os.environ.get("SEEN_FILE"):
        recording.record_to(path)


def _choose_plain_platform():
    """Makes vLLM take this for a CPU without any vector extension, and compile nothing."""
    import torch
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.ops._C.gelu_quick = None  # vLLM looks it up, and never calls it.
    check_config = CpuPlatform.check_and_update_config

    def without_compiling(_, config):
        from vllm.config import CompilationMode

        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.custom_ops = ["none"]
        config.cache_config.kv_cache_memory_bytes = _CACHE_BYTES
        check_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = classmethod(without_compiling)


def _keep_to_this_process_image():
    """A process that vLLM spawned anew would lack these replacements, so it must fork, and do the rest in place."""
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm.model_executor.models import registry
    from vllm.utils import system_utils
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.worker.cpu import warmup

    system_utils._maybe_force_spawn = lambda: None
    registry._run_in_subprocess = lambda function: function()
    warmup.warmup_kernels = lambda *_, **__: None
    CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])  # An empty list allows any.
