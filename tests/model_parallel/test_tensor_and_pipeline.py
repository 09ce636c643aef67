"""Tensor and pipeline parallelism against unmodified `transformers`, alone and with the other axes."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from mmsp.commands.verify.check import check
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp_models.errors import ModelError
from stock import curves, experts, preferences, reference
from stock.preferences import MEDIA_PAIRS, PAIR_COLUMNS, TEXT_PAIRS
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat, write_dataset
from support.runs import LEARNING_RATE, assert_exact, assert_same_step, read_log, sees_media, step_gradients, train

ZERO_3 = str(Path(__file__).parents[2] / "examples/deepspeed/z3.json")
FROZEN = {"freeze_vision_tower": True, "freeze_multi_modal_projector": True}
# As in `mmsp verify`: a pipeline gets as many micro-batches as there are samples, and layers keep some of everything.
run = partial(train, watch=watchers.small_chunks_and_offloads, is_trial=True)


def shape(sequence=1, tensor=1, pipeline=1, **keys):
    sizes = {"sequence": sequence, "tensor": tensor, "pipeline": pipeline}
    return {f"{axis}_parallel_size": size for axis, size in sizes.items()} | keys


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "world", "keys"),
    [
        ("qwen3", 4, shape(tensor=4)),  # Its two KV heads are repeated, and its head is tied.
        ("qwen2_vl", 4, shape(tensor=2, max_tokens_per_rank=400)),
        ("qwen3_5", 4, shape(2, tensor=2, sequence_parallel_mode="ulysses", save_memory=True)),
        ("qwen3_vl", 3, shape(pipeline=3)),  # DeepStack's features reach the second stage.
        ("qwen3_5", 4, shape(2, pipeline=2, save_memory=True)),
        ("qwen2_vl", 4, shape(pipeline=2, full_recomputation=False)),
        ("qwen3_vl", 4, shape(tensor=2, pipeline=2, engine="replicated", full_recomputation=False)),
        ("qwen4_moe", 4, shape(tensor=2, pipeline=2)),
    ],
)
def test_sft(family, world, keys, tiny, media, dataset, tmp_path):
    rows, model = MEDIA_ROWS if sees_media(family) else TEXT_ROWS, tiny(family, divides="moe" in family)
    result = run(world, model, tmp_path / "out", **dataset(rows), **keys)
    assert_exact(result, model, reference.with_frozen_table(reference.sft(model, rows, media)))


@pytest.mark.skipif(not os.environ.get("MMSP_MANY_RANKS"), reason="16 ranks take a minute; set MMSP_MANY_RANKS=1")
@pytest.mark.parametrize(("family", "mode"), [("qwen3_vl", "zigzag-ring"), ("qwen3_5_moe", "ulysses")])
def test_all_four_axes(family, mode, tiny, media, dataset, tmp_path):
    model, keys = tiny(family, divides=True), shape(2, 2, 2, sequence_parallel_mode=mode)
    keys |= dataset(MEDIA_ROWS) | {"expert_parallel_size": 2 if "moe" in family else 1}
    assert_exact(run(16, model, tmp_path / "out", **keys), model, reference.sft(model, MEDIA_ROWS, media))


@pytest.mark.ranks
@pytest.mark.parametrize("keys", [shape(tensor=2), shape(pipeline=2, engine="replicated")])
def test_dpo_with_spread_experts_and_their_balancing_loss(keys, tiny, media, dataset, tmp_path):
    folder, other = (tiny("qwen3_vl_moe", seed, divides=True) for seed in (0, 1))
    keys = keys | dataset(MEDIA_PAIRS, **PAIR_COLUMNS) | {"stage": "dpo", "ref_model": str(other)}
    result = run(4, folder, tmp_path / "out", expert_parallel_size=2, moe_aux_loss_coef=0.5, **keys)
    model, frozen = reference.load(folder), reference.load(other)
    rows = [list(preferences.sides(folder, row, media)) for row in MEDIA_PAIRS]
    balancing = sum(experts.balancing_loss(model, sides) for sides in rows) / len(rows)
    loss = sum(preferences.pair_loss(model, frozen, sides)[0] for sides in rows) / len(rows) + 0.5 * balancing
    assert_exact(result, folder, (loss.item(), reference.gradients(model, loss)))
    assert result.log[0]["moe_aux_loss"] == pytest.approx(balancing.item(), rel=1e-5)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "options", "keys"),
    [
        ("qwen3_5", {"use_dora": True}, shape(tensor=2, engine="fsdp")),
        ("qwen3_moe", {"target_parameters": ["gate_up_proj", "down_proj", "mlp.gate.weight"]}, shape(tensor=2)),
        ("qwen2_vl", {"modules_to_save": ["embed_tokens", "lm_head"]}, shape(tensor=2, pipeline=2)),
    ],
)
def test_lora(family, options, keys, tiny, media, dataset, tmp_path):
    folder, rows = tiny(family, divides="moe" in family), MEDIA_ROWS if sees_media(family) else TEXT_ROWS
    torch.manual_seed(5)
    targets = r".*\.([qkvo]_proj|gate_proj|up_proj|down_proj|in_proj_qkv|in_proj_a|out_proj|qkv)"
    config = LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False, **options)
    get_peft_model(reference.load(folder), config).save_pretrained(tmp_path / "start")
    keys = keys | dataset(rows) | {"finetuning_type": "lora", "adapter_name_or_path": str(tmp_path / "start")}
    result = run(2 * keys["pipeline_parallel_size"], folder, tmp_path / "out", **keys)
    before, after = (reference.load_with_adapter(folder, tmp_path / name) for name in ("start", "out"))
    loss = reference.sft_loss(before, [reference.model_inputs(folder, row, media) for row in rows])
    assert_same_step(result.log[0], step_gradients(before, after), (loss.item(), reference.gradients(before, loss)))


@pytest.mark.ranks
def test_a_padding_token_gets_no_gradient_on_the_rank_that_holds_it(tiny, dataset, tmp_path):
    model = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"pad_token_id": config["eos_token_id"]}))
    result = run(2, model, tmp_path / "out", **shape(tensor=2), **dataset(TEXT_ROWS))
    assert_exact(result, model, reference.sft(model, TEXT_ROWS))


def hidden_states():
    from mmsp_models.layers.decoder import DecoderLayer

    return watchers._calls(DecoderLayer, "forward", lambda _, hidden, **__: hidden.sum().item())


@pytest.mark.ranks
def test_a_tensor_group_keeps_the_same_hidden_states_under_dropout(tiny, dataset, tmp_path):
    """The ranks' towers get other frames, and Qwen4's gates are computed whole on each."""
    keys = shape(tensor=2, finetuning_type="lora", lora_dropout=0.5, learning_rate=0.1, max_steps=2)
    result = run(2, tiny("qwen4", divides=True), tmp_path / "out", watch=hidden_states, **dataset(MEDIA_ROWS), **keys)
    assert result.watched[0] == result.watched[1] and result.log[0]["loss"] != result.log[1]["loss"]


@pytest.mark.ranks
def test_a_reward_model_with_a_tied_head(tiny, dataset, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    weight = torch.linspace(-0.2, 0.2, 64)[None].requires_grad_()
    head = {"v_head.summary.weight": weight.detach(), "v_head.summary.bias": torch.ones(1)}
    save_file(head, folder / "value_head.safetensors")
    model, loss = reference.load(folder), 0
    for row in TEXT_PAIRS:
        outputs = (model(**side, output_hidden_states=True) for side in preferences.sides(folder, row, None))
        chosen, rejected = (output.hidden_states[-1][0, -1] @ weight[0] for output in outputs)
        loss = loss - torch.nn.functional.logsigmoid(chosen - rejected) / len(TEXT_PAIRS)
    wanted = reference.gradients(model, loss) | {"value": weight.grad}
    result = run(4, folder, tmp_path / "out", **shape(1, 2, 2, stage="rm"), **dataset(TEXT_PAIRS, **PAIR_COLUMNS))
    moved = load_file(result.folder / "value_head.safetensors")["v_head.summary.weight"]
    found = step_gradients(model, reference.load(result.folder)) | {"value": (weight.detach() - moved) / LEARNING_RATE}
    assert_same_step(result.log[0], found, (loss.item(), wanted))


@pytest.mark.ranks
@pytest.mark.parametrize(("stage", "family"), [("kto", "qwen3_5_moe_text"), ("pt", "qwen2")])
def test_verify_checks_the_shape(stage, family, tiny, dataset, tmp_path):
    (tmp_path / "text.txt").write_text("Some words.\nAnd a few more words.\n")
    rows = [row | {"label": number > 0} for number, row in enumerate(TEXT_ROWS)]
    keys = dataset(rows, columns={"kto_tag": "label"}) if stage == "kto" else {"dataset": str(tmp_path / "text.txt")}
    model = str(tiny(family, divides=True))
    config = load_config(model_name_or_path=model, finetuning_type="full", **shape(1, 2, 2, stage=stage), **keys)

    def on_pool(trial, world):
        keys = trial.stated()
        train(world, keys.pop("model_name_or_path"), keys.pop("output_dir"), is_trial=True, **keys)

    verdict = check(config, on_pool)
    assert verdict.passed, str(verdict)
    assert "on 4 ranks" in verdict.setting and "tensor_parallel_size 2 and pipeline_parallel_size 2" in verdict.setting


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["fsdp", "replicated"])
def test_stages_in_which_nothing_trains(engine, tiny, dataset, tmp_path):
    keys = shape(pipeline=3, finetuning_type="freeze", freeze_trainable_layers=1, engine=engine)
    result = run(3, tiny("qwen3_moe"), tmp_path / "out", **dataset(TEXT_ROWS), **keys)
    loss, gradients = reference.sft(tiny("qwen3_moe"), TEXT_ROWS)
    assert_exact(result, tiny("qwen3_moe"), (loss, {n: g * (".layers.2." in n) for n, g in gradients.items()}))


@pytest.mark.ranks
def test_only_the_first_stage_decodes_and_its_ranks_divide_the_frames(tiny, media, tmp_path):
    rows, model = [chat("<video>", "aaaaaaaa", videos=["long.mp4"])], tiny("qwen2_vl")
    keys = write_dataset(tmp_path, rows) | shape(1, 2, 2) | FROZEN | {"media_dir": str(media), "learning_rate": 0.1}
    keys |= {"eval_dataset": "rows", "compute_accuracy": True, "feature_cache_gb": 0}
    result = run(4, model, tmp_path / "out", watch=watchers.decoded_frame_pairs, **keys)
    decoded = [sorted({pair for _, listed in calls for pair in listed}) for calls in result.watched]
    assert decoded == [[0, 1, 2], [3, 4, 5, 6], [], []]
    inputs = reference.model_inputs(model, rows[0], media)
    output, labels = reference.load(result.folder)(**inputs), inputs["labels"][0, 1:]
    accuracy = (output.logits[0, :-1].argmax(1) == labels)[labels != -100].float().mean().item()
    assert result.log[1]["eval_loss"] == pytest.approx(output.loss.item(), rel=1e-4)
    assert result.log[1]["eval_accuracy"] == pytest.approx(accuracy) and accuracy > 0


@pytest.mark.ranks
def test_a_checkpoint_resumes_under_other_shapes(tiny, media, dataset, tmp_path):
    """Linear attention's joined matrices, a repeated KV head, experts and a tied head are all cut differently."""
    model, folder = tiny("qwen3_5_moe", divides=True, tied=True), tmp_path / "out"
    keys = {"optim": "adamw_torch", "learning_rate": 2e-3, "max_grad_norm": 1, "adam_epsilon": 1e-6, "max_steps": 4}
    keys |= dataset(MEDIA_ROWS) | {"save_steps": 1, "global_batch_size": 2, "disable_shuffling": True}
    wanted = curves.sft(reference.load(model), model, curves.in_order(MEDIA_ROWS, keys), keys, media)
    shapes = [
        (4, shape(tensor=2)),
        (4, shape(1, 2, 2, engine="replicated")),
        (4, shape(pipeline=2, expert_parallel_size=2)),
        (1, {}),
    ]
    for step, (world, sizes) in enumerate(shapes, start=1):
        resumed = {"resume_from_checkpoint": str(folder / f"checkpoint-{step - 1}")} if step > 1 else {}
        run(world, model, folder, **keys | sizes | resumed | {"max_steps": step})
    curves.assert_follows(read_log(folder), wanted)


@pytest.mark.ranks
def test_a_pipeline_that_meets_a_damaged_video_saves_its_last_step(tiny, media, tmp_path):
    own = shutil.copytree(media, tmp_path / "media")
    keys = write_dataset(tmp_path, [*TEXT_ROWS[:2], MEDIA_ROWS[2], TEXT_ROWS[2]]) | {"media_dir": str(own)}
    keys |= shape(pipeline=2, learning_rate=0.01, max_steps=2, global_batch_size=2, disable_shuffling=True)
    with pytest.raises(UserError, match=r"cut short.*skip_media.*resumes from checkpoint-1"):
        run(2, tiny("qwen2_vl"), tmp_path / "out", watch=failing_decoder, **keys)


def failing_decoder():
    from mmsp_processors.errors import RowError
    from mmsp_processors.media import pixels

    def fail(*_, **__):
        raise RowError("The video is cut short")

    pixels.decode_frame_pairs = fail


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (shape(tensor=2, deepspeed=ZERO_3), "tensor_parallel_size does not work with deepspeed"),
        (shape("auto", pipeline=2), "pipeline_parallel_size needs a fixed sequence_parallel_size"),
        (shape(tensor=2, finetuning_type="lora", quantization_bit=4), "does not work with 4-bit weights"),
        (shape(pipeline=2, predict_with_generate=True), "run mmsp predict after training"),
        (shape(tensor=3), "tensor_parallel_size 3 does not divide the model's attention heads, 4"),
        (shape(pipeline=3), "pipeline_parallel_size 3 is more than the model's 2 layers"),
    ],
)
def test_what_is_not_built_is_refused_by_name(keys, message, tiny):
    from mmsp.commands.assembly import make_policy

    with pytest.raises((UserError, ModelError), match=message):
        make_policy(load_config(model_name_or_path=str(tiny("qwen3")), **keys))
