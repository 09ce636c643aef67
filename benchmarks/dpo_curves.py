"""Draws LoRA DPO of SmolLM2-135M-Instruct at sequence-parallel sizes 1 and 2, on the CPU.

usage: python benchmarks/dpo_curves.py LLAMA_FACTORY_DATA_FOLDER docs/images/dpo_curves.png
"""

import sys
import tempfile

from matplotlib.figure import Figure

from harness.common import train

KEYS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "stage": "dpo",
    "finetuning_type": "lora",
    "dataset": "dpo_en_demo",
    "max_samples": 9,
    "cutoff_len": 128,
    "global_batch_size": 3,
    "learning_rate": 2e-4,
    "lr_scheduler_type": "constant",
    "max_steps": 9,
}


def main(dataset_dir: str, picture: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        logs = [train(KEYS | {"dataset_dir": dataset_dir, "output_dir": f"{scratch}/{d}"}, d, 2 // d) for d in (1, 2)]
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("loss", "rewards/margins"), strict=True):
        first, second = ([line[name] for line in log] for log in logs)
        axes.plot(
            range(1, len(first) + 1), first, "-o", label="sequence_parallel_size 1", fillstyle="none", markersize=9
        )
        axes.plot(range(1, len(second) + 1), second, "x", label="sequence_parallel_size 2")
        axes.set(xlabel="step", ylabel=name)
        axes.legend()
        gap = max(abs(a - b) for a, b in zip(first, second, strict=True))
        print(f"{name}: from {first[0]:.4f} to {first[-1]:.4f}; the two differ by at most {gap:.1e}")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
