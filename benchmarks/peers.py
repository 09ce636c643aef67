"""LLaMA-Factory and ms-swift beside mmsp, on the same model, 8k-token video and two cores.

usage: python benchmarks/peers.py LLAMA_FACTORY_VENV MS_SWIFT_VENV

A peer gets its fastest settings: one process of two threads, SDPA, no gradient checkpointing, and a worker that decodes
ahead, as mmsp's thread does.
"""

import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness.common import HEIGHT, TOKENS, WIDTH, make_clip, make_dataset, make_model, question, race, step_seconds
from harness.figures import record

STEPS = 3
SHARED = (
    f"--max_steps {STEPS} --logging_steps 1 --per_device_train_batch_size 1 --gradient_accumulation_steps 1 "
    "--save_strategy no --report_to none --use_cpu true --dataloader_num_workers 1 --include_num_input_tokens_seen true"
)
# ms-swift knows Qwen's media tokens by their numbers, and would take the whole video for one token of this vocabulary.
PLUGIN = """
from swift.template.templates.qwen import Qwen2VLTemplate
Qwen2VLTemplate.image_token_id, Qwen2VLTemplate.video_token_id = {image_token_id}, {video_token_id}
"""


def peer_seconds(program: str, flags: str, **variables: object) -> list[float]:
    """A step's seconds after the first, from the peer's own log. Infinite if it does not run."""
    settings = {"OMP_NUM_THREADS": 2, "THP_MEM_ALLOC_ENABLE": 1, "HF_HUB_OFFLINE": 1, "PYTHONPATH": ""} | variables
    settings["PATH"] = f"{Path(program).parent}:{os.environ['PATH']}"
    environment = os.environ | {key: str(value) for key, value in settings.items()}
    with tempfile.TemporaryDirectory() as output:
        command = [program, *f"{flags} {SHARED} --output_dir {output}".split()]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
        ) as peer:
            try:
                said = peer.communicate(timeout=600)[0]
            except subprocess.TimeoutExpired:
                os.killpg(peer.pid, signal.SIGKILL)
                said = "It ran out of time."
        logs = [log.read_text() for log in Path(output).rglob("*log*.jsonl")]
    lines = [line for log in logs for line in map(json.loads, log.splitlines()) if "loss" in line]
    if len(lines) < STEPS:
        print(said[-6000:], file=sys.stderr)
        return [math.inf]
    tokens = lines[0].get("total_tokens") or lines[0]["num_input_tokens_seen"]
    if abs(float(tokens) / TOKENS - 1) > 0.01:
        raise SystemExit(f"{program} trained on {tokens} tokens, not {TOKENS}.")
    clocks = [re.findall(r"[\d.]+", lines[number]["elapsed_time"]) for number in (0, STEPS - 1)]
    first, last = (sum(float(part) * 60**place for place, part in enumerate(reversed(clock))) for clock in clocks)
    return [(last - first) / (STEPS - 1)]


def main(folder: Path, factory: str, swift: str) -> None:
    model, clip = make_model(folder), make_clip(folder / "clip.mp4", 64)
    # A worker decodes ahead only within an epoch.
    keys = make_dataset(folder, "sft", [question(clip)] * STEPS) | {"model_name_or_path": model, "global_batch_size": 1}
    (folder / "plugin.py").write_text(PLUGIN.format(**json.loads(Path(model, "config.json").read_text())))
    factory_flags = (
        f"train --model_name_or_path {model} --do_train --finetuning_type full --template qwen2_vl --dataset sft "
        f"--dataset_dir {keys['dataset_dir']} --cutoff_len 16384 --video_max_pixels {HEIGHT * WIDTH} "
        "--flash_attn sdpa --disable_gradient_checkpointing true"
    )
    swift_flags = (
        f"sft --model {model} --model_type qwen2_5_vl --template qwen2_5_vl --tuner_type full --torch_dtype float32 "
        f"--dataset {keys['dataset_dir']}/rows.json --max_length 16384 --attn_impl sdpa --fp16 false --bf16 false "
        f"--gradient_checkpointing false --use_logits_to_keep true --check_model false "
        f"--external_plugins {folder}/plugin.py"
    )
    frames = {"VIDEO_MAX_PIXELS": HEIGHT * WIDTH, "VIDEO_MIN_PIXELS": 256, "FPS_MAX_FRAMES": 128}
    run_swift = partial(peer_seconds, f"{swift}/bin/swift", **frames)
    split = "--sequence_parallel_size 2 --ddp_backend gloo --padding_free true"
    peers = {
        "LLaMA-Factory": partial(peer_seconds, f"{factory}/bin/llamafactory-cli", factory_flags),
        "ms-swift": partial(run_swift, swift_flags),
        "ms-swift on 2 ranks": partial(run_swift, f"{swift_flags} {split}", NPROC_PER_NODE=2, OMP_NUM_THREADS=1),
    }
    times = race({"mmsp": partial(step_seconds, keys, 2)} | peers)
    for name in peers:
        figure = f"{times[name] / times['mmsp']:.2f}x" if math.isfinite(times[name]) else "it does not run"
        record(f"SFT on that video, against {name}", figure)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
