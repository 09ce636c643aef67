"""LLaMA-Factory and ms-swift beside mmsp, on the same model, 8k-token video and two cores.

usage: python benchmarks/peers.py LLAMA_FACTORY_VENV MS_SWIFT_VENV

A peer gets one process of two threads, SDPA, and no gradient checkpointing, which is its fastest setting.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import HEIGHT, WIDTH, make_clip, make_dataset, make_model, question, step_seconds
from figures import record

STEPS = 3
SHARED = f"--max_steps {STEPS} --logging_steps 1 --per_device_train_batch_size 1"
SHARED += " --gradient_accumulation_steps 1 --save_strategy no --report_to none --use_cpu true"


def peer_seconds(venv: str, module: str, flags: str, output: Path, **variables: object) -> float | str:
    """A step's seconds after the first, from the peer's own log, or why it did not run."""
    environment = os.environ | {
        "OMP_NUM_THREADS": "2",
        "THP_MEM_ALLOC_ENABLE": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": "",
    }
    environment |= {"PATH": f"{venv}/bin:{os.environ['PATH']}"} | {key: str(value) for key, value in variables.items()}
    command = [f"{venv}/bin/{module}", *f"{flags} {SHARED} --output_dir {output}".split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    lines = [json.loads(line) for log in output.rglob("*log*.jsonl") for line in log.read_text().splitlines()]
    clocks = [[float(n) for n in re.findall(r"[\d.]+", line["elapsed_time"])] for line in lines if "loss" in line]
    if len(clocks) < STEPS:
        print(done.stderr[-3000:], file=sys.stderr)
        return "did not run"
    first, last = (sum(part * 60**place for place, part in enumerate(reversed(clocks[n]))) for n in (0, STEPS - 1))
    return (last - first) / (STEPS - 1)


def main(folder: Path, factory: str, swift: str) -> None:
    model = make_model(folder)
    keys = make_dataset(folder, "sft", [question(make_clip(folder / "clip.mp4", 64))]) | {"model_name_or_path": model}
    factory_flags = (
        f"train --model_name_or_path {model} --do_train --finetuning_type full --template qwen2_vl --dataset sft "
        f"--dataset_dir {keys['dataset_dir']} --cutoff_len 16384 --video_max_pixels {HEIGHT * WIDTH} "
        "--flash_attn sdpa --disable_gradient_checkpointing true"
    )
    swift_flags = (
        f"sft --model {model} --model_type qwen2_5_vl --template qwen2_5_vl --tuner_type full --torch_dtype float32 "
        f"--dataset {keys['dataset_dir']}/rows.json --max_length 16384 --attn_impl sdpa --fp16 false --bf16 false "
        "--gradient_checkpointing false --use_logits_to_keep true --check_model false --dataloader_num_workers 0"
    )
    frames = {"VIDEO_MAX_PIXELS": HEIGHT * WIDTH, "VIDEO_MIN_PIXELS": 256, "FPS_MAX_FRAMES": 128}
    ours = median(step_seconds(keys, 2))
    split = f"{swift_flags} --sequence_parallel_size 2 --ddp_backend gloo"
    for name, run in {
        "LLaMA-Factory": lambda: peer_seconds(factory, "llamafactory-cli", factory_flags, folder / "factory"),
        "ms-swift": lambda: peer_seconds(swift, "swift", swift_flags, folder / "swift", **frames),
        "ms-swift at degree 2": lambda: peer_seconds(
            swift, "swift", split, folder / "split", **frames, NPROC_PER_NODE=2, OMP_NUM_THREADS=1
        ),
    }.items():
        seconds = run()
        record(f"SFT on that video, against {name}", seconds if isinstance(seconds, str) else f"{seconds / ours:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
