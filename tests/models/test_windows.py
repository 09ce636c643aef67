"""Sliding windows, a model's own or imposed, on samples of many times their size."""

import json
import shutil

import pytest
from transformers import AutoConfig

from mmsp.checkpoints.migrations import upgrade_run
from mmsp.commands.assembly import open_source
from mmsp.config import load_config
from mmsp.config.effects import find_changes
from mmsp.export import export
from mmsp_models.errors import ModelError
from stock import preferences, reference
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import assert_exact, sees_media, train

WINDOW = 12


def with_window(folder, copy, first_layer):
    config = json.loads((shutil.copytree(folder, copy) / "config.json").read_text())
    text = config.get("text_config", config)
    text.pop("layer_types", None)
    text |= {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": first_layer}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "first_layer", "is_imposed", "stage", "sp_size", "keys"),
    [
        ("qwen2_5_vl", 0, True, "dpo", 3, {"save_memory": True}),
        ("qwen3", 1, False, "sft", 2, {"sequence_parallel_mode": "ulysses", "packing": True}),
        ("qwen3_moe", 0, True, "sft", 2, {"sequence_parallel_mode": "ring"}),
    ],
)
def test_a_step_is_exact(family, first_layer, is_imposed, stage, sp_size, keys, tiny, media, dataset, tmp_path):
    model, frozen = (with_window(tiny(family, seed), tmp_path / f"{seed}", first_layer) for seed in (0, 1))
    if stage == "dpo":
        keys = keys | dataset(preferences.MEDIA_PAIRS, **preferences.PAIR_COLUMNS) | {"ref_model": str(tiny(family, 1))}
        expected = preferences.dpo(
            reference.load(model), reference.load(frozen), model, preferences.MEDIA_PAIRS, media
        )[0]
    else:
        rows = MEDIA_ROWS if sees_media(family) else TEXT_ROWS
        keys, expected = keys | dataset(rows), reference.sft(model, rows, media)
        assert expected[0] != pytest.approx(reference.sft(tiny(family), rows, media)[0], rel=1e-4)
    keys |= {"stage": stage, "sequence_parallel_size": sp_size} | ({"sliding_window": WINDOW} if is_imposed else {})
    result = train(sp_size, tiny(family) if is_imposed else model, tmp_path / "out", **keys)
    assert_exact(result, model, expected)
    assert AutoConfig.from_pretrained(result.folder).get_text_config().sliding_window == WINDOW


@pytest.mark.ranks
def test_an_export_has_the_window_that_its_adapter_was_trained_with(tiny, dataset, tmp_path):
    keys = {"finetuning_type": "lora", "sliding_window": WINDOW, "max_window_layers": 1}
    result = train(1, tiny("qwen3"), tmp_path / "out", **keys, **dataset(TEXT_ROWS))
    export(load_config(output_dir=str(result.folder), export_dir=str(tmp_path / "export")))
    layers = reference.load(tmp_path / "export").model.layers
    assert [layer.self_attn.sliding_window for layer in layers] == [None, WINDOW]
    assert json.loads((result.folder / "base_config.json").read_text())["sliding_window"] == WINDOW


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("qwen3_vl", {"sliding_window": 8}, "cannot express a sliding window"),
        ("llama", {"sliding_window": 8}, "cannot express a sliding window"),
        ("qwen3", {"max_window_layers": 1}, "needs sliding_window"),
        ("qwen3", {"sliding_window": 8, "max_window_layers": 2}, "leaves none of the 2 layers"),
        ("qwen3_moe", {"sliding_window": 8, "max_window_layers": 1}, "only in all its layers"),
    ],
)
def test_a_window_that_could_not_be_served_is_refused(family, keys, message, tiny):
    with pytest.raises(ModelError, match=message):
        open_source(load_config(model_name_or_path=str(tiny(family)), **keys)).config  # noqa: B018


def test_a_window_is_a_change_to_a_run_from_before_the_key():
    changes = find_changes(
        upgrade_run({"config": {"seed": 42}})["config"], load_config(sliding_window=64), ["seed", "sliding_window"]
    )
    assert list(map(str, changes)) == ["sliding_window changed from unset to 64"]
