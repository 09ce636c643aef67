"""A whole step of GRPO with 8 rollouts of 64 tokens on a 4k-token video, at full depth: mmsp against TRL's way.

Both tune the whole decoder under a frozen tower, on two CPU cores in fp32. They run one after the other, since the
times of a step's parts come from their own clocks.
"""

import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from harness.common import make_clip, make_dataset, make_model, printed, python, question, train
from harness.figures import record
from harness.race import ratio

ROLLOUTS = 8
NEW_TOKENS = 64
SECONDS = (2, 32)  # Of each step's video. The first step is not timed.
HARNESS = Path(__file__).with_name("harness")
BACKWARD_PASSES = 2  # A backward pass counts as this many forward passes.

Steps = list[dict[str, Any]]


def grpo_keys(folder: Path) -> dict[str, Any]:
    """Makes the model and the clips, and returns the keys that train on one clip in each step."""
    clips = [make_clip(folder / f"clip{number}.mp4", seconds) for number, seconds in enumerate(SECONDS)]
    return make_dataset(folder, "rows", [question(clip) for clip in clips]) | {
        "model_name_or_path": make_model(folder),
        "stage": "grpo",
        "finetuning_type": "full",
        "freeze_vision_tower": True,
        "reward_funcs": f"{HARNESS / 'reward.py'}:even_share",
        "num_generations": ROLLOUTS,
        "max_completion_length": NEW_TOKENS,
        "learning_rate": 1e-6,
        "global_batch_size": 1,
        "max_steps": len(SECONDS),
        "disable_shuffling": True,
        "logging_steps": 1,
    }


def _ours(keys: dict[str, Any]) -> Steps:
    return [line for line in train(keys, ranks=2) if "step_seconds" in line][1:]


def _stock(keys: dict[str, Any]) -> Steps:
    arguments = keys["model_name_or_path"], keys["dataset_dir"] / "rows.json", ROLLOUTS, NEW_TOKENS
    output = python(HARNESS / "baseline_grpo.py", *arguments, cores=2, OMP_NUM_THREADS=2)
    return printed(output, "step ")[1:]


def _require_same_work(ours: Steps, stock: Steps) -> None:
    """A completion may end early by chance, but mmsp's update must hold nearly the tokens that the other side has."""
    for own, other in zip(ours, stock, strict=True):
        distinct_tokens = other["prompt_tokens"] + other["completion_tokens"]
        if abs(own["tokens"] - distinct_tokens) > 2 * NEW_TOKENS:
            raise SystemExit(f"mmsp updated on {own['tokens']} tokens, and transformers on {distinct_tokens}.")


def _mean(steps: Steps, field: str) -> float:
    return fmean(step[field] for step in steps)


def _record_times(ours: Steps, stock: Steps) -> None:
    own_seconds = [step["step_seconds"] for step in ours]
    stock_seconds = [step["step_seconds"] for step in stock]
    record("Speed-up of a step of GRPO", ratio(stock_seconds, own_seconds))

    prefill = _mean(ours, "prefill_seconds")
    decoding = _mean(ours, "decoding_seconds")
    update = fmean(own_seconds) - prefill - decoding
    record("mmsp's step of GRPO", f"{prefill:.1f} s of prefill, {decoding:.1f} s of decoding, {update:.1f} s of update")

    generation = _mean(stock, "generation_seconds")
    stock_update = fmean(stock_seconds) - generation
    record("The same step in `transformers`", f"{generation:.1f} s in `generate`, {stock_update:.1f} s of update")


def _record_bounds(prompt: float) -> None:
    """Counts the tokens that go through the decoder, once for each pass."""
    completions = ROLLOUTS * NEW_TOKENS
    stock_passes = 3 + BACKWARD_PASSES  # It samples, runs forward, and runs forward again for checkpointing.
    stock = stock_passes * (ROLLOUTS * prompt + completions)
    own_passes = 2 + BACKWARD_PASSES  # It recomputes nothing where memory allows.
    ours = own_passes * (prompt + completions)  # That leaves out the attention that it takes from the prefill.
    record("Counted: the speed-up that the decoder's passes allow", f"{stock / ours:.1f}")


def main(folder: Path) -> None:
    keys = grpo_keys(folder)
    ours = _ours(keys)
    stock = _stock(keys)
    _require_same_work(ours, stock)
    _record_times(ours, stock)
    _record_bounds(_mean(stock, "prompt_tokens"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
