"""Loading and saving."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmsp import export
from mmsp.errors import UserError
from mmsp_models.tiny import Shape, make_checkpoint
from mmsp_models.weights import saving
from mmsp_models.weights.source import Source
from stock import reference
from support import watchers
from support.data import TEXT_ROWS
from support.runs import flags, train


@pytest.mark.ranks
@pytest.mark.parametrize("published", [True, False])
def test_tensors_keep_the_names_of_the_source(published, tiny, dataset, tmp_path):
    model = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model")
    if not published:
        save_file(reference.load(tiny("qwen2_5_vl")).state_dict(), model / "model.safetensors")
    before = load_file(model / "model.safetensors")
    assert any(name.startswith("visual.") for name in before) == published
    assert any(name.startswith("model.layers.") for name in before) == published
    result = train(2, model, tmp_path / "out", **dataset(TEXT_ROWS), freeze_vision_tower=True, learning_rate=0)
    torch.testing.assert_close(load_file(result.folder / "model.safetensors"), before, rtol=0, atol=0)
    assert {path.name for path in model.iterdir()} <= {path.name for path in result.folder.iterdir()}


@pytest.mark.ranks
def test_tensors_that_transformers_does_not_load_are_carried_over(tiny, dataset, tmp_path):
    model = shutil.copytree(tiny("qwen2_vl"), tmp_path / "model")
    extra = {"mtp.fc.weight": torch.randn(3, 5), "model.draft.map": torch.arange(300, 400)}
    save_file(load_file(model / "model.safetensors") | extra, model / "model.safetensors")
    save_file(head := {"v_head.summary.bias": torch.ones(1)}, model / saving.VALUE_HEAD_FILE)
    train(2, model, tmp_path / "out", **dataset(TEXT_ROWS), bf16=True, learning_rate=0.1)
    assert export.main(flags({"output_dir": tmp_path / "out", "export_dir": tmp_path / "export"})) == 0
    for folder in (tmp_path / "out", tmp_path / "export"):
        saved = load_file(folder / "model.safetensors")
        torch.testing.assert_close({name: saved[name] for name in extra}, extra, rtol=0, atol=0)
        torch.testing.assert_close(load_file(folder / saving.VALUE_HEAD_FILE), head)
        assert saved["model.norm.weight"].dtype == torch.bfloat16
        assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_large_model_is_saved_in_several_files(tiny, tmp_path, monkeypatch):
    source = Source(str(tiny("qwen3")))
    tensors = reference.load(source.folder).state_dict()
    monkeypatch.setattr(saving, "_FILE_BYTES", 100_000)
    saving.save_model(source, tensors.items(), tmp_path, torch.float32)
    assert len(list(tmp_path.glob("*.safetensors*"))) > 3
    torch.testing.assert_close(reference.load(tmp_path).state_dict(), tensors, rtol=0, atol=0)
    assert Source(str(tmp_path)).tensors.keys() == source.tensors.keys()


@pytest.mark.ranks
def test_no_rank_holds_the_whole_model_while_loading(dataset, tmp_path):
    model = make_checkpoint(tmp_path / "model", "qwen3", Shape(layers=8))
    result = train(2, model, tmp_path / "out", **dataset(TEXT_ROWS), watch=watchers.whole_weights)
    assert 0 < max(map(max, result.watched)) < reference.load(model).num_parameters() / 6


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"intermediate_size": 8}, r"gate_proj.weight has the shape \[96, 64\] in the weights"),
        ({"tie_word_embeddings": False}, "lack the tensor lm_head.weight"),
    ],
)
def test_a_wrong_checkpoint_is_named(change, message, tiny, dataset, tmp_path):
    model = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        train(2, model, tmp_path / "out", **dataset(TEXT_ROWS))


@pytest.mark.ranks
def test_a_finished_run_is_not_overwritten_unasked(tiny, dataset, tmp_path):
    train(1, tiny("qwen3"), tmp_path / "out", **dataset(TEXT_ROWS))
    with pytest.raises(UserError, match="overwrite_output_dir"):
        train(1, tiny("qwen3", seed=1), tmp_path / "out", **dataset(TEXT_ROWS))
    with pytest.raises(UserError, match="the model's own folder"):
        train(1, tmp_path / "out", tmp_path / "out", **dataset(TEXT_ROWS), overwrite_output_dir=True)
