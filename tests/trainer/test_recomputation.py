"""What a micro-batch keeps for its backward pass changes its work and its memory, and never its result."""

from collections import Counter
from functools import partial

import pytest
import torch

from mmsp_models.sizes import Recomputation, SaveLevel
from stock import reference
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import assert_exact, assert_same_step, sees_media, step_gradients, train

pytestmark = pytest.mark.ranks

ZERO_3 = {"deepspeed": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}}
FREE = {"full_recomputation": False}


def recomputation(*by_rank):
    """In small tiles and chunks, with the forward passes of each decoder layer counted."""
    import torch.distributed as dist

    from mmsp.planning.recomputation import RecomputationPolicy
    from mmsp_models import sizes
    from mmsp_models.layers.decoder import DecoderLayer

    sizes._TILE_VALUES["cpu"] = 96 * 50
    if by_rank:
        RecomputationPolicy.choose = lambda *_: by_rank[dist.get_rank() % len(by_rank)]
    return watchers._calls(DecoderLayer, "forward", lambda layer, *_, **__: layer._number)


MIXED, OTHER = Recomputation(1, 2, SaveLevel.MORE, weights=True), Recomputation(0, 0, SaveLevel.ALL, weights=True)


@pytest.mark.parametrize(
    ("family", "kept", "keys"),
    [
        ("qwen3_vl", (MIXED, OTHER, Recomputation(weights=True)), {"max_tokens_per_rank": 400}),
        ("qwen3_5", (OTHER, MIXED), ZERO_3),
        ("qwen3_5", (OTHER, Recomputation()), {"deepspeed": {"zero_optimization": {"stage": 1, "overlap_comm": True}}}),
        ("qwen3_5_moe", (MIXED, MIXED), {"expert_parallel_size": 2}),
        ("qwen4_exp_text", (Recomputation(0), OTHER), {"engine": "replicated"}),
        ("qwen3_moe", (), {"expert_parallel_size": 2, "sequence_parallel_size": 1}),
    ],
)
def test_ranks_that_keep_different_things_agree_with_transformers(family, kept, keys, tiny, media, dataset, tmp_path):
    rows, ranks = MEDIA_ROWS if sees_media(family) else TEXT_ROWS, len(kept) or 2
    keys = dataset(rows) | FREE | {"sequence_parallel_size": ranks} | keys
    result = train(ranks, tiny(family), tmp_path / "out", partial(recomputation, *kept), **keys)
    assert_exact(result, tiny(family), reference.with_frozen_table(reference.sft(tiny(family), rows, media)))


@pytest.mark.parametrize("engine", [{"engine": "fsdp"}, ZERO_3])
def test_save_memory_makes_inputs_again_once(engine, tiny, media, dataset, tmp_path):
    model, keys = tiny("qwen3_5"), dataset(MEDIA_ROWS) | engine | {"sequence_parallel_size": 2}
    result = train(2, model, tmp_path / "out", recomputation, save_memory=True, **keys)
    assert result.watched[0] == [0, 1, 2, 3, 4, 0, 1, 2]
    assert_exact(result, model, reference.sft(model, MEDIA_ROWS, media))


def test_dropout_is_the_same_whatever_is_kept(tiny, dataset, tmp_path):
    model = tiny("qwen3_vl")
    adapter = reference.make_adapter(model, tmp_path / "adapter", r".*\.(q_proj|down_proj|qkv|linear_fc2)")
    keys = dataset(MEDIA_ROWS) | {"finetuning_type": "lora", "adapter_name_or_path": str(adapter), "lora_dropout": 0.3}
    before, steps = reference.load_with_adapter(model, adapter), []
    for number, kept in enumerate([OTHER, Recomputation(input_stride=4), MIXED]):
        result = train(1, model, tmp_path / str(number), partial(recomputation, kept), **keys)
        steps.append((result.log[0], step_gradients(before, reference.load_with_adapter(model, result.folder))))
        assert_same_step(*steps[-1], (steps[0][0]["loss"], steps[0][1]))


def matmuls(kept):
    """The rows that meet each shape of matrix in the backward pass, as a forward product."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from mmsp.engines.replicated import ReplicatedEngine

    seen, backward = Counter(), ReplicatedEngine.backward

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, keywords=None):
            if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and torch.is_tensor(arguments[-1]):
                rows, weight = arguments[-2:]
                if not weight.is_contiguous():
                    seen[tuple(weight.shape)] += len(rows)
            return operator(*arguments, **keywords or {})

    def counted(*arguments, **keywords):
        with Counting():
            backward(*arguments, **keywords)

    recomputation(kept)
    ReplicatedEngine.backward = counted
    return seen


@pytest.mark.parametrize(
    ("kind", "kept", "passes"),
    [
        ("full", Recomputation(), 1),
        ("lora", Recomputation(), 1),
        ("full", Recomputation(projections=False), 2),
        ("lora", Recomputation(0), 0),
    ],
)
def test_the_matmuls_that_are_recomputed(kind, kept, passes, tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS) | {"finetuning_type": kind, "engine": "replicated", "train_on_prompt": True}
    result = train(1, tiny("qwen2"), tmp_path / "out", partial(matmuls, kept), **keys)
    seen, tokens = result.watched[0], result.log[0]["tokens"]
    keys_and_values, gate_and_up, down = seen[64, 32], seen[64, 96], seen[96, 64]
    assert tokens > 50 and keys_and_values == 2 * 2 * tokens * passes
    assert (gate_and_up > 0, down) == (passes > 0, 0)


def gathers():
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    return watchers._calls(_fsdp_param_group, "foreach_all_gather", lambda *_, **__: 1)


def test_weights_are_gathered_once_in_a_step_if_there_is_room(tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS * 4) | FREE | {"max_tokens_per_rank": 200, "sequence_parallel_size": 2, "max_steps": 2}
    keys |= {"learning_rate": 0.1}
    held, freed = (
        train(2, tiny("qwen2"), tmp_path / str(full), gathers, **keys | {"full_recomputation": full})
        for full in (False, True)
    )
    assert len(held.watched[0]) == 2 * 3 and len(freed.watched[0]) >= 2 * 2 * 5
    assert [line["loss"] for line in held.log] == pytest.approx([line["loss"] for line in freed.log], rel=1e-6)
