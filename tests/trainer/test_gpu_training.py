"""Whole steps on the GPU code path, simulated and real, against unmodified transformers. Options go in pairs."""

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from stock import curves, preferences, reference
from support import fla_stand_in, flash_stand_in, watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.runs import LEARNING_RATE, assert_exact, sees_media, step_gradients, train

pytestmark = pytest.mark.ranks

VL = "qwen2_5_vl"
ZERO_3 = str(Path(__file__).parents[2] / "examples/deepspeed/z3.json")
# Against transformers in bf16, chance errors in a pair's two sums would otherwise scale its whole gradient.
BETA = 0.005


def stock_step(model, folder, frozen, rows, media, stage, beta=0.1):
    if stage == "dpo":
        return preferences.dpo(model, frozen, folder, rows, media, pref_beta=beta)[0]
    loss = reference.sft_loss(model, [reference.model_inputs(folder, row, media) for row in rows])
    return loss.item(), reference.gradients(model, loss)


def rows_of(family, stage):
    if stage == "dpo":
        return preferences.MEDIA_PAIRS if sees_media(family) else preferences.TEXT_PAIRS
    return MEDIA_ROWS if sees_media(family) else TEXT_ROWS


@pytest.fixture
def keys_for(tiny, dataset):
    def keys(family, stage):
        if stage == "sft":
            return dataset(rows_of(family, stage))
        pairs = dataset(rows_of(family, stage), **preferences.PAIR_COLUMNS)
        return pairs | {"stage": "dpo", "ref_model": str(tiny(family, seed=1))}

    return keys


def parallel(size, mode="zigzag-ring", **keys):
    return {"sequence_parallel_size": size, "sequence_parallel_mode": mode} | keys


def named(*cases):
    """The names say how many ranks a case needs, so that `make gpu` can start with those that need one."""
    return [
        pytest.param(*case, id=f"{'one_rank' if case[0] == 1 else f'{case[0]}_ranks'}-{name}") for name, *case in cases
    ]


@pytest.mark.parametrize(
    ("world", "family", "stage", "keys"),
    named(
        ("fsdp", 1, VL, "sft", {}),
        ("replicated-save_memory", 1, "qwen3_vl", "dpo", {"engine": "replicated", "save_memory": True}),
        ("ring-offload", 2, "qwen2_vl", "sft", parallel(2, "ring", fsdp_offload=True, max_tokens_per_rank=150)),
        ("linear_attention", 1, "qwen3_5", "dpo", {}),
        ("experts-offload", 2, "qwen3_moe", "dpo", {"expert_parallel_size": 2, "fsdp_offload": True}),
        ("sparse_attention", 1, "qwen4", "dpo", {"full_recomputation": False}),
        (
            "tensor-pipeline",
            4,
            "qwen2_vl",
            "dpo",
            parallel(1, "ring", tensor_parallel_size=2, pipeline_parallel_size=2),
        ),
        ("ulysses-straddled_heads", 3, "qwen3", "dpo", parallel(3, "ulysses")),
    ),
)
def test_fp32_is_exact(gpu, world, family, stage, keys, tiny, media, keys_for, tmp_path):
    keys = keys_for(family, stage) | keys | {"enable_liger_kernel": True, "watch": watchers.small_chunks_and_offloads}
    result = train(world, tiny(family), tmp_path / "out", device=gpu, **keys)
    model, frozen = (reference.load(tiny(family, seed=seed)) for seed in (0, 1))
    assert_exact(result, tiny(family), stock_step(model, tiny(family), frozen, rows_of(family, stage), media, stage))


def with_libraries(gpu):
    watchers.small_chunks_and_offloads()
    if gpu == "simulated":
        flash_stand_in.install()
        fla_stand_in.install()


@pytest.mark.parametrize(
    ("world", "family", "stage", "keys"),
    named(
        ("fsdp", 1, VL, "sft", {}),
        ("lora-save_memory", 1, VL, "dpo", {"finetuning_type": "lora", "save_memory": True}),
        ("zero_3", 1, "qwen2_vl", "sft", {"deepspeed": ZERO_3}),
        ("experts-lora", 1, "qwen3_vl_moe", "sft", {"finetuning_type": "lora"}),
        ("sparse_attention", 1, "qwen4_exp_text", "sft", {"finetuning_type": "lora"}),
        ("zigzag", 2, VL, "dpo", parallel(2, full_recomputation=False)),
        ("ulysses-lora-fsdp", 2, "qwen3_vl", "sft", parallel(2, "ulysses", finetuning_type="lora", engine="fsdp")),
        ("llama3-save_memory", 2, "qwen2_vl", "sft", parallel(2, "llama3", engine="replicated", save_memory=True)),
        ("auto-pure_bf16", 2, "qwen3", "sft", parallel("auto", pure_bf16=True)),
        ("zero_3-lora", 2, VL, "sft", parallel(2, deepspeed=ZERO_3, finetuning_type="lora")),
        ("ring_flash_attn", 2, "qwen3", "sft", parallel(2, "ring-flash-attn")),
        ("linear_attention-fla", 2, "qwen3_5_text", "dpo", parallel(2)),
        ("usp", 4, VL, "sft", parallel(4, "usp", sequence_parallel_ring_degree=2)),
    ),
)
def test_bf16_is_about_as_close_to_fp32_as_transformers_is(
    gpu, world, family, stage, keys, tiny, media, keys_for, tmp_path
):
    folder, is_lora = tiny(family), keys.get("finetuning_type") == "lora"
    if gpu == "simulated" and world > 2:
        pytest.skip("it adds only NCCL's part to the tests on the CPU")
    if "deepspeed" in keys:
        pytest.importorskip("deepspeed") if gpu == "cuda" else pytest.skip("DeepSpeed has its own device layer")
    if keys.get("sequence_parallel_mode") == "ring-flash-attn":
        needed = ["ring_flash_attn", *["flash_attn"] * (gpu == "cuda")]
        if not all(map(find_spec, needed)):
            pytest.skip(f"needs {' and '.join(needed)}")
    adapter = reference.make_adapter(folder, tmp_path / "adapter") if is_lora else None

    def load(dtype=torch.float32):
        return reference.load_with_adapter(folder, adapter, dtype=dtype) if is_lora else reference.load(folder, dtype)

    # The saved weights are in bf16, so the step must dwarf them.
    rate, keys = 2.0**24, keys_for(family, stage) | keys | {"adapter_name_or_path": adapter and str(adapter)}
    keys |= {"bf16": True, "pref_beta": BETA, "learning_rate": rate, "enable_liger_kernel": True}
    result = train(world, folder, tmp_path / "out", device=gpu, watch=partial(with_libraries, gpu), **keys)
    after = reference.load_with_adapter(folder, result.folder) if is_lora else reference.load(result.folder)
    ours = {name: step * LEARNING_RATE / rate for name, step in step_gradients(load(), after).items()}
    (loss, true), (_, stock) = (
        stock_step(
            load(dtype), folder, reference.load(tiny(family, seed=1), dtype), rows_of(family, stage), media, stage, BETA
        )
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert result.log[0]["loss"] == pytest.approx(loss, rel=5e-3)
    errors, stock_errors = (
        torch.stack([(found[name] - g).norm() / g.norm() for name, g in true.items() if g.norm() > 1e-9])
        for found in (ours, stock)
    )
    assert errors.median() <= 1.5 * stock_errors.median()
    assert (errors <= 3 * stock_errors.clamp(min=stock_errors.median())).all()


def test_a_long_document_in_real_tiles_on_one_rank(gpu, tiny, dataset, tmp_path):
    rows = [chat("Tell me about rivers. " * (330 if gpu == "cuda" else 30), "They run to the sea. " * 9)]
    keys = dataset(rows) | {"bf16": True, "attention_kernel": "cudnn", "short_tiles": False}
    (line,) = train(1, tiny("qwen3"), tmp_path / "out", device=gpu, **keys).log
    loss, gradients = reference.sft(tiny("qwen3"), rows)
    assert line["loss"] == pytest.approx(loss, rel=5e-3)
    assert line["grad_norm"] == pytest.approx(
        torch.stack([g.norm() for g in gradients.values()]).norm().item(), rel=0.02
    )


@pytest.mark.parametrize(("world", "engine"), named(("replicated", 1, "replicated"), ("fsdp", 2, "fsdp")))
def test_resuming_with_cached_features_and_evaluation(gpu, world, engine, tiny, media, dataset, tmp_path):
    rows, held_out = MEDIA_ROWS[1:], MEDIA_ROWS[:1]
    keys = dataset(rows) | {"eval_dataset": dataset(held_out, name="held")["dataset"]}
    keys |= {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 4, "save_steps": 2}
    keys |= {"freeze_vision_tower": True, "freeze_multi_modal_projector": True, "engine": engine}
    whole = train(world, tiny(VL), tmp_path / "whole", device=gpu, sequence_parallel_size=world, **keys)
    earlier = str(whole.folder / "checkpoint-2")
    resumed = train(1, tiny(VL), tmp_path / "out", device=gpu, resume_from_checkpoint=earlier, **keys)
    model = reference.load(tiny(VL))
    model.model.visual.requires_grad_(False)
    wanted = curves.sft(model, tiny(VL), [rows] * 4, keys, media, held_out)
    curves.assert_follows(whole.log, wanted)
    curves.assert_follows(resumed.log, wanted)
    assert json.loads((resumed.folder / "mmsp_run.json").read_text())["step"] == 4
