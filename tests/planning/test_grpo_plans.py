"""What `mmsp plan` says about `stage: grpo`."""

import json
import shutil

import pytest

from mmsp import plan as plan_command
from mmsp.commands.assembly import plans
from mmsp.commands.plan.describing import describe
from mmsp.commands.plan.estimate import forecast
from mmsp.commands.plan.job import Trial
from mmsp.commands.plan.needs import needs_of
from mmsp.commands.plan.reading import read_job
from mmsp.commands.train import checking
from mmsp.config import load_config
from mmsp.planning.memory import HOST_USABLE
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer
from stock.rewards import add_value_head
from support import commands
from support.data import MEDIA_ROWS, chat
from support.runs import flags

GRPO = {"stage": "grpo", "reward_funcs": "support.rewards:even_share"}
SMALL = GRPO | {"num_generations": 3, "max_completion_length": 5}
NODE = {"world_size": 8, "sequence_parallel_size": 8, "global_batch_size": 2, "cutoff_len": 100_000}


@pytest.fixture(scope="module")
def real_config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("9B")
    make_config("qwen3_5", REAL_SHAPES["9B"], make_tokenizer()).save_pretrained(folder)
    usual = GRPO | NODE | {"model_name_or_path": str(folder), "bf16": True, "finetuning_type": "full"}
    return lambda **keys: load_config(**usual | keys)


def trial_of(config):
    return Trial.of(read_job(config), config)


def test_it_has_the_lengths_and_the_room_that_training_has(tiny, dataset, tmp_path, monkeypatch):
    keys = SMALL | dataset([chat("Count to ten."), chat("Name a colour.")])
    keys |= {"model_name_or_path": str(tiny("qwen2")), "beta": 0.1, "max_steps": 1, "global_batch_size": 2}
    judge = add_value_head(shutil.copytree(tiny("qwen2"), tmp_path / "judge"), width=64)
    keys |= {"reward_model": str(judge)}
    setups = []
    make_setup = checking.Setup
    monkeypatch.setattr(checking, "Setup", lambda **fields: setups.append(make_setup(**fields)) or setups[-1])
    monkeypatch.setattr(plans, "device_capacity", lambda *_: 2 * 2**30)
    (line,) = commands.train(tmp_path / "out", **keys, logging_steps=1)
    (setup,) = setups

    trial = trial_of(load_config(**keys, world_size=1, cost_profile="cpu", gpu_memory_gib=2))
    assert trial.job.longest == setup.longest
    assert trial.resident_bytes == 2 * 2**30 - setup.planner.profile.memory_bytes > 0
    assert trial.planner.max_tokens == setup.planner.max_tokens
    assert trial.rollouts.planner.demand == setup.rollout_planner.demand
    assert trial.rollouts.planner.room == setup.rollout_planner.room
    assert line["completions/mean_length"] == 5
    assert sum(sample.tokens for sample in trial.job.steps[0]) == line["tokens"]


@pytest.mark.parametrize("share_prefix", [True, False])
def test_an_assumed_row_gets_the_sizes_of_a_real_one(share_prefix, tiny, dataset):
    keys = SMALL | dataset([chat("Count. " * 100)]) | {"max_completion_length": 200, "share_prefix": share_prefix}
    real = read_job(load_config(**keys, model_name_or_path=str(tiny("qwen2")), world_size=1))
    keys |= {"dataset": None, "cutoff_len": real.rollouts.demand.longest}
    assumed = read_job(load_config(**keys, model_name_or_path=str(tiny("qwen2")), world_size=1))
    assert assumed.longest == real.longest
    assert assumed.steps[0][0] == pytest.approx(real.steps[0][0], rel=0.01)


@pytest.mark.parametrize("steps", [{"max_steps": 3}, {"num_train_epochs": 40}])
def test_the_command_adds_up_the_parts_of_a_step_and_the_steps(steps, tiny, dataset, tmp_path, capsys):
    keys = SMALL | dataset(MEDIA_ROWS) | {"model_name_or_path": tiny("qwen3_5"), "plan_dir": tmp_path, "world_size": 2}
    keys |= steps | {"num_iterations": 2, "global_batch_size": len(MEDIA_ROWS)}
    assert plan_command.main(flags(keys)) == 0
    facts = json.loads((tmp_path / "plan.json").read_text())
    assert [part for part, seconds in facts["seconds_by_part"].items() if not seconds] == ["teacher"]
    assert facts["seconds_per_step"] == pytest.approx(sum(facts["seconds_by_part"].values()))
    assert facts["run_seconds"] == pytest.approx(facts["steps"] * facts["seconds_per_step"])
    printed = capsys.readouterr().out
    assert "decoding" in printed and "answers' cache" in printed and "keep a step's frames" in printed


def test_each_key_changes_its_own_part_of_the_time(real_config):
    def seconds(**keys):
        return trial_of(real_config(full_recomputation=True, reuse_prefill=False, **keys)).seconds_by_part

    plain = seconds()
    assert plain.scoring == 0
    assert seconds(max_completion_length=1024).decoding == pytest.approx(2 * plain.decoding, rel=0.02)

    with_reference = seconds(beta=0.04)
    assert with_reference._replace(scoring=0) == pytest.approx(plain)
    assert plain.update / 5 < with_reference.scoring < plain.update / 3  # One of about four passes.

    repeated = seconds(num_iterations=4)
    shared = {"prefill": plain.prefill / 4, "decoding": plain.decoding / 4, "scoring": with_reference.scoring / 4}
    assert repeated == pytest.approx(plain._replace(**shared))


def test_the_host_keeps_a_steps_frames(real_config):
    def kept_bytes(**keys):
        return 8 * trial_of(real_config(**keys)).kept_bytes

    two_copies = 2 * 2 * 100_000
    assert kept_bytes() == two_copies * 4096 * 2
    assert kept_bytes(freeze_vision_tower=False) == two_copies * 3 * 2 * 32 * 32
    assert kept_bytes(dynamic_sample=True, max_resample_times=2) == 2 * kept_bytes()
    assert not trial_of(real_config(global_batch_size=64, host_memory_gib=100)).fits
    assert trial_of(real_config(host_memory_gib=100)).fits


def test_rollouts_that_do_not_fit_count_although_the_update_would(real_config):
    keys = {"finetuning_type": "lora", "engine": "replicated", "save_memory": True, "host_memory_gib": 8000}
    longest = 8 * trial_of(real_config(**keys)).rollouts.planner.utmost_tokens
    assert trial_of(real_config(**keys, cutoff_len=longest)).fits
    too_long = trial_of(real_config(**keys, cutoff_len=longest + 8))
    assert too_long.needed_tokens <= too_long.most_tokens and not too_long.fits


def test_the_stage_accepts_the_recommended_keys_and_they_fit(real_config):
    keys = {"world_size": 1, "sequence_parallel_size": 1, "gpu_memory_gib": 36, "host_memory_gib": 8}
    keys |= {"cutoff_len": 4000, "beta": 0.04, "finetuning_type": "lora"}
    facts = forecast(real_config(**keys)).facts
    assert "DOES NOT FIT" in describe(facts) and "quantization_bit" in facts["changes"]
    after = trial_of(real_config(**keys | facts["changes"]))
    assert after.fits and after.seconds == facts["with_changes"]["seconds_per_step"]
    assert round(after.resident_bytes) == facts["with_changes"]["memory_bytes"]["frozen models"]


def test_the_advised_cutoff_len_leaves_room_for_the_completions(real_config):
    facts = forecast(real_config(cutoff_len=8_000_000)).facts
    reach = facts["longest_possible"]
    assert f"The longest prompt that would fit has {reach['prompt_tokens']:,} tokens" in describe(facts)
    assert trial_of(real_config(**reach["changes"], cutoff_len=reach["prompt_tokens"])).fits
    assert len(facts["shapes"]) == 1  # The stage refuses tensor and pipeline parallelism.


A_MILLION = {"cutoff_len": 2**20, "global_batch_size": 8, "save_memory": True}


@pytest.mark.parametrize(
    ("keys", "reuses"),
    [
        (A_MILLION | {"host_memory_gib": 2048}, True),
        (A_MILLION | {"host_memory_gib": 1024, "dynamic_sample": True}, True),
        (A_MILLION | {"host_memory_gib": 700, "dynamic_sample": True}, False),
        (A_MILLION | {"host_memory_gib": 2048, "sequence_parallel_mode": "ulysses"}, False),
        ({"cutoff_len": 2**17, "global_batch_size": 8}, False),  # Each rank prefills one whole prompt.
        ({"cutoff_len": 2**15}, False),
    ],
)
def test_the_prefill_is_reused_where_the_host_has_room_and_that_saves_time(keys, reuses, real_config):
    trial = trial_of(real_config(**keys))
    needs = needs_of(trial)
    kept = needs["rollouts"]["kept_attention_bytes"]
    assert trial.fits and needs["host_memory_bytes"] + kept <= HOST_USABLE * trial.job.host_bytes
    assert (kept > 0) == reuses
    assert (trial.seconds < trial_of(real_config(**keys, reuse_prefill=False)).seconds) == reuses


def test_two_passes_of_a_round_reuse_its_prefill(real_config):
    """They are the policy's scoring and the first update. With one step in a round, there is no scoring."""

    def saved(**keys):
        without, with_reuse = (trial_of(real_config(**keys, reuse_prefill=reuses)).seconds for reuses in (False, True))
        return without - with_reuse

    assert 4 * saved(num_iterations=4) == pytest.approx(2 * saved()) and saved() > 0
