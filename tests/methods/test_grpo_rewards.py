"""Where GRPO's rewards come from: presets, entries, a Python program and a reward model."""

import asyncio
import json
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest

from mmsp import api, preprocess
from mmsp.commands import assembly
from mmsp.config.notices import training_notices
from mmsp.errors import UserError
from stock import reference, rewards
from support import commands, watchers
from support.data import chat, write_dataset
from support.predictions import read_lines
from support.rewards import even_share
from support.runs import flags, train

RUN = {"stage": "grpo", "num_generations": 3, "max_completion_length": 4, "max_steps": 1, "log_completions": True}
EVEN = "support.rewards:even_share"
ROWS = [chat(f"What is {name}?", level=level) for level, name in enumerate("AB")]
CLIPS = [chat("<video>What happens?", videos=["long.mp4"]), chat("<video>Why?", videos=["short.mkv"])]
TIME_R1 = {"video": "three.mp4", "duration": 3, "timestamp": [0.5, 2], "sentence": "She sits.", "qid": "x"}
REASON = {"problem": "Q?\nA. Red\nB. Blue", "data_type": "video", "problem_type": "goal", "videos": "three.mp4"}
REASON |= {"answer": "<answer>A</answer>"}
VIDEO_R1 = {"problem": "How many?", "data_type": "video", "problem_type": "numerical", "path": "three.mp4"}
VIDEO_R1 |= {"solution": "<answer>3</answer>"}


def completions(folder):
    return read_lines(Path(folder) / "completions.jsonl")


def test_each_preset_brings_its_own_rewards(tiny, media, tmp_path):
    files = []
    for name, row in {"time": TIME_R1, "reason": REASON, "video": VIDEO_R1}.items():
        files.append(tmp_path / f"{name}.json")
        files[-1].write_text(json.dumps([row]))
    keys = RUN | {"model_name_or_path": tiny("qwen2_vl"), "dataset": list(map(str, files)), "media_dir": media}
    keys |= {"global_batch_size": 3, "cutoff_len": 4096}
    with pytest.raises(UserError, match=r"has 2 numbers.*: time_r1_iou_v2, format, choice_accuracy, video_r1\.$"):
        commands.train(tmp_path / "out", **keys, reward_weights="1,2")
    with pytest.raises(UserError, match="got the same reward"):  # A random model earns nothing.
        commands.train(tmp_path / "out", **keys, reward_weights="1,2,3,4")
    given = {
        Path(line["dataset"]).stem: {name for name, value in line["rewards"].items() if value is not None}
        for line in completions(tmp_path / "out")
    }
    expected = {"time": "time_r1_iou_v2", "reason": "choice_accuracy", "video": "video_r1"}
    assert given == {name: {reward, "format"} for name, reward in expected.items()}


@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        ({}, {}, "the dataset rows brings none. Set reward_funcs"),
        ({"reward_funcs": EVEN}, {}, "only built-in scores. Put your own into the config's reward_funcs"),
        ({"reward_funcs": "fromat"}, {}, "In the reward_funcs of the dataset rows, .* Is format meant"),
        ({}, {"reward_funcs": "miou"}, "Nothing would be rewarded, .* the reward miou needs"),
        ({}, {"reward_funcs": "support.rewards:absent"}, "reward_funcs names support.rewards:absent"),
        ({}, {"reward_funcs": "absent.py:f"}, "reward_funcs names the file absent.py"),
        ({}, {"reward_funcs": {"f": lambda depth: depth}}, "The reward f takes depth"),
        ({}, {"reward_funcs": "a.py:f,b.py:f"}, "two rewards would both be reported as f"),
        ({}, {"reward_funcs": EVEN, "reward_model": ".", "reward_weights": 1}, "then one for reward_model"),
    ],
)
def test_a_run_without_working_rewards_is_refused(entry, keys, message, tiny, dataset, tmp_path):
    with pytest.raises(UserError, match=message):
        api.train(
            model_name_or_path=tiny("qwen2"), output_dir=tmp_path / "out", **RUN, **dataset(ROWS, **entry), **keys
        )


def meeting_rewards():
    """Returns two async functions, each of which returns only once the other has been called too."""
    barrier = asyncio.Barrier(2)

    async def first(completion_ids):
        await barrier.wait()
        return even_share(completion_ids)

    async def second(level):
        await barrier.wait()
        return level

    return [first, second]


def test_functions_of_a_program_and_what_the_run_says_about_rewards(tiny, dataset, tmp_path, capfd):
    keys = RUN | dataset(ROWS) | {"model_name_or_path": tiny("qwen2"), "plot_loss": False, "beta": 0.1}
    keys |= {"reward_funcs": [*meeting_rewards(), "miou"], "reward_timeout": 20, "eval_dataset": "rows"}
    keys |= {"eval_steps": 1, "metric_for_best_model": "eval_rewards/second/mean"}
    result = api.train(output_dir=tmp_path / "out", **keys)
    said = "".join(capfd.readouterr())
    assert "Warning: no row has a label or columns of the kind that the reward miou needs" in said
    assert "is not read" not in said and "The best eval_rewards/second/mean is 0.5000" in said
    assert all(line["rewards"]["second"] == line["row"] for line in completions(result.folder))

    with pytest.raises(UserError, match="this run reports") as refusal:
        api.train(output_dir=tmp_path / "other", **keys | {"metric_for_best_model": "none"})
    (evaluation,) = [line for line in result.log if "eval_loss" in line]
    reported = {name.removeprefix("eval_") for name in evaluation if name.startswith("eval_")}
    accepted = str(refusal.value).partition("reports ")[2].partition(".")[0].split(", ")
    counts = {"samples", "skipped_samples", "runtime", "samples_per_second"}
    assert reported - counts == set(accepted) - {"rewards/miou/mean"}


@pytest.mark.ranks
def test_ranks_call_the_rewards_of_a_program_and_do_not_wait_for_one_that_hangs(tiny, dataset, tmp_path):
    released = threading.Event()

    def slow(completions, trainer_state):
        if trainer_state.global_step:
            released.wait()
        return [0] * len(completions)

    keys = RUN | dataset(ROWS) | {"model_name_or_path": tiny("qwen2"), "sequence_parallel_size": 2, "max_steps": 2}
    keys |= {"reward_funcs": [*meeting_rewards(), slow], "reward_timeout": 2}
    with pytest.raises(UserError, match=r"reward slow did not return within reward_timeout.*checkpoint-1"):
        api.train(output_dir=tmp_path / "out", plot_loss=False, **keys)
    released.set()
    lines = completions(tmp_path / "out")
    assert lines and all(line["reward"] == line["rewards"]["first"] + line["row"] for line in lines)


def test_a_run_from_a_store_gets_the_columns_only_of_unchanged_files(tiny, tmp_path, capsys):
    data = write_dataset(tmp_path / "data", ROWS)
    keys = RUN | {"model_name_or_path": str(tiny("qwen2")), "tokenized_path": str(tmp_path / "store")}
    assert preprocess.main(flags(keys | data)) == 0
    said = capsys.readouterr().out
    assert "Completions: 3 of up to 4 tokens" in said and "the dataset rows brings none" in said
    assert "supervised" not in said and "is not read" not in said
    keys |= {"dataset_dir": data["dataset_dir"], "global_batch_size": 2}
    with_columns = f"{EVEN},support.rewards:of_level"
    commands.train(tmp_path / "out", **keys, reward_funcs=with_columns)
    assert [line["rewards"]["of_level"] - line["row"] for line in completions(tmp_path / "out")] == [0] * 6

    write_dataset(tmp_path / "data", ROWS[::-1])
    with pytest.raises(UserError, match=r"of_level takes level.* its files are missing or have changed"):
        commands.train(tmp_path / "changed", **keys, reward_funcs=with_columns)
    shutil.rmtree(tmp_path / "data")
    commands.train(tmp_path / "gone", **keys, reward_funcs=EVEN)
    texts = [[line["completion"] for line in completions(tmp_path / name)] for name in ("out", "gone")]
    assert texts[0] == texts[1]


def save_judge(model, folder):
    shutil.copytree(model, folder)
    return rewards.add_value_head(folder, width=reference.load(folder).config.text_config.hidden_size)


def assert_stock_rewards(lines, judge, media):
    model = reference.load(judge)
    # mmsp reads a control token's name in a completion as text, and the stock processor cannot.
    plain = [line for line in lines if "<|" not in line["completion"]]
    assert {line["row"] for line in plain} == {0, 1}
    for line in plain:
        row = CLIPS[line["row"]]
        answered = chat(row["messages"][0]["content"], line["completion"], videos=row["videos"])
        expected = rewards.reward(model, judge, reference.model_inputs(judge, answered, media))
        assert line["rewards"]["reward_model"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.ranks
@pytest.mark.parametrize("has_other_tower", [False, True])
def test_a_reward_model_takes_the_frames_of_the_step(has_other_tower, tiny, dataset, media, tmp_path):
    policy = tiny("qwen2_vl")
    judge = save_judge(tiny("qwen2_vl", seed=1) if has_other_tower else policy, tmp_path / "judge")
    keys = RUN | dataset(CLIPS) | {"reward_model": str(judge), "reward_funcs": EVEN, "reward_weights": "1,2"}
    keys |= {"sequence_parallel_size": 2, "freeze_vision_tower": True, "freeze_multi_modal_projector": True, "top_k": 3}
    result = train(2, policy, tmp_path / "out", watchers.work, **keys)
    lines = completions(result.folder)
    assert_stock_rewards(lines, judge, media)
    for line in lines:
        assert line["reward"] == line["rewards"]["even_share"] + 2 * line["rewards"]["reward_model"]
    for work in result.watched:
        decoded = [(path, pair) for path, pairs in work["decoded"] for pair in pairs]
        assert decoded and len(decoded) == len(set(decoded))
        assert len(work["patches"]) == 1 + has_other_tower


def test_a_reward_model_of_another_family_alone(tiny, dataset, media, tmp_path):
    judge = save_judge(tiny("qwen3_vl"), tmp_path / "judge")
    keys = RUN | dataset(CLIPS) | {"model_name_or_path": tiny("qwen2_vl"), "global_batch_size": 2, "top_k": 3}
    capacity = 2**34
    with (
        mock.patch.object(assembly.plans, "device_capacity", return_value=capacity),
        mock.patch.object(assembly, "make_planner", wraps=assembly.make_planner) as make_planner,
    ):
        (line,) = commands.train(tmp_path / "out", **keys, reward_model=judge)
    weight_bytes = 4 * reference.load(judge).num_parameters()
    assert capacity - make_planner.call_args.args[3].memory_bytes == pytest.approx(weight_bytes, rel=0.1)
    assert line["reward"] == line["rewards/reward_model/mean"]
    assert_stock_rewards(completions(tmp_path / "out"), judge, media)
    blind = rewards.add_value_head(shutil.copytree(tiny("qwen2"), tmp_path / "blind"), width=64)
    with pytest.raises(UserError, match=r"reward_model .*blind cannot read rows row 0"):
        commands.train(tmp_path / "other", **keys, reward_model=blind)


def test_the_notices_about_sampling_are_those_of_this_stage():
    sampling = {"do_sample": False, "temperature": 0.7, "top_p": 0.9, "generation_batch_size": 4, "max_new_tokens": 9}
    config = commands.config_of(**RUN, **sampling, reward_model="judge")
    assert [*config.notices, *training_notices(config, sees_media=False)] == [
        "do_sample changes nothing: stage grpo always samples its completions.",
        "max_new_tokens changes nothing: max_completion_length limits a completion.",
    ]
