"""A GPU that torch cannot use stops the commands that would compute on it, and no others."""

import os

import pytest
import torch

from mmsp import plan, train, verify
from mmsp.distributed import driver
from mmsp.distributed.device import local_device
from mmsp.errors import UserError
from support.data import TEXT_ROWS
from support.runs import flags


@pytest.fixture
def node(tmp_path, monkeypatch):
    """`node(...)` makes this a node on which torch has no CUDA, and nvidia-smi prints `answer`."""

    def make(answer, status=0, cuda="13.0", has_card=True):
        script = tmp_path / "nvidia-smi"
        script.write_text(f"#!/bin/sh\necho '{answer}'\nexit {status}\n")
        script.chmod(0o755)
        if has_card:
            (tmp_path / "nvidia0").touch()
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setattr(os, "environ", os.environ.copy())  # The commands set variables.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    monkeypatch.setattr(driver, "_QUERY", [tmp_path / "nvidia-smi"])
    monkeypatch.setattr(driver, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    driver.refuse_unusable_gpus.cache_clear()
    yield make
    driver.refuse_unusable_gpus.cache_clear()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"answer": "NVIDIA H100, 550.54.15"}, r"H100, with driver 550.54.15.*needs driver 580.*torch==2.14.1\+cu126"),
        ({"answer": "NVIDIA A100, 470.82.01"}, "needs driver 525 or later"),
        ({"answer": "NVIDIA H100, 580.65.06", "cuda": None}, "built without CUDA. Install torch and torchvision from"),
        ({"answer": "NVIDIA H100, 580.65.06"}, "suits that driver"),
        ({"answer": "Driver/library version mismatch", "status": 18}, "does not answer .*version mismatch"),
    ],
)
def test_the_message_names_the_driver_and_the_wheel(options, expected, node):
    node(**options)
    with pytest.raises(UserError, match=expected):
        local_device(0)


def test_the_cpu_is_taken_if_the_gpus_are_hidden(node):
    node("NVIDIA H100, 550.54.15")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert local_device(0).type == "cpu"


def test_the_cpu_is_taken_in_a_job_that_got_no_gpu(node):
    node("No devices were found", status=6, has_card=False)
    assert local_device(0).type == "cpu"


def test_only_the_commands_that_compute_stop(node, tiny, dataset, tmp_path, capsys):
    arguments = flags(dataset(TEXT_ROWS) | {"model_name_or_path": tiny("qwen3"), "output_dir": tmp_path / "out"})
    node("NVIDIA H100, 550.54.15")
    for command in (train, verify):
        assert command.main(arguments) == 2
        assert "needs driver 580" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert plan.main([*arguments, "world_size=1", f"plan_dir={tmp_path}"]) == 0
