"""A method that mmsp has never seen is exact too, if it weighs each token by its own value and place."""

import pytest
import torch

from mmsp.methods.sft import Sft
from stock import reference
from support.data import MEDIA_ROWS
from support.runs import assert_exact, train

pytestmark = pytest.mark.ranks


def weighted(log_probabilities, places):
    """It is not linear in a token's value, so it cannot be computed from an answer's sum."""
    return (1 - log_probabilities.exp()) ** 2 * log_probabilities / (1 + places)


class Focal(Sft):
    def terms(self, scores, constants):
        return {"score": weighted(scores.values, scores.places)}


def as_the_method():
    from mmsp.commands.assembly import models

    models.Sft = Focal


@pytest.mark.quick
def test_terms_of_single_tokens_are_exact_across_ranks(tiny, dataset, media, tmp_path):
    folder = tiny("qwen2_5_vl")
    model = reference.load(folder)
    terms = []
    for row in MEDIA_ROWS:
        inputs = reference.model_inputs(folder, row, media)
        labels = inputs.pop("labels")[0, 1:]
        logits = model(**inputs, use_cache=False).logits[0, :-1]
        values = -torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]
        terms.append(weighted(values, torch.arange(len(values))))
    loss = -torch.cat(terms).mean()

    result = train(3, folder, tmp_path / "out", as_the_method, sequence_parallel_size=3, **dataset(MEDIA_ROWS))
    assert_exact(result, folder, (loss.item(), reference.gradients(model, loss)))
