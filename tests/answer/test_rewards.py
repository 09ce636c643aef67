"""A reward model scores a dataset's own answers, and the samples of a prediction."""

import shutil
from unittest import mock

import pytest

from mmsp import api, score
from mmsp.commands.answer.loading import AnsweringModel
from mmsp.commands.answer.parts import load_questions
from mmsp.commands.answer.reward_model import check_reward_model, make_answer_encoder
from mmsp.commands.assembly import open_source
from mmsp.commands.results.finding import find_answering
from mmsp.data.batch import Batcher
from mmsp.data.conversations import read_again
from mmsp.errors import UserError
from mmsp_processors.text.answered import style_of_answers, with_answer
from stock import preferences, reference, rewards
from support.data import MEDIA_ROWS, chat
from support.predictions import predict, read_lines

VL = "qwen2_vl"
CLIP = chat("<video>What happens?", "Noise.", videos=["short.mkv"])


@pytest.fixture(scope="module")
def judge(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(VL, seed=1), tmp_path_factory.mktemp("judge") / "model")
    return rewards.add_value_head(folder, width=reference.load(folder).config.text_config.hidden_size)


@pytest.mark.ranks
def test_rows_and_pairs_get_the_rewards_of_transformers(judge, media, dataset, tmp_path):
    pairs, singles = preferences.MEDIA_PAIRS, MEDIA_ROWS[2:]
    keys = dataset([*pairs, *singles, chat("No answer?")], **preferences.PAIR_COLUMNS)
    found = predict(2, tmp_path / "out", model_name_or_path=judge, stage="rm", sequence_parallel_size=2, **keys)
    model = reference.load(judge)
    expected = [[rewards.reward(model, judge, side) for side in preferences.sides(judge, row, media)] for row in pairs]
    for line, of_pair in zip(found.lines, expected, strict=False):
        assert [line["chosen"], line["rejected"]] == pytest.approx(of_pair, abs=1e-4)
    alone = [rewards.reward_of_row(judge, row, media) for row in singles]
    assert [line["scores"].get("reward") for line in found.lines[3:]] == pytest.approx([*alone, None], abs=1e-4)
    wins = sum(chosen > rejected for chosen, rejected in expected)
    assert found.results["predict_rewards/accuracies"] == pytest.approx(wins / 3)


def test_samples_get_their_rewards_once_and_share_their_video(tiny, judge, media, dataset, tmp_path):
    keys = dataset([CLIP]) | {"model_name_or_path": tiny(VL), "predict_dir": tmp_path / "out", "max_new_tokens": 3}
    keys |= {"num_return_sequences": 3, "skip_special_tokens": False}
    sampled = api.predict(**keys).answers
    with mock.patch.object(Batcher, "batch", autospec=True, side_effect=Batcher.batch) as batch:
        rewarded = api.predict(**keys, reward_model=judge)
    assert [line["tokens"] for line in rewarded.answers] == [line["tokens"] for line in sampled]
    rows = [chat("<video>What happens?", line["predict"], videos=CLIP["videos"]) for line in sampled]
    expected = [rewards.reward_of_row(judge, row, media) for row in rows]
    assert [line["scores"]["reward"] for line in rewarded.answers] == pytest.approx(expected, abs=1e-4)
    assert rewarded.metrics["predict_reward_max@3"] == pytest.approx(max(expected), abs=1e-4)
    (call,) = batch.call_args_list
    (sample,) = Batcher.samples(*call.args)
    assert len(sample.media_spans) == 1 and len(sample.segments) > 3

    with mock.patch.object(AnsweringModel, "load_sharded", side_effect=AssertionError):
        assert api.predict(**keys, reward_model=judge).answers == rewarded.answers
    assert score.main([str(tmp_path / "out")]) == 0
    assert read_lines(tmp_path / "out/generated_predictions.jsonl") == rewarded.answers

    other = rewards.add_value_head(shutil.copytree(judge, tmp_path / "other"), width=64, seed=1)
    prompt_length = sample.segments[0].stop
    with mock.patch.object(Batcher, "batch", autospec=True, side_effect=Batcher.batch) as batch:
        tight = api.predict(**keys, reward_model=other, max_tokens_per_rank=prompt_length + 10)
    assert sorted(len(record.streams) for call in batch.call_args_list for record in call.args[1]) == [1, 1, 1]
    expected = [rewards.reward_of_row(other, row, media) for row in rows]
    assert [line["scores"]["reward"] for line in tight.answers] == pytest.approx(expected, abs=1e-4)

    with pytest.raises(UserError, match=r"holds generated answers\. To give them rewards, .* reward_model="):
        api.predict(**keys | {"model_name_or_path": judge}, stage="rm", overwrite_output_dir=True)
    with pytest.raises(UserError, match="has no value head"):
        api.predict(**keys, reward_model=tiny(VL))
    assert read_lines(tmp_path / "out/generated_predictions.jsonl") == tight.answers


@pytest.mark.ranks
def test_a_reward_model_that_the_ranks_cannot_divide_is_refused_at_the_start(tiny, dataset, tmp_path):
    judge = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "judge")
    rewards.add_value_head(judge, width=112)
    keys = dataset([chat("Hi")]) | {"model_name_or_path": tiny("qwen2"), "reward_model": judge}
    with pytest.raises(UserError, match=r"cannot divide the reward model .*judge.*: tensor_parallel_size 2 does not"):
        predict(2, tmp_path / "out", tensor_parallel_size=2, **keys)
    assert not (tmp_path / "out/mmsp_answers.jsonl").exists()


def test_a_result_on_4_bits_is_not_divided_by_tensors(tiny, dataset, tmp_path, monkeypatch):
    run = {"model_name_or_path": tiny("qwen3"), "stage": "rm", "quantization_bit": 4, "max_steps": 1}
    pairs = dataset(preferences.TEXT_PAIRS, **preferences.PAIR_COLUMNS)
    api.train(**run, **pairs, output_dir=tmp_path / "rm", plot_loss=False, save_strategy="no")
    alone = api.load_config(model_name_or_path=tmp_path / "rm", tensor_parallel_size=2)
    beside = api.load_config(model_name_or_path=tiny("qwen3"), reward_model=tmp_path / "rm", tensor_parallel_size=2)
    check_reward_model(beside)  # One rank leaves that size out.
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="rm was trained on 4-bit weights"):
        find_answering(alone, refuses_other_base=False, takes_reward_model=True)
    with pytest.raises(UserError, match="rm was trained on 4-bit weights"):
        check_reward_model(beside)


@pytest.mark.parametrize("label", [{"bbox": [[1, 2, 3, 4]]}, None])
def test_a_reward_model_reads_an_answers_thinking_and_its_boxes_in_its_own_coordinates(label, tiny, dataset):
    row = chat("<image>Where?", "<bbox>" if label else "", images=["large.png"], objects=label)
    config = api.load_config(model_name_or_path=tiny("qwen2_5_vl"), **dataset([row]))
    questions = load_questions(config, open_source(config), None)
    (read,) = read_again(questions.preprocessor, questions.rows)
    of_judge = api.load_config(model_name_or_path=tiny("qwen3_5"), template="qwen3_5", enable_thinking=None)
    answered = with_answer(read.question, '<think>Hm.</think>{"bbox_2d": [17, 15, 85, 150]}')
    boxes = style_of_answers(read.boxes, read.question, pixel_boxes=True)
    (stream,) = make_answer_encoder(of_judge).encode(answered, "rows", 0, boxes).streams
    text = open_source(of_judge).tokenizer.decode(stream.text_ids)
    assert text.endswith('assistant\n<think>\nHm.\n</think>\n\n{"bbox_2d": [100, 100, 500, 1000]}<|im_end|>\n')


def test_a_trained_adapter_gives_the_rewards_of_its_evaluation(tiny, dataset, tmp_path, capsys):
    keys = dataset(preferences.TEXT_PAIRS, **preferences.PAIR_COLUMNS) | {"eval_dataset": "rows"}
    run = {"model_name_or_path": tiny("qwen3"), "stage": "rm", "max_steps": 1, "learning_rate": 0.1, "plot_loss": False}
    metrics = api.train(**keys, **run, output_dir=tmp_path / "rm", do_predict=True, default_system="Judge.").metrics
    for name in ("rewards/chosen", "rewards/rejected", "rewards/accuracies"):
        assert metrics[f"predict_{name}"] == pytest.approx(metrics[f"eval_{name}"], abs=1e-4)

    api.predict(**keys, output_dir=tmp_path / "rm", num_return_sequences=2)
    said = capsys.readouterr().err
    assert "num_return_sequences changes nothing: a reward model scores" in said and "not read" not in said

    keys |= {"max_new_tokens": 2, "do_sample": True}
    policy = {"model_name_or_path": tiny("qwen2"), "default_system": "Answer.", "predict_dir": tmp_path / "a"}
    line = api.predict(**keys, **policy, reward_model=tmp_path / "rm").answers[1]
    keys |= dataset([chat("Hi", line["predict"])])
    (alone,) = api.predict(**keys, model_name_or_path=tmp_path / "rm", predict_dir=tmp_path / "b").answers
    assert line["scores"]["reward"] == pytest.approx(alone["scores"]["reward"], abs=1e-4)
