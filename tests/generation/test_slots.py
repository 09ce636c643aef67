"""Many answers in few slots: each is what the stock model gives, and a pass does a fixed amount of work."""

import json
import shutil

import numpy as np
import pytest
import torch

from stock import answers, reference
from support import commands, watchers
from support.data import TEXT_ROWS, chat
from support.predictions import GREEDY, predict, read_lines
from support.runs import train

STORY = "The river runs to the sea, and the lake stays where it is. "
# The prompts differ in length, and three of them share a prefix that is longer than a window or an indexer's budget.
ROWS = [chat(STORY + ending, "?") for ending in ("Why?", "Why is that so?", "And then, what happens to it?")]
ROWS += [chat("Hi", "?"), TEXT_ROWS[1]]
SAMPLES = {"do_sample": True, "temperature": 1.0, "top_p": 1.0, "num_return_sequences": 3, "logprobs": True}


def with_early_ends(folder, target):
    """Copies the model, and makes one in eight of its tokens end an answer."""
    folder = shutil.copytree(folder, target)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 256, 8))}))
    return folder


def window(size):
    """Returns mmsp's keys and the stock model's for a window in the second layer."""
    layer_types = ["full_attention", "sliding_attention"]
    stock = {"use_sliding_window": True, "sliding_window": size, "layer_types": layer_types}
    return {"sliding_window": size, "max_window_layers": 1}, stock


@torch.no_grad()
def stock_log_probabilities(model, folder, row, tokens):
    prompt = answers.prompt_inputs(folder, row)["input_ids"]
    logits = model.eval()(torch.cat([prompt, torch.tensor([tokens])], dim=1)).logits[0, prompt.size(1) - 1 : -1]
    return logits.log_softmax(1)[range(len(tokens)), tokens].numpy()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "window_size", "keys"),
    [
        ("qwen4_exp_text", None, {"sequence_parallel_size": 2, "expert_parallel_size": 2, "engine": "fsdp"}),
        ("qwen3", 20, {"sequence_parallel_size": 2}),
        ("qwen3_5", None, {"sequence_parallel_size": 1, "tensor_parallel_size": 2}),
    ],
)
def test_answers_that_take_over_a_slot_are_those_of_the_stock_model(family, window_size, keys, tiny, dataset, tmp_path):
    folder = with_early_ends(tiny(family), tmp_path / "model")
    window_keys, stock_keys = window(window_size) if window_size else ({}, {})
    job = dataset(ROWS) | SAMPLES | window_keys | {"model_name_or_path": folder, "repetition_penalty": 1.3}
    found = predict(2, tmp_path / "few", watchers.passes, generation_batch_size=4, **job, **keys)
    assert predict(1, tmp_path / "all", **job).tokens == found.tokens

    model = reference.load(folder, **stock_keys)
    for line in found.lines:
        expected = stock_log_probabilities(model, folder, ROWS[line["row"]], line["tokens"])
        assert np.allclose(line["logprobs"], expected, rtol=1e-4, atol=1e-5)

    # Answers differ in length, and take fewer passes than if each four waited for their longest.
    lengths = [len(tokens) for tokens in found.tokens]
    assert len(lengths) == 15 and len(set(lengths)) > 3 and len(set(map(tuple, found.tokens))) > 12
    in_fours = sum(max(lengths[start : start + 4]) for start in range(0, 15, 4))
    assert len(found.watched[0]) < in_fours


def test_a_chat_reads_a_long_question_through_a_window(tiny):
    keys, stock_keys = window(20)
    question = (STORY * 3).strip()
    model = reference.load(tiny("qwen3"), **stock_keys)
    _, (expected,) = answers.greedy(model, tiny("qwen3"), chat(question, "?"), max_new_tokens=1)
    found = commands.chat(question, model_name_or_path=tiny("qwen3"), **keys)
    assert np.linalg.norm(found - expected.numpy()) < 1e-4 * np.linalg.norm(found)


@pytest.mark.ranks
def test_on_a_gpu_in_bf16_every_pass_has_the_same_operators_and_shapes(gpu, tiny, dataset, tmp_path):
    folder = with_early_ends(tiny("qwen3_5_text"), tmp_path / "model")
    job = dataset(ROWS) | SAMPLES | {"model_name_or_path": folder, "bf16": True, "enable_liger_kernel": False}
    job |= {"linear_attention_kernel": "torch", "sequence_parallel_size": 2, "generation_batch_size": 4}
    found = predict(2, tmp_path / "out", watchers.operators_of_passes, gpu, **job)
    for first, *later in found.watched:  # The first pass also allocates the slots.
        assert len(later) > 8 and all(operators == later[0] for operators in later)
        assert any("flash_attention" in name for name, _ in first)

    model = reference.load(folder)
    for line in found.lines:
        expected = stock_log_probabilities(model, folder, ROWS[line["row"]], line["tokens"])
        assert np.allclose(line["logprobs"], expected, atol=0.1)


@pytest.mark.ranks
@pytest.mark.parametrize("keys", [{"sequence_parallel_size": 2}, {"tensor_parallel_size": 2}], ids=["fsdp", "tensor"])
def test_a_run_gathers_its_weights_once_for_an_evaluations_answers(keys, tiny, dataset, tmp_path):
    job = dataset(TEXT_ROWS) | GREEDY | {"eval_dataset": "rows", "predict_with_generate": True, "eval_on_start": True}
    job |= {"finetuning_type": "full", "engine": "fsdp", "max_steps": 2, "sequence_parallel_size": 1} | keys
    result = train(2, tiny("qwen2"), tmp_path / "out", watch=watchers.gathers_in_passes, **job)
    assert all(len(gathers) >= 24 and not any(gathers) for gathers in result.watched)
    for step, folder in ((0, tiny("qwen2")), (2, result.folder)):
        model = reference.load(folder)
        lines = read_lines(result.folder / "mmsp_evaluations" / f"step-{step}" / "generated_predictions.jsonl")
        assert [line["tokens"] for line in lines] == [answers.greedy(model, folder, row)[0] for row in TEXT_ROWS]
