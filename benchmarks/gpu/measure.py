"""The GPU measurements, on random weights of Qwen2.5-VL's real shapes. `make gpu` runs them all.

usage: python benchmarks/gpu/measure.py PART [--smoke]

`--smoke` runs the same code at toy sizes, which checks the script and measures nothing.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from harness.common import baseline, make_clip, make_dataset, question, train
from harness.lone_rank import LoneRank
from mmsp.attention.kernels.base import Backend
from mmsp.attention.online_softmax import BlockSet, Softmax
from mmsp.config import load_config
from mmsp.distributed.device import gpu_count, local_device, release_cached_memory
from mmsp.distributed.environment import prepare_environment
from mmsp.distributed.world import join_world
from mmsp.selfcheck.attention import attend
from mmsp.selfcheck.choice import choose_kernels
from mmsp.selfcheck.measuring import gpu_seconds
from mmsp.sharding.blocks import Block
from mmsp_models.tiny import REAL_SHAPES, Shape, make_checkpoint, make_config, make_tokenizer
from mmsp_models.weights.source import Source

SMOKE = "--smoke" in sys.argv
SCALE = 128 if SMOKE else 1  # Divides every length.
TINY = Shape(hidden=256, heads=2, kv_heads=1, tower_hidden=160, tower_mlp=44)  # With the real sizes of heads.
SHAPES = dict.fromkeys(REAL_SHAPES, TINY) if SMOKE else REAL_SHAPES


def attention_speed(backend: Backend, block: Block, shape: Shape) -> str:
    """With the padding, the remainders and the merging inside the clock, and only the block's own FLOPs counted."""
    device = local_device(0)
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    q, k = random(len(block.queries), shape.heads, 128), random(len(block.keys), shape.kv_heads, 128)
    blocks, flops = BlockSet([block], backend, device), 4 * block.pairs * shape.heads * 128 / 1e12
    forward = gpu_seconds(lambda: blocks.forward(q, k, k, 128**-0.5, Softmax(q)), device)
    both = gpu_seconds(partial(attend, backend, [block], (q, k, k, q)), device)
    return f"{flops / forward:.0f} and {2.5 * flops / (both - forward):.0f}"


def kernels(folder: Path) -> None:
    make_config("qwen2_5_vl", SHAPES["7B"], make_tokenizer()).save_pretrained(folder)
    with join_world(600) as world:
        chosen = choose_kernels(load_config(), Source(str(folder)), torch.bfloat16, world)
    print("Attention's TFLOP/s, forward (target 550) and backward: as chosen; without cuDNN")
    blocks = {f"causal, {n:,} tokens": Block(range(n // SCALE), range(n // SCALE), True) for n in (32768, 45001)}
    for n in (40_001, 100_001, 500_001):
        blocks[f"a hop of {n:,} tokens on 8 ranks"] = Block(range(n // 8 // SCALE), range(n // 16 // SCALE))
    for name, block in blocks.items():
        print(f"  {name}:", "; ".join(attention_speed(b, block, SHAPES["7B"]) for b in (chosen.decoder, chosen.tower)))


def first_run(folder: Path) -> None:
    """On the videos in the folder that CLIPS names, or else on made-up ones."""
    own = sorted(path for path in Path(os.environ.get("CLIPS") or folder).glob("*") if path.suffix in (".mp4", ".avi"))
    clips = [str(path.resolve()) for path in own[:4]] or [make_clip(folder / f"{n}.mp4", n) for n in (2, 5)]
    keys = make_dataset(folder, "rows", [question(clip) for clip in clips])
    keys |= {"model_name_or_path": make_checkpoint(folder / "model", "qwen2_5_vl", TINY), "finetuning_type": "full"}
    keys |= {"bf16": True, "sequence_parallel_size": gpu_count(), "learning_rate": 1e-3, "video_max_pixels": 2**15}
    print(f"Training on {', '.join(Path(clip).name for clip in clips)}")
    flags = [f"{key}={value}" for key, value in keys.items()]
    failures = [subprocess.call([sys.executable, "-m", f"mmsp.{command}", *flags]) for command in ("train", "verify")]
    sys.exit(any(failures))


def case(folder: Path, shape: Shape, *lengths: int) -> dict:
    with torch.device("cpu") if SMOKE else local_device(0):
        make_checkpoint(folder / "model", "qwen2_5_vl", shape, dtype=torch.bfloat16)
    release_cached_memory(local_device(0))
    rows = [question(make_clip(folder / f"{n}.mp4", max(2, n // 128 // SCALE), rate=2)) for n in lengths]
    keys = make_dataset(folder, "rows", rows) | {"model_name_or_path": str(folder / "model"), "global_batch_size": 1}
    return keys | {"bf16": True, "cutoff_len": 10**7, "disable_shuffling": True, "max_steps": len(rows)}


def step(folder: Path) -> None:
    """Each step has another length, as in real training. The first is not counted."""
    keys = case(folder, SHAPES["3B"], 32_000, 31_000, 33_500, 32_400, 34_000)
    log = train(keys, gpu_count(), gpu=True)[1:]
    ours, tflops, waited = (
        median(line[key] for line in log) for key in ("step_seconds", "tflops_per_gpu", "data_wait_seconds")
    )
    share = f", {median(line['mfu'] for line in log):.0%} of peak (target 50%)" if "mfu" in log[0] else ""
    print(f"mmsp on {gpu_count()} GPUs: {ours:.2f} s a step, {tflops:.0f} TFLOP/s each{share}")
    print(f"  {waited:.2f} s of that waiting for data; {log[-1]['peak_memory_bytes'] / 2**30:.1f} GiB")
    theirs = median(line["step_seconds"] for line in baseline(keys, gpu=True)[1:])
    print(f"transformers on one GPU: {theirs:.2f} s, {theirs / ours / gpu_count():.2f} times the GPU time (target 1.5)")


def longest(folder: Path) -> None:
    """Attention's time grows with the square, so one length is run, and the limit is scaled from its memory."""
    # A token keeps two tensors of each layer in the host's memory, of which this takes at most half.
    fitting = psutil.virtual_memory().available // 2 // (4 * SHAPES["7B"].layers * SHAPES["7B"].hidden)
    keys = case(folder, SHAPES["7B"], min(262144, fitting)) | {"finetuning_type": "lora", "save_memory": True}
    (line,) = train(keys, gpu_count(), gpu=True)
    weights = sum(file.stat().st_size for file in Path(keys["model_name_or_path"]).glob("*.safetensors"))
    room = 0.9 * torch.get_device_module(local_device(0)).get_device_properties(0).total_memory - weights
    limit = line["tokens"] * room / (line["peak_memory_bytes"] - weights)
    used = line["peak_memory_bytes"] / 2**30
    print(f"7B LoRA at {line['tokens']:,} tokens: {line['step_seconds']:.0f} s, {used:.1f} GiB")
    print(f"  So about {limit:,.0f} tokens would fit, given the host memory.")


def one_of_eight(folder: Path) -> None:
    rank = LoneRank(case(folder, SHAPES["7B"], 131072), 8)
    with join_world(600) as world:
        chosen = choose_kernels(rank.config, rank.policy.source, torch.bfloat16, world)
        taken = gpu_seconds(rank.micro_batch(chosen, world), world.device)
    print(f"One rank of 8, 7B LoRA at {rank.tokens:,} tokens, with no traffic: {taken:.2f} s")


if __name__ == "__main__":
    prepare_environment()
    parts = {part.__name__: part for part in (kernels, first_run, step, one_of_eight, longest)}
    if not gpu_count() or sys.argv[1:2] not in ([name] for name in parts):
        sys.exit(f"It needs a GPU, and one of the parts {', '.join(parts)}.")
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch))
