"""Exactness for the mixtures of experts, with and without expert parallelism and the balancing loss."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmsp.errors import UserError
from stock import experts, preferences, reference
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.runs import assert_exact, train

pytestmark = pytest.mark.ranks

ZERO_3 = str(Path(__file__).parents[2] / "examples/deepspeed/z3.json")
TEXT, VL, HYBRID = "qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe"
TILES = {"watch": watchers.small_chunks_and_offloads}
WEIGHT = 0.5  # So large that the routers' gradients are mostly the balancing loss's.


@pytest.fixture(scope="module")
def expected(tiny, media):
    @cache
    def step(family, stage, weight):
        model, folder = reference.load(tiny(family)), tiny(family)
        if stage == "sft":
            rows = [[reference.model_inputs(folder, row, media)] for row in MEDIA_ROWS]
            loss = reference.sft_loss(model, [inputs for (inputs,) in rows])
        else:
            rows = [list(preferences.sides(folder, row, media)) for row in preferences.MEDIA_PAIRS]
            frozen = reference.load(tiny(family, seed=1))
            loss = sum(preferences.pair_loss(model, frozen, sides)[0] for sides in rows) / len(rows)
        balancing = (
            sum(experts.balancing_loss(model, sides) for sides in rows) / len(rows) if weight else torch.zeros(())
        )
        loss = loss + weight * balancing
        with torch.no_grad():
            load = experts.busiest_load(
                model, [side for sides in rows for side in sides], slice(None if weight else -1)
            )
        logged = {"expert_load": load} | ({"moe_aux_loss": balancing.item()} if weight else {})
        return (loss.item(), reference.gradients(model, loss)), logged

    return step


@pytest.mark.parametrize(
    ("family", "world", "sp_size", "ep_size", "stage", "weight", "keys"),
    [
        (VL, 1, 1, 1, "sft", 0, {"gradient_checkpointing": False, "packing": True}),
        (VL, 2, 1, 2, "sft", 0, TILES | {"engine": "replicated", "save_memory": True, "max_tokens_per_rank": 500}),
        (VL, 4, 4, 2, "dpo", WEIGHT, TILES | {"sequence_parallel_mode": "ulysses"}),
        (VL, 2, 2, 1, "dpo", WEIGHT, TILES | {"deepspeed": ZERO_3, "sequence_parallel_mode": "llama3"}),
        (HYBRID, 3, "auto", 3, "sft", WEIGHT, TILES | {"max_tokens_per_rank": 150}),
        (HYBRID, 4, 2, 2, "sft", WEIGHT, {"engine": "replicated", "gradient_checkpointing": False}),
    ],
)
def test_video_and_images(family, world, sp_size, ep_size, stage, weight, keys, tiny, expected, mixed, tmp_path):
    sizes = {"sequence_parallel_size": sp_size, "expert_parallel_size": ep_size, "moe_aux_loss_coef": weight}
    keys = mixed(stage) | keys | sizes | {"ref_model": str(tiny(family, seed=1))}
    result, (step, logged) = train(world, tiny(family), tmp_path / "out", **keys), expected(family, stage, weight)
    assert_exact(result, tiny(family), step)
    found = {key: value for key, value in result.log[0].items() if key in ("expert_load", "moe_aux_loss")}
    assert found == pytest.approx(logged, rel=1e-5)


@pytest.mark.parametrize("family", [TEXT, "qwen3_5_moe_text"])
def test_one_sample_has_the_stock_loss_beside_empty_ranks(family, tiny, tmp_path):
    """The model's own config asks for the balancing loss. Two of the ranks hold no token."""
    base = shutil.copytree(tiny(family), tmp_path / "base")
    config = json.loads((base / "config.json").read_text()) | {
        "output_router_logits": True,
        "router_aux_loss_coef": 0.3,
    }
    (base / "config.json").write_text(json.dumps(config))
    (tmp_path / "text.txt").write_text("Some words\n")
    keys = {
        "stage": "pt",
        "dataset": str(tmp_path / "text.txt"),
        "expert_parallel_size": 3,
    }
    result = train(3, base, tmp_path / "out", watchers.shards, **keys)
    assert 0 in [shards[0]["tokens"] for shards in result.watched]
    model, tokenizer = reference.load(base), reference.load_processor(base)
    ids = torch.tensor([[*tokenizer.encode("Some words"), tokenizer.eos_token_id]])
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    assert_exact(result, base, (loss.item(), reference.gradients(model, loss)))


def test_a_rank_whose_experts_get_nothing_beside_one_with_many_tiles(tiny, dataset, tmp_path):
    base = shutil.copytree(tiny(TEXT), tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    for router in (tensor for name, tensor in tensors.items() if name.endswith("mlp.gate.weight")):
        router[2:4], router[4:] = -router[:2], 0  # Two of the first four always beat the last two.
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    rows = [chat("Tell me more. " * 100, "No.")]
    result = train(3, base, tmp_path / "out", expert_parallel_size=3, **TILES, **dataset(rows))
    loss, gradients = reference.sft(base, rows)
    assert not any(gradient[4:].any() for name, gradient in gradients.items() if ".experts." in name)
    assert_exact(result, base, (loss, gradients))


def test_a_token_goes_once_to_each_rank_and_is_not_sent_back_twice(tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS) | {"sequence_parallel_size": 2, "expert_parallel_size": 2, "moe_aux_loss_coef": 0.1}
    result = train(2, tiny(TEXT), tmp_path / "out", watchers.shards, **keys)
    trades = [event for event in result.events[0] if event[0] == "all_to_all_single" and "float" in event[3][1]]
    assert len(trades) == 3 * 5  # In each of three layers.
    assert all(max(sent) <= max(own[0]["tokens"] for own in result.watched) for *_, (sent, _) in trades)


@pytest.mark.parametrize(
    ("world", "keys", "message"),
    [
        (1, {"expert_parallel_size": 2}, "expert_parallel_size 2 does not divide the number of ranks"),
        (4, {"expert_parallel_size": 4}, "expert_parallel_size 4 does not divide the 6 experts"),
        (1, {"expert_parallel_size": 2, "deepspeed": ZERO_3}, "does not work with deepspeed"),
    ],
)
def test_sizes_that_cannot_work_are_refused(world, keys, message, tiny, dataset, tmp_path):
    with pytest.raises(UserError, match=message):
        train(world, tiny(TEXT), tmp_path / "out", **dataset(TEXT_ROWS), **keys)
