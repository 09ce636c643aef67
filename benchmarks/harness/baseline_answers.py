"""Unmodified `transformers` answers each row with `generate`, one by one. Decoding the frames is inside the clock.

usage: python benchmarks/harness/baseline_answers.py MODEL ROWS.json NEW_TOKENS [SAMPLES]

Decoding is greedy. With SAMPLES, one call samples that many answers to a row, with mmsp's default settings.
"""

import json
import sys
import time
from pathlib import Path

import torch
from baseline import prepare
from transformers import AutoModelForImageTextToText, AutoProcessor

SAMPLING = {"temperature": 0.95, "top_p": 0.7, "top_k": 50}


def main(folder: str, rows_file: str, new_tokens: str, samples: str = "") -> None:
    decoding = {"do_sample": False}
    if samples:
        decoding = {"do_sample": True, "num_return_sequences": int(samples)} | SAMPLING
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    processor, seconds, answers = AutoProcessor.from_pretrained(folder), 0.0, []
    for row in json.loads(Path(rows_file).read_text()):
        started = time.perf_counter()
        inputs, places = prepare(processor, row["messages"], row["videos"])
        length = int(places[0]) + 1
        inputs |= {name: inputs[name][:, :length] for name in ("input_ids", "attention_mask", "mm_token_type_ids")}
        output = model.generate(**inputs, **decoding, max_new_tokens=int(new_tokens))
        seconds += time.perf_counter() - started
        answers += output[:, length:].tolist()
    print(json.dumps({"seconds": seconds, "answers": answers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
