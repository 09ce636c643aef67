"""What default keys give, and that a run which began under an earlier default goes on under it."""

import json
import math
import shutil

import pytest
from transformers import AutoProcessor, AutoTokenizer
from transformers.video_utils import load_video

from mmsp.checkpoints.writing import rewrite_files
from mmsp.commands.assembly import load_rows, open_source
from mmsp.commands.plan.describing import describe
from mmsp.commands.plan.estimate import forecast
from mmsp.commands.preview.views import Preview
from mmsp.config import load_config, parse_arguments
from mmsp.errors import UserError
from mmsp_processors.media.synthetic import write_video
from stock import preferences
from support import commands
from support.data import TEXT_ROWS, chat, pictures, write_dataset
from support.predictions import read_lines

VL = "qwen2_5_vl"


def rows_of(**keys):
    config = commands.config_of(**keys)
    return load_rows(config, open_source(config))


def test_nothing_that_is_held_out_is_trained_on(tiny, dataset, media, tmp_path):
    copy = shutil.copy(media / "short.mkv", tmp_path / "copy.mkv")
    clips = ["short.mkv", str(copy), "long.mp4", "long.mp4", *["three.mp4"] * 12]
    rows = [chat(f"<video>{number}?", "Yes.", videos=[clip]) for number, clip in enumerate(clips)]
    rows += [chat(f"<image>{number}?", "Yes.", images=["small.jpg"]) for number in range(2)] + [TEXT_ROWS[1]] * 2
    keys = dataset(rows) | {"model_name_or_path": tiny(VL), "val_size": 1}
    held_out = {tuple(rows_of(seed=seed, **keys)[1].numbers) for seed in range(16)}
    assert held_out == {(0, 1), (2, 3), (16, 17), (18, 19)}
    with pytest.raises(UserError, match="all belong to one video"):
        rows_of(**keys | dataset(rows[4:16]))

    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": f"{n} " * 100}) + "\n" for n in range(4)))
    keys = {"dataset": tmp_path / "texts.jsonl", "stage": "pt", "cutoff_len": 64, "val_size": 0.25}
    training, evaluation = (
        part.by_dataset().popitem()[1] for part in rows_of(model_name_or_path=tiny("qwen2"), **keys)
    )
    assert len(evaluation) == 1 and sorted(training + evaluation) == [0, 1, 2, 3]


def test_a_large_dataset_does_not_hide_a_broken_one(tiny, tmp_path):
    write_dataset(tmp_path, [TEXT_ROWS[1], chat("<image>?", "Gone.", images=["gone.png"])], "test")
    keys = write_dataset(tmp_path, [TEXT_ROWS[1]] * 200) | {"model_name_or_path": tiny(VL), "eval_dataset": "test"}
    with pytest.raises(UserError, match="1 of 2 rows of test are bad"):
        rows_of(**keys)
    assert len(rows_of(skip_media="gone.png", **keys)[1]) == 1
    line = commands.train(tmp_path / "out", max_skipped_ratio=0.5, max_steps=1, **keys)[-1]
    assert (line["eval_samples"], line["eval_skipped_samples"]) == (1, 1)


def test_a_limit_for_training_does_not_cut_a_test_set(tiny, tmp_path, capsys):
    keys = write_dataset(tmp_path, TEXT_ROWS) | {"model_name_or_path": tiny("qwen2"), "eval_dataset": "rows"}
    keys |= {"max_samples": 1}
    assert len(commands.predict(tmp_path / "all", **keys).lines) == 3
    assert len(commands.predict(tmp_path / "own limit", **keys | {"dataset": None}).lines) == 1
    assert (
        commands.predict(tmp_path / "two", max_predict_samples=2, **keys).results["predict_samples_beyond_limit"] == 1
    )
    assert "The scores cover 2 of 3 rows" in capsys.readouterr().err
    line = commands.train(tmp_path / "out", max_steps=1, **keys)[-1]
    assert (line["eval_samples"], line["eval_samples_beyond_limit"]) == (1, 2)


def test_no_score_is_taken_against_an_undesirable_answer(tiny, tmp_path, capsys):
    rows = [chat("Why?", answer, label=answer == "Good.") for answer in ("Bad.", "Good.", "Worse.")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    keys = {"model_name_or_path": tiny("qwen2"), "eval_dataset": tmp_path / "rows.json", "stage": "kto"}
    assert [line["row"] for line in commands.predict(tmp_path / "out", **keys).lines] == [1]
    said = capsys.readouterr().err
    assert "The scores cover 1 of 3 rows" in said and "is not read" not in said


def test_answers_are_greedy_unless_a_key_asks_for_sampling():
    assert not load_config().samples and not load_config(repetition_penalty=1.1).samples
    assert (
        load_config(temperature=0.95).samples and load_config(top_k=5).samples and load_config(do_sample=True).samples
    )
    assert not load_config(do_sample=False, top_p=0.5).samples


def test_max_length_is_never_passed_over():
    assert parse_arguments(["--max_length", "65535"]).cutoff_len == 65535
    assert load_config(cutoff_len=4096, max_length=512).cutoff_len == 4096
    with pytest.raises(UserError, match="max_length is 65535 and cutoff_len is 2048"):
        load_config(cutoff_len=2048, max_length=65535)


@pytest.mark.parametrize(
    ("family", "own", "template"), [("qwen3", "qwen3", "qwen3"), ("qwen3_5_text", "qwen3_8", None)]
)
def test_data_without_thoughts_never_teaches_a_model_to_stop_thinking(family, own, template, with_template, tmp_path):
    keys = {"model_name_or_path": with_template(family, own), "template": template}

    def streams(rows, **more):
        training, _ = rows_of(**write_dataset(tmp_path / "data", rows), **keys, **more)
        return [(training[n].streams[0].text_ids.tolist(), training[n].streams[0].targets) for n in range(len(rows))]

    plain = [chat("Put thoughts in <think> and </think>.", "No."), chat("Why?", "<think>\n\n</think>\n\nSo.")]
    assert streams(plain) == streams(plain, enable_thinking=False) != streams(plain, enable_thinking=True)
    for answer in ({"content": "So.", "reasoning": "Hm."}, {"content": "Hm.</think>So."}):
        mixed = [*plain, {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", **answer}]}]
        assert streams(mixed) == streams([*plain, chat("Why?", "<think>\nHm.\n</think>\n\nSo.")], enable_thinking=True)

    def thinks(folder):
        prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            chat("Hi")["messages"], add_generation_prompt=True, tokenize=False
        )
        return not prompt.endswith("</think>\n\n")

    commands.train(tmp_path / "first", max_steps=1, **write_dataset(tmp_path / "data", plain), **keys)
    keys = write_dataset(tmp_path / "data", mixed) | {"adapter_name_or_path": tmp_path / "first"}
    commands.train(tmp_path / "second", max_steps=1, **keys)
    assert (thinks(tmp_path / "first"), thinks(tmp_path / "second")) == (False, True)


def test_the_real_frame_rate_is_shown_with_the_key_that_holds_it_down(tiny, dataset, tmp_path, capsys):
    keys = dataset([chat("<video>What?", "Noise.", videos=["long.mp4"])]) | {"model_name_or_path": tiny(VL)}
    line = "video_maxlen 4 holds the video below video_fps 2, down to one frame in 1.75 s."
    commands.train(tmp_path / "out", video_maxlen=4, max_steps=1, **keys)
    assert line in capsys.readouterr().err
    commands.predict(output_dir=tmp_path / "out", **keys)
    assert line in capsys.readouterr().err
    config = commands.config_of(video_maxlen=4, world_size=1, **keys)
    preview = Preview(config, tmp_path)
    pages = [preview.view(tab, preview.controls.start) for tab in ("row", "dataset")]
    assert all(line in text for text in (describe(forecast(config).facts), *pages))
    commands.predict(tmp_path / "short", cutoff_len=50, **keys)
    assert "cutoff_len holds the video below video_fps 2" in capsys.readouterr().err
    commands.predict(tmp_path / "whole", **keys)
    assert "below video_fps" not in capsys.readouterr().err


@pytest.mark.parametrize("family", [VL, "qwen3_vl"])
def test_a_result_keeps_the_token_budget_of_its_training(family, tiny, tmp_path):
    write_video(tmp_path / "trained.mp4", pictures(200, 64, 128))
    write_video(tmp_path / "larger.mp4", pictures(200, 192, 256))
    keys = write_dataset(tmp_path, [chat("<video>What?", "Noise.", videos=["trained.mp4"])])
    log = commands.train(tmp_path / "out", model_name_or_path=tiny(family), cutoff_len=160, max_steps=1, **keys)
    processor = AutoProcessor.from_pretrained(commands.export(tmp_path / "export", output_dir=tmp_path / "out"))

    def tokens(clip):
        frames, metadata = load_video(str(tmp_path / clip), backend="pyav")
        question = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What?"}]}
        text = processor.apply_chat_template([question, {"role": "assistant", "content": "Noise."}], tokenize=False)
        inputs = processor(text=[text], videos=[frames], video_metadata=[metadata], do_sample_frames=True)
        return len(inputs["input_ids"][0])

    assert tokens("trained.mp4") == log[0]["tokens"]
    assert 100 < tokens("larger.mp4") <= 160


def as_release_0_1(folder):
    """Takes out of a run what that release did not write."""
    for place in (folder, *folder.glob("checkpoint-*")):
        run = json.loads((place / "mmsp_run.json").read_text())
        del run["model"], run["holds_out_by_path"], run["config"]["inherit_settings"]
        del run["config"]["recognize_datasets"]
        (place / "mmsp_run.json").write_text(json.dumps(run))
        if (place / "checkpoint.json").exists():
            rewrite_files(place, ["mmsp_run.json"], lambda _: None)


def test_a_run_resumes_under_the_defaults_that_it_began_with(with_template, tmp_path):
    model = with_template("qwen3", "qwen3")
    sft = write_dataset(tmp_path, TEXT_ROWS) | {"default_system": "Be brief.", "learning_rate": 0.1}
    commands.train(tmp_path / "sft", model_name_or_path=model, max_steps=1, **sft)
    keys = write_dataset(tmp_path, preferences.TEXT_PAIRS * 2, "pairs", **preferences.PAIR_COLUMNS)
    keys |= {"model_name_or_path": model, "adapter_name_or_path": tmp_path / "sft", "stage": "dpo", "val_size": 1}
    keys |= {"lr_scheduler_type": "constant", "learning_rate": 0.01}
    assert commands.train(tmp_path / "new", max_steps=1, **keys)[0]["loss"] == pytest.approx(math.log(2))

    earlier = {"inherit_settings": False, "val_by_media": False, "enable_thinking": True, "ref_model_adapters": []}
    whole = commands.train(tmp_path / "whole", max_steps=2, **keys, **earlier)
    assert whole[0]["loss"] != pytest.approx(math.log(2), abs=0.01)
    commands.train(tmp_path / "old", max_steps=1, **keys, **earlier)
    as_release_0_1(tmp_path / "old")
    resumed = commands.train(tmp_path / "old", max_steps=2, **keys)
    assert [resumed[-2]["loss"], resumed[-1]["eval_loss"]] == pytest.approx([whole[-2]["loss"], whole[-1]["eval_loss"]])
    assert read_lines(tmp_path / "old/held_out_rows.jsonl") == read_lines(tmp_path / "whole/held_out_rows.jsonl")


def test_a_run_and_its_store_from_before_the_presets_read_their_rows_as_they_did(tiny, media, tmp_path):
    video = str(next(media.glob("*.mp4")))
    files = {
        "mlvu": {"video": video, "duration": 1, "candidates": ["a", "b"], "answer": "a", "question_type": "ego"},
        "letters": {"options": ["red", "green"], "answer": "B"},
    }
    for name, row in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps([row | {"question": "Which?"}]))
    datasets = [str(tmp_path / f"{name}.json") for name in files]
    keys = {"model_name_or_path": tiny("qwen2_vl"), "dataset": datasets, "tokenized_path": tmp_path / "store"}
    (first,) = commands.train(tmp_path / "old", max_steps=1, recognize_datasets=False, **keys)
    as_release_0_1(tmp_path / "old")
    assert len(commands.train(tmp_path / "old", max_steps=2, **keys | {"tokenized_path": None})) == 2
    assert commands.train(tmp_path / "new", max_steps=1, **keys)[0]["loss"] == first["loss"]
    with pytest.raises(UserError, match="its label is an option's letter"):
        commands.train(tmp_path / "asked", max_steps=1, recognize_datasets=True, **keys)


def test_a_result_is_served_with_the_tools_that_it_trained_with(with_template, media, tmp_path):
    """Qwen2.5-VL's own template ignores them."""
    tool = {"type": "function", "function": {"name": "look"}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    row = {"messages": [{"role": "user", "content": "Look."}, call], "tools": [tool]}
    (tmp_path / "rows.json").write_text(json.dumps([row, chat("<image>?", "Noise.", images=["small.jpg"])]))
    keys = {"model_name_or_path": with_template(VL, VL), "dataset": tmp_path / "rows.json", "media_dir": media}
    commands.train(tmp_path / "out", max_steps=1, **keys)
    served, base = (AutoProcessor.from_pretrained(folder) for folder in (tmp_path / "out", keys["model_name_or_path"]))
    trained = served.decode(rows_of(**keys)[0][0].streams[0].text_ids)
    assert "<tools>" in trained and served.apply_chat_template(row["messages"], tools=[tool]) == trained
    plain = TEXT_ROWS[1]["messages"]
    assert served.apply_chat_template(plain) == base.apply_chat_template(plain)
    # The copy of the samples is the training data, and must not be published with the folder.
    assert (tmp_path / "out/mmsp_samples").is_dir() and (tmp_path / "out/.gitignore").read_text() == "mmsp_samples/\n"
