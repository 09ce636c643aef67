"""Exactness for Qwen3-VL, with its tower trained."""

from pathlib import Path

import pytest

from mmsp_models.tiny import Shape, make_checkpoint
from stock import preferences, reference
from support.data import MEDIA_ROWS
from support.runs import assert_exact, train

pytestmark = pytest.mark.ranks

ZERO_3 = str(Path(__file__).parents[2] / "examples/deepspeed/z3.json")


@pytest.mark.parametrize(
    ("stage", "world", "sp_size", "keys"),
    [
        ("sft", 1, 1, {}),
        ("sft", 2, 2, {}),
        ("dpo", 3, 3, {}),
        ("sft", 4, 2, {"deepspeed": ZERO_3, "sequence_parallel_mode": "ulysses", "save_memory": True}),
    ],
)
def test_every_sp_size(world, sp_size, keys, stage, tiny, media, mixed, tmp_path):
    model, frozen = tiny("qwen3_vl"), tiny("qwen3_vl", seed=1)
    if stage == "sft":
        expected = reference.sft(model, MEDIA_ROWS, media)
    else:
        expected, _ = preferences.dpo(
            reference.load(model), reference.load(frozen), model, preferences.MEDIA_PAIRS, media
        )
    keys = mixed(stage) | keys | {"sequence_parallel_size": sp_size, "ref_model": str(frozen)}
    assert_exact(train(world, model, tmp_path / "out", **keys), model, expected)


def test_deepstack_after_the_last_layer_on_a_rank_without_media(media, dataset, tmp_path):
    model, rows = make_checkpoint(tmp_path / "model", "qwen3_vl", Shape(initializer_range=0.1)), MEDIA_ROWS[2:]
    assert_exact(train(2, model, tmp_path / "out", **dataset(rows)), model, reference.sft(model, rows, media))
