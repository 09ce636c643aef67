"""With this folder on PYTHONPATH, vLLM's official wheel for CUDA runs on a CPU, under its usual commands."""

import sys

if any(argument.endswith(("bin/vllm", "vllm.entrypoints.cli.main")) for argument in sys.orig_argv):
    import vllm_on_cpu

    vllm_on_cpu.install()
