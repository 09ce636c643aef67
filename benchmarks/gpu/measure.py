"""The GPU measurements, on random weights of Qwen3.5's and Qwen2.5-VL's real shapes. `make gpu` runs them all.

usage: python benchmarks/gpu/measure.py PART [--smoke]

`--smoke` runs the same code at toy sizes, which checks the script and measures nothing.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from harness.common import make_clip, make_dataset, python, question, train
from harness.counted_rank import RANKS, count_rank
from harness.counting import seconds_of
from harness.hollow import hollow_delta_rule, stand_for_a_gpu
from harness.lone_rank import LoneRank
from mmsp.attention.kernels.base import Backend
from mmsp.attention.linear.kernels import fla_delta_rule
from mmsp.attention.online_softmax import BlockSet
from mmsp.attention.running import Softmax
from mmsp.config import load_config
from mmsp.distributed.device import gpu_count, local_device, release_cached_memory
from mmsp.distributed.environment import prepare_environment
from mmsp.distributed.world import join_world
from mmsp.kernel_choice.attention import attend
from mmsp.kernel_choice.choice import choose_kernels
from mmsp.kernel_choice.measuring import gpu_seconds
from mmsp.sharding.blocks import Block
from mmsp_models.tiny import REAL_SHAPES, Shape, make_checkpoint, make_config, make_tokenizer
from mmsp_models.weights.source import Source

SMOKE = "--smoke" in sys.argv
SCALE = 128 if SMOKE else 1  # Divides every length.
SHAPES = {
    "4B": REAL_SHAPES["4B"],
    "9B": REAL_SHAPES["9B"],
    "7B": REAL_SHAPES["7B"],
    # It has the linear heads of Qwen3.5-4B and 9B, so that their kernels are tuned only once.
    "tiny": Shape(hidden=512, heads=2, kv_heads=1, layers=4, delta_heads=(16, 32), tower_hidden=128),
}
if SMOKE:
    SHAPES = dict.fromkeys(SHAPES, Shape(heads=2, kv_heads=1))
# For each family, a frame's height and width, and the tokens of a second at 2 frames a second, with any timestamp.
FRAMES = {"qwen3_5": (256, 512, 145), "qwen2_5_vl": (224, 448, 128)}


def attention_speed(backend: Backend, block: Block, shape: Shape) -> str:
    """With the padding, the remainders and the merging inside the clock, and only the block's own FLOPs counted."""
    device = local_device(0)
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    q = random(len(block.queries), shape.heads, shape.head_size)
    k = random(len(block.keys), shape.kv_heads, shape.head_size)
    blocks = BlockSet([block], backend, device)
    teraflops = 4 * block.pairs * shape.heads * shape.head_size / 1e12
    forward = gpu_seconds(lambda: blocks.forward(q, k, k, shape.head_size**-0.5, Softmax(q)), device)
    both = gpu_seconds(partial(attend, backend, [block], (q, k, k, q)), device)
    return f"{teraflops / forward:.0f} and {2.5 * teraflops / (both - forward):.0f}"


def kernels(folder: Path) -> None:
    shape = SHAPES["4B"]
    make_config("qwen3_5", shape, make_tokenizer()).save_pretrained(folder)
    started = time.monotonic()
    with join_world(600) as world:
        chosen = choose_kernels(load_config(), Source(str(folder)), torch.bfloat16, world)
    print(f"The self-check took {time.monotonic() - started:.0f} s.")
    print("Attention's TFLOP/s, forward (target 550) and backward: as chosen; without cuDNN")
    blocks = {f"causal, {n:,} tokens": Block(range(n // SCALE), range(n // SCALE), True) for n in (32768, 45001)}
    for n in (40_001, 100_001, 500_001):
        blocks[f"a hop of {n:,} tokens on 8 ranks"] = Block(range(n // 8 // SCALE), range(n // 16 // SCALE))
    for name, block in blocks.items():
        print(f"  {name}:", "; ".join(attention_speed(b, block, shape) for b in (chosen.decoder, chosen.tower)))
    if chosen.delta_rule is not fla_delta_rule:
        sys.exit("error: Qwen3.5 needs flash-linear-attention, which was not chosen.")


def flags(keys: dict) -> list[str]:
    return [f"{key}={value}" for key, value in keys.items()]


def tiny_run(folder: Path) -> list[str]:
    """Returns the arguments for a tiny Qwen3.5, on the videos in the folder that CLIPS names, or on made-up ones."""
    own = sorted(path for path in Path(os.environ.get("CLIPS") or folder).glob("*") if path.suffix in (".mp4", ".avi"))
    clips = [str(path.resolve()) for path in own[:4]] or [make_clip(folder / f"{n}.mp4", n) for n in (2, 5)]
    print(f"The clips are {', '.join(Path(clip).name for clip in clips)}.")
    keys = make_dataset(folder, "rows", [question(clip) for clip in clips])
    keys |= {"model_name_or_path": make_checkpoint(folder / "model", "qwen3_5", SHAPES["tiny"])}
    keys |= {"finetuning_type": "full", "bf16": True, "linear_attention_kernel": "fla", "learning_rate": 1e-3}
    return flags(keys | {"sequence_parallel_size": gpu_count(), "video_max_pixels": 2**15})


def first_run(folder: Path) -> None:
    sys.exit(subprocess.call([sys.executable, "-m", "mmsp.train", *tiny_run(folder)]))


def verify(folder: Path) -> None:
    sys.exit(subprocess.call([sys.executable, "-m", "mmsp.verify", *tiny_run(folder)]))


def case(folder: Path, family: str, shape: Shape, *lengths: int) -> dict:
    """Returns the keys that train on one video of about each of the `lengths` in tokens, one in a step."""
    with torch.device("cpu") if SMOKE else local_device(0):
        make_checkpoint(folder / "model", family, shape, dtype=torch.bfloat16)
    release_cached_memory(local_device(0))
    height, width, tokens_per_second = FRAMES[family]
    rows = []
    for length in lengths:
        seconds = max(2, length // tokens_per_second // SCALE)
        rows.append(question(make_clip(folder / f"{length}.mp4", seconds, rate=2, height=height, width=width)))
    keys = make_dataset(folder, "rows", rows) | {"model_name_or_path": str(folder / "model"), "global_batch_size": 1}
    keys |= {"video_max_pixels": height * width, "cutoff_len": 10**7, "disable_shuffling": True}
    return keys | {"bf16": True, "max_steps": len(rows), "save_strategy": "no"}


def step(folder: Path) -> None:
    """Runs on one GPU, in pure bf16, since fp32 weights and moments of 4B would leave `transformers` no room there.

    Each step has another length, as in real training. The first is not counted.
    """
    keys = case(folder, "qwen3_5", SHAPES["4B"], 32_000, 31_000, 33_500, 32_400, 34_000)
    keys |= {"pure_bf16": True, "linear_attention_kernel": "fla"}
    log = train(keys, ranks=1, gpu=True)[1:]
    ours = median_of(log, "step_seconds")
    share = f", {median_of(log, 'mfu'):.0%} of peak (target 50%)" if "mfu" in log[0] else ""
    print(f"Result: {ours:.2f} s for {median_of(log, 'tokens'):,.0f} tokens")
    print(f"Result: {median_of(log, 'tflops_per_gpu'):.0f} TFLOP/s{share}")
    print(f"Result: {median_of(log, 'data_wait_seconds'):.2f} s of a step waiting for data")
    print(f"Result: {log[-1]['peak_memory_bytes'] / 2**30:.1f} GiB at the peak")

    shutil.rmtree(keys["output_dir"])
    started = time.time()
    (line,) = train(keys | {"max_steps": 1, "overwrite_cache": True}, ranks=1, gpu=True)
    logged = (keys["output_dir"] / "trainer_log.jsonl").stat().st_mtime
    print(
        f"Result: {logged - started:.0f} s from the command to the end of the first step with cached kernels "
        f"(target 180), of which the step took {line['step_seconds']:.0f} s"
    )

    script = Path(__file__).with_name("stock_steps.py")
    output = python(script, keys["model_name_or_path"], keys["dataset_dir"] / "rows.json", gpu=True)
    stock_log = [json.loads(line) for line in output.splitlines()[-len(log) :]]
    theirs = median_of(stock_log, "step_seconds")
    print(
        f"Result: transformers with fla takes {theirs:.2f} s for {median_of(stock_log, 'tokens'):,.0f} tokens, so "
        f"mmsp is {theirs / ours:.2f} times as fast (target 1.3)"
    )


def median_of(log: list[dict], key: str) -> float:
    return median(line[key] for line in log)


def generation(folder: Path) -> None:
    keys = case(folder, "qwen3_5", SHAPES["4B"], 32_000, 31_000)
    keys |= {"do_sample": False, "max_new_tokens": 4 if SMOKE else 128, "predict_dir": folder / "answers"}
    python("-m", "mmsp.predict", *flags(keys), gpu=True, NPROC_PER_NODE=1)
    _, *answers = (folder / "answers/mmsp_answers.jsonl").read_text().splitlines()
    tokens = sum(len(json.loads(answer)["tokens"]) for answer in answers)
    seconds = json.loads((folder / "answers/predict_results.json").read_text())["predict_runtime"]
    print(f"Result: {len(answers)} answers with {tokens} new tokens in {seconds:.1f} s, with reading their videos")


def longest(folder: Path) -> None:
    """Attention's time grows with the square, so one length is run, and the limit is scaled from its memory."""
    # A token keeps two tensors of each layer in the host's memory, of which this takes at most half.
    fitting = psutil.virtual_memory().available // 2 // (4 * SHAPES["7B"].layers * SHAPES["7B"].hidden)
    keys = case(folder, "qwen2_5_vl", SHAPES["7B"], min(262144, fitting)) | {
        "finetuning_type": "lora",
        "save_memory": True,
    }
    (line,) = train(keys, gpu_count(), gpu=True)
    weights = sum(file.stat().st_size for file in Path(keys["model_name_or_path"]).glob("*.safetensors"))
    room = 0.9 * torch.get_device_module(local_device(0)).get_device_properties(0).total_memory - weights
    limit = line["tokens"] * room / (line["peak_memory_bytes"] - weights)
    used = line["peak_memory_bytes"] / 2**30
    print(f"7B LoRA at {line['tokens']:,} tokens: {line['step_seconds']:.0f} s, {used:.1f} GiB")
    print(f"  So about {limit:,.0f} tokens would fit, given the host memory.")


def one_of_eight(folder: Path) -> None:
    """Holds the counted step against the real one. Counting changes this process for good, so it comes last.

    One GPU cannot hold all of 9B's weights and optimiser, so both sides have LoRA.
    """
    keys = case(folder, "qwen3_5", SHAPES["9B"], 131072) | {"finetuning_type": "lora", "engine": "replicated"}
    rank = LoneRank(keys, RANKS)
    with join_world(600) as world:
        chosen = choose_kernels(rank.config, rank.policy.source, torch.bfloat16, world)
        taken = gpu_seconds(rank.micro_batch(chosen, world), world.device)
        print(f"Result: one rank of 8, 9B LoRA at {rank.tokens:,} tokens, with no traffic, takes {taken:.2f} s")
        stand_for_a_gpu()
        delta_rule = hollow_delta_rule if SMOKE else fla_delta_rule  # The simulated GPU's stand-in reads values.
        counted = seconds_of(count_rank(LoneRank(keys, RANKS), world, delta_rule).total)
    print(f"Result: the count gives {counted:.2f} s at an H100's rates. The step took {taken / counted:.2f} times that")


if __name__ == "__main__":
    prepare_environment()
    parts = {part.__name__: part for part in (kernels, first_run, verify, step, generation, one_of_eight, longest)}
    if not gpu_count() or sys.argv[1:2] not in ([name] for name in parts):
        sys.exit(f"It needs a GPU, and one of the parts {', '.join(parts)}.")
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch))
