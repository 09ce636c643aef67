"""Times training steps of unmodified `transformers` with fla, in pure bf16, and prints each step's seconds.

usage: python benchmarks/gpu/stock_steps.py MODEL ROWS.json

It takes one row in a step, with gradient checkpointing, a frozen tower, and logits at supervised tokens only. A worker
decodes ahead, as in its Trainer.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import fla.ops.gated_delta_rule  # noqa: F401  # transformers would go on in plain torch if this import failed.
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from harness.baseline import DEVICE, log_probability, sides_of


def main(folder: str, rows_file: str) -> None:
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False)
    model.train().to(DEVICE)
    model.model.visual.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-5, fused=True)
    rows = json.loads(Path(rows_file).read_text())
    collate = partial(sides_of, AutoProcessor.from_pretrained(folder))
    started = time.perf_counter()
    for batch in torch.utils.data.DataLoader(rows, batch_size=1, collate_fn=collate, num_workers=1):
        inputs, places = batch[0][0]
        loss = -log_probability(model, inputs, places) / len(places)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(DEVICE).synchronize()
        finished = time.perf_counter()
        print(json.dumps({"step_seconds": finished - started, "tokens": inputs["input_ids"].numel()}))
        started = finished


if __name__ == "__main__":
    main(*sys.argv[1:])
