"""The headline: step times at full depth on two cores, against unmodified `transformers` and other trainers.

usage: python benchmarks/speed.py [LLAMA_FACTORY_VENV MS_SWIFT_VENV]
"""

import sys
import tempfile
from pathlib import Path

from harness.common import make_model, question
from harness.figures import draw_speeds, record
from harness.peers import llama_factory, ms_swift
from harness.race import ours, race, ratio, stock, videos

_TOWER = ("freeze_vision_tower", "freeze_multi_modal_projector")
CASES = {
    "Full SFT, tower frozen": {"finetuning_type": "full"} | dict.fromkeys(_TOWER, True),
    "Full SFT, tower trained": {"finetuning_type": "full"} | dict.fromkeys(_TOWER, False),
    "LoRA SFT, tower frozen": {"finetuning_type": "lora"} | dict.fromkeys(_TOWER, True),
}


def with_system(clip: str) -> list[dict]:
    """Otherwise the other trainers would add a system prompt of their own."""
    row = question(clip)
    return [row | {"messages": [{"role": "system", "content": "Answer briefly."}, *row["messages"]]}]


def sft(keys: dict, environments: list[Path]) -> None:
    """Without the other trainers' environments, their columns stay as they are."""
    for name, changes in CASES.items():
        own = keys | changes
        heats = [{"checkpointing": stock(own), "no checkpointing": stock(own, "--no-checkpointing")}]
        if environments:  # All five together would need more than 23 GiB.
            heats.append(
                {"LLaMA-Factory": llama_factory(environments[0], own), "ms-swift": ms_swift(environments[1], own)}
            )
        cells = []
        for rivals in heats:
            times = race({"mmsp": ours(own)} | rivals)
            cells += [ratio(times[rival], times["mmsp"]) for rival in rivals]
        record(name, " | ".join(cells))


def main(folder: Path, environments: list[Path]) -> None:
    model = {"model_name_or_path": make_model(folder)}
    keys = videos(folder, "sft", with_system) | model
    sft(keys, environments)
    draw_speeds()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), [Path(argument).resolve() for argument in sys.argv[1:]])
