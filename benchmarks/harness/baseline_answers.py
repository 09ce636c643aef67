"""Unmodified `transformers` answers each row with `generate`, one by one. Decoding the frames is inside the clock.

usage: python benchmarks/harness/baseline_answers.py MODEL ROWS.json NEW_TOKENS
"""

import json
import sys
import time
from pathlib import Path

import torch
from baseline import prepare
from transformers import AutoModelForImageTextToText, AutoProcessor


def main(folder: str, rows_file: str, new_tokens: str) -> None:
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    processor, seconds, answers = AutoProcessor.from_pretrained(folder), 0.0, []
    for row in json.loads(Path(rows_file).read_text()):
        started = time.perf_counter()
        inputs, places = prepare(processor, row["messages"], row["videos"])
        length = int(places[0]) + 1
        inputs |= {name: inputs[name][:, :length] for name in ("input_ids", "attention_mask", "mm_token_type_ids")}
        output = model.generate(**inputs, do_sample=False, max_new_tokens=int(new_tokens))
        seconds += time.perf_counter() - started
        answers.append(output[0, length:].tolist())
    print(json.dumps({"seconds": seconds, "answers": answers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
