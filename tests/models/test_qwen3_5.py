"""Exactness for Qwen3.5, with its tower trained, and for its text-only form."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmsp.config import load_config
from mmsp.export import export
from stock import preferences, reference
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.runs import assert_exact, assert_same_step, step_gradients, train

ZERO_3 = str(Path(__file__).parents[2] / "examples/deepspeed/z3.json")
TEXT = "qwen3_5_text"


@pytest.fixture(scope="module")
def expected(tiny, media):
    @cache
    def step(stage):
        model, frozen = tiny("qwen3_5"), reference.load(tiny("qwen3_5", seed=1))
        if stage == "sft":
            return reference.sft(model, MEDIA_ROWS, media)
        return preferences.dpo(reference.load(model), frozen, model, preferences.MEDIA_PAIRS, media)[0]

    return step


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "sp_size", "stage", "keys"),
    [
        (1, 1, "sft", {"gradient_checkpointing": False, "packing": True}),
        (1, 1, "dpo", {"watch": watchers.small_chunks_and_offloads, "save_memory": True}),
        (2, 2, "dpo", {"sequence_parallel_mode": "ring", "engine": "replicated"}),
        (3, 3, "sft", {"watch": watchers.small_chunks_and_offloads, "sequence_parallel_mode": "llama3"}),
        (3, "auto", "dpo", {"max_tokens_per_rank": 100}),
        (4, 2, "sft", {"deepspeed": ZERO_3, "sequence_parallel_mode": "ulysses", "max_tokens_per_rank": 200}),
    ],
)
def test_video_and_images(world, sp_size, stage, keys, tiny, expected, mixed, tmp_path):
    keys = mixed(stage) | keys | {"sequence_parallel_size": sp_size, "ref_model": str(tiny("qwen3_5", seed=1))}
    assert_exact(train(world, tiny("qwen3_5"), tmp_path / "out", **keys), tiny("qwen3_5"), expected(stage))


@pytest.mark.ranks
def test_questions_on_one_video_start_from_its_state(tiny, media, dataset, tmp_path):
    rows = [chat(f"<video>{text}?", text * 3, videos=["long.mp4"]) for text in ("Who", "What now", "What then")]
    result = train(2, tiny("qwen3_5"), tmp_path / "out", sequence_parallel_size=2, group_by_media=True, **dataset(rows))
    assert_exact(result, tiny("qwen3_5"), reference.sft(tiny("qwen3_5"), rows, media))
    lengths = [reference.model_inputs(tiny("qwen3_5"), row, media)["input_ids"].size(1) for row in rows]
    assert result.log[0]["tokens"] < sum(lengths) / 2


def test_the_test_model_remembers_far_back(tiny):
    """Otherwise a state that is lost between two ranks would pass every test here."""
    layer = reference.load(tiny(TEXT)).model.layers[0].linear_attn
    hidden = torch.randn(1, 60, layer.hidden_size)
    whole, without_start = layer(hidden)[0, -1], layer(hidden[:, 30:])[0, -1]
    assert (whole - without_start).norm() > 0.05 * whole.norm()


@pytest.mark.ranks
def test_text_with_spans_of_0_1_and_2_tokens(tiny, tmp_path):
    (tmp_path / "text.txt").write_text("abc\n")
    keys = {"stage": "pt", "dataset": str(tmp_path / "text.txt"), "sequence_parallel_size": 5}
    result = train(5, tiny(TEXT), tmp_path / "out", watchers.shards, **keys)
    assert sorted(shards[0]["tokens"] for shards in result.watched) == [0, 1, 1, 1, 1]
    model, tokenizer = reference.load(tiny(TEXT)), reference.load_processor(tiny(TEXT))
    ids = torch.tensor([[*tokenizer.encode("abc"), tokenizer.eos_token_id]])
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    assert_exact(result, tiny(TEXT), (loss.item(), reference.gradients(model, loss)))


@pytest.mark.ranks
def test_lora_on_every_linear_layer_and_an_export_with_the_mtp_layer(tiny, dataset, tmp_path):
    base, mtp = shutil.copytree(tiny(TEXT), tmp_path / "base"), {"mtp.fc.weight": torch.randn(4, 8)}
    save_file(load_file(base / "model.safetensors") | mtp, base / "model.safetensors", {"format": "pt"})
    adapter = reference.make_adapter(base, tmp_path / "adapter", "all-linear")
    keys = dataset(TEXT_ROWS) | {"finetuning_type": "lora", "adapter_name_or_path": str(adapter)}
    result = train(3, base, tmp_path / "out", sequence_parallel_size=3, **keys)
    model, trained = (reference.load_with_adapter(base, folder) for folder in (adapter, result.folder))
    loss = reference.sft_loss(model, [reference.model_inputs(base, row) for row in TEXT_ROWS])
    assert_same_step(result.log[0], step_gradients(model, trained), (loss.item(), reference.gradients(model, loss)))

    export(load_config(output_dir=str(result.folder), export_dir=str(tmp_path / "export")))
    assert torch.equal(load_file(tmp_path / "export/model.safetensors")["mtp.fc.weight"], mtp["mtp.fc.weight"])
    merged = trained.merge_and_unload().state_dict()
    torch.testing.assert_close(reference.load(tmp_path / "export").state_dict(), merged, rtol=1e-4, atol=1e-3)
