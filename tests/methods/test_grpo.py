"""GRPO's steps, against stock `transformers` on each whole rollout."""

import json
import shutil

import pytest
import torch

from mmsp.config.keys import GrpoKeys
from mmsp.generation.prompts import stop_tokens
from mmsp.methods.groups import Group, advantages
from mmsp.methods.grpo_losses import completion_losses, completion_weights, token_terms
from mmsp_models.weights.source import Source
from stock import grpo, reference
from stock.answers import prompt_inputs
from support import commands, watchers
from support.data import MEDIA_ROWS, chat
from support.predictions import read_lines
from support.runs import TOLERANCE, Result, run_keys, sees_media, train

TEXT = [chat("Tell me about rivers.", "?"), chat("Is it flat?", "?"), chat("Hi", "Ho", "And lakes, then?", "?")]
MEDIA = [chat("<video>What happens?", "?", videos=["long.mp4"]), TEXT[1], MEDIA_ROWS[1], MEDIA_ROWS[2]]
MEDIA += [chat("<video>Why?", "?", videos=["long.mp4"])]
STOPS = list(range(0, 256, 8))
STALE = {
    "stage": "grpo",
    "reward_funcs": "support.rewards:unless_flat",
    "num_generations": 3,
    "max_completion_length": 6,
    "num_iterations": 2,
    "max_steps": 2,
    "learning_rate": 0.03,
    "logging_steps": 1,
    "log_completions": True,
}
ONE_RANK = {"sequence_parallel_size": 1, "expert_parallel_size": 1, "generation_batch_size": 64}
FROZEN_TOWER = {"freeze_vision_tower": True, "freeze_multi_modal_projector": True}


@pytest.fixture
def ending_early(tiny, tmp_path):
    def copy(family):
        folder = shutil.copytree(tiny(family), tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
        return folder

    return copy


def in_this_process(folder, output, **keys):
    keys = run_keys(folder, output, keys)
    del keys["plot_loss"]
    commands.train(keys.pop("output_dir"), **keys)
    return Result(output, [], [])


def assert_stock_steps(result, load, frozen, folder, rows, media, keys, trained=None, teacher_scores=None):
    """`load` gives the model that the run began with, and `trained` is the one that it has left."""
    lines = read_lines(result.folder / "completions.jsonl")
    assert (
        len(lines) == len(rows) * keys["num_generations"] and len({len(line["completion_ids"]) for line in lines}) > 1
    )
    model = load()
    if keys.get("freeze_vision_tower"):
        model.model.visual.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "ngram_embedding" in name:
            parameter.requires_grad_(False)
    stops = stop_tokens(Source(str(folder)))
    steps = grpo.take_steps(model, frozen, folder, rows, media, lines, keys, stops, teacher_scores)
    for line, (loss, norm) in zip(result.log, steps, strict=True):
        assert line["loss"] == pytest.approx(loss, rel=TOLERANCE, abs=1e-6)
        assert line["grad_norm"] == pytest.approx(norm, rel=TOLERANCE)
    ours = dict((trained or reference.load(result.folder)).named_parameters())
    for (name, start), wanted in zip(load().named_parameters(), model.parameters(), strict=True):
        rounding = torch.finfo(torch.float32).eps * start.norm()  # Of the weights themselves, in each of two steps.
        assert (ours[name] - wanted).norm() <= TOLERANCE * (wanted - start).norm() + rounding, name


@pytest.mark.parametrize(
    "keys",
    [
        {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
        {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "epsilon": 0.05, "share_prefix": False},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05, "beta": 0.1},
        {"loss_type": "cispo", "epsilon_high": 1.1, "scale_rewards": "batch", "max_tokens_per_rank": 250},
        {"loss_type": "sapo", "sapo_temperature_pos": 2, "sapo_temperature_neg": 3},
    ],
    ids=["dapo", "grpo", "dr_grpo", "gspo", "cispo", "sapo"],
)
def test_each_loss_with_a_stale_policy(keys, ending_early, dataset, tmp_path):
    folder = ending_early("qwen2")
    keys = STALE | keys
    result = in_this_process(folder, tmp_path / "out", **dataset(TEXT), **keys)
    first, second = result.log
    assert first["clip_ratio/region_mean"] == 0 and (
        second["clip_ratio/region_mean"] > 0 or keys["loss_type"] == "sapo"
    )
    assert_stock_steps(result, lambda: reference.load(folder), reference.load(folder), folder, TEXT, None, keys)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("qwen2_5_vl", 3, {"sequence_parallel_size": "auto", "beta": 0.2} | FROZEN_TOWER),
        ("qwen3_vl", 2, {"sequence_parallel_size": 1, "engine": "replicated"}),
        (
            "qwen3_5_moe",
            2,
            {"sequence_parallel_size": 2, "expert_parallel_size": 2, "moe_aux_loss_coef": 0, "beta": 0.2},
        ),
        ("qwen4_exp_text", 2, {"sequence_parallel_size": 2, "moe_aux_loss_coef": 0, "generation_batch_size": 4}),
    ],
)
def test_on_ranks_a_video_is_decoded_once(family, ranks, keys, ending_early, dataset, media, tmp_path):
    folder = ending_early(family)
    rows = MEDIA if sees_media(family) else TEXT
    keys = STALE | keys
    result = train(ranks, folder, tmp_path / "out", watchers.work, **dataset(rows), **keys)
    assert_stock_steps(result, lambda: reference.load(folder), reference.load(folder), folder, rows, media, keys)

    alone = in_this_process(folder, tmp_path / "alone", **dataset(rows), **keys | ONE_RANK | {"max_steps": 1})
    assert read_lines(alone.folder / "completions.jsonl") == read_lines(result.folder / "completions.jsonl")
    for work in result.watched:
        decoded = [(path, pair) for path, pairs in work["decoded"] for pair in pairs]
        assert len(decoded) == len(set(decoded)) and bool(decoded) == sees_media(family)
        assert len(work["patches"]) == 1 or not keys.get("freeze_vision_tower")


@pytest.mark.ranks
@pytest.mark.parametrize("keys", [{}, {"sequence_parallel_mode": "llama3", "save_memory": True}], ids=["ring", "heads"])
def test_later_passes_take_attention_from_the_prefill(keys, ending_early, dataset, media, tmp_path):
    """Without that, a prompt is attended to four times: to sample, to score, and in two updates."""
    folder = ending_early("qwen2_5_vl")
    keys = STALE | FROZEN_TOWER | {"sequence_parallel_size": 2} | keys
    pairs = {}
    for reuses in (False, True):
        output = tmp_path / str(reuses)
        result = train(2, folder, output, watchers.attended_pairs, **dataset(MEDIA), **keys, reuse_prefill=reuses)
        pairs[reuses] = sum(map(sum, result.watched))
    assert pairs[True] < pairs[False]
    assert_stock_steps(result, lambda: reference.load(folder), None, folder, MEDIA, media, keys)


def test_a_teacher_that_sees_more_frames_adds_to_each_advantage(ending_early, tiny, dataset, media, tmp_path):
    folder = ending_early("qwen2_5_vl")
    teacher = tiny("qwen3_vl", seed=1)
    rows = MEDIA[:2]
    keys = STALE | {"teacher_model": str(teacher), "teacher_video_fps": 4, "teacher_kl_coef": 0.3, "temperature": 0.8}
    result = in_this_process(folder, tmp_path / "out", **dataset(rows), **keys)
    model = reference.load(teacher)
    scores = []
    for line in read_lines(result.folder / "completions.jsonl"):
        prompt = prompt_inputs(teacher, rows[line["row"]] | {"fps": 4}, media)
        scores.append(grpo.log_probabilities(model, prompt, line["completion_ids"], 0.8).detach())
    assert result.log[0]["teacher_kl"] > 0
    assert_stock_steps(result, lambda: reference.load(folder), None, folder, rows, media, keys, teacher_scores=scores)


def test_an_adapter_against_the_model_that_it_began_as(ending_early, dataset, media, tmp_path):
    folder = ending_early("qwen2_vl")
    adapter = reference.make_adapter(folder, tmp_path / "adapter", r".*language_model.*\.(q_proj|down_proj)")
    keys = STALE | {"finetuning_type": "lora", "adapter_name_or_path": str(adapter), "beta": 0.3}
    result = in_this_process(folder, tmp_path / "out", **dataset(MEDIA), **keys, **FROZEN_TOWER)
    assert result.log[0]["kl"] < 1e-9 < result.log[1]["kl"]

    def load():
        return reference.load_with_adapter(folder, adapter)

    trained = reference.load_with_adapter(folder, result.folder)
    assert_stock_steps(result, load, load(), folder, MEDIA, media, keys, trained)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"loss_type": "grpo"}, (0.141615, 0.143523)),
        ({"loss_type": "dapo"}, (-0.181059, -0.179274)),
        ({"loss_type": "dr_grpo"}, (-0.101846, -0.100842)),
        ({"loss_type": "grpo", "importance_sampling_level": "sequence"}, (0.099755, 0.101663)),
        ({"loss_type": "cispo"}, (-0.104624, -0.102839)),
        ({"loss_type": "sapo"}, (0.034047, 0.035955)),
    ],
)
def test_the_losses_are_those_of_trl_and_ms_swift(keys, expected):
    """The expected values, without a KL term and with one of 0.04, come from those two programs."""
    scores = [[-0.5, -1, -2], [-1, -0.2], [-3.0], [-0.1, -0.7, -1.5]]
    sampled = [[-0.9, -1, -1.6], [-0.6, -0.3], [-3.5], [-0.1, -1.2, -1]]
    group = Group("rows", 0, [], [], [], {}, totals=[1, 0, 0, 2])
    advantage = torch.from_numpy(advantages([group], "group")).float()
    assert advantage[0].tolist() == pytest.approx([0.261089, -0.783268, -0.783268, 1.305446], abs=1e-6)
    tokens = torch.tensor([[len(each) for each in scores]])
    for beta, wanted in zip((0, 0.04), expected, strict=True):
        grpo_keys = GrpoKeys(beta=beta, max_completion_length=4, **keys)
        terms = []
        for p, old, of_completion in zip(
            map(torch.tensor, scores), map(torch.tensor, sampled), advantage[0], strict=True
        ):
            terms.append(token_terms(grpo_keys, p, of_completion.expand_as(p), old, reference=p - 0.3))
        sums = {name: torch.stack([each[name].sum() for each in terms])[None] for name in terms[0]}
        losses, _ = completion_losses(grpo_keys, sums, tokens, advantage)
        weights = completion_weights(grpo_keys, tokens, torch.ones_like(tokens, dtype=torch.bool))
        assert (weights * losses).sum().item() == pytest.approx(wanted, abs=1e-6)


@pytest.mark.ranks
def test_on_a_gpu(gpu, ending_early, dataset, media, tmp_path):
    folder = ending_early("qwen3_5")
    keys = STALE | FROZEN_TOWER | {"beta": 0.2, "sequence_parallel_size": 2, "enable_liger_kernel": False}
    result = train(2, folder, tmp_path / "out", device=gpu, **dataset(MEDIA[:3]), **keys)
    assert_stock_steps(result, lambda: reference.load(folder), reference.load(folder), folder, MEDIA[:3], media, keys)
