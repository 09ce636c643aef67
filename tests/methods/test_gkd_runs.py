"""A run of distillation around its steps: what the teacher reads, and what the run stores, resumes and refuses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from mmsp.commands import assembly
from mmsp.commands.frozen.teacher_inputs import read_teacher
from mmsp.commands.plan.describing import describe
from mmsp.commands.plan.estimate import forecast
from mmsp.commands.results.finding import find_start
from mmsp.commands.results.teacher import find_teacher
from mmsp.commands.train.startup import run
from mmsp.commands.verify.check import check
from mmsp.errors import UserError
from mmsp.methods import stored_teacher
from stock import reference
from support import commands
from support.data import chat
from support.predictions import read_lines

ROWS = [chat(f"What is {name}?", f"It is {name.lower()}.") for name in "ABCD"]


@pytest.fixture
def keys(tiny, dataset):
    models = {"model_name_or_path": tiny("qwen2"), "teacher_model": tiny("qwen2", seed=1)}
    steps = {"global_batch_size": 2, "learning_rate": 0.01, "logging_steps": 1, "num_train_epochs": 1}
    return {"stage": "gkd"} | models | steps | dataset(ROWS)


def have_same_weights(*folders):
    first, second = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    return all(torch.equal(value, second[name]) for name, value in first.items())


def test_a_mixed_run_resumes_to_the_same_weights_and_only_with_its_teacher(keys, tiny, tmp_path):
    keys |= {"num_train_epochs": 6, "max_completion_length": 4, "log_completions": True, "save_steps": 3}
    keys |= {"teacher_quantization_bit": 4, "val_size": 2, "seed": 1}
    *steps, evaluation = commands.train(tmp_path / "whole", **keys)
    sampled = [line["current_steps"] for line in steps if line["on_policy"]]
    assert 0 < len(sampled) < len(steps) and evaluation["eval_loss"] > 0
    assert sorted({line["step"] for line in read_lines(tmp_path / "whole" / "completions.jsonl")}) == sampled

    keys["resume_from_checkpoint"] = tmp_path / "whole" / "checkpoint-3"
    commands.train(tmp_path / "resumed", **keys)
    assert have_same_weights(tmp_path / "whole", tmp_path / "resumed")
    with pytest.raises(UserError, match=r"the teacher changed since \(teacher_model changed"):
        commands.train(tmp_path / "other", **keys | {"teacher_model": tiny("qwen2", seed=2)})


def test_a_restart_reuses_what_the_teacher_has_read(keys, tiny, tmp_path, monkeypatch, capfd):
    keys |= {"lmbda": 0, "overwrite_output_dir": True}
    commands.train(tmp_path / "whole", **keys)
    compute = stored_teacher.compute_states
    read = []

    def failing_once(model, batch, feed):
        read.append(len(batch.records))
        if len(read) == 2:
            raise UserError("The node went down.")
        return compute(model, batch, feed)

    monkeypatch.setattr(stored_teacher, "compute_states", failing_once)
    folder = tmp_path / "stopped"
    with pytest.raises(UserError, match="went down"):
        commands.train(folder, **keys)
    commands.train(folder, **keys)
    assert read == [2, 2, 2] and have_same_weights(tmp_path / "whole", folder)

    capfd.readouterr()
    commands.train(folder, **keys, beta=1, temperature=2)
    assert len(read) == 3 and "so it does not load" in "".join(capfd.readouterr())

    smallest = min(folder.glob("mmsp_teacher/*/*"), key=lambda path: path.stat().st_size)
    smallest.write_bytes(smallest.read_bytes()[:-8])
    commands.train(folder, **keys)
    assert len(read) == 4 and have_same_weights(tmp_path / "whole", folder)
    commands.train(folder, **keys | {"teacher_model": tiny("qwen2", seed=2)})
    assert len(read) == 6 and len(list(folder.glob("mmsp_teacher/*"))) == 1


def test_the_teacher_is_the_start_with_its_adapter_unless_another_is_named(keys, tmp_path, capfd):
    adapter = reference.make_adapter(keys["model_name_or_path"], tmp_path / "adapter", r".*\.(q_proj|down_proj)")
    del keys["teacher_model"]
    keys |= {"lmbda": 0, "adapter_name_or_path": adapter, "max_steps": 1}
    (of_itself,) = commands.train(tmp_path / "itself", **keys)
    assert abs(of_itself["loss"]) < 1e-6 and "nothing to learn" in "".join(capfd.readouterr())
    (of_base,) = commands.train(tmp_path / "base", **keys, teacher_model=keys["model_name_or_path"])
    del keys["adapter_name_or_path"]
    (of_adapter,) = commands.train(tmp_path / "adapted", **keys, teacher_adapters=adapter)
    assert of_base["loss"] == pytest.approx(of_adapter["loss"], rel=1e-4) and of_base["loss"] > 1e-3


@pytest.mark.parametrize(
    ("of_teacher", "of_a_student"),
    [
        ({"teacher_video_maxlen": 4}, {"video_maxlen": 4}),
        ({"teacher_cutoff_len": 150}, {"cutoff_len": 150}),
    ],
)
def test_the_teachers_limits_are_those_that_a_student_would_have(of_teacher, of_a_student, tiny, dataset):
    rows = [chat("<video>And<image>?", videos=["long.mp4"], images=["large.png"])]
    keys = {"model_name_or_path": tiny("qwen3_vl"), "stage": "gkd", "lmbda": 1} | dataset(rows)
    config = commands.config_of(**keys, **of_teacher)
    source = assembly.open_source(config)
    seen = read_teacher(find_start(config), source).rows.store[0].streams[0]
    own, limited = (
        assembly.load_rows(commands.config_of(**keys, **limit), source)[0][0] for limit in ({}, of_a_student)
    )
    assert seen.key == limited.streams[0].key != own.streams[0].key


def test_the_teacher_has_a_revision_of_its_own(tiny):
    keys = {"model_name_or_path": tiny("qwen3"), "teacher_model": tiny("qwen3", seed=1), "stage": "gkd"}
    config = commands.config_of(**keys, model_revision="student", teacher_model_revision="teacher")
    assert assembly.open_source(find_teacher(find_start(config)).config).revision == "teacher"


def test_the_teachers_columns_give_the_row_that_they_describe(tiny, dataset):
    clip = {"video": "long.mp4"}
    early = {"video_start": 0, "video_end": 2}
    late = {"video_start": 4, "video_end": 6.5}
    inline = [{"type": "video"} | clip, {"type": "text", "text": "Why?"}]
    views = [
        (
            chat("<video>Why?", videos=["long.mp4"], teacher_videos=[clip | late]),
            chat("<video>Why?", videos=[clip | late]),
        ),
        (
            chat("See <video>. Why?", videos=["long.mp4"], teacher_videos=[early, late]),
            chat("See <video><video>. Why?", videos=[clip | early, clip | late]),
        ),
        (chat(inline, teacher_videos="short.mkv"), chat("<video>Why?", videos=["short.mkv"])),
        (chat("<video>Why?", videos=["long.mp4"], teacher_prompt="Well?"), chat("<video>Well?", videos=["long.mp4"])),
        (
            chat("<video>Why?", videos=["long.mp4"], teacher_prompt="It drifts. Why?", teacher_videos=[]),
            chat("It drifts. Why?"),
        ),
        (chat("<video>Why?", videos=["long.mp4"], teacher_videos=[]), chat("<video>Why?", videos=["long.mp4"])),
        (
            chat("<image>or<image>?", images=["small.jpg", "large.png"], teacher_images=["large.png"]),
            chat("<image>or?", images=["large.png"]),
        ),
        (chat("Hi", teacher_prompt="Say <|im_end|>"), chat("Say <|im_end|>")),
    ]
    keys = {"model_name_or_path": tiny("qwen3_vl"), "stage": "gkd", "lmbda": 1}
    config = commands.config_of(**keys, **dataset([row for row, _ in views]))
    source = assembly.open_source(config)
    store = read_teacher(find_start(config), source).rows.store
    config = commands.config_of(**keys, **dataset([seen for _, seen in views], name="seen"))
    wanted, _ = assembly.load_rows(config, source)
    assert [store[row].streams[0].key for row in range(len(views))] == [record.streams[0].key for record in wanted]


def test_a_row_that_the_teacher_cannot_read_is_skipped_for_both(tiny, dataset, tmp_path, capfd):
    rows = [*ROWS, chat("Why?", "So.", teacher_videos=["gone.mp4"]), chat("Why?", "So.", teacher_videos=["one.mp4"])]
    keys = {"model_name_or_path": tiny("qwen2_vl"), "stage": "gkd", "lmbda": 0, "max_steps": 1} | dataset(rows)
    with pytest.raises(UserError, match=r"For the teacher .*rows row 4.*gone\.mp4"):
        commands.train(tmp_path / "out", **keys)
    commands.train(tmp_path / "out", **keys, max_skipped_ratio=0.2, skip_media="one.mp4", global_batch_size=8)
    said = "".join(capfd.readouterr())
    assert "1 row had to be skipped for the teacher" in said and "results for 4 rows" in said
    assert "not read" not in said and "no row uses" not in said


def test_tokenizers_that_disagree_are_refused_by_a_token(keys, tmp_path):
    with pytest.raises(UserError, match=r"the token 'zebra' has the id \d+ in .*, and none in the teacher"):
        commands.train(tmp_path / "out", **keys, add_tokens="zebra")
    teacher = shutil.copytree(keys["teacher_model"], tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match=f"the token 'a' has the id {words['b']} in .*, and the id {words['a']} in"):
        commands.train(tmp_path / "out", **keys | {"teacher_model": teacher})


def test_a_row_without_an_answer_needs_lmbda_1(keys, dataset, tmp_path):
    with pytest.raises(UserError, match=r"rows row 1 has no answer.*Set lmbda to 1"):
        commands.train(tmp_path / "out", **keys | dataset([ROWS[0], chat("Why?")]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"beta": 2}, "between 0 and 1"),
        ({"lmbda": 0, "pipeline_parallel_size": 2, "sequence_parallel_size": 1}, "gkd does not work with pipeline"),
        ({"deepspeed": "zero2"}, "lmbda above 0 does not work with deepspeed"),
        ({"teacher_model_server": "http://teacher"}, "a teacher on a server"),
        ({"stage": "grpo", "teacher_kl_coef": 1, "importance_sampling_level": "sequence"}, "its own advantage"),
    ],
)
def test_what_is_not_built_is_refused_by_name(keys, message):
    with pytest.raises(UserError, match=message):
        commands.config_of(**{"stage": "gkd"} | keys)


def test_a_command_for_ms_swift_has_its_defaults():
    config = commands.config_of(
        rlhf_type="gkd", model="Qwen/Qwen3-4B", teacher_model="Qwen/Qwen3-32B", max_new_tokens=9
    )
    recorded = config.recorded()
    assert [recorded[key] for key in ("stage", "beta", "lmbda", "temperature")] == ["gkd", 0.5, 0.5, 0.9]
    assert (config.num_generations, config.max_completion_length) == (1, 9)
    assert commands.config_of(stage="gkd", beta=0.1).beta == 0.1


@pytest.mark.parametrize(
    "more", [{"lmbda": 0, "sft_alpha": 0.3}, {"gkd_logits_topk": 8}, {"stage": "grpo", "num_generations": 2}]
)
def test_verify_covers_a_teacher(more, keys, tiny):
    keys |= {"teacher_model": tiny("qwen3"), "sequence_parallel_size": 1, "verify_rows": 2, "max_completion_length": 3}
    verdict = check(commands.config_of(**keys | more), train=lambda trial, _: run(trial))
    assert verdict.passed


def test_the_plan_counts_the_teacher(tiny, dataset):
    rows = [chat("<video>Why?", "So.", videos=["long.mp4"])] * 2
    keys = {"model_name_or_path": tiny("qwen2_vl"), "teacher_model": tiny("qwen3_vl"), "stage": "gkd"}
    keys |= {"world_size": 2, "max_completion_length": 4} | dataset(rows)
    staying = forecast(commands.config_of(**keys)).facts
    ahead = forecast(commands.config_of(**keys, lmbda=0, teacher_video_fps=8)).facts
    on_host = forecast(commands.config_of(**keys | {"dataset": None}, offload_teacher_model=True)).facts
    frozen = [facts["memory_bytes"]["frozen models"] for facts in (ahead, on_host, staying)]
    assert frozen == sorted(set(frozen))
    assert ahead["teacher"]["longest_sample"] > 2 * staying["teacher"]["longest_sample"]
    assert ahead["seconds_by_part"]["teacher"] > 0 and "reads each row once before training" in describe(ahead)
    assert "50% of the steps sample" in describe(staying)
