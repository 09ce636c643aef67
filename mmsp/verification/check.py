"""Runs the trial step on real ranks and in plain `transformers`, and compares."""

import json
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers.utils import logging

from mmsp.config import Config
from mmsp.errors import UserError
from mmsp.planning.hardware import PROFILES
from mmsp.planning.plan import Cluster
from mmsp.trainer.job import Job, prepare_job
from mmsp.trainer.launch import Nodes, launch, ranks_to_start
from mmsp.trainer.output import LOG_FILE
from mmsp.verification.trial import LEARNING_RATE, trial_config
from mmsp.verification.unsharded import load_plain, unsharded_loss
from mmsp_models.lora import first_value
from mmsp_models.saving import VALUE_HEAD_FILE
from mmsp_models.source import Source

# The first of these that a parameter's name holds gives its group.
_GROUPS = {
    "v_head": "value head",
    "merger": "projector",
    "visual": "vision tower",
    "embed_tokens": "embedding",
    "lm_head": "head",
    "norm": "norms",
    "self_attn": "attention",
    "": "MLP",
}


@dataclass(frozen=True)
class Verdict:
    setting: str
    errors: dict[str, float]  # Relative.
    tolerance: float

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __str__(self) -> str:
        lines = [
            f"  {name:24}{error:9.1e}  {'ok' if error <= self.tolerance else 'MISMATCH'}"
            for name, error in self.errors.items()
        ]
        outcome = "matches" if self.passed else "DOES NOT match"
        return "\n".join(
            [self.setting, *lines, f"The step {outcome} unmodified transformers within {self.tolerance:.0e}."]
        )


def _start_ranks(config: Config, world_size: int) -> None:
    hidden = {} if torch.cuda.device_count() >= world_size else {"CUDA_VISIBLE_DEVICES": ""}
    if status := launch(Nodes(1, 0, world_size), "train", config, hidden):
        raise UserError(f"The trial step ended with status {status}.")


def check(config: Config, train: Callable[[Config, int], object] = _start_ranks) -> Verdict:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    degree = config.sequence_parallel_size
    world_size = (
        ranks_to_start(config).ranks_each if "NPROC_PER_NODE" in os.environ else 3 if config.is_auto else config.degree
    )
    with tempfile.TemporaryDirectory() as scratch:
        trial = trial_config(config, Path(scratch))
        job = prepare_job(trial, Cluster(world_size, world_size), PROFILES["cpu"])
        train(trial, world_size)
        errors = _compare(job)
    weights = "real weights" if config.verify_real_weights else "shrunk model"
    setting = (
        f"{trial.stage}, {trial.finetuning_type}, {trial.engine_name}, {trial.sequence_parallel_mode} "
        f"at degree {degree} on {world_size} ranks.\n"
        f"Relative errors on {len(job.training)} rows ({weights}, {'bf16' if trial.bf16 else 'fp32'}):"
    )
    return Verdict(setting, errors, 1e-1 if trial.bf16 else 1e-4)


def _compare(job: Job) -> dict[str, float]:
    config, folder = job.config, Path(job.config.output_dir)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    policy, is_lora = job.policy, config.finetuning_type == "lora"
    trains = {name for name, parameter in policy.adapter.model.named_parameters() if parameter.requires_grad}
    model = load_plain(job.source, config.adapter_name_or_path).to(device)
    before = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad_(name in trains).requires_grad
    }
    after = dict((load_plain(job.source, folder) if is_lora else load_plain(Source(str(folder)))).named_parameters())
    value_head = None
    if job.objective.value_head:
        value_head = torch.nn.Linear(policy.adapter.head_weight.size(1), 1, device=device)
        for name, parameter in value_head.named_parameters("v_head.summary"):
            parameter.data.copy_(policy.given.get(name, first_value(name, parameter.shape, config.seed)))
            before[name] = parameter
        after |= load_file(folder / VALUE_HEAD_FILE)
    loss = unsharded_loss(job, model, value_head, next(job.training_rows())[0])
    loss.backward()
    differences: dict[str, float] = defaultdict(float)
    sizes: dict[str, float] = defaultdict(float)
    for name, parameter in before.items():
        group = "gradient: " + next(group for part, group in _GROUPS.items() if part in name)
        wanted = torch.zeros(()) if parameter.grad is None else parameter.grad.cpu()
        found = (parameter.detach().cpu() - after[name].detach()) / LEARNING_RATE
        differences[group] += (found - wanted).square().sum().item()
        sizes[group] += wanted.square().sum().item()
    logged = json.loads((folder / LOG_FILE).read_text().splitlines()[0])["loss"]
    errors = {
        group: math.sqrt(differences[group] / (size or sum(sizes.values()) or 1)) for group, size in sizes.items()
    }
    return {"loss": abs(logged - loss.item()) / (abs(loss.item()) or 1)} | errors
