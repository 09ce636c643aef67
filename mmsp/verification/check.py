"""Runs the trial steps on real ranks and in plain `transformers`, and compares."""

import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import logging

from mmsp.assembly import Job, prepare_job
from mmsp.checkpoints.format import Checkpoint
from mmsp.checkpoints.output_dir import LOG_FILE
from mmsp.config import Config
from mmsp.distributed.device import device_name, gpu_count, is_gpu, keep_fp32_exact, local_device
from mmsp.distributed.launch import Nodes, launch, ranks_to_start
from mmsp.errors import UserError
from mmsp.planning.hardware import PROFILES
from mmsp.planning.types import Cluster
from mmsp.selfcheck.choice import PRECISION_NAMES
from mmsp.verification.trial import trial_configs
from mmsp.verification.unsharded import load_plain, unsharded_step
from mmsp.verification.verdict import Comparison, Step, Verdict, relative_errors
from mmsp_models.weights.saving import VALUE_HEAD_FILE
from mmsp_models.weights.source import Source


def _start_ranks(config: Config, world_size: int) -> None:
    hidden = {} if gpu_count() >= world_size else {"CUDA_VISIBLE_DEVICES": ""}
    if status := launch(Nodes(1, 0, world_size), "verification.rank", config, hidden):
        raise UserError(f"The trial step ended with status {status}.")


def check(config: Config, train: Callable[[Config, int], object] = _start_ranks) -> Verdict:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    world_size = (
        ranks_to_start(config).ranks_each if "NPROC_PER_NODE" in os.environ else 3 if config.is_auto else config.sp_size
    )
    device = local_device(0) if gpu_count() >= world_size else torch.device("cpu")
    with tempfile.TemporaryDirectory() as scratch:
        trials = trial_configs(config, Path(scratch), real_heads=is_gpu(device))
        jobs = [prepare_job(trial, Cluster(world_size, world_size), PROFILES["cpu"]) for trial in trials]
        for trial in trials:  # All before any reference, which would hold memory on the first GPU.
            train(trial, world_size)
        comparisons = [_compare(job, device) for job in jobs]
    weights = "real weights" if config.verify_real_weights else "shrunk model"
    lines = [
        f"{config.stage}, {config.finetuning_type}, {config.engine_name}, {config.sequence_parallel_mode} "
        f"at degree {config.sequence_parallel_size} on {world_size} ranks.",
        _describe_device(device, world_size),
        f"Relative errors against unmodified transformers in fp32, on {len(jobs[0].training)} rows ({weights}):",
    ]
    return Verdict("\n".join(lines), comparisons)


def _describe_device(device: torch.device, world_size: int) -> str:
    if is_gpu(device):
        return f"Device: {device_name(device)}."
    if not (gpus := gpu_count()):
        return "Device: CPU, since no GPU was found. No GPU kernel was checked."
    return (
        f"Device: CPU, since the check needs {world_size} GPUs and this machine has {gpus}. No GPU kernel was checked; "
        f"to check them, add sequence_parallel_size={gpus}."
    )


def _compare(job: Job, device: torch.device) -> Comparison:
    keep_fp32_exact()
    config, dtype = job.config, job.precision.compute
    in_precision = partial(unsharded_step, job, device)
    wanted, before = in_precision(torch.float32)
    after = _stepped_weights(job)
    loss = json.loads((Path(config.output_dir) / LOG_FILE).read_text().splitlines()[0])["loss"]
    gradients = {name: (weight - after.pop(name)) / config.learning_rate for name, weight in before.items()}
    errors = relative_errors(Step(loss, gradients), wanted)
    stock = None if dtype == torch.float32 else relative_errors(in_precision(dtype)[0], wanted)
    return Comparison(PRECISION_NAMES[dtype], errors, stock)


def _stepped_weights(job: Job) -> dict[str, Tensor]:
    folder = Path(job.config.output_dir)
    if job.precision.compute != torch.float32:  # The saved model is rounded, and the checkpoint is not.
        stored = Checkpoint(folder / "checkpoint-1", {}).weights()
        return {name.removeprefix("adapter.").removeprefix("model."): read() for name, read in stored.items()}
    model = load_plain(job.source, folder) if job.policy.lora else load_plain(Source(str(folder)))
    value_head = load_file(folder / VALUE_HEAD_FILE) if job.objective.value_head else {}
    return {name: parameter.detach() for name, parameter in model.named_parameters()} | value_head
