"""What `mmsp plan` recommends for models of real shapes."""

import json
import re
from dataclasses import asdict, replace
from functools import cache

import pytest

from mmsp.commands import assembly
from mmsp.commands.plan.describing import describe, duration
from mmsp.commands.plan.estimate import forecast
from mmsp.config import load_config
from mmsp.planning.hardware import PROFILES
from mmsp.planning.pipeline_stages import balance_stages, stage_share
from mmsp_models.families.text import count_weights
from mmsp_models.model_parallel.stages import keep_layers
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer
from support.data import chat


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    @cache
    def model(size):
        make_config("qwen2_5_vl", REAL_SHAPES[size], make_tokenizer()).save_pretrained(
            folder := tmp_path_factory.mktemp(size)
        )
        make_tokenizer().save_pretrained(folder)
        return str(folder)

    def facts(size, reference=None, **keys):
        keys |= {"ref_model": model(reference), "stage": "dpo"} if reference else {}
        return forecast(load_config(model_name_or_path=model(size), **{"bf16": True} | keys)).facts

    return facts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "keys", "needed"),
    [
        ("7B", {"world_size": 4, "cutoff_len": 100_000, "finetuning_type": "full"}, "sequence_parallel_size"),
        ("7B", {"world_size": 8, "cutoff_len": 2_000_000, "finetuning_type": "full"}, "save_memory"),
        ("7B", {"world_size": 1, "cutoff_len": 8000, "gpu_memory_gib": 16}, None),
        ("7B", {"cutoff_len": 32768, "max_tokens_per_rank": 2048}, "max_tokens_per_rank"),
        ("72B", {"world_size": 1, "cutoff_len": 4000, "host_memory_gib": 32}, "quantization_bit"),
    ],
)
def test_the_recommended_keys_fit_and_need_no_further_change(size, keys, needed, plan):
    facts = plan(size, **keys)
    assert not facts["fits"] and "DOES NOT FIT" in describe(facts)
    assert facts["changes"] and (needed is None or needed in facts["changes"])
    after = plan(size, **keys | facts["changes"])
    assert after["fits"] and after["changes"] == {} and "keep these keys" in describe(after)
    assert after["global_batch_size"] == facts["global_batch_size"]
    assert after["seconds_per_step"] == facts["with_changes"]["seconds_per_step"]


def test_only_sizes_that_divide_the_ranks_are_named(plan):
    keys = {"world_size": 4, "sequence_parallel_size": 4}
    each = plan("7B", **keys)["longest_that_fits"] // 4
    assert plan("7B", **keys, cutoff_len=3 * each)["least_degree"] == 4


def test_offloading_is_not_recommended_for_a_small_gain(plan):
    keys = {"cutoff_len": 100_000, "sequence_parallel_size": 8, "global_batch_size": 16, "finetuning_type": "full"}
    facts = plan("7B", **keys, save_memory=True, fsdp_offload=True)
    assert facts["fits"] and facts["changes"].items() >= {"save_memory": False, "fsdp_offload": False}.items()


def test_the_host_counts_and_what_cannot_fit_gets_a_length_and_a_number_of_gpus(plan):
    keys = {"cutoff_len": 3_000_000, "sequence_parallel_size": 8, "save_memory": True, "finetuning_type": "full"}
    assert plan("7B", **keys, host_memory_gib=1800)["fits"]
    facts = plan("7B", **keys, host_memory_gib=256)
    assert "DOES NOT FIT the host memory" in describe(facts) and not facts["recommended"]
    reach, keys = facts["longest_possible"], keys | {"host_memory_gib": 256}
    shorter = plan("7B", **keys | reach["changes"] | {"cutoff_len": reach["tokens"]})
    assert shorter["fits"] and shorter["global_batch_size"] == facts["global_batch_size"]
    assert not plan("7B", **keys | {"cutoff_len": reach["tokens"] + 8})["recommended"]
    assert plan("7B", **keys, world_size=facts["ranks_needed"])["recommended"]


def test_a_pipeline_wins_where_nodes_are_slowly_linked(plan, tmp_path):
    slow = asdict(PROFILES["h100"]) | {"version": 1, "bytes_between_nodes": 1e9}
    (tmp_path / "slow.json").write_text(json.dumps(slow))
    keys = {"world_size": 32, "cutoff_len": 8192, "global_batch_size": 128, "finetuning_type": "full"}
    facts = plan("72B", **keys, cost_profile=str(tmp_path / "slow.json"))
    assert facts["changes"]["pipeline_parallel_size"] >= 4 and sum(facts["with_changes"]["stage_layers"]) == 80


def test_the_run_counts_long_rows_that_the_first_steps_miss(tiny, dataset):
    rows = [chat("Hi", "Hello")] * 8 + [chat("word " * 400, "Yes")] * 8
    keys = {"model_name_or_path": str(tiny("qwen3")), "world_size": 1, "global_batch_size": 1, "num_train_epochs": 2}
    facts = forecast(load_config(**dataset(rows), **keys, disable_shuffling=True)).facts
    assert facts["steps"] == 32 and facts["run_seconds"] > 2 * 32 * facts["seconds_per_step"]
    assert re.search(r"The whole run, 32 steps, takes \d", describe(facts))


def test_a_stage_is_charged_for_what_it_trains_and_holds(tiny):
    keys = {"finetuning_type": "freeze", "freeze_trainable_layers": 1, "stage": "rm"}
    config = load_config(model_name_or_path=str(tiny("qwen3_moe")), **keys)
    sizes = assembly.measure(config, assembly.make_policy(config))
    for stage in range(3):
        keep_layers(family := assembly.make_policy(config).family, range(stage, stage + 1))
        share = stage_share(sizes, (1, 1, 1), stage)
        assert share.trained_weights == sum(weight.numel() for weight in family.parameters() if weight.requires_grad)
        assert share.weights == pytest.approx(count_weights(family), rel=0.01)


@pytest.mark.slow
def test_no_shape_that_the_reference_refuses_and_no_other_schedule(plan):
    facts = plan("72B", reference="7B", cutoff_len=4096)
    assert {shape["tensor_parallel_size"] for shape in facts["shapes"]} == {1, 2, 4}
    deepspeed = {"zero_optimization": {"stage": 2}, "scheduler": {"type": "WarmupLR", "params": {}}}
    facts = plan("7B", world_size=4, cost_profile="l40s", finetuning_type="full", deepspeed=deepspeed)
    assert "deepspeed" not in facts["recommended"] and not facts["fits"]


def test_durations():
    assert [duration(seconds) for seconds in (7.5, 125, 7260)] == ["7.5 s", "2 min 5 s", "2 h 1 min"]


def test_stages_are_balanced_with_the_tower_and_the_head():
    assert balance_stages(28, 4) == (7, 7, 7, 7)
    assert balance_stages(28, 4, (6, 28, 2)) == (3, 9, 9, 7)
    assert balance_stages(3, 3, (100, 1, 0)) == (1, 1, 1)


def test_a_stage_has_its_share_of_the_sparse_layers(tiny):
    config = load_config(model_name_or_path=str(tiny("qwen3")))
    sizes = assembly.measure(config, assembly.make_policy(config))
    sizes = replace(sizes, sparse_layers=sizes.layers)
    assert stage_share(sizes, (1, sizes.layers - 1), 0).sparse_layers == 1
