"""A GRPO run around its steps: what it spares, logs, resumes and refuses."""

import math
import signal
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mmsp import api
from mmsp.errors import UserError
from mmsp.methods.groups import Group, advantages, weighted_sums
from support import commands, faults
from support.data import chat
from support.predictions import read_lines
from support.runs import train

RUN = {
    "stage": "grpo",
    "reward_funcs": "support.rewards:unless_flat",
    "num_generations": 3,
    "max_completion_length": 5,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "log_completions": True,
}
FLAT = [chat(f"Is {name} flat?", level=level) for level, name in enumerate("ABCD")]
VARYING = [chat(f"What is {name}?", level=level) for level, name in enumerate("ABCD")]


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def test_a_row_without_advantages_costs_no_update_and_still_counts(tiny, dataset, tmp_path):
    keys = RUN | {"model_name_or_path": tiny("qwen2"), "max_steps": 1, "disable_shuffling": True}
    (alone,) = commands.train(tmp_path / "alone", **dataset(VARYING[:1]), **keys, global_batch_size=1)
    (beside,) = commands.train(tmp_path / "beside", **dataset([VARYING[0], FLAT[0]]), **keys, global_batch_size=2)
    lengths = [len(line["completion_ids"]) for line in read_lines(tmp_path / "beside" / "completions.jsonl")]
    assert beside["tokens"] == alone["tokens"] and beside["frac_reward_zero_std"] == 0.5
    assert beside["grad_norm"] == pytest.approx(alone["grad_norm"] * sum(lengths[:3]) / sum(lengths), rel=1e-5)
    assert beside["reward"] == beside["rewards/unless_flat/mean"] == pytest.approx((alone["reward"] + 0.1) / 2)
    assert beside["completions/mean_length"] == pytest.approx(np.mean(lengths))
    assert 0 < beside["entropy"] < math.log(400)
    with pytest.raises(UserError, match=r"No step changed the weights.*got the same reward"):
        commands.train(tmp_path / "flat", **dataset(FLAT), **keys)


def test_dynamic_sampling_replaces_such_rows(tiny, dataset, tmp_path):
    keys = RUN | dataset(FLAT + VARYING) | {"max_steps": 2, "global_batch_size": 4, "disable_shuffling": True}
    log = commands.train(tmp_path / "out", model_name_or_path=tiny("qwen2"), dynamic_sample=True, **keys)
    assert [line["frac_reward_zero_std"] for line in log] == [0, 0]
    assert all(line["row"] >= len(FLAT) for line in read_lines(tmp_path / "out" / "completions.jsonl"))


@pytest.mark.parametrize("stop", [2, 3])
def test_a_run_resumes_to_the_same_weights_within_a_round_and_after_one(stop, tiny, dataset, tmp_path):
    keys = RUN | dataset(VARYING + FLAT) | {"model_name_or_path": str(tiny("qwen2")), "plot_loss": False}
    keys |= {"num_iterations": 2, "beta": 0.1, "dynamic_sample": True, "global_batch_size": 3, "quantization_bit": 4}
    keys |= {"val_size": 2, "eval_steps": 3, "num_train_epochs": 1.5, "save_steps": 1}
    whole = api.train(output_dir=tmp_path / "whole", **keys)
    assert whole.metrics["eval_reward"] >= 0 and whole.metrics["eval_samples"] == 2

    folder = tmp_path / "resumed"
    api.train(output_dir=folder, resume_from_checkpoint=str(tmp_path / "whole" / f"checkpoint-{stop}"), **keys)
    assert all(torch.equal(value, weights(folder)[name]) for name, value in weights(tmp_path / "whole").items())
    lines = read_lines(tmp_path / "whole" / "completions.jsonl")
    assert sorted({line["step"] for line in lines}) == [1, 3, 5]
    assert read_lines(folder / "completions.jsonl") == [line for line in lines if line["step"] > stop]


@pytest.mark.ranks
def test_a_killed_run_ends_with_the_same_weights_and_completions(tiny, dataset, tmp_path):
    """It is killed after it has logged the completions of step 5, and its last checkpoint is within a round."""
    keys = RUN | dataset(VARYING + FLAT) | {"num_iterations": 2, "beta": 0.1, "dynamic_sample": True}
    keys |= {"sequence_parallel_size": 2, "global_batch_size": 3, "max_steps": 6, "save_steps": 3}
    keys |= {"finetuning_type": "lora", "optim": "adamw_torch", "rank_timeout": 10}
    whole = train(2, tiny("qwen2"), tmp_path / "whole", **keys).folder

    folder = tmp_path / "killed"
    statuses, _ = faults.suffer(2, tiny("qwen2"), folder, partial(faults.in_backward, 5, 1, faults.die), **keys)
    assert statuses[1] == -signal.SIGKILL
    assert read_lines(folder / "completions.jsonl")[-1]["step"] == 5 and not (folder / "checkpoint-4").exists()
    train(2, tiny("qwen2"), folder, **keys)
    assert all(torch.equal(value, weights(folder)[name]) for name, value in weights(whole).items())
    assert read_lines(folder / "completions.jsonl") == read_lines(whole / "completions.jsonl")


def test_a_row_that_is_skipped_within_a_round_is_not_trained_on_again(tiny, dataset, tmp_path):
    keys = RUN | dataset(VARYING[:2]) | {"model_name_or_path": tiny("qwen2"), "num_iterations": 2, "beta": 0.1}
    keys |= {"global_batch_size": 2, "max_steps": 2, "save_steps": 1}
    whole = commands.train(tmp_path / "whole", **keys)
    resumed = {"resume_from_checkpoint": tmp_path / "whole" / "checkpoint-1", "skip_rows": "rows:0"}
    last = commands.train(tmp_path / "resumed", **keys, **resumed)[-1]
    rewards = [line["reward"] for line in read_lines(tmp_path / "whole" / "completions.jsonl") if line["row"] == 1]
    assert last["tokens"] < 0.7 * whole[-1]["tokens"] and last["reward"] == pytest.approx(np.mean(rewards))


def test_an_overwritten_runs_completions_stay_until_the_new_run_has_saved(tiny, dataset, tmp_path):
    keys = RUN | dataset(VARYING) | {"model_name_or_path": tiny("qwen2"), "max_steps": 1, "global_batch_size": 4}
    keys |= {"overwrite_output_dir": True}
    file = tmp_path / "out" / "completions.jsonl"
    commands.train(tmp_path / "out", **keys)
    earlier = file.read_text()
    with pytest.raises(UserError, match="fails_on_level_2"):
        commands.train(tmp_path / "out", **keys | {"reward_funcs": "support.rewards:fails_on_level_2"})
    assert file.read_text() == earlier
    commands.train(tmp_path / "out", **keys | {"num_generations": 4})
    assert len(read_lines(file)) == 16
    commands.train(tmp_path / "out", **keys | {"log_completions": False})
    assert not file.exists()


def test_a_failing_reward_names_itself_and_the_row_and_the_run_goes_on_once_it_is_mended(
    tiny, dataset, tmp_path, capfd
):
    keys = RUN | dataset(VARYING) | {"model_name_or_path": tiny("qwen2"), "disable_shuffling": True, "max_steps": 2}
    keys |= {"global_batch_size": 2, "reward_weights": "1,0.5"}
    failing = {"reward_funcs": "support.rewards:even_share,support.rewards:fails_on_level_2"}
    message = "reward fails_on_level_2 raised ZeroDivisionError.* for rows row 2\\. .*checkpoint-1"
    with pytest.raises(UserError, match=message):
        commands.train(tmp_path / "out", **keys | failing)
    slow = {"reward_funcs": "support.rewards:even_share,support.rewards:sleeps", "reward_timeout": 0.1}
    with pytest.raises(UserError, match=r"sleeps did not return within reward_timeout.*rows row 2, rows row 3"):
        commands.train(tmp_path / "out", **keys | slow)
    mended = {"reward_funcs": "support.rewards:even_share,support.rewards:of_level", "top_p": 1, "top_k": 9}
    assert len(commands.train(tmp_path / "out", **keys | mended)) == 2
    said = "".join(capfd.readouterr())
    assert "top_k changed from 0 to 9" in said and "top_p changed" not in said
    lines = read_lines(tmp_path / "out" / "completions.jsonl")
    assert [line["step"] for line in lines] == [1] * 6 + [2] * 6
    assert all(line["reward"] == line["rewards"]["even_share"] + 0.5 * line["row"] for line in lines[6:])


def test_a_completion_without_any_reward_is_left_out_of_its_group():
    values = np.array([[[1, np.nan], [np.nan, np.nan], [2, 1]], [[0.1, 0], [0.1, 0], [0.1, 0]]])
    groups = [Group("rows", 0, [], [], [], {}, totals.tolist()) for totals in weighted_sums(values, [1, 2])]
    assert advantages(groups, "none").tolist() == [[-1.5, 0, 1.5], [0, 0, 0]]
    assert advantages(groups, "group")[0, 2] == pytest.approx(1.5 / (np.std([1, 4], ddof=1) + 1e-4))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tensor_parallel_size": 2, "sequence_parallel_size": 1}, "does not work with tensor_parallel_size"),
        ({"temperature": 0}, "needs a temperature above 0"),
        ({"reward_weights": [1, 2]}, "one number for each of reward_funcs"),
        ({"loss_type": "bnpo"}, "micro-batch"),
        ({"max_resample_times": 0}, "max_resample_times"),
    ],
)
def test_what_is_not_built_is_refused_by_name(keys, message):
    with pytest.raises(UserError, match=message):
        commands.config_of(**RUN | keys)


def test_the_result_answers_exports_and_starts_another_run(tiny, dataset, tmp_path):
    run = RUN | dataset(VARYING) | {"model_name_or_path": tiny("qwen2"), "max_steps": 1, "beta": 0.1}
    commands.train(tmp_path / "out", **run)
    merged = commands.export(tmp_path / "merged", model_name_or_path=tmp_path / "out")
    logits = commands.chat("What is A?", output_dir=tmp_path / "out", **run)
    assert logits == pytest.approx(commands.chat("What is A?", model_name_or_path=merged), abs=1e-4)
    assert logits != pytest.approx(commands.chat("What is A?", model_name_or_path=tiny("qwen2")), abs=1e-4)
    predicted = commands.predict(tmp_path / "answers", output_dir=tmp_path / "out", **run)
    assert predicted.watched[0] == pytest.approx(logits, abs=1e-4)
    (line,) = commands.train(tmp_path / "next", **run | {"model_name_or_path": tmp_path / "out"})
    assert line["kl"] < 1e-9 < line["grad_norm"]
