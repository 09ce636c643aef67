"""The benchmark model and data, and timing through the ordinary commands."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmsp_models.tiny import Shape, make_checkpoint
from mmsp_processors.media.synthetic import write_video

# Qwen2.5-VL-7B's depth, at a sixteenth of its width.
SHAPE = Shape(224, 7, 1, 1184, 28, 9504, tower_hidden=80, tower_heads=1, tower_mlp=214, tower_blocks=32)
HEIGHT, WIDTH = 224, 448  # 128 tokens a frame pair, so 128 a second at 2 frames a second.
TAGS = {"role_tag": "role", "content_tag": "content"} | {
    f"{role}_tag": role for role in ("system", "user", "assistant")
}
# What mmsp would choose for itself on the CPU. Every contender gets it.
ALLOCATOR = {"THP_MEM_ALLOC_ENABLE": 1, "MALLOC_MMAP_THRESHOLD_": 12 * 2**20, "MALLOC_TRIM_THRESHOLD_": 2**28}
ALLOCATOR |= {"CUDA_VISIBLE_DEVICES": ""}
STEPS = 3  # The first is not counted.


def count_only_live_tensors() -> None:
    """For all processes started from here on. At short lengths glibc would keep freed tensors, and they would count."""
    ALLOCATOR.update(MALLOC_MMAP_THRESHOLD_=2**17, MALLOC_TRIM_THRESHOLD_=2**22)


def make_model(folder: Path, shape: Shape = SHAPE, model_type: str = "qwen2_5_vl", seed: int = 0) -> str:
    return str(make_checkpoint(folder / f"model{seed}", model_type, shape, seed=seed))


def _drifting(count: int, height: int, width: int) -> Iterator[np.ndarray]:
    scene = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), dtype=np.uint8)
    scene = scene.repeat(8, 0).repeat(8, 1)
    return (np.roll(scene, 2 * number, axis=1) for number in range(count))


def make_clip(path: Path, seconds: int, rate: int = 4, height: int = HEIGHT, width: int = WIDTH) -> str:
    options = {"preset": "ultrafast", "g": str(4 * rate)}
    return str(write_video(path, _drifting(seconds * rate, height, width), rate, options=options))


def question(
    clip: str, text: str = "What happens?", answer: str = "The pattern drifts to the right."
) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"<video>{text}"}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "videos": [clip]}


def preference(clip: str) -> dict[str, Any]:
    asked, chosen = question(clip)["messages"]
    return {"messages": [asked], "chosen": chosen, "rejected": chosen | {"content": "Nothing moves."}, "videos": [clip]}


def six_questions(clip: str) -> list[dict[str, Any]]:
    return [question(clip, f"What happens in part {number}?") for number in range(6)]


def make_dataset(folder: Path, name: str, rows: list[dict[str, Any]], **entry: Any) -> dict[str, Any]:
    """Returns the keys that train on all of the rows in every step."""
    folder = folder / name
    folder.mkdir()
    (folder / "rows.json").write_text(json.dumps(rows))
    columns = {column: column for column in rows[0]}
    entry = {"file_name": "rows.json", "formatting": "sharegpt", "columns": columns, "tags": TAGS} | entry
    (folder / "dataset_info.json").write_text(json.dumps({name: entry}))
    keys = {"dataset": name, "dataset_dir": folder, "output_dir": folder / "out", "global_batch_size": len(rows)}
    return keys | {"cutoff_len": 10**6, "video_max_pixels": HEIGHT * WIDTH, "video_maxlen": 10**5}


def python(*arguments: object, cores: int = 0, gpu: bool = False, **environment: object) -> str:
    """With `cores`, the process and its helper threads get only that many."""
    allowed = sorted(os.sched_getaffinity(0))[-cores:]
    variables = os.environ | {key: str(value) for key, value in (({} if gpu else ALLOCATOR) | environment).items()}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=None if gpu else subprocess.PIPE,  # On a GPU the trainer's own lines belong in the report.
        text=True,
        timeout=3000,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    if done.returncode:
        raise SystemExit(f"{done.stderr or ''}\nIt ended with status {done.returncode}.")
    return done.stdout


def on_ranks(script: str, keys: Mapping[str, Any], ranks: int, **environment: object) -> str:
    """Runs the script on each rank with the keys as its arguments, on two cores in all. Returns what they printed."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    flags = [f"{key}={value}" for key, value in keys.items()]
    return python(*launcher, script, *flags, OMP_NUM_THREADS=max(1, 2 // ranks), **environment)


def printed(output: str, label: str) -> list[Any]:
    """Returns the JSON value after `label` in each line of the output that starts with it."""
    return [json.loads(line.removeprefix(label)) for line in output.splitlines() if line.startswith(label)]


def train_arguments(keys: Mapping[str, Any], ranks: int) -> list[str]:
    fixed = {"finetuning_type": "full", "max_steps": STEPS, "overwrite_output_dir": True, "plot_loss": False}
    fixed |= {"save_strategy": "no"}
    # Where every step takes the same clip, its kept features would spare all but the first the tower.
    fixed |= {"feature_cache_gb": 0, "sequence_parallel_size": ranks, "per_device_train_batch_size": 1}
    return ["-m", "mmsp.train", *(f"{key}={value}" for key, value in (fixed | dict(keys)).items())]


def baseline_arguments(keys: Mapping[str, Any], output: Path) -> list[object]:
    """For `baseline.py` on the same model and rows."""
    script, rows = Path(__file__).with_name("baseline.py"), Path(keys["dataset_dir"]) / "rows.json"
    flags = ["--lora"] * (keys.get("finetuning_type") == "lora")
    flags += ["--train-tower"] * (not keys.get("freeze_vision_tower", True))
    sizes = keys.get("max_steps", STEPS), keys["global_batch_size"]
    return [script, keys["model_name_or_path"], rows, output, *sizes, *flags]


def _log(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(keys: Mapping[str, Any], ranks: int, threads: int = 1, gpu: bool = False) -> list[dict[str, Any]]:
    """The log of `mmsp.train` with a core for each thread of each rank."""
    cores = 0 if gpu else ranks * threads
    python(*train_arguments(keys, ranks), cores=cores, gpu=gpu, NPROC_PER_NODE=ranks, OMP_NUM_THREADS=threads)
    return _log(Path(keys["output_dir"]) / "trainer_log.jsonl")


def baseline(keys: Mapping[str, Any], gpu: bool = False) -> list[dict[str, Any]]:
    python(*baseline_arguments(keys, output := Path(keys["dataset_dir"]) / "baseline"), gpu=gpu, OMP_NUM_THREADS=2)
    return _log(output / "baseline_log.jsonl")
