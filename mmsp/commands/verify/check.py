"""Runs the trial steps on real ranks and in plain `transformers`, and compares."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import logging

from mmsp.attention.modes import MODES
from mmsp.checkpoints.format import Checkpoint
from mmsp.checkpoints.output_dir import LOG_FILE
from mmsp.commands import assembly
from mmsp.commands.results.finding import find_start, with_settled_thinking
from mmsp.commands.verify.choices import Choices
from mmsp.commands.verify.stock_model import load_plain
from mmsp.commands.verify.trial import trial_configs
from mmsp.commands.verify.unsharded import unsharded_step
from mmsp.commands.verify.verdict import EXACT, Comparison, StepOutcome, Ties, Verdict, relative_errors
from mmsp.config import Config
from mmsp.console import counted, say
from mmsp.distributed.device import device_name, gpu_count, is_gpu, local_device
from mmsp.distributed.launch import Nodes, launch, ranks_to_start
from mmsp.errors import UserError
from mmsp.kernel_choice.choice import PRECISION_NAMES
from mmsp.progress import counting, working
from mmsp.sharded_model.building import Model
from mmsp_models.adapters.expert_lora import to_peft
from mmsp_models.loading.edited import EditedSource
from mmsp_models.weights.saving import VALUE_HEAD_FILE
from mmsp_processors.samples.stream import Record


def _start_ranks(config: Config, world_size: int) -> None:
    hidden = {} if gpu_count() >= world_size else {"CUDA_VISIBLE_DEVICES": ""}
    if status := launch(Nodes(1, 0, world_size), "commands.verify.rank", config.stated(), hidden):
        raise UserError(f"The trial step ended with status {status}.")


def check(config: Config, train: Callable[[Config, int], object] = _start_ranks) -> Verdict:
    """In half precision, rounding changes many choices of experts and blocks on both sides, so one side's error may be
    the larger by chance. A fault shows with any weights, and chance rarely shows twice.
    """
    start = find_start(config)
    source = assembly.open_source(start.config)
    config = with_settled_thinking(start, source).config
    verdict = _check_once(config, train)
    failed = [comparison for comparison in verdict.comparisons if not comparison.passed]
    if failed and all(each.stock for each in failed) and (source.experts or source.family.selects_keys):
        reason = (
            f"In {failed[0].precision}, rounding decides many choices of experts or blocks, so errors vary by chance."
        )
        if config.verify_real_weights:
            return replace(verdict, setting=f"{reason} Check again with other rows.\n{verdict.setting}")
        verdict = _check_once(config.model_copy(update={"seed": (config.seed + 2) % 2**32}), train)
        return replace(verdict, setting=f"{reason} This is a second check, with other weights.\n{verdict.setting}")
    return verdict


def _check_once(config: Config, train: Callable[[Config, int], object]) -> Verdict:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    sizes = config.parallel_sizes
    world_size = 3 if sizes.sequence is None and sizes.expert == 1 else sizes.least_ranks
    world_size = ranks_to_start(sizes).ranks_each if "NPROC_PER_NODE" in os.environ else world_size
    device = local_device(0) if gpu_count() >= world_size else torch.device("cpu")
    with tempfile.TemporaryDirectory() as scratch:
        with working("Making the model for the check"):
            trials = trial_configs(config, Path(scratch), real_heads=is_gpu(device))
            policies = [assembly.make_policy(trial) for trial in trials]
            assembly.check_setup(trials[-1], policies[-1], world_size)
        records, _ = next(assembly.make_sampler(trials[0], policies[0].source, world_size).training_rows())
        cases = list(zip(trials, policies, strict=True))
        for trial, policy in cases:  # All before any reference, which would hold memory on the first GPU.
            # The ranks show their own progress.
            say(f"Training one step in {PRECISION_NAMES[policy.precision.compute]} on {counted(world_size, 'rank')}.")
            train(trial, world_size)
        comparisons = []
        for trial, policy in counting(cases, "Comparing with transformers", "precisions"):
            comparisons.append(_compare(trial, policy, records, device))
    weights = "real weights" if config.verify_real_weights else "shrunk model"
    used = type(assembly.make_mode(config, policies[0].source, 1))
    mode = next(name for name, kind in MODES.items() if kind is used)
    shape = [f"{key} {size}" for key, size in sizes.as_keys().items() if size != 1 or key.startswith("sequence")]
    lines = [
        f"Checked stage {config.stage}, finetuning_type {config.finetuning_type} and engine {config.engine_name} on "
        f"{counted(world_size, 'rank')}, with {mode} at {' and '.join(shape)}.",
        _describe_device(device, world_size),
        f"Relative errors against unmodified transformers in fp32, on {counted(len(records), 'row')} ({weights}):",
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


def _compare(config: Config, policy: Model, records: list[Record], device: torch.device) -> Comparison:
    dtype, in_precision = policy.precision.compute, partial(unsharded_step, config, policy, records, device)
    wanted, before = in_precision(torch.float32, choices := Choices())
    after = _stepped_weights(Path(config.output_dir), policy)
    loss = json.loads((Path(config.output_dir) / LOG_FILE).read_text().splitlines()[0])["loss"]
    gradients = {name: (weight - after.pop(name)) / config.learning_rate for name, weight in before.items()}
    errors = relative_errors(StepOutcome(loss, gradients), wanted)
    if dtype != torch.float32:
        return Comparison(PRECISION_NAMES[dtype], errors, relative_errors(in_precision(dtype, Choices())[0], wanted))
    ties = Ties(choices.exact_ties, choices.near_ties)
    if ties.near and max(errors.values()) > EXACT:
        ties = ties._replace(effect=relative_errors(in_precision(dtype, Choices(flips=True))[0], wanted))
    return Comparison(PRECISION_NAMES[dtype], errors, None, ties)


def _stepped_weights(folder: Path, policy: Model) -> dict[str, Tensor]:
    if policy.precision.compute != torch.float32:  # The saved model is rounded, and the checkpoint is not.
        return to_peft({name: read() for name, read in Checkpoint(folder / "checkpoint-1", {}).weights().items()})
    model = load_plain(policy.source, folder) if policy.lora else load_plain(EditedSource(str(folder)))
    value_head = load_file(folder / VALUE_HEAD_FILE) if policy.family.v_head else {}
    return {name: parameter.detach() for name, parameter in model.named_parameters()} | value_head
