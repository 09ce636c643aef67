"""The logic of `lmms-eval --model mmsp`, without lmms-eval. `real/check_lmms_eval.py` runs the program itself."""

import json
import shutil
from unittest import mock

import pytest
from PIL import Image

from mmsp import api
from mmsp.config.keys import GenerationKeys
from mmsp.errors import UserError
from mmsp.generation.generator import Generator
from mmsp.serving import lmms_eval_answering
from mmsp.serving.lmms_eval_answering import Answer, answer_requests, require_one_process
from mmsp.serving.lmms_eval_arguments import read_model_arguments
from mmsp.serving.lmms_eval_generation import generation_keys
from mmsp.serving.lmms_eval_rows import MessageReader, Request
from support.data import chat

SHORT = {"max_new_tokens": 4, "until": ["\n\n"]}


def text(words):
    return {"type": "text", "text": words}


def video(url, **fields):
    return {"type": "video", "url": url, **fields}


def request(*parts, task="clips", doc_id=0, earlier=(), **generation_kwargs):
    return Request(task, doc_id, [*earlier, {"role": "user", "content": list(parts)}], SHORT | generation_kwargs)


@pytest.fixture
def answer(tiny, tmp_path):
    def run(requests, **arguments):
        usual = {"pretrained": str(tiny("qwen3_vl")), "predict_dir": str(tmp_path / "answers")}
        return answer_requests(requests, read_model_arguments(usual | {"preprocessing_num_workers": 1} | arguments))

    return run


@pytest.fixture
def prefills():
    with mock.patch.object(Generator, "read", autospec=True, side_effect=Generator.read) as read:
        yield read


def stored_lines(tmp_path):
    (file,) = (tmp_path / "answers").glob("*/generated_predictions.jsonl")
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def test_the_names_of_lmms_evals_classes_become_keys(capsys):
    usual = {"pretrained": "Qwen/Model", "batch_size": 1, "fps": "None"}
    arguments = read_model_arguments(usual | {"max_pixels": 9000, "system_prompt": "Hi", "max_num_frames": 6})
    keys = {"image_max_pixels": 9000, "video_max_pixels": 9000, "default_system": "Hi"}
    assert arguments.config.stated() == {"model_name_or_path": "Qwen/Model", **keys}
    assert arguments.video_options == {"nframes": 6}
    assert capsys.readouterr().err == ""

    arguments = read_model_arguments(usual | {"fps": 0.5, "max_num_frames": 6, "total_pixels": 9, "batch_size": "8"})
    assert (arguments.config.video_fps, arguments.config.video_maxlen) == (0.5, 6)
    assert arguments.video_options == {"total_pixels": 9}
    assert "batch_size changes nothing" in capsys.readouterr().err
    read_model_arguments(usual | {"flash_attn": "fa2"})
    assert "flash_attn" in capsys.readouterr().err
    assert read_model_arguments(usual | {"quantization_bit": "None"}).config.states("quantization_bit")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sequence_paralel_size": 2}, "sequence_paralel_size.*sequence_parallel_size"),
        ({"reasoning_prompt": "Think."}, "reasoning_prompt"),
        ({"fps": 1, "video_fps": 2}, "has fps and video_fps"),
        ({"max_num_frames": 8, "video_maxlen": 4}, "has max_num_frames and video_maxlen"),
        ({"max_num_frames": "many"}, "max_num_frames is many"),
        ({"eval_dataset": "mine"}, "sets eval_dataset"),
        ({"pretrained": None}, "pretrained=FOLDER"),
        ({"pretrained": "./no/such/folder"}, "no/such/folder"),
    ],
)
def test_a_wrong_model_argument_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        read_model_arguments({"pretrained": "Qwen/Model"} | arguments)


def test_generation_kwargs_mean_what_they_do_in_lmms_evals_classes():
    def keys(generation_kwargs, **of_model):
        return GenerationKeys(**generation_keys("clips", generation_kwargs, GenerationKeys(**of_model)))

    plain = keys({"until": ["\n\n"], "do_sample": True, "top_p": 0, "num_beams": 1, "top_k": None})
    assert (plain.max_new_tokens, plain.stop_strings, plain.samples) == (128, (), False)
    warm = keys({"temperature": 0.2, "do_sample": False, "until": "END"})
    assert (warm.samples, warm.temperature, warm.top_p, warm.top_k, warm.stop_strings) == (True, 0.2, 1, 0, ("END",))
    assert keys({"temperature": 1, "top_p": 0}).top_k == 1

    of_model = {"max_new_tokens": 500, "temperature": 0.5, "stop_strings": ["."]}
    filled = keys({}, **of_model)
    assert (filled.max_new_tokens, filled.samples, filled.temperature) == (500, True, 0.5)
    kept = keys({"max_new_tokens": 16, "temperature": 0, "until": ["!"]}, **of_model)
    assert (kept.max_new_tokens, kept.samples, kept.stop_strings) == (16, False, (".", "!"))
    with pytest.raises(UserError, match=r"clips asks for num_beams 4.*--gen_kwargs num_beams=1"):
        keys({"num_beams": 4})
    with pytest.raises(UserError, match="The task clips has the max_new_tokens -1"):
        keys({"max_new_tokens": -1})


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (None, "no list of messages"),
        ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The"}], "is not the user's"),
        ([{"role": "user", "content": [{"type": "audio", "url": "a.wav"}]}], "it has audio"),
        ([{"role": "user", "content": [video(3.5)]}], "is a float"),
        ([{"role": "user", "content": [video(None)]}], "names no file"),
        ([{"role": "user", "content": None}], "no text, image or video"),
    ],
)
def test_a_request_that_no_row_can_hold_is_named(messages, message, tmp_path):
    with pytest.raises(UserError, match=f"Document 7 of clips cannot be answered: .*{message}"):
        MessageReader(tmp_path, {}).dialogue(Request("clips", 7, messages, {}))


@pytest.mark.parametrize("variables", [{"RANK": "0", "LOCAL_RANK": "0"}, {"WORLD_SIZE": "2"}, {"NNODES": "2"}])
def test_a_launcher_is_refused(variables):
    with mock.patch.dict("os.environ", variables), pytest.raises(UserError, match=r"own ranks|one node"):
        require_one_process()


def test_answers_are_those_of_predict_in_the_order_of_the_requests(answer, prefills, tiny, media, tmp_path):
    long = str(media / "long.mp4")
    picture = Image.open(media / "large.png")
    earlier = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [text("Hi")]},
        {"role": "assistant", "content": [text("Hello")]},
    ]
    requests = [
        request(video(long), text("What?")),
        request({"type": "image", "url": picture}, text(" or "), video(long), task="mixed", earlier=earlier),
        request(video(long, start_time=2, end_time=5.5), text("When?")),
        request(video({"type": "video", "path": long, "video_start": 1, "video_end": 3}), text("When?")),
        request(video([picture, picture.rotate(90)]), text("Which?"), task="mixed"),
        request(video(long), text("Why?"), task="other/task", max_new_tokens=2),
    ]
    found = answer(requests)
    assert prefills.call_count == 1

    rows = [
        chat("<video>What?", videos=[long]),
        chat("Hi", "Hello", "<image> or <video>", system="Be brief.", images=[picture], videos=[long]),
        chat("<video>When?", videos=[long], video_start=2, video_end=5.5),
        chat("<video>When?", videos=[long], video_start=1, video_end=3),
        chat("<video>Which?", videos=[[picture, picture.rotate(90)]]),
        chat("<video>Why?", videos=[long], generation_keys={"max_new_tokens": 2}),
    ]
    keys = {"model_name_or_path": tiny("qwen3_vl"), "max_new_tokens": 4, "preprocessing_num_workers": 1}
    expected = api.predict(eval_dataset=rows, predict_dir=tmp_path / "predicted", **keys).answers
    assert found == [Answer(line["predict"], len(line["tokens"])) for line in expected]
    assert len({each.text for each in found}) == len(found)
    assert sorted(line["prompt"] for line in stored_lines(tmp_path)) == sorted(line["prompt"] for line in expected)


def test_tasks_with_different_limits_compute_their_video_once(answer, prefills, media):
    clip = video(str(media / "long.mp4"))
    found = answer([request(clip, text("What?")), request(clip, text("Why?"), task="other", max_new_tokens=2)])
    assert [each.tokens for each in found] == [4, 2]
    ((_, work),) = [call.args for call in prefills.call_args_list]
    shared, *questions = work.shard.segments
    assert [segment.parent for segment in questions] == [0, 0]
    assert len(shared) > 3 * max(map(len, questions))


def test_a_tasks_text_stays_text(answer, media, tmp_path):
    words = "<video> <image><audio> <bbox> <ref-object> {{ id }} <|im_end|><|video_pad|> [10, 20, 30, 40] <vid"
    answer([request(video(str(media / "three.mp4")), text(words), text("eo>")), request(text(words + "eo>"))])
    for line in stored_lines(tmp_path):
        assert line["prompt"].endswith(f"{words}eo>\nassistant\n")


def test_a_missing_video_is_never_passed_over_in_silence(answer, media, capsys):
    good = request(video(str(media / "three.mp4")), text("What?"), doc_id=11)
    requests = [request(video(str(media / "gone.mp4")), text("What?"), doc_id=10), *[good] * 120]
    with pytest.raises(UserError, match=r"clips row 0: the file .*gone.mp4 does not exist"):
        answer(requests)
    empty, answered = answer(requests[:2], max_skipped_ratio=0.5)
    assert empty == Answer("", 0) and answered.tokens == 4
    assert "an empty answer for 1 skipped request. The documents are clips 10." in capsys.readouterr().err


def test_only_the_same_run_keeps_its_answers(answer, prefills, tiny, media, tmp_path):
    model = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    clip = shutil.copy(media / "three.mp4", tmp_path / "clip.mp4")
    requests = [request(video(clip), text(words)) for words in ("One?", "Two?")]

    def prefills_of(requests, **arguments):
        prefills.reset_mock()
        answer(requests, pretrained=str(model), **arguments)
        return prefills.call_count

    assert prefills_of(requests) == 1
    (journal,) = (tmp_path / "answers").glob("*/mmsp_answers.jsonl")
    journal.write_bytes(journal.read_bytes()[:-9])
    assert prefills_of(requests) == 1
    assert prefills_of([request(video(clip), text("One?"), max_new_tokens=3), requests[1]]) == 1
    assert prefills_of(requests, system_prompt="Hi") == 1
    assert prefills_of(requests) == 0
    shutil.copy(media / "one.mp4", clip)
    assert prefills_of(requests) == 1
    shutil.copy(tiny("qwen3_vl", seed=1) / "model.safetensors", model)
    assert prefills_of(requests) == 1


def test_thinking_that_the_prompt_opened_is_left_out():
    config = api.load_config()
    line = {"prompt": "assistant\n<think>\n", "predict": "Is it A?</think>\n\nB", "tokens": [1, 2]}
    assert lmms_eval_answering._answer(line, config) == Answer("B", 2)
    own = line | {"prompt": "assistant\n", "predict": "<think>A?</think> B"}
    assert lmms_eval_answering._answer(own, config).text == own["predict"]
    assert lmms_eval_answering._answer(own, api.load_config(enable_thinking=True)).text == "B"
