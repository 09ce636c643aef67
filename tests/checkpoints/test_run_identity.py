"""A run knows what it is: what it refuses to resume with, what it announces, and what it does not mind."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from mmsp import preprocess
from mmsp.checkpoints.format import read_checkpoint
from mmsp.checkpoints.output_dir import read_run
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp.export import export
from mmsp_processors.media.synthetic import write_video
from stock import curves, reference
from stock.preferences import pair
from support import faults, watchers
from support.data import TEXT_ROWS, chat, pictures
from support.runs import flags, train

pytestmark = pytest.mark.ranks

VL = "qwen2_5_vl"
STEPS = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 4, "save_steps": 2, "global_batch_size": 1}
STEPS |= {"disable_shuffling": True, "watch": watchers.said}


@pytest.fixture
def job(tiny, tmp_path):
    """The keys of a run on four clips of its own, a step each, with a model of its own."""
    (tmp_path / "data/clips").mkdir(parents=True)
    for number in range(4):
        write_video(tmp_path / f"data/clips/{number}.mp4", pictures(12, seed=number))
    rows = [pair("<video>", "Noise.", "A cat.", videos=[f"clips/{number}.mp4"]) for number in range(4)]
    (tmp_path / "data/rows.json").write_text(json.dumps(rows))
    model = shutil.copytree(tiny(VL), tmp_path / "model")
    return STEPS | {
        "model": model,
        "folder": tmp_path / "out",
        "dataset": str(tmp_path / "data/rows.json"),
        "stage": "dpo",
    }


def said(result):
    return "\n".join(result.watched[0])


def test_a_finished_run_stays_as_it_is(tiny, dataset, tmp_path):
    run = partial(train, 1, tiny("qwen3"), tmp_path / "out", **dataset(TEXT_ROWS) | STEPS)
    run()
    files = {path: path.read_bytes() for path in (tmp_path / "out").iterdir() if path.is_file()}
    again = said(run(engine="replicated", logging_steps=3))
    assert "already finished" in again and "Saved" not in again
    with pytest.raises(UserError, match=r"learning_rate changed from 0.001 to 0.5. To train on, raise"):
        run(learning_rate=0.5)
    with pytest.raises(UserError, match=r"video_max_pixels changed from 65536 to 4096.*overwrite_output_dir"):
        run(video_max_pixels=4096)
    assert files == {path: path.read_bytes() for path in files}
    longer = run(max_steps=5, learning_rate=0.002)
    assert "learning_rate changed from 0.001 to 0.002" in said(longer) and longer.log[-1]["lr"] == 0.002
    assert {"after_step": 4, "key": "max_steps", "before": 4, "after": 5} in read_run(longer.folder)["changes"]


def test_a_token_without_an_embedding_is_named(tiny, dataset, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    (tokenizer := AutoTokenizer.from_pretrained(folder)).add_tokens(["<seg>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    with pytest.raises(UserError, match=r"the token <seg>.*has embeddings for only"):
        train(1, folder, tmp_path / "out", **dataset([chat("Where?", "<seg>")]))


def test_a_run_that_trains_nothing_saves_nothing(tiny, dataset, tmp_path):
    with pytest.raises(UserError, match="No step changed the weights"):
        train(1, tiny("qwen3"), tmp_path / "out", skip_rows="rows:0", **dataset(TEXT_ROWS[:1]))
    assert not (tmp_path / "out/config.json").exists()


def edit_json(path, change):
    path.write_text(json.dumps(change(values := json.loads(path.read_text())) or values))


def change_one_value(path, part):
    tensors = load_file(path)
    next(tensor for name, tensor in tensors.items() if part in name).view(-1)[-7] += 1
    save_file(tensors, path, metadata={"format": "pt"})


def test_what_changed_is_refused_and_what_moved_is_not(job, tmp_path):
    adapter = reference.make_adapter(job["model"], tmp_path / "adapter")
    job |= {"finetuning_type": "lora", "adapter_name_or_path": str(adapter)}
    batches = curves.in_order(json.loads(Path(job["dataset"]).read_text()), job)
    start = shutil.copytree(job["model"], tmp_path / "start")
    reference.load_with_adapter(start, adapter).merge_and_unload().save_pretrained(start)
    whole = curves.dpo(reference.load_with_adapter(job["model"], adapter), start, batches, job, tmp_path / "data")
    train(1, **job | {"max_steps": 2})
    changes = {
        "the model's weights changed": ("model/model.safetensors", partial(change_one_value, part="1.mlp.up_proj")),
        "the model's config.json changed": (
            "model/config.json",
            partial(edit_json, change=lambda config: config["text_config"].update(rms_norm_eps=0.1)),
        ),
        "the adapter changed": ("adapter/adapter_model.safetensors", partial(change_one_value, part="lora_B")),
        r"0\.mp4 has changed since the run reached it": (
            "data/clips/0.mp4",
            partial(write_video, pictures=pictures(12, seed=9)),
        ),
        "the dataset or its media changed": ("data/rows.json", partial(edit_json, change=lambda rows: rows[::-1])),
    }
    for message, (name, change) in changes.items():
        original = (tmp_path / name).read_bytes()
        change(tmp_path / name)
        with pytest.raises(UserError, match=message):
            train(1, **job)
        (tmp_path / name).write_bytes(original)
    for name in ("model", "adapter", "data"):
        shutil.copytree(tmp_path / name, tmp_path / "moved" / name, copy_function=shutil.copyfile)
        shutil.rmtree(tmp_path / name)
    moved = {"model": "model", "adapter_name_or_path": "adapter", "dataset": "data/rows.json"}
    log = train(1, **job | {key: str(tmp_path / "moved" / name) for key, name in moved.items()}).log
    assert [line["loss"] for line in log] == pytest.approx([line["loss"] for line in whole], rel=1e-5)


def test_a_clip_replaced_before_its_step_gets_new_reference_sums(job, tmp_path):
    job |= {"learning_rate": 0, "max_steps": 4}
    stop = partial(faults.in_step, 2, 0, signal.SIGTERM)
    faults.suffer(1, fault=stop, **{key: value for key, value in job.items() if key != "watch"})
    write_video(tmp_path / "data/clips/2.mp4", pictures(12, seed=9))
    write_video(tmp_path / "data/clips/3.mp4", pictures(40, 84, 56))
    result = train(1, **job)
    assert "2.mp4 has changed. No step has used it yet" in said(result)
    assert [line["loss"] for line in result.log] == pytest.approx([torch.tensor(2.0).log().item()] * 4, abs=1e-6)
    assert result.log[3]["tokens"] > result.log[2]["tokens"]
    assert "already finished" in said(train(2, **job))
    (result.folder / "model.safetensors").unlink()
    assert "Saved the model" in said(train(1, **job))
    change_one_value(job["model"] / "model.safetensors", "1.mlp.up_proj")
    with pytest.raises(UserError, match=r"not trained on what is now .* the model's weights changed"):
        export(load_config(resume_from_checkpoint=f"{result.folder}/checkpoint-4", export_dir=f"{tmp_path}/export"))
    export(load_config(output_dir=str(result.folder), export_dir=str(tmp_path / "export")))  # It needs no base.


def test_a_replaced_clip_that_would_repack_the_rows_is_refused(job, tmp_path):
    rows = [chat("<video>", "Noise.", videos=[f"clips/{number}.mp4"]) for number in range(4)]
    (tmp_path / "data/rows.json").write_text(json.dumps(rows))
    job |= {"stage": "sft", "packing": True, "cutoff_len": 80}
    train(1, **job | {"max_steps": 1})
    write_video(tmp_path / "data/clips/3.mp4", pictures(40))
    with pytest.raises(UserError, match="the order of the rows"):
        train(2, **job)


def test_a_run_that_failed_in_its_last_evaluation_ends_with_skip_media(job, tmp_path):
    shutil.copy(tmp_path / "data/clips/0.mp4", clip := tmp_path / "data/clips/held_out.mp4")
    rows = [pair("<video>", "Yes.", "No.", videos=[f"clips/{name}.mp4"]) for name in ("held_out", "1")]
    (tmp_path / "data/eval.json").write_text(json.dumps(rows))
    job |= {"eval_dataset": str(tmp_path / "data/eval.json"), "max_steps": 1, "feature_cache_gb": 0}
    with pytest.raises(UserError, match=r"held_out\.mp4.*skip_media"):
        train(1, **job | {"watch": partial(at_start, clip.unlink)})
    assert "eval_loss" in train(1, **job, skip_media="clips/held_out.mp4").log[-1]


def test_a_lora_dpo_run_on_video_of_format_1_resumes_in_place(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/video_run", tmp_path / "run")
    keys = json.loads((folder / "expected.json").read_text())
    losses = keys.pop("losses")
    log = train(2, folder / "model", folder / "out", dataset=str(folder / "rows.json"), **keys).log
    assert [line["loss"] for line in log] == pytest.approx(losses, rel=1e-4)


def at_start(action):
    from mmsp.trainer.trainer import Trainer

    faults.at_call(Trainer, "train", 1, 0, action)
    return watchers.said()


def test_a_clip_replaced_under_a_live_run_is_named(job, tmp_path):
    clip = tmp_path / "data/clips/3.mp4"
    job |= {"feature_cache_gb": 0, "watch": partial(at_start, partial(write_video, clip, pictures(40, 84, 56)))}
    with pytest.raises(UserError, match=r"3\.mp4 has changed since it was preprocessed.*resumes from checkpoint-3"):
        train(1, **job)


def test_a_deleted_clip_can_be_skipped_whatever_came_between(job, tmp_path):
    job |= {"feature_cache_gb": 0, "tokenized_path": str(tmp_path / "store"), "overwrite_cache": True}
    with pytest.raises(UserError, match=r"2\.mp4 does not exist"):
        train(1, **job | {"watch": partial(at_start, (tmp_path / "data/clips/2.mp4").unlink)})
    with pytest.raises(UserError, match=r"2\.mp4 does not exist.*skip_media"):
        train(1, **job)
    keys = {key: job[key] for key in ("dataset", "stage", "tokenized_path")} | {"model_name_or_path": job["model"]}
    assert preprocess.main([*flags(keys), "cutoff_len=8192", "check_media=true", "max_skipped_ratio=1"]) == 0
    (tmp_path / "data/rows.json").touch()
    (tmp_path / "eval.json").write_text(json.dumps([pair("Hi", "Yes.", "No.")]))
    job["eval_dataset"] = str(tmp_path / "eval.json")
    result = train(1, **job, skip_media="clips/2.mp4,clips/dog.mp4", skip_rows="rows:1")
    assert [line["current_steps"] for line in result.log] == [1, 2, 4, 4] and "eval_loss" in result.log[-1]
    assert "skip_media lists clips/dog.mp4, which no row uses" in said(result) and "lists clips/2" not in said(result)
    assert "skip_rows lists rows:1, which is no row" in said(result)


def test_no_digit_of_a_checkpoints_manifest_can_change_unnoticed(tiny, dataset, tmp_path, capsys):
    folder = train(1, tiny("qwen3"), tmp_path / "out", **dataset(TEXT_ROWS) | STEPS).folder
    path = folder / "checkpoint-4/checkpoint.json"
    text = path.read_text()
    for place in (place for place, character in enumerate(text) if character.isdigit()):
        path.write_text(f"{text[:place]}{int(text[place]) ^ 1}{text[place + 1 :]}")
        assert read_checkpoint(path.parent) == "checkpoint.json has changed since it was written"
    edit_json(folder / "mmsp_run.json", lambda run: run.update(finished=False))
    config = load_config(output_dir=str(folder), export_dir=str(tmp_path / "export"), default_system="New.")
    assert export(config).name == "checkpoint-2"
    errors = capsys.readouterr().err
    assert "checkpoint-4 is damaged" in errors and "default_system changed from unset to New." in errors
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/checkpoint-2", tmp_path / "checkpoint-2")
    edit_json(old / "checkpoint.json", lambda manifest: manifest.update(step=3))
    assert isinstance(read_checkpoint(old), str)


def test_fp16_resumes_with_its_loss_scale_and_a_new_folder_is_a_new_tracked_run(tiny, dataset, tmp_path):
    (config := tmp_path / "ds.json").write_text(json.dumps({"fp16": {"initial_scale_power": 22, "hysteresis": 1}}))
    keys = dataset(TEXT_ROWS) | STEPS | {"fp16": True, "deepspeed": str(config), "max_steps": 10, "save_steps": 8}
    keys |= {"watch": watchers.allow_fp16}
    whole = train(1, tiny("qwen3"), tmp_path / "whole", **keys)
    resumed = train(
        1, tiny("qwen3"), tmp_path / "out", resume_from_checkpoint=str(whole.folder / "checkpoint-8"), **keys
    )
    assert "grad_norm" not in whole.log[0]
    assert resumed.log[-1]["grad_norm"] == pytest.approx(whole.log[-1]["grad_norm"], rel=1e-3)
    applied = [
        batch for batch, line in zip(curves.in_order(TEXT_ROWS, keys), whole.log, strict=True) if "grad_norm" in line
    ]
    wanted = curves.sft(reference.load(tiny("qwen3")), tiny("qwen3"), applied, keys)[-1]
    assert resumed.log[-1]["loss"] == pytest.approx(wanted["loss"], rel=5e-3)
    assert resumed.log[-1]["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=0.02)
    first, second = (
        json.loads((run.folder / "checkpoint-10/log_state.json").read_text())["id"] for run in (whole, resumed)
    )
    assert first != second


def log_on_a_full_disk(path):
    from mmsp.trainer.step import Step

    faults.at_call(Step, "train", 2, 0, lambda: (path.unlink(), os.symlink("/dev/full", path)))


def test_a_disk_that_fills_between_saves_is_named(tiny, dataset, tmp_path):
    log, keys = tmp_path / "out/trainer_log.jsonl", dataset(TEXT_ROWS) | {"max_steps": 3, "learning_rate": 0}
    statuses, (line,) = faults.suffer(2, tiny("qwen3"), tmp_path / "out", partial(log_on_a_full_disk, log), **keys)
    assert statuses == [2, 2] and f"Cannot write {log}: No space left on device" in line


def test_warnings_about_needless_rope_scaling_and_kto_on_one_row(tiny, media, dataset, tmp_path):
    keys = dataset([chat("<video>", "Noise.", videos=["long.mp4"], label=True)], columns={"kto_tag": "label"})
    keys |= {"stage": "kto", "rope_scaling": "yarn", "cutoff_len": 10**6, "watch": watchers.said}
    text = said(train(1, tiny(VL), tmp_path / "out", **keys))
    assert "fits the model's own 32,768 without rope_scaling" in text and "a step of one row has no other" in text


def test_training_names_the_keys_and_columns_that_it_does_not_use(tiny, dataset, tmp_path):
    keys = dataset([TEXT_ROWS[1] | {"mood": "glad"}]) | {"video_fps": 1, "lora_rank": 4, "watch": watchers.said}
    text = said(
        train(1, tiny("qwen3"), tmp_path / "out", global_batch_size=None, gradient_accumulation_steps=2, **keys)
    )
    assert "gradient_accumulation_steps" not in text
    assert "lora_rank changes nothing" in text and "video_fps" in text and "the column mood (1 row) is not read" in text
