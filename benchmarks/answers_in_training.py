"""The time of a new token in an evaluation during full tuning, under FSDP against the replicated engine.

Two CPU ranks answer at full depth in fp32, and the engines take turns. The clock covers a whole round of generation
less its prefill, so it includes gathering the weights and freeing them.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.common import make_clip, make_dataset, make_model, on_ranks, printed, question
from harness.figures import record
from harness.race import ratio

ROWS = 8
NEW_TOKENS = 128
TURNS = 2


def _rank(arguments: list[str]) -> None:
    """`mmsp train`, whose first rank also prints the seconds of a new token in each round."""
    from mmsp import train
    from mmsp.commands.entry import leave
    from mmsp.generation.answering import Answerer
    from mmsp.generation.generator import Generator

    answers = Answerer.answers
    read = Generator.read
    tokens = Generator.tokens
    prefill_seconds = []
    passes = []

    def timed_read(self: Generator, work: Any) -> Any:
        started = time.perf_counter()
        cache = read(self, work)
        self.world.barrier()
        prefill_seconds.append(time.perf_counter() - started)
        return cache

    def counted_tokens(*arguments: Any) -> Iterator[Any]:
        for new_tokens in tokens(*arguments):
            passes.append(new_tokens)
            yield new_tokens

    def timed_answers(self: Answerer, *arguments: Any) -> Iterator[Any]:
        prefill_seconds.clear()
        passes.clear()
        self.generator.world.barrier()
        started = time.perf_counter()
        yield from answers(self, *arguments)
        seconds = time.perf_counter() - started - sum(prefill_seconds)
        if self.generator.world.rank == 0:
            print("token", json.dumps(seconds / len(passes)), flush=True)

    Answerer.answers = timed_answers
    Generator.read = timed_read
    Generator.tokens = counted_tokens
    leave(train.main(arguments))


def main(folder: Path) -> None:
    clip = make_clip(folder / "clip.mp4", 2)
    keys = make_dataset(folder, "rows", [question(clip, f"What happens in part {n}?") for n in range(ROWS)])
    keys |= {"model_name_or_path": make_model(folder), "finetuning_type": "full", "sequence_parallel_size": 2}
    keys |= {"eval_dataset": "rows", "predict_with_generate": True, "max_new_tokens": NEW_TOKENS}
    keys |= {"max_steps": 1, "learning_rate": 0, "save_strategy": "no", "plot_loss": False}
    seconds: dict[str, list[float]] = {"fsdp": [], "replicated": []}
    for turn in range(TURNS):
        for engine, times in seconds.items():
            said = on_ranks(__file__, keys | {"engine": engine, "output_dir": folder / f"{engine}{turn}"}, ranks=2)
            times += printed(said, "token ")
    for engine, times in seconds.items():
        print(f"  {engine}: {', '.join(f'{1000 * each:.0f}' for each in times)} ms", flush=True)
    record(
        "Time of a new token during full tuning under FSDP, against the replicated engine",
        ratio(seconds["fsdp"], seconds["replicated"]),
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        _rank(sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
