"""Runs GRPO on two CPU ranks, for the demo's task and for SmolLM2 on a text task, and draws the demo's curve."""

import json
import random
import tempfile
from contextlib import chdir
from pathlib import Path

from matplotlib.figure import Figure

from harness.common import python
from harness.figures import PAGE, record
from harness.learning import EXAMPLES, before_and_after, curve, train

WEAK_STEPS = 60
HELD_OUT = 100


def colours() -> None:
    python("-m", "mmsp.demo")
    weak = f"max_steps={WEAK_STEPS}", "eval_on_start=false", "sequence_parallel_size=1"
    train(EXAMPLES / "demo.yaml", *weak, folder="demo/weak")
    log = train(EXAMPLES / "demo_grpo.yaml", folder="demo/grpo")
    record("GRPO: the demo's model names a clip's colour", before_and_after(log, "eval_exact_match"))

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(*curve(log, "reward"), label="reward of the sampled completions")
    axes.plot(*curve(log, "eval_exact_match"), "o--", label="right greedy answers on held-out clips")
    axes.set(xlabel="step", ylim=(0, 1.02))
    axes.legend(frameon=False)
    figure.savefig(PAGE.parent / "images/grpo_curve.png", dpi=110)


def larger_number() -> None:
    """The model has to name the larger of two numbers, and to say nothing else."""
    pairs = random.Random(0).sample([(a, b) for a in range(10, 100) for b in range(10, 100) if a != b], 500)
    rows = [
        {"prompt": f"Which is larger, {a} or {b}? Say only the number.", "response": str(max(a, b))} for a, b in pairs
    ]
    Path("numbers.json").write_text(json.dumps(rows))
    keys = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "dataset": "numbers.json", "stage": "grpo"}
    keys |= {"reward_funcs": "number_accuracy", "max_completion_length": 6, "max_new_tokens": 6}
    keys |= {"default_system": "Be brief.", "eval_metrics": "number_accuracy", "num_generations": 8}
    keys |= {"learning_rate": "5e-4", "lr_scheduler_type": "constant", "max_steps": 25, "global_batch_size": 4}
    keys |= {"val_size": HELD_OUT, "eval_on_start": True, "logging_steps": 5, "sequence_parallel_size": 1}
    log = train(*(f"{key}={value}" for key, value in keys.items()), folder="numbers")
    record(
        "GRPO: SmolLM2-135M-Instruct with LoRA names the larger of two numbers",
        before_and_after(log, "eval_number_accuracy"),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        colours()
        larger_number()
