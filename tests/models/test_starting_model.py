"""What a run starts from and what it trains: merged adapters, new tokens, DoRA, and a few layers."""

import json
import math
import shutil

import peft
import pytest
import torch
from transformers import AutoTokenizer

from mmsp.config import load_config
from mmsp.errors import USER_ERRORS
from mmsp.export import export
from stock import answers, preferences, published, reference
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.predictions import predict
from support.runs import assert_same_step, step_gradients, train

IDS = torch.arange(40)[None]
LORA = {"finetuning_type": "lora", "sequence_parallel_size": 2}


def make_adapter(model, folder, seed, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 2, "target_modules": ["q_proj", "up_proj"]} | options)
    adapted = peft.get_peft_model(reference.load(model), config)
    for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return str(folder)


def stacked(model, *adapters):
    """As LLaMA-Factory loads them: all but the last are merged."""
    loaded = reference.load(model)
    for adapter in adapters[:-1]:
        loaded = peft.PeftModel.from_pretrained(loaded, adapter).merge_and_unload()
    return peft.PeftModel.from_pretrained(loaded, adapters[-1], is_trainable=True)


def exported(folder, **keys):
    export(load_config(export_dir=str(folder), **{key: str(value) for key, value in keys.items()}))
    return reference.load(folder)


def assert_same_logits(ours, theirs, ids=IDS):
    torch.testing.assert_close(ours.eval()(ids).logits, theirs.eval()(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.ranks
def test_several_adapters_against_a_reference_with_others(tiny, dataset, tmp_path):
    """The first unties the head, and the one that trains is DoRA."""
    model, pairs = tiny("qwen3"), preferences.TEXT_PAIRS
    first = make_adapter(model, tmp_path / "a", 1, modules_to_save=["embed_tokens"], use_dora=True)
    second, other = make_adapter(model, tmp_path / "b", 2, use_dora=True), make_adapter(model, tmp_path / "c", 3)
    keys = dataset(pairs, **preferences.PAIR_COLUMNS) | LORA | {"stage": "dpo", "engine": "fsdp"}
    keys |= {"adapter_name_or_path": f"{first}, {second}", "ref_model_adapters": f"{second},{other}"}
    result = train(2, model, tmp_path / "out", **keys)
    expected, _ = preferences.dpo(stacked(model, first, second), stacked(model, second, other), model, pairs)
    gradients = step_gradients(stacked(model, first, second), stacked(model, first, result.folder))
    assert_same_step(result.log[0], gradients, expected)
    merged = exported(tmp_path / "both", model_name_or_path=model, adapter_name_or_path=f"{first},{other}")
    assert_same_logits(merged, stacked(model, first, other))
    with pytest.raises(USER_ERRORS, match="ref_model_adapters changed"):
        train(2, model, tmp_path / "again", save_steps=1, **keys)
        train(2, model, tmp_path / "again", max_steps=2, **keys | {"ref_model_adapters": f"{second},{first}"})


@pytest.mark.ranks
def test_dpo_after_lora_sft_starts_at_ln_2_and_its_result_brings_both_adapters(tiny, dataset, tmp_path):
    model = tiny("qwen2")
    sft = make_adapter(model, tmp_path / "sft", 1)
    keys = dataset(preferences.TEXT_PAIRS, **preferences.PAIR_COLUMNS)
    own = LORA | {"stage": "dpo", "adapter_name_or_path": sft, "learning_rate": 0.1, "use_dora": True}
    result = train(2, model, tmp_path / "out", watchers.said, create_new_adapter=True, **keys, **own)
    assert result.log[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert f"The reference model is {model}, with {sft}." in result.watched[0]
    stock = stacked(model, sft, result.folder)
    assert_same_logits(exported(tmp_path / "merged", output_dir=result.folder), stock)
    said = predict(1, tmp_path / "said", model_name_or_path=result.folder, **dataset(TEXT_ROWS)).tokens
    assert said == [answers.greedy(stock, model, row)[0] for row in TEXT_ROWS]
    keys = dataset(preferences.TEXT_PAIRS, **preferences.PAIR_COLUMNS) | {"adapter_name_or_path": str(result.folder)}
    further = train(1, model, tmp_path / "further", watchers.said, **own | keys | {"sequence_parallel_size": 1})
    assert f"The reference model is {model}, with {sft} and {result.folder}." in further.watched[0]
    assert further.log[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "kind", "count"), [("qwen2_vl", "full", 1), ("qwen2", "lora", 200), ("qwen3", "lora", 1)]
)
def test_new_tokens_are_trained_saved_and_exported(family, kind, count, tiny, dataset, tmp_path):
    """A step at rate 0 shows the starting rows."""
    model, words = shutil.copytree(tiny(family), tmp_path / "model"), [f"zq{n}qz" for n in range(count)]
    rows = [chat(f"Say {words[-1]}.", f"<mark>{words[-1]} it is"), TEXT_ROWS[1]]
    keys = dataset(rows) | {"finetuning_type": kind, "sequence_parallel_size": 2, "lora_target": "q_proj"}
    keys |= {"add_tokens": ",".join(words), "add_special_tokens": "<mark>", "freeze_language_model": kind == "full"}
    train(2, model, tmp_path / "still", learning_rate=0, **keys)
    before = exported(tmp_path / "before", output_dir=tmp_path / "still")
    result = train(2, model, tmp_path / "out", **keys)
    after = exported(tmp_path / "after", output_dir=result.folder)

    known, tokenizer = len(AutoTokenizer.from_pretrained(model)), AutoTokenizer.from_pretrained(result.folder)
    assert tokenizer.encode(f"<mark>{words[-1]}") == [known + count, known + count - 1]
    assert tokenizer.decode([known + count, known], skip_special_tokens=True) == words[0]
    old, new = (each.get_input_embeddings().weight for each in (reference.load(model), before))
    assert len(new) == max(len(old), 64 * math.ceil(len(tokenizer) / 64)) and torch.equal(new[:known], old[:known])
    assert (new[known] - old[:known].mean(0)).norm().item() == pytest.approx(1, abs=0.3)
    loss = reference.sft_loss(before, [reference.model_inputs(tmp_path / "before", row) for row in rows])
    wanted, gradients = reference.gradients(before, loss), step_gradients(before, after)
    assert result.log[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for name in (name for name in wanted if "embed_tokens" in name or "lm_head" in name):
        assert (gradients[name] - wanted[name]).norm() <= 1e-4 * wanted[name].norm()
        assert gradients[name][known + count].any()
    if kind == "lora":
        (base := reference.load(model)).resize_token_embeddings(len(new), mean_resizing=False)
        adapted = peft.PeftModel.from_pretrained(base, result.folder)
        torch.testing.assert_close(adapted.get_input_embeddings()(IDS), after.get_input_embeddings()(IDS))


def test_new_tokens_keep_the_spelling_of_published_files(tiny, tmp_path):
    from mmsp.commands.assembly import open_source

    model = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    added = AutoTokenizer.from_pretrained(model).get_added_vocab()
    listed = {str(number): {"content": token, "special": True} for token, number in added.items()}
    settings = published.read(model / "tokenizer_config.json") | {"added_tokens_decoder": listed}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "added_tokens.json").write_text(json.dumps(added))
    source = open_source(load_config(model_name_or_path=str(model), add_tokens="猫猫,<|im_end|>"))
    (number,) = source.new_rows
    edited = published.read(source.folder / "tokenizer_config.json")
    assert edited.keys() == settings.keys() and edited["added_tokens_decoder"][str(number)]["content"] == "猫猫"
    assert published.read(source.folder / "added_tokens.json") == added | {"猫猫": number}


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "keys", "marks"),
    [
        ("qwen3_5", {"freeze_multi_modal_projector": False}, ("layers.3.", "layers.4.", "merger")),
        (
            "qwen3_moe",
            {"freeze_trainable_layers": -1, "freeze_trainable_modules": "mlp", "freeze_extra_modules": "norm,lm_head"},
            ("layers.0.mlp", "norm", "lm_head"),
        ),
    ],
)
def test_only_some_layers_train(family, keys, marks, tiny, media, dataset, tmp_path):
    model, rows = tiny(family), MEDIA_ROWS if family == "qwen3_5" else TEXT_ROWS
    keys = keys | dataset(rows) | {"finetuning_type": "freeze", "freeze_vision_tower": True, "save_safetensors": False}
    result = train(2, model, tmp_path / "out", sequence_parallel_size=2, **keys)
    loss, whole = reference.sft(model, rows, media)
    wanted = {name: gradient * any(mark in name for mark in marks) for name, gradient in whole.items()}
    after = reference.load(result.folder)
    assert_same_step(result.log[0], step_gradients(reference.load(model), after), (loss, wanted))
    assert [path.name for path in result.folder.glob("*model*")] == ["pytorch_model.bin"]
    torch.testing.assert_close(exported(tmp_path / "export", output_dir=result.folder).state_dict(), after.state_dict())
    with pytest.raises(
        USER_ERRORS, match="freeze_trainable_modules names ffn, and this model has all, input_layernorm"
    ):
        train(1, model, tmp_path / "other", **keys | {"freeze_trainable_modules": "ffn"})
