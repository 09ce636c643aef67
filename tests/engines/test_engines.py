"""Exactness under DeepSpeed and with offloading."""

import json
from pathlib import Path

import pytest

from mmsp.config import load_config
from mmsp.engines.deepspeed_config import own_schedule, resolve
from mmsp.errors import UserError
from mmsp_models.tiny import Shape, make_checkpoint
from stock import curves, reference
from stock.preferences import MEDIA_PAIRS, dpo
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.runs import assert_exact, assert_same_step, step_gradients, train

VL = "qwen2_5_vl"
ENGINES = {
    path.stem: {"deepspeed": str(path)} for path in sorted(Path(__file__).parents[2].glob("examples/deepspeed/*.json"))
}
ENGINES |= {"fsdp_offload": {"fsdp_offload": True}, "replicated": {"engine": "replicated"}}


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ENGINES)
def test_two_micro_batches_of_text_beside_video_with_a_trainable_tower(engine, tiny, mixed, truth, tmp_path):
    keys = mixed("sft") | ENGINES[engine] | {"max_tokens_per_rank": 150, "sequence_parallel_size": 2}
    result = train(2, tiny(VL), tmp_path / "out", watch=watchers.shards, **keys)
    assert_exact(result, tiny(VL), truth("sft"))
    assert len(result.watched[0]) == 2


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["z1", "z2", "z3", "replicated"])
def test_a_rank_without_media_beside_three_frame_pairs(engine, tiny, media, dataset, tmp_path):
    rows = [chat("<video>", "Short.", videos=["short.mkv"]), chat("word " * 30, "a")]
    keys = dataset(rows) | ENGINES[engine] | {"sequence_parallel_size": 2}
    result = train(4, tiny(VL), tmp_path / "out", watch=watchers.mlp_rows_in_small_tiles, **keys)
    assert_exact(result, tiny(VL), reference.sft(tiny(VL), rows, media))


@pytest.mark.ranks
def test_dpo_under_zero_3(tiny, mixed, truth, tmp_path):
    result = train(3, tiny(VL), tmp_path / "out", sequence_parallel_size=3, **mixed("dpo"), **ENGINES["z3"])
    assert_exact(result, tiny(VL), truth("dpo"))


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["z2", "z3"])
def test_lora(engine, tiny, media, mixed, tmp_path):
    adapter = reference.make_adapter(tiny(VL), tmp_path / "adapter")
    keys = mixed("sft") | ENGINES[engine] | {"finetuning_type": "lora", "adapter_name_or_path": str(adapter)}
    result = train(2, tiny(VL), tmp_path / "out", **keys)
    model, trained = (reference.load_with_adapter(tiny(VL), folder) for folder in (adapter, result.folder))
    loss = reference.sft_loss(model, [reference.model_inputs(tiny(VL), row, media) for row in MEDIA_ROWS])
    assert_same_step(result.log[0], step_gradients(model, trained), (loss.item(), reference.gradients(model, loss)))


@pytest.mark.ranks
def test_engines_follow_transformers_with_adamw_clipping_evaluation_and_tied_weights(tiny, media, dataset, tmp_path):
    folder, rows, held_out = tiny("qwen2_vl"), MEDIA_ROWS[1:], MEDIA_ROWS[:1]
    keys = dataset(rows) | {"eval_dataset": dataset(held_out, name="held")["dataset"], "eval_steps": 2}
    keys |= {"optim": "adamw_torch", "learning_rate": 3e-3, "weight_decay": 0.5, "max_grad_norm": 1}
    keys |= {"max_steps": 4, "global_batch_size": 2, "disable_shuffling": True, "freeze_vision_tower": True}
    model = reference.load(folder)
    model.model.visual.requires_grad_(False).merger.requires_grad_(True)
    wanted = curves.sft(model, folder, curves.in_order(rows, keys), keys, media, held_out)
    for engine in ("replicated", "fsdp_offload", "z2", "z3_offload"):
        curves.assert_follows(train(2, folder, tmp_path / engine, **keys, **ENGINES[engine]).log, wanted)


@pytest.mark.ranks
@pytest.mark.parametrize(("engine", "precision"), [("z2", "bf16"), ("z3", "bf16"), ("z1", "fp16"), ("z3", "fp16")])
def test_half_precision_stays_close_to_fp32(engine, precision, tiny, mixed, truth, tmp_path):
    keys = (
        mixed("sft")
        | ENGINES[engine]
        | {
            precision: True,
            "sequence_parallel_size": 2,
            "learning_rate": 0,
            "max_steps": 6 if precision == "fp16" else 1,
        }
    )
    line = train(2, tiny(VL), tmp_path / "out", watch=watchers.allow_fp16, **keys).log[
        -1
    ]  # fp16 first has to find its loss scale.
    loss, gradients = truth("sft")
    assert line["loss"] == pytest.approx(loss, rel=5e-3)
    assert line["grad_norm"] == pytest.approx(sum(g.square().sum() for g in gradients.values()).sqrt().item(), rel=0.02)


@pytest.mark.ranks
def test_no_rank_holds_the_whole_model_under_zero_3(dataset, tmp_path):
    model = make_checkpoint(tmp_path / "model", "qwen3", Shape(layers=8))
    result = train(2, model, tmp_path / "out", **dataset(TEXT_ROWS), **ENGINES["z3"], watch=watchers.whole_weights)
    assert 0 < max(map(max, result.watched)) < reference.load(model).num_parameters() / 6


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"gradient_clipping": 5.0}, "gradient_clipping 5.0, and max_grad_norm is 1.0"),
        ({"bf16": {"enabled": True}}, "bf16 is False"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}}, "zero_quantized_gradients"),
        ({"zero_optimization": {"stag": 3}}, "stag"),
    ],
)
def test_a_json_that_contradicts_the_config_is_named(stated, message, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(stated))
    with pytest.raises(UserError, match=message):
        resolve(load_config(deepspeed=str(tmp_path / "ds.json")), load_config(), 64, 1)


def test_a_json_with_its_own_optimizer_and_scheduler(tmp_path):
    auto = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    stated = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-8}}}
    stated["scheduler"] = {"type": "WarmupDecayLR", "params": auto | {"warmup_type": "linear"}}
    (tmp_path / "ds.json").write_text(json.dumps(stated))
    config = load_config(deepspeed=str(tmp_path / "ds.json"), learning_rate=1)
    assert not {"optimizer", "scheduler"} & resolve(config, config, 64, 1).keys()
    assert [own_schedule(config, config, 2, 6)(done) for done in range(6)] == [0, 0, 0.5, 1, 0.75, 0.5]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("engine", "mode", "stage"),
    [
        ("fsdp_offload", "zigzag-ring", "dpo"),
        ("z3", "ulysses", "sft"),
        ("z2", "llama3", "sft"),
        ("replicated", "usp", "sft"),
    ],
)
def test_save_memory_is_exact(engine, mode, stage, tiny, media, mixed, tmp_path):
    model = tiny("qwen2_vl")  # It has two KV heads.
    keys = (
        mixed(stage)
        | ENGINES[engine]
        | {"sequence_parallel_size": 3, "sequence_parallel_mode": mode, "ref_model": None}
    )
    result = train(3, model, tmp_path / "out", save_memory=True, watch=watchers.small_chunks_and_offloads, **keys)
    if stage == "sft":
        assert_exact(result, model, reference.sft(model, MEDIA_ROWS, media))
    else:
        assert_exact(result, model, dpo(reference.load(model), reference.load(model), model, MEDIA_PAIRS, media)[0])
    # The first layer offloads its input, and both their attention output, with a log-sum-exp if the rank has heads.
    assert all(sum(returned) in (1 + 2, 1 + 2 * 2) for returned in result.watched)
