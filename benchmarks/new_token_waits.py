"""COUNTED on the tests' simulated GPU: the host's waits and the collectives of each new token, on two ranks.

`mmsp train` evaluates a tiny model with 8 sampled answers. Attention's messages between two ranks are counted apart.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.common import make_clip, make_dataset, make_model, on_ranks, printed, question
from harness.figures import record
from mmsp_models.tiny import Shape

TESTS = Path(__file__).parents[1] / "tests"
NEW_TOKENS = 8
CASES = {
    "Qwen3.5, replicated": ("qwen3_5", {"engine": "replicated"}),
    "Qwen3.5, FSDP": ("qwen3_5", {"engine": "fsdp"}),
    "Qwen3.5, `tensor_parallel_size: 2`": (
        "qwen3_5",
        {"tensor_parallel_size": 2, "sequence_parallel_size": 1},
    ),
    "Qwen3-VL-MoE, FSDP and `expert_parallel_size: 2`": ("qwen3_vl_moe", {"expert_parallel_size": 2}),
}
SHAPE = Shape(layers=4, delta_heads=(2, 4))


def _recording_waits() -> list[str]:
    """Returns the list to which the device adds every wait of the host from now on."""
    from simulated import runtime, state, tensor

    waits = []

    def host_wait(what: str) -> None:
        waits.append(what)
        state.host_wait(what)

    runtime.host_wait = tensor.host_wait = host_wait
    return waits


def _rank(arguments: list[str]) -> None:
    """`mmsp train`, which also prints what happened in each pass over new tokens but the first."""
    from mmsp import train
    from mmsp.commands.entry import leave
    from mmsp.generation.generator import Generator
    from support import lockstep

    waits = _recording_waits()
    events = lockstep.record()
    tokens = Generator.tokens

    def counted(*arguments: Any) -> Iterator[Any]:
        for number, new_tokens in enumerate(tokens(*arguments)):
            calls = Counter(name for name, *_ in events)
            exchanges = calls.pop("exchange", 0)
            if number:
                # One write keeps the ranks' lines apart.
                print(f"pass {json.dumps([len(waits), calls.total(), exchanges])}\n", end="", flush=True)
            waits.clear()
            events.clear()
            yield new_tokens

    Generator.tokens = counted
    leave(train.main(arguments))


def main(folder: Path) -> None:
    keys = make_dataset(folder, "rows", [question(make_clip(folder / "clip.mp4", 1))])
    keys |= {"eval_dataset": "rows", "predict_with_generate": True, "num_return_sequences": 8}
    keys |= {"max_new_tokens": NEW_TOKENS, "repetition_penalty": 1.1, "finetuning_type": "full", "bf16": True}
    keys |= {"max_steps": 1, "save_strategy": "no", "plot_loss": False, "sequence_parallel_size": 2}
    search_path = [TESTS / "simulated/site", TESTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    for number, (name, (model_type, own_keys)) in enumerate(CASES.items()):
        home = folder / str(number)
        places = {"model_name_or_path": make_model(home, SHAPE, model_type), "output_dir": home / "out"}
        said = on_ranks(
            __file__,
            keys | places | own_keys,
            ranks=2,
            PYTHONPATH=os.pathsep.join(map(str, search_path)),
            CUDA_VISIBLE_DEVICES="0,1",
        )
        most = [max(counts) for counts in zip(*printed(said, "pass "), strict=True)]
        record(name, " | ".join(map(str, most)))


if __name__ == "__main__":
    if sys.argv[1:]:
        _rank(sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
