"""Sampled tokens follow the distribution that stock `generate` draws from."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from mmsp.generation.prompts import Prompt
from mmsp.generation.sampling import NOT_FINITE, Sampling
from mmsp.generation.settings import AnswerSettings
from stock import reference

DRAWS = 3000
SETTINGS = [
    {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 3.0},
    {"temperature": 1.3, "top_k": 0, "top_p": 0.6, "repetition_penalty": 0.5},
]


def prompt_of(ids, settings, number):
    return Prompt(0, 0, ids[-1:], np.unique(ids), np.random.RandomState(number), AnswerSettings(1, **settings))


def test_slots_with_different_settings_each_follow_stocks_distribution(tiny):
    model = reference.load(tiny("qwen3"))
    ids = list(range(40, 140))
    options = {"do_sample": True, "max_new_tokens": 1, "output_scores": True, "output_logits": True}
    stock = [model.generate(torch.tensor([ids]), return_dict_in_generate=True, **options, **keys) for keys in SETTINGS]
    (logits,) = stock[0].logits
    prompts = [prompt_of(ids, settings, number) for number in range(DRAWS) for settings in SETTINGS]
    sampling = Sampling(prompt.settings for prompt in prompts)
    chosen = sampling.choose(logits.repeat(len(prompts), 1), prompts, ids[-1:] * len(prompts))
    tokens = chosen[:, 0].long()
    assert torch.allclose(chosen[:, 1].float(), logits[0].log_softmax(0)[tokens])

    for drawn, output in zip(tokens.view(DRAWS, -1).T, stock, strict=True):
        expected = DRAWS * output.scores[0][0].double().softmax(0).numpy()
        counts = np.bincount(drawn, minlength=len(expected))
        assert not counts[expected == 0].any()
        # Tokens of similar chances are pooled, so that each bin expects enough draws.
        order = np.argsort(expected)
        bins = np.unique(np.cumsum(expected[order]) // 100, return_inverse=True)[1]
        pooled = [np.bincount(bins, values[order]) for values in (counts, expected)]
        is_used = pooled[1] > 0
        assert is_used.sum() >= 5 and chisquare(pooled[0][is_used], pooled[1][is_used]).pvalue > 0.001


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(value):
    prompt = prompt_of([1], SETTINGS[1], 0)
    logits = torch.tensor([[0.0, value, 1.0]])
    assert Sampling([prompt.settings]).choose(logits, [prompt], [1])[0, 0] == NOT_FINITE


def test_a_tiny_temperature_gives_the_likeliest_token():
    prompt = prompt_of([1], {"temperature": 1e-40}, 0)
    assert Sampling([prompt.settings]).choose(torch.tensor([[3.0, 5.0, 4.0]]), [prompt], [1])[0, 0] == 1
