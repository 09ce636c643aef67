"""Preprocessing beside a loop over the `transformers` processor on the same cores; its scaling; and a rank's decoding.

Times leave out imports. The loop does the same for every row, so it is timed on a part of them and scaled.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoProcessor

from harness.common import make_clip, python, question
from harness.figures import record
from mmsp.commands.assembly import load_rows, open_source
from mmsp.config import load_config
from mmsp.sharded_model.building import vision_rules
from mmsp.sharding.layout import deal
from mmsp.sharding.selection import select_tokens
from mmsp_models.tiny import Shape, make_checkpoint
from mmsp_processors.media import video_decoding
from mmsp_processors.media.pixels import decode_frame_pairs
from mmsp_processors.samples.sample import make_sample

CORES = len(os.sched_getaffinity(0))


def write_rows(path: Path, rows: list[dict]) -> Path:
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def text_rows(count: int) -> list[dict]:
    """About 25 words of question and 100 of answer, as in Alpaca, from 5,000 words of Zipf frequencies."""
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice(list("etaoinshrdlucmfwyp"), random.integers(2, 9))) for _ in range(5000)])

    def text(length: int) -> str:
        return " ".join(words[(random.zipf(1.2, length) - 1) % len(words)]) + "."

    return [
        {"messages": [{"role": "user", "content": text(25)}, {"role": "assistant", "content": text(100)}]}
        for _ in range(count)
    ]


def ours(model: str, dataset: str) -> None:
    """Runs in a process of its own, for the sake of its peak memory."""
    config = load_config(model_name_or_path=model, dataset=dataset, tokenized_path=f"{dataset}.store", cutoff_len=10**5)
    source = open_source(config)
    _, started = source.tokenizer, time.perf_counter()
    load_rows(config, source)
    seconds = time.perf_counter() - started
    peak = next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    print(json.dumps([seconds, peak / 1024, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024]))


def _loop(model: str, rows: list[dict]) -> float:
    torch.set_num_threads(1)
    processor, started = AutoProcessor.from_pretrained(model), time.perf_counter()
    for row in rows:
        processor(text=[processor.apply_chat_template(row["messages"], tokenize=False)])
    return time.perf_counter() - started


def theirs(model: str, rows: list[dict], part: int) -> float:
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        return max(pool.starmap(_loop, [(model, rows[n:part:CORES]) for n in range(CORES)])) * len(rows) / part


def decoded_share(model: str, folder: Path) -> float:
    """The most frames that a rank of 8 takes from the decoder, as a share of a ten-minute clip's."""
    dataset = write_rows(folder / "long.jsonl", [question(make_clip(folder / "long.mp4", 600, 12, 112, 112))])
    config = load_config(
        model_name_or_path=model,
        dataset=str(dataset),
        tokenized_path=f"{dataset}.store",
        cutoff_len=10**6,
        video_maxlen=1200,
    )
    source = open_source(config)
    rules = vision_rules(source)
    sample, decoded, counts = (
        make_sample(load_rows(config, source)[0][0].streams[0], 0, rules),
        video_decoding._decoded,
        [],
    )

    def counting(*arguments):
        for frame in decoded(*arguments):
            counts[-1] += 1
            yield frame

    video_decoding._decoded = counting
    for spans in deal(sample.segments, 8):
        counts.append(0)
        for media, frame_pairs in select_tokens(sample, spans).frame_pairs:
            list(decode_frame_pairs(media, frame_pairs, rules))
    return max(counts) / (600 * 12)


def main(folder: Path) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    texts, clip = text_rows(100_000), make_clip(folder / "clip.mp4", 60, 24, 360, 640)
    model = str(
        make_checkpoint(
            folder / "model", "qwen2_5_vl", Shape(), [row["messages"][1]["content"] for row in texts[:2000]]
        )
    )
    for number in range(1000):
        os.link(clip, folder / f"{number}.mp4")
    videos = [question(str(folder / f"{number}.mp4")) for number in range(1000)]
    for name, rows, part in (
        ("10,000 text rows", texts[:10_000], 0),
        ("100,000 text rows", texts, 10_000),
        ("1,000 videos", videos, 0),  # Only headers are read, and a processor would decode.
    ):
        seconds, main_peak, worker_peak = json.loads(
            python(__file__, model, write_rows(folder / f"{len(rows)}.jsonl", rows))
        )
        against = f", {theirs(model, rows, part) / seconds:.1f}x the processor" if part else ""
        record(f"Preprocessing {name}", f"{seconds:.1f} s, {max(main_peak, worker_peak):.0f} MiB{against}")
    record("Frames that the busiest rank of 8 decodes", f"{decoded_share(model, folder):.1%}")


if __name__ == "__main__":
    if sys.argv[1:]:
        ours(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
