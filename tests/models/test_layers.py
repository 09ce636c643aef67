"""A layer in tiles, against the stock model."""

import pytest
import torch

from mmsp_models.errors import ModelError
from mmsp_models.layers.attention import AttentionLayer
from stock import reference
from support.data import chat
from support.runs import LEARNING_RATE, step_gradients, train


def tiles_of_two_tokens():
    from mmsp_models import sizes

    sizes._TILE_VALUES["cpu"] = 96 * 2


@pytest.mark.ranks
def test_bf16_gradients_are_no_worse_in_hundreds_of_tiles(tiny, dataset, tmp_path):
    folder, rows, rate = tiny("qwen3"), [chat("Hi", "Tell me about rivers. " * 28)], 2.0**24
    _, true = reference.sft(folder, rows)
    errors = []
    for name, watch in (("whole", None), ("tiled", tiles_of_two_tokens)):
        result = train(1, folder, tmp_path / name, watch, bf16=True, learning_rate=rate, **dataset(rows))
        steps = step_gradients(reference.load(folder), reference.load(result.folder))
        differences = [
            steps[name] * LEARNING_RATE / rate - gradient for name, gradient in true.items() if "proj" in name
        ]
        errors.append(torch.cat([difference.flatten() for difference in differences]).norm())
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("option", ["sinks", "attn_logit_softcapping"])
def test_an_option_of_attention_that_would_be_dropped_is_refused(option, tiny):
    stock = reference.load(tiny("qwen3")).model.layers[0]
    setattr(stock.self_attn, option, 8)
    with pytest.raises(ModelError, match=option):
        AttentionLayer(stock, 0, recompute=True, is_last=False)
