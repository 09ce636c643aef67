"""Unmodified `transformers`, and peft, in a plain loop, with logits at supervised tokens only.

A worker decodes ahead, as in its Trainer. DPO runs its reference model in every step, as LLaMA-Factory does, and
distillation its teacher. Nothing is padded. On a GPU it computes in bf16, with no kernels from the hub.
"""

import argparse
import copy
import json
import math
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Side = tuple[dict[str, Any], torch.Tensor]  # The model's inputs, and the places that predict the last answer.


def prepare(processor: Any, messages: list[dict[str, str]], clips: list[str]) -> Side:
    options: dict[str, Any] = {}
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
    return dict(inputs), torch.arange(length - answer - 1, length - 1)


def logits_of(model: Any, inputs: dict[str, Any], places: torch.Tensor) -> torch.Tensor:
    inputs = {name: value.to(DEVICE) for name, value in inputs.items()}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        return model(**inputs, logits_to_keep=places.to(DEVICE), use_cache=False).logits[0].float()


def log_probability(model: Any, inputs: dict[str, Any], places: torch.Tensor) -> torch.Tensor:
    targets = inputs["input_ids"][0, places + 1].to(DEVICE)
    return -torch.nn.functional.cross_entropy(logits_of(model, inputs, places), targets, reduction="sum")


def jensen_shannon(model: Any, teacher: Any, side: Side) -> torch.Tensor:
    """Returns the sum over the answer's tokens of distillation's loss, at its default beta and a temperature of 1."""
    of_teacher = logits_of(teacher, *side).log_softmax(1)
    of_student = logits_of(model, *side).log_softmax(1)
    mixture = torch.logaddexp(of_teacher, of_student) - math.log(2)
    return sum((each.exp() * (each - mixture)).sum() for each in (of_teacher, of_student)) / 2


def row_loss(model: Any, frozen: Any, sides: list[Side], batch: list[list[Side]]) -> torch.Tensor:
    """Returns the row's share of the batch's loss. `frozen` is a pair's reference, or else any teacher."""
    if len(sides) == 2:
        chosen, rejected = (log_probability(model, *side) - log_probability(frozen, *side) for side in sides)
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)) / len(batch)
    (side,) = sides
    answers_tokens = sum(len(places) for ((_, places),) in batch)
    summed = jensen_shannon(model, frozen, side) if frozen else -log_probability(model, *side)
    return summed / answers_tokens


def load(arguments: argparse.Namespace) -> Any:
    options = {"use_kernels": False, "experts_implementation": arguments.experts}
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32, **options)
    model.train().to(DEVICE).model.visual.requires_grad_(arguments.train_tower)
    if arguments.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
    if arguments.lora:
        from peft import LoraConfig, inject_adapter_in_model

        linear = {name: part for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)}
        targets = [name for name, part in linear.items() if part.weight.requires_grad and name != "lm_head"]
        inject_adapter_in_model(LoraConfig(r=8, lora_alpha=16, target_modules=targets), model)
    return model


def sides_of(processor: Any, rows: list[dict[str, Any]]) -> list[list[Side]]:
    """For each row its one dialogue, or its pair."""
    return [
        [
            prepare(processor, row["messages"] + ending, row.get("videos", []))
            for ending in ([[row["chosen"]], [row["rejected"]]] if "chosen" in row else [[]])
        ]
        for row in rows
    ]


def main(arguments: argparse.Namespace) -> None:
    model = load(arguments)
    rows = json.loads(arguments.rows.read_text())
    frozen = None
    if arguments.teacher:
        frozen = AutoModelForImageTextToText.from_pretrained(arguments.teacher).to(DEVICE).requires_grad_(False)
    elif "chosen" in rows[0]:
        frozen = copy.deepcopy(model).requires_grad_(False).eval()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-5, fused=True)
    rows = list(islice(cycle(rows), arguments.steps * arguments.batch_size))
    collate = partial(sides_of, AutoProcessor.from_pretrained(arguments.model))
    loader = torch.utils.data.DataLoader(rows, arguments.batch_size, collate_fn=collate, num_workers=1)
    arguments.output.mkdir(exist_ok=True)
    started, tokens = time.perf_counter(), 0
    with (arguments.output / "baseline_log.jsonl").open("w", buffering=1) as log:
        for batch in loader:
            total = 0.0
            for sides in batch:
                loss = row_loss(model, frozen, sides, batch)
                loss.backward()
                total += loss.item()
                tokens += sum(inputs["input_ids"].numel() for inputs, _ in sides)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            torch.get_device_module(DEVICE).synchronize()
            status = Path("/proc/self/status").read_text().splitlines()
            peak = next(1024 * int(line.split()[1]) for line in status if "VmHWM" in line)
            line = {"loss": total, "total_tokens": tokens, "peak_memory_bytes": peak}
            print(json.dumps(line | {"step_seconds": -started + (started := time.perf_counter())}), file=log)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"model": str, "rows": Path, "output": Path, "steps": int, "batch_size": int}.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--train-tower", action="store_true")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--teacher", help="a model to distil")
    parser.add_argument("--experts", help="transformers' experts_implementation")
    main(parser.parse_args())
