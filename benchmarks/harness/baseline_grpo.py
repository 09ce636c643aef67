"""Unmodified `transformers` takes a step of GRPO on each row in TRL's way, with TRL's default keys.

usage: python benchmarks/harness/baseline_grpo.py MODEL ROWS.json ROLLOUTS NEW_TOKENS

One call of `generate` samples from the repeated prompt. Then each whole rollout has a forward and a backward pass,
with gradient checkpointing and no reference. Unlike in TRL, a worker prepares each video ahead and only once, and no
entropy is computed. It prints a line of JSON for each step.
"""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from baseline import load, prepare
from reward import even_share
from transformers import AutoProcessor

Inputs = dict[str, torch.Tensor]
_OF_EACH_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids")
_EPSILON = 0.2


def prompt_of(processor: Any, row: dict[str, Any]) -> Inputs:
    inputs, places = prepare(processor, row["messages"], row["videos"])
    length = int(places[0]) + 1
    prompt = {name: torch.as_tensor(value) for name, value in inputs.items()}
    return prompt | {name: prompt[name][:, :length] for name in _OF_EACH_TOKEN}


def sample(model: Any, prompt: Inputs, rollouts: int, new_tokens: int, end_token: int) -> list[list[int]]:
    repeated = {name: torch.cat([value] * rollouts) for name, value in prompt.items()}
    # The stock forward pass would take such a token in a completion for a part of the video, and fail.
    media_tokens = [model.config.image_token_id, model.config.video_token_id]
    output = model.eval().generate(
        **repeated,
        do_sample=True,
        temperature=1.0,
        top_p=1.0,
        top_k=0,
        max_new_tokens=new_tokens,
        eos_token_id=end_token,
        suppress_tokens=media_tokens,
        use_cache=True,
    )
    completions = []
    for tokens in output[:, prompt["input_ids"].shape[1] :].tolist():
        length = tokens.index(end_token) + 1 if end_token in tokens else len(tokens)
        completions.append(tokens[:length])
    return completions


def log_probabilities(model: Any, prompt: Inputs, completion: list[int]) -> torch.Tensor:
    ids = torch.tensor([completion])
    endings = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": torch.zeros_like(ids)}
    rollout = prompt | {name: torch.cat([prompt[name], ending], dim=1) for name, ending in endings.items()}
    logits = model(**rollout, logits_to_keep=len(completion) + 1, use_cache=False).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, ids[0], reduction="none")


def update(model: Any, optimizer: torch.optim.Optimizer, prompt: Inputs, completions: list[list[int]]) -> None:
    rewards = torch.tensor(even_share(completions))
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    all_tokens = sum(map(len, completions))
    model.train()
    for completion, advantage in zip(completions, advantages, strict=True):
        scores = log_probabilities(model, prompt, completion)
        ratio = torch.exp(scores - scores.detach())
        clipped = ratio.clamp(1 - _EPSILON, 1 + _EPSILON)
        loss = -torch.minimum(ratio * advantage, clipped * advantage).sum() / all_tokens
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def main(folder: str, rows_file: str, rollouts: str, new_tokens: str) -> None:
    torch.manual_seed(0)
    model = load(argparse.Namespace(model=folder, experts=None, train_tower=False, checkpointing=True, lora=False))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-6, fused=True)
    processor = AutoProcessor.from_pretrained(folder)
    rows = json.loads(Path(rows_file).read_text())
    prompts = torch.utils.data.DataLoader(rows, None, collate_fn=partial(prompt_of, processor), num_workers=1)
    for prompt in prompts:
        started = time.perf_counter()
        completions = sample(model, prompt, int(rollouts), int(new_tokens), processor.tokenizer.eos_token_id)
        generation_seconds = time.perf_counter() - started
        update(model, optimizer, prompt, completions)
        step = {
            "prompt_tokens": prompt["input_ids"].numel(),
            "completion_tokens": sum(map(len, completions)),
            "generation_seconds": generation_seconds,
            "step_seconds": time.perf_counter() - started,
        }
        print(f"step {json.dumps(step)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
