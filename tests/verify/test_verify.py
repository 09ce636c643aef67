from functools import partial
from pathlib import Path

import pytest
import torch
from deepspeed.accelerator import get_accelerator

from mmsp import verify
from mmsp.commands.verify import check as checking
from mmsp.config import load_config
from stock import reference
from stock.preferences import MEDIA_PAIRS, PAIR_COLUMNS, TEXT_PAIRS
from support import commands, flash_stand_in, watchers
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import command, family_of, flags, sees_media, train

pytestmark = pytest.mark.ranks

ROOT = Path(__file__).parents[2]


def on_pool(config, world_size, watch=None):
    keys = {key: value for key, value in config.model_dump().items() if key != "output_dir"}
    train(world_size, config.model_name_or_path, config.output_dir, watch=watch, **keys)


EXAMPLES = """
adaptive_groups hour_dpo_7b hour_qlora_24gb qwen3_128k qwen3_5_moe_dpo qwen4_moe_sft
"""


@pytest.mark.parametrize("name", EXAMPLES.split())
def test_it_passes_on_the_examples(name, tiny, dataset, monkeypatch):
    """With a tiny model of the same family, and test data. The other examples combine the same keys differently."""
    monkeypatch.chdir(ROOT)
    example = load_config(path := ROOT / f"examples/{name}.yaml")
    family = family_of(example.model_name_or_path)
    rows, pairs = (MEDIA_ROWS, MEDIA_PAIRS) if sees_media(family) else (TEXT_ROWS, TEXT_PAIRS)
    keys = dataset(pairs, **PAIR_COLUMNS) if example.stage == "dpo" else dataset(rows)
    keys |= {"sequence_parallel_size": min(2, example.sp_size)} if example.sp_size else {}
    keys |= {"expert_parallel_size": min(2, example.expert_parallel_size)}
    verdict = checking.check(load_config(path, model_name_or_path=str(tiny(family)), **keys), on_pool)
    assert verdict.passed, str(verdict)
    assert [comparison.precision for comparison in verdict.comparisons] == ["fp32", "bf16"][: 1 + example.bf16]
    assert {
        "loss",
        "gradient: attention",
        f"gradient: {'experts' if 'moe' in family else 'MLP'}",
    } <= verdict.comparisons[-1].errors.keys()


@pytest.mark.parametrize(
    ("stage", "family"), [("rm", "qwen3"), ("kto", "qwen3_moe"), ("rm", "qwen3_5_moe"), ("kto", "qwen3_5_text")]
)
def test_other_stages_on_real_weights(stage, family, tiny, dataset):
    rows = TEXT_PAIRS if stage == "rm" else [row | {"label": number > 0} for number, row in enumerate(TEXT_ROWS)]
    keys = {
        "model_name_or_path": str(tiny(family)),
        "stage": stage,
        "sequence_parallel_size": 2,
        "verify_real_weights": True,
        "moe_aux_loss_coef": 0.1,
    }
    verdict = checking.check(load_config(**keys, **dataset(rows)), on_pool)
    assert verdict.passed, str(verdict)


def test_merged_adapters_new_tokens_and_dora_on_real_weights(tiny, dataset, tmp_path):
    adapter = str(reference.make_adapter(tiny("qwen3"), tmp_path / "adapter"))
    keys = {"model_name_or_path": str(tiny("qwen3")), "adapter_name_or_path": adapter, "create_new_adapter": True}
    keys |= {"stage": "dpo", "add_tokens": "rivers", "use_dora": True, "fp16": True, "optim": "adamw_8bit"}
    keys |= {"sequence_parallel_size": 2, "verify_real_weights": True, "loraplus_lr_ratio": 16}
    verdict = checking.check(load_config(**keys, **dataset(TEXT_PAIRS, **PAIR_COLUMNS)), on_pool)
    assert verdict.passed and "gradient: embedding" in verdict.comparisons[0].errors, str(verdict)


def local_positions():
    """Each rank counts its tokens from 0."""
    from mmsp.sharded_model.scorer import Scorer

    forward = Scorer.forward

    def broken(self, work):
        work.shard.positions = torch.arange(len(work.shard.ids)).expand(3, -1)
        return forward(self, work)

    Scorer.forward = broken


def averaged_gradients():
    from mmsp.engines.fsdp import FsdpEngine

    FsdpEngine.backward = lambda self, loss, last: (loss / 2).backward()


@pytest.fixture
def keys(tiny, dataset):
    return dataset(MEDIA_ROWS) | {
        "model_name_or_path": tiny("qwen2_5_vl"),
        "finetuning_type": "full",
        "sequence_parallel_size": 2,
    }


@pytest.mark.parametrize("fault", [local_positions, averaged_gradients])
def test_it_fails_when_the_trainer_is_broken(fault, keys, monkeypatch, capsys):
    monkeypatch.setattr(checking, "check", partial(checking.check, train=partial(on_pool, watch=fault)))
    assert verify.main(flags(keys)) == 1
    lines = {line[:26].strip(): line.split()[-1] for line in capsys.readouterr().out.splitlines() if line}
    assert lines["gradient: attention"] == "MISMATCH"
    assert lines["loss"] == ("ok" if fault is averaged_gradients else "MISMATCH")


def coarse_attention():
    """In bf16 alone, attention's output loses four more bits."""
    from mmsp.attention.running import Softmax

    result = Softmax.result

    def rounded(self):
        out, lse = result(self)
        return (out.view(torch.int16) & ~15).view(out.dtype) if out.dtype == torch.bfloat16 else out, lse

    Softmax.result = rounded


def test_it_fails_when_only_half_precision_is_broken(keys):
    verdict = checking.check(
        load_config(**keys | {"model_name_or_path": str(keys["model_name_or_path"])}, bf16=True),
        partial(on_pool, watch=coarse_attention),
    )
    assert [comparison.passed for comparison in verdict.comparisons] == [True, False]
    assert "MUCH LARGER than" in str(verdict)


@pytest.mark.parametrize(
    ("options", "watch", "precisions"),
    [
        ({"fp16": True, "deepspeed": str(ROOT / "examples/deepspeed/z2.json")}, watchers.allow_fp16, ["fp32", "fp16"]),
        ({"pure_bf16": True, "stage": "rm"}, None, ["fp32", "bf16"]),
        ({"bf16": True, "sequence_parallel_mode": "ring-flash-attn"}, flash_stand_in.install, ["bf16"]),
    ],
)
def test_other_precisions(options, watch, precisions, tiny, dataset, monkeypatch):
    monkeypatch.setattr(get_accelerator(), "is_fp16_supported", lambda: True)  # For this process, as `watch` for ranks.
    for module in (checking.assembly, checking.assembly.models):
        monkeypatch.setattr(module, "check_installed", lambda _: None)
    keys = dataset(TEXT_PAIRS if "stage" in options else TEXT_ROWS) | {"model_name_or_path": str(tiny("qwen3"))}
    verdict = checking.check(load_config(**keys, **options, sequence_parallel_size=2), partial(on_pool, watch=watch))
    assert verdict.passed, str(verdict)
    assert [comparison.precision for comparison in verdict.comparisons] == precisions


def test_the_command(keys):
    done = command("-m", "mmsp.verify", *flags(keys), "freeze_vision_tower=false", "sequence_parallel_mode=ulysses")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "gradient: vision tower" in done.stdout and "The step matches" in done.stdout
    assert "Device: CPU, since no GPU was found." in done.stdout


def one_block_too_early():
    from mmsp.attention.sparse import indexed

    best = indexed.best_blocks
    indexed.best_blocks = lambda scores, count, size: best(scores.roll(1, 0), count, size)


def with_near_ties_the_other_way():
    from mmsp.attention.sparse import indexed

    def flipped(scores, count, size):
        values, order = scores.sort(dim=1, descending=True, stable=True)
        gap = values[:, count - 1] - values[:, count]
        order[:, count - 1] = torch.where((gap > 0) & (gap < 0.01 * values[:, 0]), order[:, count], order[:, count - 1])
        return order[:, :count]

    indexed.best_blocks = flipped


@pytest.mark.parametrize(
    ("watch", "rounding", "words"),
    [
        (None, None, "Both sides took the earlier block"),
        (with_near_ties_the_other_way, 0.01, "Ties could explain this"),
        (one_block_too_early, 1e-4, "do not explain this"),
    ],
)
def test_it_tells_a_tie_from_a_fault(watch, rounding, words, tiny, dataset, monkeypatch):
    """Real rounding cannot be steered, so here far wider gaps count as ties."""
    if rounding:
        monkeypatch.setattr("mmsp.commands.verify.choices._ROUNDING", rounding)
    config = load_config(model_name_or_path=str(tiny("qwen4")), sequence_parallel_size=1, **dataset(TEXT_ROWS))
    verdict = checking.check(config, partial(on_pool, watch=watch))
    assert verdict.passed == (not watch) and words in str(verdict), str(verdict)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2_5_vl", {"loss_type": "grpo", "temperature": 0.7, "mask_truncated_completions": True}),
        ("qwen3_moe", {"beta": 0.1, "moe_aux_loss_coef": 0.1, "finetuning_type": "full", "top_k": 1}),
    ],
)
def test_grpo_is_compared_on_its_own_completions_whatever_the_rewards(family, keys, tiny, dataset):
    rows = MEDIA_ROWS[1:3] if sees_media(family) else TEXT_ROWS[:2]
    run = {"stage": "grpo", "reward_funcs": "format", "max_completion_length": 5, "sequence_parallel_size": 2}
    verdict = checking.check(load_config(model_name_or_path=str(tiny(family)), **run, **dataset(rows), **keys), on_pool)
    assert verdict.passed and "sampled 4 completions of up to 5 tokens" in verdict.setting, str(verdict)


def test_a_grpo_step_with_another_temperature_is_a_mismatch(tiny, dataset):
    def with_other_temperature(config, _):
        commands.train(
            config.output_dir, **config.model_dump(exclude={"output_dir", "plot_loss"}) | {"temperature": 1.01}
        )

    run = {"stage": "grpo", "max_completion_length": 3, "sequence_parallel_size": 1}
    config = load_config(model_name_or_path=str(tiny("qwen2")), **run, **dataset(TEXT_ROWS[:1]))
    assert not checking.check(config, with_other_temperature).passed
