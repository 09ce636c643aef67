"""QLoRA, against stock `transformers` and peft on the dequantised weights."""

import math

import peft
import pytest
import torch

from stock import answers, preferences, reference
from stock.quantised import save_dequantised
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.predictions import assert_same_answers, predict
from support.runs import assert_same_step, sees_media, step_gradients, train

QLORA = {"finetuning_type": "lora", "quantization_bit": 4}


def make_adapter(folder, adapter, has_experts):
    torch.manual_seed(5)
    stacked = ["experts.gate_up_proj", "experts.down_proj"] if has_experts else None
    targets = ["q_proj", "o_proj", "in_proj_qkv", *["up_proj"] * (not has_experts)]
    config = peft.LoraConfig(
        r=4, lora_alpha=2, target_modules=targets, target_parameters=stacked, init_lora_weights=False
    )
    peft.get_peft_model(reference.load(folder), config).save_pretrained(adapter)
    return adapter


def assert_exact_step(family, ranks, keys, tiny, media, dataset, tmp_path, **options):
    model, rows = tiny(family), MEDIA_ROWS if sees_media(family) else TEXT_ROWS
    how = keys.get("quantization_type", "nf4"), keys.get("double_quantization", True)
    rounded = save_dequantised(model, tmp_path / "rounded", *how)
    adapter = make_adapter(model, tmp_path / "adapter", "moe" in family)
    keys = QLORA | dataset(rows) | keys | {"adapter_name_or_path": str(adapter), "sequence_parallel_size": ranks}
    # An evaluation comes first, since that is what breaks bitsandbytes' own layer.
    result = train(ranks, model, tmp_path / "out", eval_dataset="rows", eval_on_start=True, **keys, **options)
    before = reference.load_with_adapter(rounded, adapter)
    loss = reference.sft_loss(before, [reference.model_inputs(model, row, media) for row in rows])
    gradients = step_gradients(before, reference.load_with_adapter(rounded, result.folder))
    assert_same_step(result.log[1], gradients, (loss.item(), reference.gradients(before, loss)))
    return result


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("qwen2_5_vl", 3, {"engine": "fsdp", "save_memory": True}),
        ("qwen3_5_moe", 2, {"expert_parallel_size": 2, "engine": "fsdp", "double_quantization": False}),
        ("qwen3_moe", 2, {"quantization_type": "fp4", "gradient_checkpointing": False}),
        ("qwen4", 2, {}),
    ],
)
def test_a_step_is_exact(family, ranks, keys, tiny, media, dataset, tmp_path):
    assert_exact_step(family, ranks, keys, tiny, media, dataset, tmp_path, watch=watchers.mlp_rows_in_small_tiles)


@pytest.mark.cuda
def test_on_a_gpu(tiny, media, dataset, tmp_path):
    """A GPU may round a few scales otherwise than the CPU, so this is `mmsp verify`, whose two sides share a device."""
    from mmsp.commands.verify.check import check
    from mmsp.config import load_config

    verdict = check(load_config(model_name_or_path=str(tiny("qwen3_moe")), bf16=True, **QLORA, **dataset(TEXT_ROWS)))
    assert verdict.passed, str(verdict)


def held_while_loading():
    """At each read from the model's files: the values of the decoder's frozen matrices that are held, by type."""
    from mmsp_models.loading.filling import Filler
    from mmsp_models.weights.source import Source

    held = watchers._calls(Filler, "__init__", lambda _, family, *rest: family)

    def count(*_):
        weights = [p for p in held[0].decoder.layers.parameters() if not p.is_meta and not p.requires_grad]
        return [sum(p.nbytes for p in weights if (p.dtype == torch.uint8) == packed) for packed in (True, False)]

    return watchers._calls(Source, "read", count)


@pytest.mark.ranks
def test_weights_are_packed_as_they_load_and_the_adapter_answers_on_them(tiny, dataset, tmp_path):
    model, keys = tiny("qwen3"), dataset(TEXT_ROWS)
    result = train(1, model, tmp_path / "out", held_while_loading, learning_rate=1, use_dora=True, **QLORA, **keys)
    layers = reference.load(model).model.layers
    matrices, others = (sum(p.numel() for p in layers.parameters() if p.dim() == dim) for dim in (2, 1))
    packed, unpacked = map(max, zip(*result.watched[0], strict=True))
    assert 0.5 * matrices < packed < 0.53 * matrices and unpacked == 4 * others
    rounded = save_dequantised(model, tmp_path / "rounded")
    loss = reference.sft_loss(reference.load(rounded), [reference.model_inputs(model, row) for row in TEXT_ROWS])
    assert result.log[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    stock = reference.load_with_adapter(rounded, result.folder)
    found = predict(2, tmp_path / "said", watchers.logits, output_dir=result.folder, sequence_parallel_size=2, **keys)
    assert_same_answers(found, [answers.greedy(stock, model, row) for row in TEXT_ROWS])


@pytest.mark.ranks
def test_dpo_goes_on_from_an_adapter_at_ln_2_in_bf16(tiny, dataset, tmp_path):
    adapter = str(make_adapter(model := tiny("qwen3_moe"), tmp_path / "adapter", True))
    keys = dataset(preferences.TEXT_PAIRS, **preferences.PAIR_COLUMNS) | QLORA | {"stage": "dpo", "bf16": True}
    keys |= {"adapter_name_or_path": adapter, "ref_model_adapters": adapter, "engine": "fsdp"}
    result = train(2, model, tmp_path / "out", watchers.said, sequence_parallel_size=2, **keys)
    assert result.log[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) and result.log[0]["grad_norm"] > 0
    assert f"The reference model is {model} in 4 bits, with {adapter}." in result.watched[0]
