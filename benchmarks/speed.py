"""The headline: step times at full depth on two cores, against unmodified `transformers` and other trainers.

usage: python benchmarks/speed.py [LLAMA_FACTORY_VENV MS_SWIFT_VENV]
"""

import sys
import tempfile
from pathlib import Path

from harness.common import make_model, preference, question, six_questions
from harness.figures import draw_speeds, record
from harness.peers import llama_factory, ms_swift
from harness.race import ours, race, ratio, stock, videos


def with_system(clip: str) -> list[dict]:
    """Otherwise the other trainers would add a system prompt of their own."""
    row = question(clip)
    return [row | {"messages": [{"role": "system", "content": "Answer briefly."}, *row["messages"]]}]


def sft(keys: dict, environments: list[Path]) -> None:
    """Without the other trainers' environments, their columns stay as they are."""
    for kind, method in (("full", "Full"), ("lora", "LoRA")):
        for frozen, tower in ((True, "frozen"), (False, "trained")):
            own = keys | {
                "finetuning_type": kind,
                "freeze_vision_tower": frozen,
                "freeze_multi_modal_projector": frozen,
            }
            plain = {"checkpointing": stock(own), "no checkpointing": stock(own, "--no-checkpointing")}
            peers = zip((llama_factory, ms_swift), environments, strict=False)
            cells = []
            # In two heats, since all five together would need more than 23 GiB.
            for rivals in filter(None, (plain, {peer.__name__: peer(environment, own) for peer, environment in peers})):
                times = race({"mmsp": ours(own)} | rivals)
                cells += [ratio(times[name], times["mmsp"]) for name in rivals]
            record(f"{method} SFT, tower {tower}", " | ".join(cells))


def sharing(folder: Path, model: dict) -> None:
    pairs = videos(folder, "pairs", lambda clip: [preference(clip)]) | model | {"stage": "dpo", "feature_cache_gb": 1}
    six = videos(folder, "six", six_questions) | model | {"group_by_media": True}
    for name, keys, steps in (("DPO, tower frozen", pairs, 5), ("Six questions on each video, tower frozen", six, 3)):
        times = race({"mmsp": ours(keys), "stock": stock(keys)}, steps, same_tokens=False)
        record(name, ratio(times["stock"], times["mmsp"]))


def main(folder: Path, environments: list[Path]) -> None:
    model = {"model_name_or_path": make_model(folder)}
    keys = videos(folder, "sft", with_system) | model
    sft(keys, environments)
    sharing(folder, model)
    times = race({"two": ours(keys), "one": ours(keys, 1), "recomputing": ours(keys | {"full_recomputation": True})})
    record("Two ranks against one", ratio(times["one"], times["two"]))
    record("The default against `full_recomputation`", ratio(times["recomputing"], times["two"]))
    draw_speeds()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), [Path(argument).resolve() for argument in sys.argv[1:]])
