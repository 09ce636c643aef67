"""Kills a run at 20 random moments, and holds its last weights to an unbroken run's. It also looks for leaks."""

import random
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from mmsp_models.tiny import Shape, make_checkpoint

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import data, faults

STEPS, KILLS = 300, 20


def steps_logged(folder: Path) -> int:
    log = folder / "trainer_log.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def main(folder: Path) -> None:
    model = make_checkpoint(folder / "model", "qwen2_5_vl", Shape(layers=1, tower_blocks=1))
    keys = data.write_dataset(folder, data.MEDIA_ROWS) | {
        "media_dir": data.write_media(folder),
        "tokenized_path": folder / "store",
    }
    keys |= {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": STEPS, "global_batch_size": 1}
    keys |= {"sequence_parallel_size": 2, "save_steps": 4, "save_total_limit": 2}

    ranks, _ = faults.start(2, model, folder / "unbroken", **keys)
    watched, readings = psutil.Process(ranks[0].pid), []
    while ranks[0].is_alive() and (step := steps_logged(folder / "unbroken")) < STEPS - 5:
        readings.append((step, watched.memory_info().rss / 2**20, watched.num_fds()))
        time.sleep(0.1)
    for rank in ranks:
        rank.join(120)
    for start in (50, 245):
        memory, files = (min(reading[n] for reading in readings if start <= reading[0] < start + 50) for n in (1, 2))
        print(f"From step {start}: {memory:.0f} MiB, {files} open files")

    chance, in_saves = random.Random(0), 0
    for moment in [*sorted(chance.sample(range(STEPS - 20), KILLS)), None]:
        ranks, _ = faults.start(2, model, folder / "killed", **keys)
        while ranks[0].is_alive() and (moment is None or steps_logged(folder / "killed") < moment):
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.5))
        for rank in chance.sample(ranks, 2):
            rank.kill()
            rank.join()
        in_saves += any((folder / "killed").glob("*.tmp"))
    torch.testing.assert_close(
        *(load_file(folder / name / "model.safetensors") for name in ("killed", "unbroken")), rtol=0, atol=0
    )
    assert steps_logged(folder / "killed") == STEPS
    print(f"After {KILLS} kills, {in_saves} of them with a save unfinished, the weights are the same bit for bit.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
