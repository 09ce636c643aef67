"""Unmodified `transformers` at its best: gradient checkpointing, a frozen tower, and logits at supervised tokens only.

Frames are decoded, and a reference is scored, before the clock starts; mmsp's steps include decoding.
Rows with no video are padded to PAD tokens. On a GPU it computes in bf16, with no kernels from the hub.

usage: python benchmarks/harness/baseline.py MODEL ROWS.json STEPS PAD ROWS_A_STEP
"""

import json
import os
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def prepare(
    processor: Any, messages: list[dict[str, str]], clips: list[str], pad: int
) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's inputs, and the places that predict the last answer."""
    options: dict[str, Any] = {"padding": "max_length", "max_length": pad, "padding_side": "right"}
    for clip in clips:
        with av.open(clip) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            rate = float(container.streams.video[0].average_rate or 0)
        chosen = np.linspace(0, len(frames) - 1, int(len(frames) / rate * 2)).round().astype(int).tolist()
        options = {
            "videos": [np.stack([frames[number] for number in chosen])],
            "do_resize": False,
            "do_sample_frames": False,
        }
        options["video_metadata"] = [{"total_num_frames": len(frames), "fps": rate, "frames_indices": chosen}]
    text = processor.apply_chat_template(messages, tokenize=False)
    inputs = processor(
        text=[text.replace("<video>", "<|vision_start|><|video_pad|><|vision_end|>")], return_tensors="pt", **options
    )
    inputs.pop("video_metadata", None)
    length, answer = int(inputs["attention_mask"].sum()), len(processor.tokenizer.encode(messages[-1]["content"])) + 2
    return dict(inputs.to(DEVICE)), torch.arange(length - answer - 1, length - 1, device=DEVICE)


def log_probability(model: Any, inputs: dict[str, Any], places: torch.Tensor) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        logits = model(**inputs, logits_to_keep=places, use_cache=False).logits[0]
    return -torch.nn.functional.cross_entropy(logits.float(), inputs["input_ids"][0, places + 1], reduction="sum")


def main(folder: str, rows_file: str, steps: str, pad: str, rows_a_step: str) -> None:
    options = {"use_kernels": False, "experts_implementation": os.environ.get("EXPERTS_IMPLEMENTATION")}
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **options).train().to(DEVICE)
    model.model.visual.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-5, fused=True)
    processor, rows = AutoProcessor.from_pretrained(folder), []
    for row in json.loads(Path(rows_file).read_text()):
        endings = [[row["chosen"]], [row["rejected"]]] if "chosen" in row else [[]]
        sides = [prepare(processor, row["messages"] + ending, row.get("videos", []), int(pad)) for ending in endings]
        with torch.no_grad():
            rows.append((sides, [log_probability(model, *side) for side in sides] if "chosen" in row else None))
    log = []
    waiting = cycle(rows)
    for _ in range(int(steps)):
        batch = list(islice(waiting, int(rows_a_step)))
        started, total = time.perf_counter(), 0.0
        for sides, reference in batch:
            sums = [log_probability(model, *side) for side in sides]
            if reference:
                loss = -torch.nn.functional.logsigmoid(0.1 * (sums[0] - reference[0] - sums[1] + reference[1])) / len(
                    batch
                )
            else:
                loss = -sums[0] / sum(len(sides[0][1]) for sides, _ in batch)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(DEVICE).synchronize()
        peak = next(
            int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
        )
        log.append({"loss": total, "step_seconds": time.perf_counter() - started, "peak_memory_bytes": 1024 * peak})
    print(json.dumps(log))


if __name__ == "__main__":
    main(*sys.argv[1:])
