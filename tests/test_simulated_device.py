"""The simulated GPU catches what it is there to catch, and the commands run on it."""

import os
from pathlib import Path

import pytest
import torch

import simulated
from mmsp.attention.kernels.base import Shapes
from mmsp.attention.kernels.flash import TorchFlashKernel
from mmsp.distributed.device import local_device
from simulated.state import HostWait, no_host_waits
from stock import reference
from support import watchers
from support.data import REAL_CLIP_ROWS, TEXT_ROWS
from support.ranks import on_ranks
from support.runs import command, flags, read_log, train

pytestmark = pytest.mark.ranks

TESTS = Path(__file__).parent
ON_TWO_GPUS = {
    "PYTHONPATH": os.pathsep.join([str(TESTS / "simulated/site"), str(TESTS), os.environ.get("PYTHONPATH", "")]),
    "SIMULATED_GPUS": "2",
    "CUDA_VISIBLE_DEVICES": "0,1",
}


def _mistakes():
    device = local_device(0)
    x, host = torch.ones(64, device=device), torch.ones(64)
    for mixed in (lambda: x + host, lambda: torch.cat([x, host]), lambda: host.add_(x), lambda: host[x.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    waits = [x.sum().item, x.tolist, x.cpu, x.nonzero, lambda: x[x > 0], lambda: x[host.long()], lambda: bool(x[0])]
    waits += [
        lambda: host.to(device),
        lambda: host.to(device, non_blocking=True),
        lambda: torch.tensor([1], device=device),
    ]
    waits += [lambda: host.copy_(x, non_blocking=True), torch.get_device_module(device).synchronize]
    for wait in waits:
        with pytest.raises(HostWait), no_host_waits():
            wait()
    with no_host_waits():
        total = host.pin_memory().to(device, non_blocking=True) + torch.tensor(1.0)
    assert total.sum().item() == 128
    assert torch.empty(3, device=device).isnan().all() and x.new_empty(3).isnan().all()

    q, shapes = torch.ones(8, 2, 16, device=device, dtype=torch.bfloat16), Shapes([(8, 8)], True, device)
    broken = {
        "fp16 or bf16": (q.float(), q.float(), shapes),
        "not aligned": (q[..., 1:9], q[..., 1:9], shapes),
        "not square": (q, q[:4], Shapes([(8, 4)], True, device)),
        "must lie in": (q, q[:4], shapes),
        "must cover": (q, q, Shapes([(8, 4)], False, device)),
    }
    for message, (queries, keys, sizes) in broken.items():
        with pytest.raises(RuntimeError, match=message):
            TorchFlashKernel().forward(queries, keys, keys, sizes, 1.0)


def test_it_fails_on_mixed_devices_host_waits_and_broken_preconditions():
    on_ranks(1, _mistakes, device="simulated")


def wait_in_backward():
    from mmsp_models.layers import head

    watchers._calls(head._LogProbabilities, "backward", lambda ctx, grad: grad.sum().item())


def test_a_host_wait_in_the_trainer_fails_the_run(tiny, dataset, tmp_path):
    with pytest.raises(AssertionError, match="makes the host wait"):
        train(
            1, tiny("qwen3"), tmp_path, wait_in_backward, "simulated", enable_liger_kernel=False, **dataset(TEXT_ROWS)
        )


def test_the_command_trains_qwen3_5_on_real_clips(gpu, tiny, dataset, real_media, tmp_path):
    rows = REAL_CLIP_ROWS
    keys = dataset(rows) | {"media_dir": real_media}
    if gpu == "cuda":
        pytest.importorskip("fla")
        ranks = min(2, torch.cuda.device_count())
        environment = {
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"),
            "NPROC_PER_NODE": str(ranks),
        }
    else:
        ranks = 2
        environment = ON_TWO_GPUS | {"SIMULATED_FLA": "1"}
    model = tiny("qwen3_5")
    keys |= {"model_name_or_path": model, "output_dir": tmp_path / "out", "finetuning_type": "full", "bf16": True}
    keys |= {"sequence_parallel_size": ranks, "learning_rate": 3e-3, "global_batch_size": len(rows), "max_steps": 3}
    done = command("-m", "mmsp.train", *flags(keys), timeout=550, **environment)
    assert done.returncode == 0, done.stderr
    assert "Linear attention kernel: flash-linear-attention." in done.stderr
    log = read_log(tmp_path / "out")
    inputs = [reference.model_inputs(model, row, Path(keys["media_dir"])) for row in rows]
    with torch.no_grad():
        before = reference.sft_loss(reference.load(model), inputs).item()
        after = reference.sft_loss(reference.load(tmp_path / "out"), inputs).item()
    assert len(log) == 3 and log[0]["loss"] == pytest.approx(before, rel=5e-3)
    assert after < log[-1]["loss"] < before - 0.1
    if gpu == "simulated":
        assert f"bf16 on {simulated.STATE.name}" in done.stderr and "cudnn for long blocks" in done.stderr
        assert "fa3, fa4. Each is not installed" in done.stderr and "gated RMSNorm" in done.stderr
        assert log[-1]["mfu"] == pytest.approx(log[-1]["tflops_per_gpu"] / 989)


def test_verify_runs_on_it(tiny, mixed):
    keys = mixed("sft") | {"model_name_or_path": tiny("qwen2_5_vl"), "bf16": True, "freeze_vision_tower": False}
    done = command("-m", "mmsp.verify", *flags(keys), **ON_TWO_GPUS)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Device: {simulated.STATE.name}." in done.stdout and "In fp32" in done.stdout
    assert "error in bf16 is about the same as that of unmodified transformers" in done.stdout
    assert "Attention kernel: efficient" in done.stderr and "Attention kernel: cudnn" in done.stderr
