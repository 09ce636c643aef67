"""The promise on GPUs, at every degree that the machine has GPUs for."""

import pytest
import torch

from support import reference, watchers
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import assert_promise, train

pytestmark = pytest.mark.cuda


@pytest.fixture(params=[1, 2, 4])
def degree(request):
    if torch.cuda.device_count() < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    return request.param


@pytest.mark.parametrize(
    ("family", "rows"), [("qwen2_vl", MEDIA_ROWS), ("qwen2_5_vl", MEDIA_ROWS), ("qwen3", TEXT_ROWS)]
)
def test_fp32(family, rows, degree, tiny, media, dataset, tmp_path):
    keys = dataset(rows) | {"sequence_parallel_size": degree}
    result = train(degree, tiny(family), tmp_path / "out", cuda=True, **keys)
    assert_promise(result, tiny(family), reference.sft(tiny(family), rows, media))


def test_bf16(degree, tiny, media, dataset, tmp_path):
    keys = dataset(MEDIA_ROWS) | {"sequence_parallel_size": degree, "bf16": True}
    (line,) = train(degree, tiny("qwen2_5_vl"), tmp_path / "out", cuda=True, **keys).log
    loss, gradients = reference.sft(tiny("qwen2_5_vl"), MEDIA_ROWS, media)
    assert line["loss"] == pytest.approx(loss, rel=5e-3)
    assert line["grad_norm"] == pytest.approx(torch.stack([g.norm() for g in gradients.values()]).norm(), rel=0.05)


def test_saving_memory(degree, tiny, mixed, truth, tmp_path):
    keys = mixed("dpo") | {"sequence_parallel_size": degree, "save_memory": True}
    result = train(
        degree, tiny("qwen2_5_vl"), tmp_path / "out", watch=watchers.small_chunks_and_offloads, cuda=True, **keys
    )
    assert_promise(result, tiny("qwen2_5_vl"), truth("dpo"))


def _forbid_syncs():
    from mmsp.trainer.scorer import Scorer

    forward = Scorer.forward

    def guarded(self, shard):
        torch.cuda.set_sync_debug_mode("error")
        sums = forward(self, shard)
        torch.cuda.set_sync_debug_mode("default")
        return sums

    Scorer.forward = guarded


def test_the_forward_pass_never_waits_for_the_gpu(tiny, mixed, truth, tmp_path):
    (line,) = train(
        1, tiny("qwen2_5_vl"), tmp_path / "out", watch=_forbid_syncs, cuda=True, bf16=True, **mixed("sft")
    ).log
    assert line["loss"] == pytest.approx(truth("sft")[0], rel=5e-3)


def test_resuming(degree, tiny, mixed, tmp_path):
    keys = mixed("sft") | {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 3, "save_steps": 1, "cuda": True}
    whole = train(degree, tiny("qwen2_5_vl"), tmp_path / "whole", **keys)
    resumed = train(
        1, tiny("qwen2_5_vl"), tmp_path / "out", resume_from_checkpoint=str(whole.folder / "checkpoint-1"), **keys
    )
    assert resumed.log[-1]["loss"] == pytest.approx(whole.log[-1]["loss"], rel=1e-4)
