"""Every stage and loss against an unsharded computation with unmodified `transformers` and peft."""

import math
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from mmsp.errors import UserError
from stock import curves, preferences, reference
from stock.preferences import MEDIA_PAIRS, PAIR_COLUMNS, TEXT_PAIRS, pair
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat, write_dataset
from support.runs import LEARNING_RATE, assert_exact, assert_same_step, step_gradients, train

pytestmark = pytest.mark.ranks

VL = "qwen2_5_vl"
SPLITS = [(1, 1), (2, 2), (3, 3), (4, 2)]
# Over the four splits, each stage runs full and with LoRA, shared and not.
WAYS = [
    (*split, lora, share) for split, lora, share in zip(SPLITS, (0, 0, 1, 1), (False, True, True, False), strict=True)
]
in_every_mode = pytest.mark.parametrize(
    ("world", "sp_size", "lora", "share", "mode"),
    [
        *((*way, "zigzag-ring") for way in WAYS),
        (3, 3, 0, True, "ulysses"),
        (4, 4, 1, True, "usp"),
        (2, 2, 0, True, "llama3"),
    ],
)
LOSS_KEYS = {
    "sigmoid": {"dpo_label_smoothing": 0.1, "pref_ftx": 0.3},
    "hinge": {"pref_beta": 0.01},
    "ipo": {},
    "orpo": {},
    "simpo": {"pref_beta": 2.0, "simpo_gamma": 0.7},
    "nca_pair": {},
}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return cache(lambda family: reference.make_adapter(tiny(family), tmp_path_factory.mktemp("adapter")))


@pytest.fixture
def mode():
    return "zigzag-ring"


@pytest.fixture
def subject(tiny, adapter, mode, tmp_path):
    """The policy in plain `transformers`, and a function that trains it with mmsp and checks the step."""

    def make(family, lora, folder=None):
        folder = folder or tiny(family)

        def load(trained=None):
            return (
                reference.load_with_adapter(folder, trained or adapter(family))
                if lora
                else reference.load(trained or folder)
            )

        def check(expected, world, sp_size, **keys):
            keys |= {"finetuning_type": "lora", "adapter_name_or_path": str(adapter(family))} if lora else {}
            keys |= {"sequence_parallel_mode": mode, "sequence_parallel_ulysses_degree": 2 if mode == "usp" else None}
            result = train(world, folder, tmp_path / "out", sequence_parallel_size=sp_size, **keys)
            if expected:
                assert_same_step(result.log[0], step_gradients(load(), load(result.folder)), expected)
            return result

        return load, check

    return make


@pytest.mark.parametrize(
    ("loss", "world", "sp_size", "lora", "share"),
    [
        (loss, *way)
        for n, loss in enumerate(LOSS_KEYS)
        for way in (WAYS if loss == "sigmoid" else [(2, 2, n % 2, n > 2)])
    ],
)
def test_dpo_losses(loss, world, sp_size, lora, share, subject, tiny, media, dataset):
    load, check = subject(VL, lora)
    keys, frozen = {"pref_loss": loss} | LOSS_KEYS[loss], tiny(VL) if lora else tiny(VL, seed=1)
    expected, margin = preferences.dpo(load(), reference.load(frozen), tiny(VL), MEDIA_PAIRS, media, **keys)
    keys |= dataset(MEDIA_PAIRS, **PAIR_COLUMNS) | {"ref_model": str(frozen)}
    result = check(expected, world, sp_size, stage="dpo", share_prefix=share, **keys)
    assert result.log[0]["rewards/margins"] == pytest.approx(margin, rel=1e-3, abs=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "rows", "lora", "engine"), [("qwen2_vl", MEDIA_PAIRS, 1, "fsdp"), ("qwen3", TEXT_PAIRS, 0, "replicated")]
)
def test_dpo_for_other_families_and_engines(family, rows, lora, engine, subject, tiny, media, dataset):
    load, check = subject(family, lora)
    expected, _ = preferences.dpo(load(), reference.load(tiny(family, seed=1)), tiny(family), rows, media)
    keys = dataset(rows, **PAIR_COLUMNS) | {"ref_model": str(tiny(family, seed=1)), "max_tokens_per_rank": 130}
    check(expected, 2, 2, stage="dpo", engine=engine, **keys)


@pytest.mark.parametrize("engine", ["fsdp", "replicated"])
def test_lora_dpo_in_bf16_starts_at_ln_2_and_learns(engine, tiny, dataset, tmp_path):
    keys = {
        "finetuning_type": "lora",
        "optim": "adamw_torch",
        "learning_rate": 3e-3,
        "max_steps": 3,
        "lora_dropout": 0.5,
    }
    keys |= dataset(MEDIA_PAIRS, **PAIR_COLUMNS) | {"freeze_vision_tower": True, "freeze_multi_modal_projector": True}
    result = train(
        2, tiny(VL), tmp_path / "out", stage="dpo", bf16=True, engine=engine, sequence_parallel_size=2, **keys
    )
    assert result.log[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert result.log[2]["loss"] < result.log[1]["loss"] < 0.6
    model = reference.load_with_adapter(tiny(VL), result.folder)
    trained = {name: value for name, value in model.named_parameters() if "lora_B" in name}
    assert len(trained) == 2 * 7 and all(value.any() and "visual" not in name for name, value in trained.items())


@pytest.mark.quick
def test_a_pair_costs_one_decode_and_one_tower_pass(tiny, media, dataset, tmp_path):
    keys = dataset(MEDIA_PAIRS[:1], **PAIR_COLUMNS) | {
        "freeze_vision_tower": True,
        "freeze_multi_modal_projector": True,
    }
    result = train(1, tiny(VL), tmp_path / "out", stage="dpo", watch=watchers.work, **keys)
    (work,) = result.watched
    assert sorted(frame_pair for _, frame_pairs in work["decoded"] for frame_pair in frame_pairs) == list(range(7))
    assert work["patches"] == [7 * 24]
    assert work["logits"] == [len("Noise flickers.") + len("A cat.") + 4] * 2
    assert work["models"] == [1, 1]
    (loss, gradients), _ = preferences.dpo(
        reference.load(tiny(VL)), reference.load(tiny(VL)), tiny(VL), MEDIA_PAIRS[:1], media
    )
    assert_exact(result, tiny(VL), (loss, {name: value * ("visual" not in name) for name, value in gradients.items()}))
    assert not list(result.folder.glob("*.tmp"))


def test_a_reference_with_another_tower_and_a_cache_that_fills(tiny, media, dataset, tmp_path):
    keys = dataset(MEDIA_PAIRS, **PAIR_COLUMNS) | {"freeze_vision_tower": True, "freeze_multi_modal_projector": True}
    for seed in (0, 1):
        frozen = tiny(VL, seed=seed)
        result = train(
            2, tiny(VL), tmp_path / str(seed), stage="dpo", ref_model=str(frozen), feature_cache_gb=2e-5, **keys
        )
        (loss, gradients), _ = preferences.dpo(
            reference.load(tiny(VL)), reference.load(frozen), tiny(VL), MEDIA_PAIRS, media
        )
        assert_exact(
            result, tiny(VL), (loss, {name: value * ("visual" not in name) for name, value in gradients.items()})
        )


def test_reference_sums_are_computed_once_a_row(tiny, dataset, tmp_path):
    keys = dataset(TEXT_PAIRS, **PAIR_COLUMNS) | {"max_steps": 3, "learning_rate": 0.01}
    result = train(1, tiny("qwen3"), tmp_path / "out", stage="dpo", watch=watchers.shards, **keys)
    assert len(result.watched[0]) == 1 + 3
    (tmp_path / "again").mkdir()
    shutil.copy(result.folder / "reference_sums.npz", tmp_path / "again")
    again = train(1, tiny("qwen3"), tmp_path / "again", stage="dpo", watch=watchers.shards, **keys)
    assert len(again.watched[0]) == 3
    assert [line["loss"] for line in again.log] == [line["loss"] for line in result.log]
    curves.assert_follows(again.log, curves.dpo(reference.load(tiny("qwen3")), tiny("qwen3"), [TEXT_PAIRS] * 3, keys))


QUESTIONS = ["What is the colour?", "What is the shape?", "Why?"]


@pytest.mark.parametrize(("world", "sp_size"), SPLITS)
def test_sft_grouped_by_media(world, sp_size, subject, tiny, media, dataset):
    rows = [
        chat(f"<video>{text}", text[::-1], "Sure?", "Yes.", videos=["long.mp4"]) for text in QUESTIONS
    ] + MEDIA_ROWS[1:]
    result = subject(VL, False)[1](
        reference.sft(tiny(VL), rows, media), world, sp_size, group_by_media=True, **dataset(rows)
    )
    whole = sum(reference.model_inputs(tiny(VL), row, media)["input_ids"].numel() for row in rows)
    assert result.log[0]["tokens"] <= whole - 2 * 42


@pytest.mark.parametrize(("world", "sp_size"), SPLITS)
def test_dpo_grouped_by_media(world, sp_size, subject, tiny, media, dataset):
    rows = [pair(f"<video>{text}", text[::-1], "No idea.", videos=["long.mp4"]) for text in QUESTIONS]
    load, check = subject(VL, False)
    expected, _ = preferences.dpo(load(), reference.load(tiny(VL, seed=1)), tiny(VL), rows, media)
    keys = dataset(rows, **PAIR_COLUMNS) | {"ref_model": str(tiny(VL, seed=1)), "global_batch_size": 1}
    result = check(expected, world, sp_size, stage="dpo", group_by_media=True, watch=watchers.shards, **keys)
    assert sum(micro_batches[-1]["media"] for micro_batches in result.watched) == 42


@pytest.mark.parametrize(("world", "sp_size"), SPLITS)
def test_sft_with_lora(world, sp_size, subject, tiny, media, dataset):
    load, check = subject(VL, True)
    model = load()
    loss = reference.sft_loss(model, [reference.model_inputs(tiny(VL), row, media) for row in MEDIA_ROWS])
    check((loss.item(), reference.gradients(model, loss)), world, sp_size, **dataset(MEDIA_ROWS))


def test_recomputed_tiles_repeat_their_dropout(tiny, adapter, dataset, tmp_path):
    """`transformers` would draw other dropout masks, so here a run that keeps its activations is the truth."""
    keys = dataset(TEXT_ROWS) | {
        "finetuning_type": "lora",
        "adapter_name_or_path": str(adapter(VL)),
        "lora_dropout": 0.5,
    }
    kept, recomputed = (
        train(1, tiny(VL), tmp_path / watch.__name__, watch=watch, **keys)
        for watch in (watchers.small_tiles_never_recomputed, watchers.mlp_rows_in_small_tiles)
    )
    start = reference.load_with_adapter(tiny(VL), adapter(VL))
    found, wanted = (step_gradients(start, reference.load_with_adapter(tiny(VL), r.folder)) for r in (recomputed, kept))
    assert max(kept.watched[0]) == 50 and sum(recomputed.watched[0]) == 2 * sum(kept.watched[0])
    assert_same_step(recomputed.log[0], found, (kept.log[0]["loss"], wanted))


@pytest.mark.parametrize("engine", ["fsdp", "replicated"])
def test_a_new_adapter_with_additional_targets(engine, tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS) | {"finetuning_type": "lora", "lora_target": "q_proj,up_proj", "use_rslora": True}
    keys |= {"additional_target": "lm_head,embed_tokens", "engine": engine}
    start = train(1, tiny("qwen3"), tmp_path / "start", **keys, learning_rate=0).folder
    result = train(3, tiny("qwen3"), tmp_path / "out", **keys)
    model, trained = (reference.load_with_adapter(tiny("qwen3"), folder) for folder in (start, result.folder))
    loss = reference.sft_loss(model, [reference.model_inputs(tiny("qwen3"), row) for row in TEXT_ROWS])
    assert_same_step(result.log[0], step_gradients(model, trained), (loss.item(), reference.gradients(model, loss)))
    assert loss.item() == pytest.approx(reference.sft(tiny("qwen3"), TEXT_ROWS)[0])


@in_every_mode
def test_pre_training(world, sp_size, lora, share, subject, tiny, tmp_path):
    texts = ["A long document. " * 9, "Short.", "Another short one."]
    keys = write_dataset(
        tmp_path / "data", [{"text": text} for text in texts], formatting="alpaca", columns={"prompt": "text"}
    )
    load, check = subject("qwen3", lora)
    model, tokenizer = load(), AutoTokenizer.from_pretrained(tiny("qwen3"))
    pieces = [piece[None] for text in texts for piece in torch.tensor(tokenizer.encode(text + "<|im_end|>")).split(64)]
    loss = reference.sft_loss(model, [{"input_ids": ids, "labels": ids} for ids in pieces])
    # Five pieces make three packs, so a batch of three holds them all.
    check(
        (loss.item(), reference.gradients(model, loss)),
        world,
        sp_size,
        stage="pt",
        cutoff_len=64,
        global_batch_size=3,
        **keys,
    )


@in_every_mode
def test_reward_model(world, sp_size, lora, share, subject, tiny, adapter, media, dataset, tmp_path):
    folder = shutil.copytree(tiny(VL), tmp_path / "model")
    torch.manual_seed(0)
    weight = (torch.randn(1, 112) / 10).requires_grad_()
    head = {"v_head.summary.weight": weight.detach(), "v_head.summary.bias": torch.ones(1)}
    save_file(head, (adapter(VL) if lora else folder) / "value_head.safetensors")
    load, check = subject(VL, lora, folder)
    model, loss = load(), 0
    for row in MEDIA_PAIRS:
        sides = preferences.sides(tiny(VL), row, media)
        chosen, rejected = (
            model(**side, output_hidden_states=True).hidden_states[-1][0, -1] @ weight[0] for side in sides
        )
        loss = loss - torch.nn.functional.logsigmoid(chosen - rejected) / len(MEDIA_PAIRS)
    wanted = reference.gradients(model, loss) | {"value": weight.grad}
    result = check(None, world, sp_size, stage="rm", share_prefix=share, **dataset(MEDIA_PAIRS, **PAIR_COLUMNS))
    moved = load_file(result.folder / "value_head.safetensors")["v_head.summary.weight"]
    found = step_gradients(load(), load(result.folder)) | {"value": (weight.detach() - moved) / LEARNING_RATE}
    assert_same_step(result.log[0], found, (loss.item(), wanted))


@in_every_mode
def test_kto(world, sp_size, lora, share, subject, tiny, media, dataset):
    diverges = world != 2  # Otherwise the estimate of KL is clamped.
    rows = [row | {"label": label} for row, label in zip(MEDIA_ROWS, (True, False, False, True), strict=True)]
    swapped = [
        row | {"messages": [*row["messages"][:-1], other["messages"][-1]]}
        for row, other in zip(rows, rows[1:] + rows[:1], strict=True)
    ]
    load, check = subject(VL, lora)
    model = load()

    def ratios(rows, frozen):
        inputs = [reference.model_inputs(tiny(VL), row, media, last_only=True) for row in rows]
        return torch.stack(
            [reference.log_probability(model, x)[0] - reference.log_probability(frozen, x)[0].detach() for x in inputs]
        )

    seed = next(
        seed for seed in range(1, 30) if (ratios(swapped, reference.load(tiny(VL, seed))).mean() > 0) == diverges
    )
    frozen = reference.load(tiny(VL, seed))
    kl, own = ratios(swapped, frozen).mean().clamp(min=0).detach(), ratios(rows, frozen)
    loss = (
        (1 - torch.sigmoid(0.1 * (own[[0, 3]] - kl))).sum() * 1.5
        + (1 - torch.sigmoid(0.1 * (kl - own[1:3]))).sum() * 0.5
    ) / 4
    keys = dataset(rows, columns={"kto_tag": "label"}) | {"kto_chosen_weight": 1.5, "kto_rejected_weight": 0.5}
    keys |= {"ref_model": str(tiny(VL, seed)), "disable_shuffling": True, "max_tokens_per_rank": 300 // sp_size}
    result = check((loss.item(), reference.gradients(model, loss)), world, sp_size, stage="kto", **keys)
    assert result.log[0]["kl"] == pytest.approx(kl.item(), abs=1e-4)


@pytest.mark.parametrize(("world", "sp_size"), [(1, 1), (2, 1), (4, 2)])
def test_evaluation_counts_each_row_once(world, sp_size, tiny, media, tmp_path):
    write_dataset(tmp_path, [*MEDIA_ROWS, TEXT_ROWS[0]], "held")
    keys = write_dataset(tmp_path, TEXT_ROWS) | {"eval_dataset": "held", "media_dir": str(media), "eval_steps": 2}
    keys |= {"max_steps": 3, "learning_rate": 0.01, "global_batch_size": 2, "sequence_parallel_size": sp_size}
    result = train(world, tiny(VL), tmp_path / "out", **keys)
    lines = [line for line in result.log if "eval_loss" in line]
    assert [line["current_steps"] for line in lines] == [2, 3]
    assert lines[1]["eval_loss"] == pytest.approx(
        reference.sft(result.folder, [*MEDIA_ROWS, TEXT_ROWS[0]], media)[0], rel=1e-4
    )


def test_val_size_holds_rows_out(tiny, dataset, tmp_path):
    keys = dataset(TEXT_PAIRS, **PAIR_COLUMNS) | {
        "stage": "dpo",
        "ref_model": str(tiny("qwen3", seed=1)),
        "val_size": 0.5,
    }
    step, evaluation = train(2, tiny("qwen3"), tmp_path / "out", learning_rate=0, **keys).log
    model, frozen = reference.load(tiny("qwen3")), reference.load(tiny("qwen3", seed=1))
    losses = [preferences.dpo(model, frozen, tiny("qwen3"), [row])[0][0] for row in TEXT_PAIRS]
    assert sorted([step["loss"], evaluation["eval_loss"]]) == pytest.approx(sorted(losses), rel=1e-4)
    (only,) = train(1, tiny("qwen3"), tmp_path / "only", do_train=False, **keys).log
    assert only["eval_loss"] == pytest.approx(evaluation["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rejected": None}, "no rejected answer"),
        ({"rejected": {"role": "assistant", "content": "No.", "loss": False}}, "no supervised token"),
    ],
)
def test_a_bad_pair_is_reported_by_dataset_and_row(change, message, tiny, dataset, tmp_path):
    with pytest.raises(UserError, match=f"rows row 1: .*{message}"):
        train(
            1,
            tiny("qwen3"),
            tmp_path / "out",
            stage="dpo",
            **dataset([TEXT_PAIRS[0], TEXT_PAIRS[1] | change], **PAIR_COLUMNS),
        )
