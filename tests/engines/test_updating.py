"""Learning rates for parts of a model, 8-bit AdamW, and fp16 in mmsp's own engines."""

import json

import pytest
import torch
from bitsandbytes.optim import AdamW8bit, GlobalOptimManager

from stock import curves, reference
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import LEARNING_RATE, assert_same_step, step_gradients, train

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("engine", [{"engine": "replicated"}, {"deepspeed": {"zero_optimization": {"stage": 2}}}])
def test_the_tower_the_projector_and_loras_b_have_their_own_rates(engine, tiny, media, dataset, tmp_path):
    model = tiny("qwen3_vl")
    adapter = reference.make_adapter(model, tmp_path / "adapter", r".*\.(q_proj|qkv|linear_fc2)")
    keys = dataset(MEDIA_ROWS) | engine | {"finetuning_type": "lora", "adapter_name_or_path": str(adapter)}
    keys |= {"vit_lr": LEARNING_RATE / 4, "aligner_lr": LEARNING_RATE * 2, "loraplus_lr_ratio": 3}
    result = train(2, model, tmp_path / "out", sequence_parallel_size=2, **keys)
    before = reference.load_with_adapter(model, adapter)
    loss = reference.sft_loss(before, [reference.model_inputs(model, row, media) for row in MEDIA_ROWS])
    gradients = {
        name: moved / (2 if "merger" in name else 0.25 if "visual" in name else 1) / (3 if "lora_B" in name else 1)
        for name, moved in step_gradients(before, reference.load_with_adapter(model, result.folder)).items()
    }
    assert_same_step(result.log[0], gradients, (loss.item(), reference.gradients(before, loss)))


def test_8_bit_adamw_follows_bitsandbytes_and_resumes_bit_for_bit(tiny, dataset, tmp_path):
    model, stock = tiny("qwen2"), reference.load(tiny("qwen2"))
    keys = dataset(TEXT_ROWS) | {"optim": "paged_adamw_8bit", "learning_rate": 1e-3, "adam_epsilon": 1e-4}
    keys |= {"max_steps": 4, "save_steps": 2, "sequence_parallel_size": 2}
    whole = train(2, model, tmp_path / "whole", **keys)
    optimizer, losses = AdamW8bit(stock.parameters(), 1e-3, eps=1e-4, weight_decay=0), []
    GlobalOptimManager.get_instance().register_module_override(stock.model.embed_tokens, "weight", {"optim_bits": 32})
    for _ in range(4):
        losses.append(loss := reference.sft_loss(stock, [reference.model_inputs(model, row) for row in TEXT_ROWS]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [line["loss"] for line in whole.log] == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    assert {state["state1"].dtype for state in optimizer.state.values()} == {torch.uint8, torch.float32}
    saved = sum(path.stat().st_size for path in (whole.folder / "checkpoint-2").glob("*.distcp"))
    assert saved < 10 * stock.num_parameters()  # AdamW's would take 12 bytes each.
    resumed = train(2, model, tmp_path / "out", resume_from_checkpoint=str(whole.folder / "checkpoint-2"), **keys)
    ours, theirs = (reference.load(run.folder).state_dict() for run in (resumed, whole))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(("family", "engine", "bits"), [("qwen3_moe", "fsdp", 21), ("qwen3_5_text", "replicated", 15)])
def test_fp16_skips_overflows_and_resumes_with_its_scale(family, engine, bits, tiny, dataset, tmp_path):
    """The first scale is a few halvings above what the model can bear."""
    keys = dataset(TEXT_ROWS) | {"fp16": True, "engine": engine, "sequence_parallel_size": 2, "learning_rate": 0.01}
    keys |= {"initial_loss_scale": 2**bits, "max_steps": 9, "save_steps": 2, "max_grad_norm": 1}
    whole = train(2, tiny(family), tmp_path / "whole", **keys)
    applied = [line for line in whole.log if "grad_norm" in line]
    assert 2 <= len(applied) <= 6
    scale = json.loads((whole.folder / "checkpoint-9/checkpoint.json").read_text())["loss_scale"]["cur_scale"]
    assert scale == 2 ** (bits - 9 + len(applied))
    wanted = curves.sft(reference.load(tiny(family)), tiny(family), [TEXT_ROWS] * len(applied), keys)
    assert [line["loss"] for line in applied] == pytest.approx([line["loss"] for line in wanted], rel=5e-3)
    assert applied[0]["grad_norm"] == pytest.approx(wanted[0]["grad_norm"], rel=0.02)
    resumed = train(
        2, tiny(family), tmp_path / "out", resume_from_checkpoint=str(whole.folder / "checkpoint-8"), **keys
    )
    assert resumed.log[-1]["grad_norm"] == whole.log[-1]["grad_norm"]
