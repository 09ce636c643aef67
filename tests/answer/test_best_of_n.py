"""The best samples of a prediction become datasets, from which training gets the prediction's own prompts."""

import base64
import json
import re
import shlex
import shutil
from dataclasses import replace
from unittest import mock

import pytest

from mmsp import api
from mmsp.commands import assembly
from mmsp.commands.answer.parts import load_questions
from mmsp.config import parse_arguments
from mmsp.errors import UserError
from mmsp.generation.answering import Answerer
from mmsp.generation.answers import Answer
from mmsp.generation.prompts import prompt_ids
from mmsp.scoring.best_of_n import Candidate, LeftOut, Ranking
from support.data import MEDIA_ROWS, chat
from support.predictions import read_lines

END = "<|im_end|>"
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}
WITH_TOOLS = {
    "tools": [{"name": "look", "parameters": {"type": "object"}}],
    "messages": [
        {"role": "system", "content": "Use tools."},
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "reasoning_content": "I should.", "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "One"},
        {"role": "tool", "content": "Two"},
        {"role": "assistant", "content": "So."},
    ],
}
ROWS = [
    *MEDIA_ROWS,
    WITH_TOOLS,
    chat("<video>When?", "Now.", videos=[{"path": "long.mp4", "video_start": 1.5, "video_end": 5, "fps": 3}]),
    chat("<video>Which?", "That.", videos=[{"path": "long.mp4", "nframes": 6}], subtitles="a.srt", subtitle_offset=1),
    chat("<video>Frames?", "Yes.", videos=[["large.png"] * 3]),
    chat("<image>Is <ref-object> in <bbox>?", "<bbox>", images=["large.png"])
    | {"objects": {"ref": ["a cat"], "bbox": [[10, 20, 100, 120], [1, 2, 3, 4]]}},
    chat('<image>What is in {"bbox_2d": [10, 20, 160, 140]}?', "Noise.", images=["large.png"]),
]


def length(completions, **kwargs):
    return [len(completion[0]["content"]) for completion in completions]


def predict_saying(texts, **keys):
    """Every row's samples are these texts."""

    def answers(self, questions, done=()):
        tokens = [questions.tokenizer.encode(text) for text in texts]
        yield {name: Answer(tokens[name.sample]) for name in questions.answer_ids()}

    with mock.patch.object(Answerer, "answers", answers):
        return api.predict(**keys, num_return_sequences=len(texts))


def advised_configs(said, model):
    """Returns a config for each stage, with nothing but the model and the keys that the prediction has named."""
    lines = re.findall("To train on it with the same prompts, set (.*)", said)
    return [parse_arguments([*shlex.split(line), f"model_name_or_path={model}"]) for line in lines]


def media_of(stream):
    return [replace(span, media=replace(span.media, sources=len(span.media.sources))) for span in stream.media_spans]


def assert_same_prompts(keys, said, answers):
    config = api.load_config(**keys)
    source = assembly.open_source(config)
    questions = load_questions(config, source, None).rows
    for trained_config, expected in zip(advised_configs(said, source.name), (answers[:1], answers), strict=True):
        rows, _ = assembly.load_rows(trained_config, source)
        assert len(rows) == len(questions)
        for place in range(len(rows)):
            (question,) = questions[place].streams
            for stream, answer in zip(rows[place].streams, expected, strict=True):
                assert prompt_ids(stream).tolist() == prompt_ids(question).tolist()
                assert media_of(stream) == media_of(question)
                assert source.tokenizer.decode(stream.text_ids[stream.supervised]) == f"{answer}\n"
    return questions


@pytest.mark.parametrize(
    ("family", "own_keys", "opening"),
    [
        ("qwen2_5_vl", {"default_system": "Be brief.", "video_fps": 4, "image_max_pixels": 9000}, ""),
        ("qwen3_vl", {"template": "qwen3_vl", "enable_thinking": True}, "<think>\nHm.\n</think>\n\n"),
        ("qwen3_5", {"template": "qwen3_5", "enable_thinking": True}, "Hm.\n</think>\n\n"),
    ],
)
def test_training_gets_the_prompts_and_frames_of_the_prediction(
    family, own_keys, opening, tiny, media, dataset, tmp_path, capsys
):
    (tmp_path / "a.srt").write_text("1\n00:00:01,000 --> 00:00:09,000\nA voice.\n")
    rows = [row | {"subtitles": str(tmp_path / "a.srt")} if "subtitles" in row else row for row in ROWS]
    as_bytes = f"data:;base64,{base64.b64encode((media / 'small.jpg').read_bytes()).decode()}"
    rows.append(chat("<image>Bytes?", "Yes.", images=[as_bytes]))
    keys = dataset(rows, boxes="pixels", subtitles="prompt") | own_keys | {"model_name_or_path": tiny(family)}
    best, worst = opening + '{"bbox_2d": [11, 22, 33, 44]}' + END, f"{opening}No.{END}"
    samples = [f"{opening}Perhaps.{END}", best, "A long answer that never ends. " * 3, worst]
    folders = {"predict_dir": tmp_path / "out", "best_of_n_dir": tmp_path / "best of n"}
    predict_saying(samples, **keys, **folders, eval_metrics=[length])
    said = capsys.readouterr().err
    assert f"Passing over {len(rows)} answers without an end" in said
    assert_same_prompts(keys, said, [best, worst])
    assert "not read" not in capsys.readouterr().err


def test_a_presets_row_keeps_the_frames_that_fitted(tiny, media, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(media / "long.mp4", tmp_path)
    row = {"video": "long.mp4", "duration": 7, "question": "Q?", "question_type": "needle"}
    (tmp_path / "mlvu.json").write_text(json.dumps([row | {"candidates": ["Red", "Blue"], "answer": "Blue"}]))
    keys = {"model_name_or_path": tiny("qwen2_5_vl"), "dataset": "mlvu.json", "video_fps": 8}
    config = api.load_config(**keys)
    whole = load_questions(config, assembly.open_source(config), None)
    keys["cutoff_len"] = int(whole.rows.lengths[0]) - 60
    predict_saying([f"A{END}", f"It is B.{END}"], **keys, predict_dir="out", best_of_n_dir="best")
    said = capsys.readouterr().err
    assert "by its highest choice_accuracy" in said
    assert assert_same_prompts(keys, said, [f"It is B.{END}", f"A{END}"])[0].shortened
    _, dpo = advised_configs(said, keys["model_name_or_path"])
    assert api.train(dpo, output_dir="dpo", max_steps=1, plot_loss=False).metrics["train_loss"] > 0


def test_what_is_left_out_is_counted_and_other_data_is_never_replaced(tiny, dataset, tmp_path, capsys):
    rows = [chat("One?", "A"), chat("Two?", "C"), chat("Long? " * 40, "A"), chat("Unlabelled?")]
    keys = dataset(rows) | {"model_name_or_path": tiny("qwen2"), "predict_dir": tmp_path / "out", "cutoff_len": 100}
    keys |= {"best_of_n_dir": tmp_path / "best"}
    samples = [f"A<|vision_start|>{END}", f"B{END}", f"A{END}"]
    predict_saying(samples, **keys)
    said = capsys.readouterr().err
    for reason in ("in which no finished answer beats another", "whose prompt would be another", "without that score"):
        assert said.count(f"1 row {reason}") == 2
    (pair,) = read_lines(tmp_path / "best/best_of_n_dpo.jsonl")
    assert pair["sampled"] == {"dataset": "rows", "row": 0, "samples": [2, 1], "scores": [1, 0]}

    predict_saying(samples, **keys, best_of_n_metric="-choice_accuracy", best_of_n_threshold=0)
    assert [row["sampled"]["samples"] for row in read_lines(tmp_path / "best/best_of_n_sft.jsonl")] == [[1], [1]]
    for own, message in (
        ({"best_of_n_dir": keys["dataset_dir"]}, "holds other data"),
        ({"best_of_n_metric": "reward"}, "the answers get the scores choice_accuracy"),
        ({"dataset": "best_of_n_sft", "dataset_dir": tmp_path / "best"}, "holds the rows that are answered"),
    ):
        with pytest.raises(UserError, match=message):
            predict_saying(samples, **keys | own)
    with pytest.raises(UserError, match="best_of_n_dir needs num_return_sequences above 1"):
        api.predict(**keys)


def test_a_tie_is_trained_on_only_above_a_threshold_and_never_as_a_pair():
    right = [Candidate(0, "B", 1, True), Candidate(1, "So B", 1, True)]
    assert Ranking(threshold=1).best(right) == right[0]
    unfinished = [*right, Candidate(2, "Hm", 0, False)]
    assert Ranking().best(unfinished) == right[0]
    for choose, candidates in (
        (Ranking().best, right),
        (Ranking(threshold=2).best, unfinished),
        (Ranking().pair, unfinished),
        (Ranking().best, unfinished[2:]),
    ):
        with pytest.raises(LeftOut):
            choose(candidates)
