"""Unmodified `transformers` at its best: gradient checkpointing, a frozen tower, and logits at supervised tokens only.

Frames are decoded before the clock starts, which favours the baseline: mmsp's steps include decoding.

usage: python benchmarks/baseline.py MODEL ROWS.json STEPS
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor


def prepare(processor: Any, messages: list[dict[str, str]], clip: str) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's inputs, and the places that predict the last answer."""
    with av.open(clip) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        rate = float(container.streams.video[0].average_rate or 0)
    chosen = np.linspace(0, len(frames) - 1, int(len(frames) / rate * 2)).round().astype(int).tolist()
    text = processor.apply_chat_template(messages, tokenize=False)
    inputs = processor(
        text=[text.replace("<video>", "<|vision_start|><|video_pad|><|vision_end|>")],
        videos=[np.stack([frames[number] for number in chosen])],
        video_metadata=[{"total_num_frames": len(frames), "fps": rate, "frames_indices": chosen}],
        do_resize=False,
        do_sample_frames=False,
        return_tensors="pt",
    )
    inputs.pop("video_metadata", None)
    length, answer = inputs["input_ids"].size(1), len(processor.tokenizer.encode(messages[-1]["content"])) + 2
    return dict(inputs), torch.arange(length - answer - 1, length - 1)


def log_probability(model: Any, inputs: dict[str, Any], places: torch.Tensor) -> torch.Tensor:
    logits = model(**inputs, logits_to_keep=places, use_cache=False).logits[0]
    return -torch.nn.functional.cross_entropy(logits.float(), inputs["input_ids"][0, places + 1], reduction="sum")


def main(folder: str, rows_file: str, steps: str) -> None:
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).train()
    model.model.visual.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-5, fused=True)
    processor = AutoProcessor.from_pretrained(folder)
    batch = [prepare(processor, row["messages"], row["videos"][0]) for row in json.loads(Path(rows_file).read_text())]
    log = []
    for _ in range(int(steps)):
        started, total = time.perf_counter(), 0.0
        for inputs, places in batch:
            loss = -log_probability(model, inputs, places) / sum(len(places) for _, places in batch)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        log.append({"loss": total, "step_seconds": time.perf_counter() - started})
    print(json.dumps(log))


if __name__ == "__main__":
    main(*sys.argv[1:])
