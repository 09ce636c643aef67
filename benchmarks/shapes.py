"""Tensor and pipeline parallelism: what four CPU ranks hold and send, how long two stages idle, and large clusters.

usage: python benchmarks/shapes.py [held | idle | simulated ...]
"""

import sys
import tempfile
import time
import weakref
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import torch

from harness.common import make_dataset, make_model
from harness.figures import record
from mmsp.attention.offloading import Stash
from mmsp.commands.plan.describing import duration
from mmsp.commands.plan.job import Trial, read_job
from mmsp.commands.plan.search import Search
from mmsp.config import load_config
from mmsp.sharded_model.scorer import Scorer
from mmsp.trainer import step
from mmsp_models.tiny import REAL_SHAPES, Shape, make_config, make_tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import lockstep
from support.runs import ONE_STEP, train

SHAPE = Shape(256, 8, 4, 768, 28, 4096)
SHAPES = {"Data 4": (1, 1), "Data 2, tensor 2": (2, 1), "Tensor 4": (4, 1), "Data 2, pipeline 2": (1, 2)}
SHAPES |= {"Pipeline 4": (1, 4), "Tensor 2, pipeline 2": (2, 2)}
CLUSTERS = {
    "Qwen2.5-VL-72B on 32": ("qwen2_5_vl", "72B", 32),
    "Qwen3-VL-235B-A22B on 128": ("qwen3_vl_moe", "235B", 128),
}


def _documents(folder: Path, count: int) -> dict:
    """Of about 500 tokens, one to a micro-batch."""
    rows = [
        {"messages": [{"role": "user", "content": str(n) * 240}, {"role": "assistant", "content": "a" * 240}]}
        for n in range(count)
    ]
    return make_dataset(folder, f"rows{count}", rows) | {"max_tokens_per_rank": 600}


def _bytes_sent(events: list) -> float:
    """A collective counts as a ring would send it."""
    total = float(lockstep.bytes_sent(events))
    for name, _, ranks, sizes in (event for event in events if event[0] != "exchange" and event[3]):
        share = min(count * getattr(torch, dtype.removeprefix("torch.")).itemsize for count, dtype in sizes)
        total += share * (len(ranks) - 1) * (2 / len(ranks) if name == "all_reduce" else 1)
    return total


def _watch() -> dict:
    """On a rank: its weights, the most that waits for backward passes, a step's traffic, and the passes' times."""
    seen, events, waiting = {"saved": 0, "times": []}, lockstep.record(), weakref.WeakSet()
    put, buffers_to_receive, train_step, run_passes = (
        Stash.put,
        Scorer.buffers_to_receive,
        step.Step.train,
        step.Step._run,
    )
    update = step.Step.update

    def note(*tensors: torch.Tensor) -> None:
        waiting.update(tensor.untyped_storage() for tensor in tensors)
        seen["saved"] = max(seen["saved"], sum(storage.nbytes() for storage in waiting))

    def noted_buffers(*arguments):
        buffers = buffers_to_receive(*arguments)
        note(*buffers)
        return buffers

    def timed(*arguments) -> None:
        wall, busy = time.perf_counter(), time.thread_time()
        run_passes(*arguments)
        seen["times"].append((time.perf_counter() - wall, time.thread_time() - busy))

    def counted(self, *arguments):
        events.clear()
        seen["weights"] = sum(weight.to_local().nbytes for weight in self.model.root.parameters())
        return train_step(self, *arguments)

    def updated(self, *arguments):
        result = update(self, *arguments)
        seen["sent"] = _bytes_sent(events)
        return result

    Stash.put = lambda self, tensor, place=None: (note(tensor), put(self, tensor, place))[1]
    Scorer.buffers_to_receive = noted_buffers
    step.Step.train, step.Step.update, step.Step._run = counted, updated, timed
    return seen


def held(folder: Path) -> None:
    model, data = make_model(folder, SHAPE, "qwen3"), _documents(folder, 8)
    for name, (tensor, stages) in SHAPES.items():
        keys = data | {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages, "overwrite_output_dir": True}
        keys = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}
        ranks = train(4, model, keys["output_dir"], _watch, **keys).watched
        config = load_config(**ONE_STEP | keys, model_name_or_path=model, world_size=4, cost_profile="cpu")
        trial = Trial.of(read_job(config), config)
        parts = [memory.parts(trial.held_tokens) for _, memory in trial.planner.by_stage]
        pairs = [
            (max(rank["weights"] for rank in ranks), max(part["weights"] for part in parts)),
            (max(rank["saved"] for rank in ranks), max(part["saved activations"] for part in parts)),
            (fmean(rank["sent"] for rank in ranks), trial.sent_bytes),
        ]
        record(name, " | ".join(f"{measured / 1e6:.1f} ({predicted / 1e6:.1f})" for measured, predicted in pairs))


def idle(folder: Path) -> None:
    model = make_model(folder, SHAPE, "qwen3")
    for count in (2, 8):
        keys = {key: str(value) for key, value in _documents(folder, count).items()}
        keys |= {"pipeline_parallel_size": 2, "max_steps": 4, "learning_rate": 1e-3}
        ranks = train(2, model, keys["output_dir"], _watch, **keys).watched
        steps = list(zip(*(rank["times"] for rank in ranks), strict=True))[1:]
        shares = [1 - fmean(busy for _, busy in each) / max(wall for wall, _ in each) for each in steps]
        measured = f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
        record(f"Two stages, {count} micro-batches", f"{measured} | {1 / (count + 1):.0%}")


def _quickest(trials: list[Trial]) -> str:
    if not (best := min(trials, key=lambda trial: trial.seconds, default=None)):
        return "Does not fit"
    sizes = [f"{axis} {size}" for axis, size in best.config.parallel_sizes._asdict().items() if size not in (1, None)]
    return f"{duration(best.seconds)} ({', '.join(sizes + ['offloading'] * best.config.fsdp_offload) or 'data alone'})"


def simulated(folder: Path) -> None:
    for name, (family, size, ranks) in CLUSTERS.items():
        make_config(family, REAL_SHAPES[size], make_tokenizer()).save_pretrained(folder)
        for tokens, samples, link in ((8, 8 * ranks, 40), (128, ranks, 40), (8, 8 * ranks, 4)):
            keys = {"model_name_or_path": str(folder), "finetuning_type": "full", "bf16": True, "world_size": ranks}
            config = load_config(**keys, cutoff_len=tokens << 10, global_batch_size=samples, host_memory_gib=2048)
            job = read_job(config)
            search = Search(replace(job, profile=replace(job.profile, bytes_between_nodes=link * 1e9)), config)
            savings = [{"save_memory": saves, "fsdp_offload": offloads} for saves in (0, 1) for offloads in (0, 1)]
            alone = [trial for saving in savings for trial in search.fitting(saving)]
            trials = [trial for shape in search.shapes() for trial in search.best(shape)]
            divided = [
                [own for own in trials if getattr(own.config.parallel_sizes, axis) > 1]
                for axis in ("tensor", "pipeline")
            ]
            cells = map(_quickest, (alone, *divided, [*alone, *trials]))
            record(f"{name}, {samples:,} samples of {tokens}k, {link} GB/s", " | ".join(cells))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("held", "idle", "simulated"):
        with tempfile.TemporaryDirectory() as scratch:
            {"held": held, "idle": idle, "simulated": simulated}[part](Path(scratch))
