"""Several samples for each row, in a prediction and during a run."""

import pytest
import torch

from mmsp import api
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp.serving.lmms_eval_arguments import read_model_arguments
from stock import reference
from support.data import chat
from support.predictions import read_lines

ROWS = [chat("Which?", "B"), chat("And now?", "A")]


@pytest.fixture
def keys(tiny, dataset, tmp_path):
    return dataset(ROWS) | {"model_name_or_path": tiny("qwen2"), "max_new_tokens": 4, "predict_dir": tmp_path / "out"}


def tokens_of(result):
    return {(line["row"], line["sample"]): line["tokens"] for line in result.answers}


def test_more_samples_keep_the_earlier_ones_and_fewer_lose_none(keys, tmp_path, capsys):
    whole = api.predict(**keys | {"predict_dir": tmp_path / "whole"}, num_return_sequences=3)
    assert list(tokens_of(whole)) == [(row, sample) for row in range(2) for sample in range(3)]
    assert len({tuple(tokens) for tokens in tokens_of(whole).values()}) == 6
    assert (whole.metrics["predict_samples"], whole.metrics["predict_answers"]) == (2, 6)
    assert "predict_choice_accuracy_maj@3" in capsys.readouterr().out and "logprobs" not in whole.answers[0]

    keys |= {"overwrite_output_dir": True}
    api.predict(**keys, num_return_sequences=2)
    assert api.predict(**keys, num_return_sequences=3).answers == whole.answers
    assert "4 of those 6 answers were given before" in capsys.readouterr().err
    with pytest.raises(UserError, match="Set do_sample: true to take each row's first sample"):
        api.predict(**keys)
    assert tokens_of(api.predict(**keys, do_sample=True)).keys() == {(0, 0), (1, 0)}
    assert api.predict(**keys, num_return_sequences=3).answers == whole.answers
    assert "6 of those 6 answers were given before" in capsys.readouterr().err


def test_log_probabilities_can_be_asked_for_afterwards(keys):
    api.predict(**keys, num_return_sequences=2)
    result = api.predict(**keys, num_return_sequences=2, logprobs=True)
    assert "predict_runtime" not in result.metrics
    folder = keys["model_name_or_path"]
    prompt = reference.load_processor(folder).apply_chat_template(
        ROWS[0]["messages"][:1], add_generation_prompt=True, return_dict=False
    )
    line = result.answers[1]
    logits = reference.load(folder)(torch.tensor([prompt + line["tokens"]])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(1)[range(len(logits)), line["tokens"]]
    assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_greedy_answers_are_never_taken_for_samples(keys, dataset):
    api.predict(**keys)
    with pytest.raises(UserError, match=r"do_sample .*changed since.* Those answers are greedy"):
        api.predict(**keys, num_return_sequences=2)
    for key, value in (("do_sample", False), ("temperature", 0)):
        with pytest.raises(UserError, match=f"would be the same. Remove {key},"):
            load_config(num_return_sequences=2, **{key: value})
        dataset([ROWS[0], ROWS[1] | {"generation_keys": {key: value}}])
        with pytest.raises(UserError, match=f"generation_keys in rows row 1 turns sampling off: .* Remove {key},"):
            api.predict(**keys, num_return_sequences=2)
    with pytest.raises(UserError, match="lmms-eval takes one answer for each request"):
        read_model_arguments({"pretrained": "model", "num_return_sequences": 2})


def test_a_run_chooses_its_checkpoint_by_a_score_of_samples(keys, tmp_path):
    keys |= {"output_dir": tmp_path / "run", "eval_dataset": "rows", "max_steps": 1, "eval_steps": 1}
    keys |= {"eval_metrics": "format", "metric_for_best_model": "choice_accuracy_pass@2", "plot_loss": False}
    result = api.train(**keys, num_return_sequences=2, do_predict=True)
    assert result.best_checkpoint.name == "checkpoint-1" and result.metrics["eval_samples"] == 2
    assert {"eval_choice_accuracy_pass@2", "eval_format_pass@2", "predict_format_pass@2"} <= result.metrics.keys()
    lines = read_lines(tmp_path / "run/mmsp_evaluations/step-1/generated_predictions.jsonl")
    assert [(line["row"], line["sample"]) for line in lines] == [(0, 0), (0, 1), (1, 0), (1, 1)]
