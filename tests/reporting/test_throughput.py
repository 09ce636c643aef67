"""The log's figures of speed, and keeping the device fed."""

import os
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mmsp.distributed.environment import prepare_environment
from mmsp.planning.hardware import peak_flops
from mmsp.reporting.throughput import feeding_advice
from mmsp_models.tiny import Shape, make_checkpoint
from stock import reference
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.runs import train

FROZEN = {"freeze_vision_tower": True, "freeze_multi_modal_projector": True}


def flops_of(line):
    return line["tflops_per_gpu"] * 1e12 * line["step_seconds"]


@pytest.mark.ranks
@pytest.mark.parametrize("frozen", [True, False])
def test_model_flops_are_what_torch_counts_for_transformers(frozen, media, dataset, tmp_path):
    """But for what mmsp skips: the last layer, the masked half of attention, and logits that have no target."""
    shape, row = Shape(hidden=128, mlp=512, layers=40, tower_hidden=128, tower_mlp=512, tower_blocks=8), MEDIA_ROWS[2]
    folder = make_checkpoint(tmp_path / "model", "qwen2_vl", shape)
    keys = dataset([row]) | (FROZEN if frozen else {}) | {"sequence_parallel_size": 2, "peak_tflops": 0.5}
    (line,) = train(2, folder, tmp_path / "out", **keys).log
    model, inputs = reference.load(folder, attn_implementation="eager"), reference.model_inputs(folder, row, media)
    model.model.visual.requires_grad_(not frozen)
    with FlopCounterMode(display=False) as counter:
        reference.sft_loss(model, [inputs]).backward()
    tokens = inputs["input_ids"].numel()
    masked = 6 * shape.layers * shape.hidden * tokens**2
    assert 0.94 < 2 * flops_of(line) / (counter.get_total_flops() - masked) < 1.02
    assert line["tokens_per_second_per_gpu"] == pytest.approx(tokens / 2 / line["step_seconds"])
    assert line["mfu"] == pytest.approx(line["tflops_per_gpu"] / 0.5)


def writing_threads():
    return watchers._calls(
        Path, "write_bytes", lambda path, _: (str(path), threading.current_thread() is threading.main_thread())
    )


@pytest.mark.ranks
def test_cached_features_are_written_aside_and_count_no_flops(tiny, dataset, tmp_path):
    keys = dataset(MEDIA_ROWS) | FROZEN | {"max_steps": 7, "learning_rate": 0}
    result = train(1, tiny("qwen2_5_vl"), tmp_path / "out", writing_threads, **keys)
    assert {is_main for path, is_main in result.watched[0] if "tower_features" in path} == {False}
    assert flops_of(result.log[-1]) < 0.9 * flops_of(result.log[0]) and "mfu" not in result.log[0]


def late_data(rank):
    """On that rank each micro-batch is ready only after the trainer has asked for it."""
    from mmsp.data.shard import Sharder
    from mmsp.reporting import throughput
    from mmsp.sharded_model.feed import Feed

    asked = threading.Semaphore(0)
    watchers._calls(Feed, "micro_batches", lambda *_: asked.release())
    if os.environ["RANK"] == str(rank):
        watchers._calls(Sharder, "decode", lambda *_: (asked.acquire(), time.sleep(1)))
    return watchers._calls(throughput, "say", str)


@pytest.mark.ranks
def test_waiting_for_data_on_any_rank_is_logged_and_warned_of_once(tiny, dataset, tmp_path):
    keys = dataset([*TEXT_ROWS[1:], chat("a", "b")]) | {"max_steps": 4, "learning_rate": 0}
    result = train(2, tiny("qwen3"), tmp_path / "out", partial(late_data, 1), **keys)
    assert all(line["data_wait_seconds"] > 0.5 for line in result.log)
    (warning,) = result.watched[0]
    assert "waiting for data" in warning and "more cores" in warning
    assert "Remove that key" in feeding_advice(4, 14)


def test_the_peak_is_found_by_the_devices_name():
    names = "H100 80GB HBM3", "H100 PCIe", "H200", "H20", "A100-SXM4-80GB", "A10", "GH200 480GB"
    assert [peak_flops(f"NVIDIA {name}") for name in names] == [989e12, 756e12, 989e12, 148e12, 312e12, None, 989e12]


def test_the_allocator_and_nccl_are_set_up_unless_the_user_has(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    prepare_environment()
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"
    own = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64", "NCCL_LAUNCH_ORDER_IMPLICIT": "0", "THP_MEM_ALLOC_ENABLE": "0"}
    assert os.environ["TORCH_DIST_USE_NCCL2"] == "0"
    own["TORCH_DIST_USE_NCCL2"] = "1"
    monkeypatch.setattr(os, "environ", dict(own))
    prepare_environment()
    assert os.environ == own


@pytest.mark.ranks
def test_ranks_of_a_group_meet_each_other_before_the_first_step(tiny, dataset, tmp_path):
    keys = dataset(TEXT_ROWS[1:]) | {"sequence_parallel_size": 3, "enable_liger_kernel": False}
    for rank, events in enumerate(train(3, tiny("qwen3"), tmp_path, device="simulated", **keys).events):
        first = [message for event in events if event[0] == "exchange" for message in event[1]][:4]
        size = torch.float32.itemsize
        assert set(first) == {(kind, peer, size) for kind in ("isend", "irecv") for peer in {0, 1, 2} - {rank}}
