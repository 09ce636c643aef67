"""The GPU suite, on random weights of Qwen2.5-VL's real shapes. It uses all GPUs, and prints its figures.

usage: python benchmarks/gpu.py [--smoke]

`--smoke` runs the same code on the CPU at toy sizes, which checks the script and measures nothing.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from common import baseline, make_clip, make_dataset, question, train
from lone_rank import first_round, group_job
from mmsp.parallel.kernel_choice import choose_kernel
from mmsp.parallel.kernels import Shapes
from mmsp.parallel.world import join_world
from mmsp_models.tiny import REAL_SHAPES, Shape, make_checkpoint

SMOKE = "--smoke" in sys.argv
DEVICE, GPUS = torch.device("cpu" if SMOKE else "cuda:0"), max(1, torch.cuda.device_count())
SCALE = 128 if SMOKE else 1  # Divides every length.
PEAK_FLOPS = 989e12  # An H100's, dense bf16.


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    work()
    torch.get_device_module(DEVICE).synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.get_device_module(DEVICE).synchronize()
    return (time.perf_counter() - started) / repeats


def kernel_speed() -> None:
    kernel, tokens = choose_kernel(DEVICE, torch.bfloat16, (28, 4, 128)), 32768 // SCALE
    q, k = (torch.randn(tokens, heads, 128, device=DEVICE, dtype=torch.bfloat16) for heads in (28, 4))
    shapes, flops = Shapes([(tokens, tokens)], True, DEVICE), 2 * tokens**2 * 28 * 128 / 1e12
    result = kernel.forward(q, k, k, shapes, 0.1)
    forward = flops / seconds(lambda: kernel.forward(q, k, k, shapes, 0.1))
    backward = 2.5 * flops / seconds(lambda: kernel.backward(q, q, k, k, *result, shapes, 0.1))
    print(f"{type(kernel).__name__}: {forward:.0f} TFLOP/s forward, {backward:.0f} backward", flush=True)


def case(folder: Path, shape: Shape, tokens: int) -> dict:
    model = folder / f"model{shape.hidden}"
    if not model.exists():
        with DEVICE:
            make_checkpoint(model, "qwen2_5_vl", Shape() if SMOKE else shape, dtype=torch.bfloat16)
        torch.cuda.empty_cache()
    clip = make_clip(folder / f"{tokens}.mp4", tokens // 128 // SCALE, rate=2)
    keys = make_dataset(folder, f"{shape.hidden}_{tokens}", [question(clip)]) | {"model_name_or_path": str(model)}
    return keys | {"bf16": True, "dataloader_num_workers": 8, "cutoff_len": 10**7}


def step_speed(folder: Path) -> None:
    keys, shape = case(folder, REAL_SHAPES["3B"], 32768), REAL_SHAPES["3B"]
    line = train(keys, GPUS, gpu=not SMOKE)[-1]
    weights = shape.hidden * (2 * shape.hidden + 2 * 128 * shape.key_heads + 3 * shape.mlp)
    useful = shape.layers * 6 * line["tokens"] * (weights + shape.hidden * line["tokens"])  # No recomputation counted.
    share = useful / line["step_seconds"] / GPUS / PEAK_FLOPS
    print(f"3B at 32k: {line['step_seconds']:.2f} s, {share:.0%} of peak", flush=True)
    theirs = baseline(keys, gpu=not SMOKE)[-1]["step_seconds"]
    print(f"  The baseline on one GPU: {theirs:.2f} s, {theirs / line['step_seconds']:.2f} times as long", flush=True)


def longest(folder: Path) -> None:
    """Attention's time grows with the square, so one length is run, and the limit is scaled from its memory."""
    keys = case(folder, REAL_SHAPES["7B"], 262144) | {"finetuning_type": "lora", "save_memory": True, "max_steps": 1}
    (line,) = train(keys, GPUS, gpu=not SMOKE)
    weights = sum(file.stat().st_size for file in Path(keys["model_name_or_path"]).glob("*.safetensors"))
    room = (2**34 if SMOKE else 0.9 * torch.cuda.get_device_properties(0).total_memory) - weights
    limit = line["tokens"] * room / (line["peak_memory_bytes"] - weights)
    used = line["peak_memory_bytes"] / 2**30
    print(f"7B LoRA at {line['tokens']:,} tokens: {line['step_seconds']:.0f} s, {used:.1f} GiB")
    print(f"  So about {limit:,.0f} tokens would fit the GPU, given the host memory.", flush=True)


def one_of_eight(folder: Path) -> None:
    job = group_job(case(folder, REAL_SHAPES["7B"], 131072), 8)
    with join_world(60) as world:
        taken = seconds(first_round(job, choose_kernel(DEVICE, torch.bfloat16, job.heads), world), repeats=1)
    print(f"One rank of 8, 7B LoRA at {job.longest:,} tokens, with no traffic: {taken:.2f} s")


if __name__ == "__main__":
    kernel_speed()
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for part in (step_speed, longest, one_of_eight):
            try:
                part(Path(scratch))
            except SystemExit as failure:  # Such as running out of memory. The other parts still count.
                print(f"{part.__name__} failed: {str(failure)[-600:]}")
                failed = True
    sys.exit(failed)
