"""Exactness for Qwen4, on samples of ten to twenty times its budget. Its 16 index heads make ties rare."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmsp.checkpoints.format import Checkpoint
from mmsp.commands.assembly import make_policy
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp.export import export
from mmsp_models.errors import ModelError
from mmsp_models.loading.filling import build_empty, open_tables
from mmsp_models.weights.source import Source
from stock import preferences, reference
from stock.reference import with_frozen_table
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import assert_exact, assert_same_step, step_gradients, train

ZERO_3 = str(Path(__file__).parents[2] / "examples/deepspeed/z3.json")
MOE, TEXT = "qwen4_moe", "qwen4_exp_text"
TILES = {"watch": watchers.small_chunks_and_offloads}


@pytest.fixture(scope="module")
def expected(tiny, media):
    @cache
    def step(family, stage):
        model, frozen = tiny(family), reference.load(tiny(family, seed=1))
        if stage == "sft":
            return with_frozen_table(reference.sft(model, MEDIA_ROWS, media))
        return with_frozen_table(
            preferences.dpo(reference.load(model), frozen, model, preferences.MEDIA_PAIRS, media)[0]
        )

    return step


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "world", "sp_size", "stage", "keys"),
    [
        (MOE, 1, 1, "sft", {"gradient_checkpointing": False, "packing": True}),
        (MOE, 3, 3, "dpo", TILES | {"save_memory": True, "expert_parallel_size": 3}),
        (MOE, 3, "auto", "sft", {"max_tokens_per_rank": 150, "deepspeed": ZERO_3, "sequence_parallel_mode": "llama3"}),
        ("qwen4", 2, 2, "dpo", {"sequence_parallel_mode": "ulysses", "engine": "replicated", "watch": watchers.said}),
    ],
)
def test_video_and_images(family, world, sp_size, stage, keys, tiny, expected, mixed, tmp_path):
    keys = mixed(stage) | keys | {"sequence_parallel_size": sp_size, "ref_model": str(tiny(family, seed=1))}
    result = train(world, tiny(family), tmp_path / "out", **keys)
    assert_exact(result, tiny(family), expected(family, stage))
    if keys.get("sequence_parallel_mode") == "ulysses":
        assert any("ulysses cannot divide" in line for line in result.watched[0])


def selections():
    from mmsp.attention.sparse.indexed import IndexedAttention

    return watchers._calls(IndexedAttention, "select", lambda *_: None)


@pytest.mark.ranks
def test_spans_of_0_and_1_tokens_select_once_and_leave_the_table_out_of_the_checkpoint(tiny, tmp_path):
    (tmp_path / "text.txt").write_text("abc\n")
    keys = {"stage": "pt", "dataset": str(tmp_path / "text.txt"), "sequence_parallel_size": 5, "save_steps": 1}
    result = train(5, tiny(TEXT), tmp_path / "out", selections, **keys)
    model, tokenizer = reference.load(tiny(TEXT)), reference.load_processor(tiny(TEXT))
    ids = torch.tensor([[*tokenizer.encode("abc"), tokenizer.eos_token_id]])
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    assert_exact(result, tiny(TEXT), with_frozen_table((loss.item(), reference.gradients(model, loss))))
    assert [len(calls) for calls in result.watched] == [1] * 5
    stored = Checkpoint(result.folder / "checkpoint-1", {}).weights()
    assert any(".ple." in name for name in stored) and not any("ngram" in name or "indexer" in name for name in stored)


@pytest.mark.ranks
def test_lora_and_an_export_with_the_table(tiny, dataset, tmp_path):
    adapter = reference.make_adapter(
        base := tiny(TEXT), tmp_path / "adapter", r".*\.(q_proj|key_proj|input_mix_weight_up)"
    )
    keys = dataset(TEXT_ROWS) | {"finetuning_type": "lora", "adapter_name_or_path": str(adapter)}
    result = train(2, base, tmp_path / "out", sequence_parallel_size=2, **keys)
    model, trained = (reference.load_with_adapter(base, folder) for folder in (adapter, result.folder))
    loss = reference.sft_loss(model, [reference.model_inputs(base, row) for row in TEXT_ROWS])
    assert_same_step(result.log[0], step_gradients(model, trained), (loss.item(), reference.gradients(model, loss)))
    export(load_config(output_dir=str(result.folder), export_dir=str(tmp_path / "export")))
    assert load_file(tmp_path / "export/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    merged = trained.merge_and_unload().state_dict()
    torch.testing.assert_close(reference.load(tmp_path / "export").state_dict(), merged, rtol=1e-4, atol=1e-3)


def test_the_indexer_cannot_be_asked_to_train(tiny, tmp_path):
    adapter = reference.make_adapter(tiny(TEXT), tmp_path / "adapter", ["index_qk_proj"])
    for keys in ({"additional_target": "k_layernorm"}, {"adapter_name_or_path": str(adapter)}):
        with pytest.raises((UserError, ModelError), match=r"indexer, which (cannot be trained|gets no gradient)"):
            make_policy(load_config(model_name_or_path=str(tiny(TEXT)), **keys))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_table_is_mapped_from_its_file(tiny):
    open_tables(family := build_empty(source := Source(str(tiny(TEXT))), False), source)
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if str(tiny(TEXT)) in line]
    mapped = [range(*(int(end, 16) for end in fields[0].split("-"))) for fields in maps]
    shards = family.decoder.layers[0].table._stock.ngram_embedding._shards
    assert len(shards) == 4 and all(any(shard.data_ptr() in area for area in mapped) for shard in shards)


def test_a_missing_part_of_the_table_is_named(tiny, tmp_path):
    tensors = load_file((base := shutil.copytree(tiny(TEXT), tmp_path / "base")) / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "shard_2" not in name}, base / "model.safetensors")
    with pytest.raises(ModelError, match=r"rows of model.layers.0.ple.ple_embedding.ngram_embedding"):
        open_tables(build_empty(source := Source(str(base)), False), source)


@pytest.mark.parametrize("leftover", [None, "{}"])
def test_a_tokenizer_that_needs_remote_code_says_so(leftover, tiny, tmp_path):
    (base := shutil.copytree(tiny(TEXT), tmp_path / "base")).joinpath("tokenizer.json").unlink()
    if leftover:
        (base / "tokenizer.json").write_text(leftover)
    settings = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["tokenization.OwnTokenizer", None]}}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=r"own Python code.*add a tokenizer.json"):
        Source(str(base)).tokenizer  # noqa: B018
