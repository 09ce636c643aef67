"""`mmsp predict` and `mmsp chat` as a user meets them."""

import os
import subprocess
import sys

import pytest

from mmsp.commands.answer.parts import load_questions
from mmsp.commands.assembly import open_source
from mmsp.config import load_config
from mmsp.console import printable
from mmsp.errors import UserError
from mmsp.generation.answers import Answer, AnswerId
from mmsp.generation.prompts import prompt_ids
from mmsp.scoring.functions import TrainerState
from stock import answers, reference
from support import watchers
from support.data import TEXT_ROWS, chat, write_dataset
from support.predictions import GREEDY, Predictions, predict
from support.runs import command, flags, train


@pytest.mark.ranks
def test_llama_factorys_config_for_predicting(tiny, tmp_path):
    folder, stock = tiny("qwen3_5_text"), reference.load(tiny("qwen3_5_text"))
    adapter = reference.make_adapter(folder, tmp_path / "adapter")
    model = reference.load_with_adapter(folder, adapter)
    prompts = ["One?", "Two?", "Three?", "Four?"]
    said = [
        answers.text(folder, answers.greedy(model, folder, chat(text, "?"), max_new_tokens=4)[0]) for text in prompts
    ]
    assert said[0] != answers.text(folder, answers.greedy(stock, folder, chat(prompts[0], "?"), max_new_tokens=4)[0])
    rows = [
        chat(prompts[0], said[0], Length="long"),
        chat(prompts[1], "No", Length="short"),
        chat(prompts[2], Length="long"),
    ]
    keys = write_dataset(tmp_path, rows, "first") | write_dataset(tmp_path, [chat(prompts[3], "")], "second")
    keys |= {"dataset": None, "eval_dataset": "first,second", "do_predict": True, "predict_with_generate": True}
    keys |= {"model_name_or_path": folder, "adapter_name_or_path": adapter, "output_dir": tmp_path / "out"}
    keys |= GREEDY | {"max_new_tokens": 4, "score_by": "length", "eval_on_each_dataset": True}
    done = command("-m", "mmsp", "train", *flags(keys))
    assert done.returncode == 0, done.stderr
    found = Predictions(tmp_path / "out")
    assert [line["predict"] for line in found.lines] == said
    texts = {"prompt": "user\nTwo?\nassistant\n", "predict": said[1], "label": "No"}
    assert found.lines[1].items() >= {"dataset": "first", "row": 1, "columns": {"length": "short"}, **texts}.items()
    assert [line["label"] for line in found.lines[2:]] == ["", ""]
    matches = {name: value for name, value in found.results.items() if "exact_match" in name}
    assert matches == {
        "predict_exact_match": 0.5,
        "predict_first_exact_match": 0.5,
        "predict_exact_match/length=long": 1,
        "predict_exact_match/length=short": 0,
    }
    assert (
        "predict_exact_match" in done.stdout
        and "2 rows without a label" in done.stderr
        and "not read" not in done.stderr
    )


@pytest.mark.ranks
def test_a_prediction_goes_on_where_it_stopped(tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS) | {"model_name_or_path": tiny("qwen2"), "do_sample": True, "generation_batch_size": 1}
    whole = predict(1, tmp_path, **keys).lines
    journal = tmp_path / "mmsp_answers.jsonl"
    journal.write_bytes(journal.read_bytes()[:-9])
    again = predict(2, tmp_path, watchers.cached_bytes, sequence_parallel_size=2, **keys)
    assert again.lines == whole and len(again.watched[0]) == 1
    with pytest.raises(UserError, match="earlier answers, and the model's weights and top_k changed"):
        predict(1, tmp_path, **keys | {"top_k": 5, "model_name_or_path": tiny("qwen2", seed=1)})
    assert again.lines == whole
    replaced = predict(1, tmp_path, overwrite_output_dir=True, skip_special_tokens=False, cutoff_len=80, **keys).lines
    assert replaced[0]["prompt"].startswith("<|im_start|>user\nTell me") and "rivers" in whole[0]["prompt"]
    assert replaced[0]["prompt"].endswith("user\nAnd lakes?<|im_end|>\n<|im_start|>assistant\n")
    assert (
        replaced[0]["label"] == "They stay where they are.<|im_end|>" and "run to the sea" not in replaced[0]["prompt"]
    )


@pytest.mark.ranks
def test_each_line_names_its_row_and_the_results_count_what_they_cover(tiny, dataset, tmp_path):
    rows = [chat("Which?", "<answer>B</answer>", id="a"), chat("<video>", "C", id="b"), chat("Why?", "So", id=3)]
    keys = dataset([*rows, chat("And?")]) | {"max_skipped_ratio": 0.5, "max_new_tokens": 1}
    keys |= {"model_name_or_path": tiny("qwen2_vl")}
    found = predict(1, tmp_path / "out", watchers.said, **keys)
    assert [(line["row"], line.get("id")) for line in found.lines] == [(0, "a"), (2, 3), (3, None)]
    assert [line.get("label_option") for line in found.lines] == ["B", None, None]
    counts = [found.results[f"predict_{kind}samples"] for kind in ("", "skipped_", "labelled_", "choice_")]
    assert counts == [3, 1, 2, 1]
    assert found.results["predict_answers_without_option"] == (found.lines[0]["option"] is None)
    assert any("cover 2 of 4 rows" in line for line in found.watched[0])


def questions_of(**keys):
    config = load_config(**keys)
    return load_questions(config, open_source(config), None)


def test_special_tokens_are_scored(tiny, dataset):
    keys = dataset([chat("Which way?", "<|right|>")]) | {"add_special_tokens": "<|left|>,<|right|>"}
    questions = questions_of(model_name_or_path=str(tiny("qwen2")), **keys)
    answers = [questions.tokenizer.encode(f"<|{way}|><|im_end|>") for way in ("left", "right")]
    lines = [questions.lines({AnswerId(0, 0): Answer(answer)}, skip_special_tokens=True)[0] for answer in answers]
    scored = questions.metrics.score(lines, [{}, {}], TrainerState()).lines
    assert [(line["predict"], line["scores"]["exact_match"]) for line in scored] == [("", 0), ("", 1)]


@pytest.mark.parametrize("template", [None, "qwen3_vl", "qwen3_8"])
def test_a_label_never_changes_the_prompt(template, tiny, dataset):
    labels = [["Noise."], ["Noise. " * 40], ["<think>Hm.</think>Noise."], []]
    keys = dataset([chat("<video>What happens?", *label, videos=["long.mp4"]) for label in labels])
    keys |= {"template": template, "enable_thinking": None, "cutoff_len": 120}
    questions = questions_of(model_name_or_path=str(tiny("qwen2_5_vl")), **keys)
    records = [questions.rows[place] for place in range(len(labels))]
    prompts = {(tuple(prompt_ids(record.streams[0])), len(record.media[0].frames)) for record in records}
    assert len(prompts) == 1


@pytest.mark.ranks
def test_another_programs_predictions_are_refused_and_stay(tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS) | {"model_name_or_path": tiny("qwen2"), "overwrite_output_dir": True}
    theirs = {
        "generated_predictions.jsonl": '{"prompt": "Hi", "predict": "Hello", "label": "Hey"}\n',
        "predict_results.json": '{"predict_bleu-4": 1.5, "predict_steps_per_second": 2}',
    }
    folders = [tmp_path / "predictions", tmp_path / "results", tmp_path / "used by both"]
    predict(1, folders[2], **keys)
    names = [["generated_predictions.jsonl"], ["predict_results.json"], list(theirs)]
    for folder, own_names in zip(folders, names, strict=True):
        folder.mkdir(exist_ok=True)
        for name in own_names:
            (folder / name).write_text(theirs[name])
        with pytest.raises(UserError, match=f"holds {' and '.join(own_names)}, which mmsp did not write"):
            predict(1, folder, **keys)
        assert [(folder / name).read_text() for name in own_names] == [theirs[name] for name in own_names]


@pytest.mark.ranks
def test_a_sharded_checkpoint_answers_with_its_runs_settings(tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS)
    trained = {"default_system": "Be brief.", "learning_rate": 0.1, "save_steps": 1}
    folder = train(2, tiny("qwen2"), tmp_path / "run", **keys, **trained).folder
    model = reference.load(folder)
    expected = [answers.greedy(model, folder, row)[0] for row in TEXT_ROWS]
    assert (
        predict(2, tmp_path / "a", model_name_or_path=folder / "checkpoint-1", engine="fsdp", **keys).tokens == expected
    )
    assert predict(1, tmp_path / "b", model_name_or_path=tiny("qwen2"), output_dir=folder, **keys).tokens == expected
    with pytest.raises(
        UserError, match=r"sharded checkpoint, .* Export it first: mmsp export resume_from_checkpoint=.*-1 "
    ):
        train(1, folder / "checkpoint-1", tmp_path / "next", finetuning_type="lora", **keys)


@pytest.mark.ranks
def test_mistakes_are_named(tiny, dataset, tmp_path):
    keys = dataset([chat("Hi", "Hello", id=number) for number in range(101)]) | {"model_name_or_path": tiny("qwen2")}
    for own, message in (
        ({"score_by": "duration"}, "no row of rows has a value in that column"),
        ({"score_by": "id"}, "101 values"),
        ({"stage": "pt"}, "stage pt does not answer"),
        ({"stage": "rm"}, "has no value head"),
    ):
        with pytest.raises(UserError, match=message):
            predict(1, tmp_path, **keys, **own)
    with pytest.raises(UserError, match="need eval_steps or eval_strategy"):
        load_config(load_best_model_at_end=True, val_size=1)
    assert load_config(do_sample=False, top_k=3).notices == ("top_k changes nothing: do_sample is false.",)


@pytest.mark.ranks
def test_a_chat_reads_the_video_once_and_remembers_the_questions(tiny, media):
    folder = tiny("qwen4_moe")
    model, long = reference.load(folder), "And then? " * 30

    def said(*texts):
        row = chat(f"<video>{texts[0]}", *texts[1:], "?", videos=["long.mp4"])
        return answers.text(folder, answers.greedy(model, folder, row, media, max_new_tokens=6)[0])

    first = said("What happens?")
    expected = [first, said("What happens?", first.strip(), long.strip()), said("Why?")]
    keys = {"model_name_or_path": folder, "video": media / "long.mp4", "sequence_parallel_size": 2}
    arguments = [sys.executable, "-m", "mmsp", "chat", *flags(keys | GREEDY | {"max_new_tokens": 6})]
    done = subprocess.run(
        arguments,
        input=f"What happens?\n\n{long}\nclear\nWhy?\n",
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 0 and done.stderr.count("Read the video") == 1, done.stderr
    shown = [part.partition("\n\nUser: ")[0] for part in done.stdout.split("Assistant: ")[1:]]
    assert shown == ["\n".join(printable(line.expandtabs(4)) for line in text.split("\n")) for text in expected]
