"""Runs the trial steps on real ranks and in plain `transformers`, and compares."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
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
from mmsp.commands.frozen.teacher_inputs import rows_to_teach
from mmsp.commands.results.finding import find_start, with_settled_thinking
from mmsp.commands.verify.choices import Choices
from mmsp.commands.verify.stock_model import load_plain
from mmsp.commands.verify.stock_teacher import read_trial_teacher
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

Train = Callable[[Config, int], object]  # Trains a config on a number of ranks.
_UNEVEN_RANKS = 3  # Where the config leaves the sequence-parallel size open, the check takes one that divides little.


def _start_ranks(config: Config, world_size: int) -> None:
    variables = {} if gpu_count() >= world_size else {"CUDA_VISIBLE_DEVICES": ""}
    nodes = Nodes(count=1, number=0, ranks_each=world_size)
    status = launch(nodes, "commands.verify.rank", config.stated(), variables)
    if status:
        raise UserError(f"The trial step ended with status {status}.")


def check(config: Config, train: Train = _start_ranks) -> Verdict:
    """Compares a step of the config with unmodified `transformers`, and repeats a check that may have failed by chance.

    In half precision, rounding changes many choices of experts and blocks on both sides, so one side's error may be
    the larger by chance. A fault shows with any weights, and chance rarely shows twice.
    """
    start = find_start(config)
    source = assembly.open_source(start.config)
    config = with_settled_thinking(start, source).config
    verdict = _check_once(config, train)

    failed = [comparison for comparison in verdict.comparisons if not comparison.passed]
    failed_only_in_half_precision = failed and all(comparison.stock for comparison in failed)
    makes_choices = source.experts or source.family.selects_keys
    if not (failed_only_in_half_precision and makes_choices):
        return verdict
    reason = f"In {failed[0].precision}, rounding decides many choices of experts or blocks, so errors vary by chance."
    if config.verify_real_weights:
        return replace(verdict, setting=f"{reason} Check again with other rows.\n{verdict.setting}")
    other_seed = (config.seed + 2) % 2**32  # The next seed has made the reference model.
    verdict = _check_once(config.stating({"seed": other_seed}), train)
    return replace(verdict, setting=f"{reason} This is a second check, with other weights.\n{verdict.setting}")


def _check_once(config: Config, train: Train) -> Verdict:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    world_size = _world_size(config)
    device = local_device(0) if gpu_count() >= world_size else torch.device("cpu")
    with tempfile.TemporaryDirectory() as scratch:
        with working("Making the model for the check"):
            trials = trial_configs(config, Path(scratch), real_heads=is_gpu(device))
            policies = [assembly.make_policy(trial) for trial in trials]
            assembly.check_setup(trials[-1], policies[-1], world_size)
        records = _first_rows(trials[0], policies[0], world_size)
        cases = list(zip(trials, policies, strict=True))
        # All trials run before any reference, which would hold memory on the first GPU.
        for trial, policy in cases:
            # The ranks show their own progress.
            say(f"Training one step in {PRECISION_NAMES[policy.precision.compute]} on {counted(world_size, 'rank')}.")
            train(trial, world_size)
        comparisons = []
        for trial, policy in counting(cases, "Comparing with transformers", "precisions"):
            comparisons.append(_compare(trial, policy, records, device))
    weights = "real weights" if config.verify_real_weights else "shrunk model"
    lines = [
        _describe_keys(config, policies[0], world_size),
        *_describe_completions(trials[0]),
        _describe_device(device, world_size),
        f"Relative errors against unmodified transformers in fp32, on {counted(len(records), 'row')} ({weights}):",
    ]
    return Verdict("\n".join(lines), comparisons)


def _first_rows(trial: Config, policy: Model, world_size: int) -> list[Record]:
    rows = assembly.load_rows(trial, policy.source)
    teacher = read_trial_teacher(trial) if trial.has_teacher else None
    if teacher:
        rows = rows_to_teach(trial, teacher, rows)
    sampler = assembly.make_sampler(trial, policy.source, world_size, rows, teacher.rows if teacher else None)
    records, _ = next(sampler.training_rows())
    return records


def _world_size(config: Config) -> int:
    sizes = config.parallel_sizes
    if "NPROC_PER_NODE" in os.environ:
        return ranks_to_start(sizes).ranks_each
    if sizes.sequence is None and sizes.expert == 1:
        return _UNEVEN_RANKS
    return sizes.least_ranks


def _describe_keys(config: Config, policy: Model, world_size: int) -> str:
    mode = assembly.make_mode(config, policy.source, node_size=1)
    mode_name = next(name for name, mode_class in MODES.items() if mode_class is type(mode))
    sizes = config.parallel_sizes.as_keys()
    listed = [f"{key} {size}" for key, size in sizes.items() if size != 1 or key.startswith("sequence")]
    return (
        f"Checked stage {config.stage}, finetuning_type {config.finetuning_type} and engine {config.engine_name} on "
        f"{counted(world_size, 'rank')}, with {mode_name} at {' and '.join(listed)}."
    )


def _describe_completions(trial: Config) -> Iterator[str]:
    if not trial.samples_completions:
        return
    completions = counted(trial.num_generations, "completion")
    line = f"The ranks sampled {completions} of up to {counted(trial.max_completion_length, 'token')} for each row."
    if trial.distils:
        yield f"{line} To check a step on the dataset's answers, add lmbda=0."
    else:
        yield f"{line} A checksum of those tokens was the reward, so your own rewards were not checked."


def _describe_device(device: torch.device, world_size: int) -> str:
    if is_gpu(device):
        return f"Device: {device_name(device)}."
    gpus = gpu_count()
    if not gpus:
        return "Device: CPU, since no GPU was found. No GPU kernel was checked."
    return (
        f"Device: CPU, since the check needs {world_size} GPUs and this machine has {gpus}. No GPU kernel was checked; "
        f"to check them, add sequence_parallel_size={gpus}."
    )


def _compare(config: Config, policy: Model, records: list[Record], device: torch.device) -> Comparison:
    """Compares the step that a trial has trained with the same step in unmodified `transformers`."""
    stock_step = partial(unsharded_step, config, policy, records, device)
    choices = Choices()
    reference, starting_weights = stock_step(torch.float32, choices)
    errors = relative_errors(_trained_step(config, policy, starting_weights), reference)

    dtype = policy.precision.compute
    precision = PRECISION_NAMES[dtype]
    if dtype != torch.float32:
        in_half_precision, _ = stock_step(dtype, Choices())
        return Comparison(precision, errors, stock=relative_errors(in_half_precision, reference))
    ties = Ties(exact=choices.exact_ties, near=choices.near_ties)
    if ties.near and max(errors.values()) > EXACT:
        with_flipped_ties, _ = stock_step(dtype, Choices(flips=True))
        ties = ties._replace(effect=relative_errors(with_flipped_ties, reference))
    return Comparison(precision, errors, ties=ties)


def _trained_step(config: Config, policy: Model, starting_weights: dict[str, Tensor]) -> StepOutcome:
    """Reads a trial's loss from its log, and its gradients from how far plain SGD has moved the weights."""
    folder = Path(config.output_dir)
    stepped_weights = _stepped_weights(folder, policy)
    first_line = (folder / LOG_FILE).read_text().splitlines()[0]
    gradients = {}
    for name, weight in starting_weights.items():
        gradients[name] = (weight - stepped_weights.pop(name)) / config.learning_rate
    return StepOutcome(json.loads(first_line)["loss"], gradients)


def _stepped_weights(folder: Path, policy: Model) -> dict[str, Tensor]:
    if policy.precision.compute != torch.float32:  # The saved model is rounded, and the checkpoint is not.
        readers = Checkpoint(folder / "checkpoint-1", manifest={}).weights()
        return to_peft({name: read() for name, read in readers.items()})
    model = load_plain(policy.source, adapter=folder) if policy.lora else load_plain(EditedSource(str(folder)))
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    if policy.family.v_head:
        weights |= load_file(folder / VALUE_HEAD_FILE)
    return weights
