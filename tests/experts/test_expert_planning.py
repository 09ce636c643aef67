"""What is predicted for mixtures of experts, and the choices that follow from it."""

import pytest
import torch

from mmsp.commands import assembly
from mmsp.commands.plan.describing import describe
from mmsp.commands.plan.estimate import forecast
from mmsp.config import load_config
from mmsp.planning.weight_traffic import step_bytes
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer
from support import watchers
from support.data import TEXT_ROWS
from support.runs import ONE_STEP, train


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    make_config("qwen3_vl_moe", REAL_SHAPES["30B-A3B"], make_tokenizer()).save_pretrained(
        folder := tmp_path_factory.mktemp("real")
    )
    return {"model_name_or_path": str(folder), "bf16": True, "global_batch_size": 1, "sequence_parallel_size": 8}


def test_the_published_counts_of_parameters(real):
    """The model card of Qwen3-30B-A3B gives 30.5B, of which a token meets 3.3B."""
    sizes = assembly.make_policy(load_config(**real, finetuning_type="full")).family.sizes()
    assert sizes.weights - sizes.tower_weights == pytest.approx(30.5e9, abs=0.1e9)
    assert sizes.layers * sizes.used_layer_weights + sizes.outer_weights == pytest.approx(3.3e9, abs=0.1e9)


@pytest.mark.slow
def test_lora_replicates_only_what_fits_and_plan_spreads_the_experts(real):
    alone, spread = (
        forecast(load_config(**real, cutoff_len=2**17, expert_parallel_size=size)).facts for size in (1, 8)
    )
    assert (alone["engine"], spread["engine"]) == ("fsdp", "replicated") and alone["fits"] and spread["fits"]
    assert list(alone["expert_parallel"]) == ["1", "2", "4", "8"]
    assert forecast(load_config(**real, cutoff_len=2**14)).facts["changes"]["expert_parallel_size"] > 1
    assert "By expert_parallel_size" in describe(alone)
    assert not forecast(load_config(**real, cutoff_len=2**17, engine="replicated")).facts["fits"]


def small_device():
    from dataclasses import replace

    from mmsp.planning import memory

    profile = assembly.local_profile
    assembly.local_profile = lambda *arguments: replace(profile(*arguments), memory_bytes=1)
    memory.Memory.parts = lambda self, tokens: {"weights": self.fixed["weights"]}
    return watchers.said()


@pytest.mark.ranks
def test_training_shards_a_lora_model_that_does_not_fit(tiny, dataset, tmp_path):
    result = train(2, tiny("qwen3_moe"), tmp_path / "out", small_device, finetuning_type="lora", **dataset(TEXT_ROWS))
    assert any("Using engine fsdp" in line for line in result.watched[0])
    assert any("reduce_scatter" in event[0] for event in result.events[0])


def sent_bytes(rank, events):
    """By the usual rings, from what a rank really handed to its collectives."""
    total = 0
    for name, *details in (event for event in events if event[0] != "exchange"):
        if name == "all_to_all_single" and details[2][1] == "torch.float32":
            sent = details[3][0]
            total += 4 * details[2][0][0] * (sum(sent) - sent[details[1].index(rank)])
        elif name.startswith(("all_gather_", "reduce_scatter_")) and len(details[2]) == 2:
            # With one tensor it is a DTensor's gather for the saved model, which is no part of the step.
            total += 4 * max(details[2])[0] * (1 - 1 / len(details[1]))
    return total


@pytest.mark.ranks
@pytest.mark.parametrize("ep_size", [1, 2])
def test_the_predicted_bytes_are_those_that_the_ranks_send(ep_size, tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS) | {"sequence_parallel_size": 2, "expert_parallel_size": ep_size, "moe_aux_loss_coef": 0.1}
    result = train(2, tiny("qwen3_moe"), tmp_path / "out", **keys)
    config = load_config(**ONE_STEP | keys, model_name_or_path=str(tiny("qwen3_moe")))
    predicted = step_bytes(assembly.measure(config, assembly.make_policy(config)), 2, 1, result.log[0]["tokens"])
    counted = torch.tensor([sent_bytes(rank, events) for rank, events in enumerate(result.events)]).mean().item()
    assert predicted == pytest.approx(counted, rel=0.1)
