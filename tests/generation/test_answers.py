"""Generation on real ranks, against stock `generate`."""

import shutil
from functools import cache

import pytest

from stock import answers, reference
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.predictions import assert_same_answers, predict
from support.runs import sees_media

# Three questions share the first video, and two of them more than that.
QUESTIONS = [
    chat("<video>What is the colour of the first?", "Red", videos=["long.mp4"]),
    *MEDIA_ROWS[1:],
    chat("<video>What is the colour of it?", "Blue", videos=["long.mp4"]),
    chat("<video>Why?", "Noise.", "Why that?", "So.", videos=["long.mp4"]),
]
FAMILIES = {
    "qwen2_vl": {},
    "qwen2_5_vl": {"sequence_parallel_mode": "ulysses"},
    "qwen3_vl": {"sequence_parallel_size": "auto"},
    "qwen3_vl_moe": {"sequence_parallel_mode": "ring"},
    "qwen3_5": {"max_tokens_per_rank": 80},
    "qwen3_5_moe": {"sequence_parallel_mode": "usp", "engine": "fsdp"},
    "qwen4": {"save_memory": True},
    "qwen4_moe": {},
    "qwen3_moe": {"sequence_parallel_mode": "llama3"},
    "qwen3": {"sequence_parallel_size": 1, "engine": "fsdp"},
    "qwen2": {},
}


def rows_for(family):
    return QUESTIONS if sees_media(family) else TEXT_ROWS


@pytest.fixture(scope="session")
def stock(tiny, media):
    @cache
    def compute(family):
        model = reference.load(tiny(family))
        return [answers.greedy(model, tiny(family), row, media) for row in rows_for(family)]

    return compute


@pytest.mark.ranks
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_on_one_and_three_ranks(family, tiny, stock, dataset, tmp_path):
    keys = dataset(rows_for(family)) | {"model_name_or_path": tiny(family)}
    if family in ("qwen2_5_vl", "qwen3_5_moe", "qwen4"):
        assert_same_answers(predict(1, tmp_path / "one", watchers.logits, **keys), stock(family))
    keys |= {"sequence_parallel_size": 3} | FAMILIES[family]
    assert_same_answers(predict(3, tmp_path / "three", watchers.logits_in_small_tiles, **keys), stock(family))


@pytest.mark.ranks
def test_idle_ranks_and_spread_experts(tiny, stock, dataset, tmp_path):
    """The last batch has one row for two groups."""
    keys = dataset(TEXT_ROWS) | {"model_name_or_path": tiny("qwen4_exp_text"), "expert_parallel_size": 2}
    found = predict(2, tmp_path, watchers.logits, generation_batch_size=2, **keys)
    assert_same_answers(found, stock("qwen4_exp_text"))


@pytest.mark.ranks
def test_on_a_gpu(gpu, tiny, stock, dataset, tmp_path):
    keys = dataset(QUESTIONS) | {"model_name_or_path": tiny("qwen4_moe"), "enable_liger_kernel": False}
    found = predict(2, tmp_path, watchers.logits, gpu, sequence_parallel_size=2, **keys)
    assert_same_answers(found, stock("qwen4_moe"))


@pytest.mark.ranks
def test_a_window_a_penalty_and_answers_that_end_at_different_times(tiny, dataset, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    window = {"use_sliding_window": True, "sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}
    model = reference.load(folder, **window)
    endless = [answers.greedy(model, folder, row, repetition_penalty=1.5)[0] for row in TEXT_ROWS]
    model.generation_config.eos_token_id = [endless[0][2], endless[2][8]]
    model.generation_config.save_pretrained(folder)
    expected = [answers.greedy(model, folder, row, repetition_penalty=1.5) for row in TEXT_ROWS]
    assert len({len(tokens) for tokens, _ in expected}) > 1
    keys = {"model_name_or_path": folder, "sliding_window": 7, "max_window_layers": 1, "repetition_penalty": 1.5}
    found = predict(2, tmp_path / "out", watchers.logits, sequence_parallel_size=2, **keys, **dataset(TEXT_ROWS))
    assert_same_answers(found, expected)


@pytest.mark.ranks
@pytest.mark.hub
def test_real_weights(dataset, tmp_path):
    folder = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = [chat("What is the capital of France?", "Paris"), chat("Name a colour.", "Red.", "And another?", "Blue.")]
    model = reference.load(folder)
    expected = [answers.greedy(model, folder, row) for row in rows]
    found = predict(3, tmp_path, watchers.logits, model_name_or_path=folder, sequence_parallel_size=3, **dataset(rows))
    assert_same_answers(found, expected)
    assert "Paris" in found.lines[0]["predict"]


@pytest.mark.ranks
def test_samples_depend_on_the_seed_and_the_row_and_the_cache_is_divided(tiny, dataset, tmp_path):
    keys = dataset([QUESTIONS[0]] * 3) | {"model_name_or_path": tiny("qwen2_vl"), "do_sample": True}
    one = predict(1, tmp_path / "one", watchers.cached_bytes, **keys)
    three = predict(3, tmp_path / "three", watchers.cached_bytes, sequence_parallel_size=3, **keys)
    assert one.tokens == three.tokens and len(set(map(tuple, one.tokens))) == 3
    shares = [held / one.watched[0][0] for (held,) in three.watched]
    assert sum(shares) == pytest.approx(1) and max(shares) < 0.36
    assert predict(1, tmp_path / "apart", generation_batch_size=1, **keys).tokens == one.tokens
    assert predict(1, tmp_path / "other", seed=1, **keys).tokens != one.tokens
