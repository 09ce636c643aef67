"""Exactness in every sequence-parallel mode."""

import json
from typing import get_args

import pytest
import torch

from mmsp.attention.modes import MODES
from mmsp.config import load_config
from mmsp.config.keys.training import ModeName
from mmsp.errors import UserError
from stock import reference
from support import flash_stand_in, lockstep
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import assert_exact, step_gradients, train

VL = "qwen2_5_vl"  # It has 7 query heads and 1 KV head.


@pytest.mark.ranks
@pytest.mark.parametrize("stage", ["sft", "dpo"])
@pytest.mark.parametrize(
    ("mode", "world", "sp_size"),
    [("ring", 3, 3), ("ulysses", 4, 4), ("usp", 4, 4), ("llama3", 3, 3), ("ulysses", 4, 2)],
)
def test_mixed_rows(mode, world, sp_size, stage, tiny, mixed, truth, tmp_path):
    keys = mixed(stage) | ({"sequence_parallel_ring_degree": 2} if mode == "usp" else {})
    result = train(
        world, tiny(VL), tmp_path / "out", sequence_parallel_mode=mode, sequence_parallel_size=sp_size, **keys
    )
    assert_exact(result, tiny(VL), truth(stage))
    assert all(lockstep.bytes_sent(events) for events in result.events)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("mode", "family", "rows"), [("llama3", "qwen2_vl", MEDIA_ROWS), ("ulysses", "qwen3", TEXT_ROWS)]
)
def test_several_kv_heads_with_packing(mode, family, rows, tiny, media, dataset, tmp_path):
    keys = dataset(rows) | {"packing": True, "global_batch_size": 1}
    result = train(3, tiny(family), tmp_path / "out", sequence_parallel_mode=mode, sequence_parallel_size=3, **keys)
    assert_exact(result, tiny(family), reference.sft(tiny(family), rows, media))


@pytest.mark.parametrize(("sp_size", "node_size", "ulysses_size"), [(16, 8, 8), (4, 8, 4), (12, 8, 4), (3, 8, 1)])
def test_usp_trades_heads_inside_a_node(sp_size, node_size, ulysses_size):
    assert load_config(sequence_parallel_mode="usp").mode(node_size).ulysses_size(sp_size) == ulysses_size


def test_the_key_lists_every_mode():
    assert get_args(ModeName) == tuple(MODES)


@pytest.mark.ranks
@pytest.mark.parametrize(("stage", "world", "sp_size"), [("sft", 3, 3), ("dpo", 4, 2)])
def test_ring_flash_attn_in_bf16_stays_close_to_fp32(stage, world, sp_size, tiny, mixed, truth, tmp_path):
    keys = mixed(stage) | {"sequence_parallel_size": sp_size, "bf16": True, "watch": flash_stand_in.install}
    result = train(world, tiny(VL), tmp_path / "out", sequence_parallel_mode="ring-flash-attn", **keys)
    loss, gradients = truth(stage)
    assert result.log[0]["loss"] == pytest.approx(loss, rel=1e-2)
    steps = step_gradients(reference.load(tiny(VL)), reference.load(result.folder))
    found, wanted = (torch.cat([tensors[name].flatten() for name in gradients]) for tensors in (steps, gradients))
    assert 0 < (found - wanted).norm() < 0.05 * wanted.norm()


def test_what_ring_flash_attn_cannot_do_is_said():
    with pytest.raises(UserError, match="fp32"):
        load_config(sequence_parallel_mode="ring-flash-attn")
    assert (
        "cannot share prefixes"
        in load_config(sequence_parallel_mode="ring-flash-attn", bf16=True, stage="dpo").notices[0]
    )


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "rows", "kind"), [("qwen3", TEXT_ROWS, "yarn"), ("qwen3", TEXT_ROWS, "linear"), (VL, MEDIA_ROWS, "yarn")]
)
def test_rope_scaling_is_exact_and_saved(family, rows, kind, tiny, media, dataset, tmp_path):
    keys = dataset(rows) | {"rope_scaling": kind, "cutoff_len": 100_000, "sequence_parallel_size": 2}
    start = train(2, tiny(family), tmp_path / "start", learning_rate=0, **keys).folder
    text = reference.load(start).config.get_text_config()
    assert (text.rope_parameters["rope_type"], text.rope_parameters["factor"], text.max_position_embeddings) == (
        kind,
        4,
        131072,
    )
    expected = reference.sft(start, rows, media)
    assert expected[0] != pytest.approx(reference.sft(tiny(family), rows, media)[0], rel=1e-4)
    assert_exact(train(2, tiny(family), tmp_path / "out", **keys), start, expected)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e6}}, "dynamic"),
        (
            {"use_sliding_window": True, "sliding_window": None, "layer_types": ["sliding_attention"] * 2},
            "no sliding_window",
        ),
    ],
)
def test_what_cannot_be_sharded_is_refused(change, message, tiny, dataset, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny("qwen3") / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        train(1, tmp_path, tmp_path / "out", **dataset(TEXT_ROWS))
    with pytest.raises(UserError, match="rope_scaling is 'dynamic'"):
        load_config(rope_scaling="dynamic")
