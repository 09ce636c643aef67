"""Computes a step in unmodified `transformers` and peft, one whole sample at a time and with their own positions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mmsp.checkpoints.reference_sums import ReferenceSums
from mmsp.commands import assembly
from mmsp.commands.train.rollout_keys import rollout_settings
from mmsp.commands.verify.choices import Choices
from mmsp.commands.verify.completions import Sampled, read_sampled, weighted_losses
from mmsp.commands.verify.stock_model import in_plain_torch, load_plain
from mmsp.commands.verify.stock_passes import answer_logits, log_probabilities, model_inputs, score_answer
from mmsp.commands.verify.stock_teacher import StockTeacher, divergence
from mmsp.commands.verify.trial import FP16_LOSS_SCALE
from mmsp.commands.verify.verdict import StepOutcome
from mmsp.config import Config
from mmsp.methods.base import Scored
from mmsp.methods.reference import WithReference
from mmsp.progress import counting
from mmsp.sharded_model.building import Model
from mmsp.sharded_model.outputs import TokenScores
from mmsp_models.adapters.expert_lora import to_peft
from mmsp_models.adapters.lora import first_value
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.sample import NO_TARGET, make_sample
from mmsp_processors.samples.stream import Record, Stream

_VALUE_HEAD_PREFIX = "v_head.summary"


@in_plain_torch()
def unsharded_step(
    config: Config, policy: Model, records: Sequence[Record], device: torch.device, dtype: torch.dtype, choices: Choices
) -> tuple[StepOutcome, dict[str, Tensor]]:
    """Returns a step's loss and gradients on `records`, and the weights that train. All are in fp32 on the host."""
    policy_parameters = policy.family.model.named_parameters()
    trainable = to_peft({name: parameter for name, parameter in policy_parameters if parameter.requires_grad})
    model = load_plain(policy.source, assembly.find_adapter(config), dtype).to(device)
    trained = {}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trainable)
        if parameter.requires_grad:
            trained[name] = parameter
    value_head = None
    if policy.family.v_head:
        value_head = _value_head(policy, config.seed, device, dtype)
        trained.update(value_head.named_parameters(_VALUE_HEAD_PREFIX))

    loss_size = None
    if config.distils:
        answered = read_sampled(config, records).records if config.samples_completions else records
        loss = _distillation_loss(config, policy, model, answered, choices)
    elif config.samples_completions:
        terms = _terms_of_completions(config, policy, model, read_sampled(config, records), choices)
        loss = terms.sum()
        loss_size = terms.abs().sum().item()  # A row's advantages add up to 0, and so may a first update's loss.
    else:
        loss = _loss(config, policy, model, value_head, records, choices)
    scale = FP16_LOSS_SCALE if dtype == torch.float16 else 1
    (loss * scale).backward()

    gradients = {}
    weights = {}
    for name, parameter in trained.items():
        gradients[name] = torch.zeros(()) if parameter.grad is None else parameter.grad.cpu().float() / scale
        weights[name] = parameter.detach().cpu().float()
    return StepOutcome(loss.item(), gradients, loss_size), weights


def _value_head(policy: Model, seed: int, device: torch.device, dtype: torch.dtype) -> torch.nn.Linear:
    """Returns a reward model's head, with the values that the policy's own starts from."""
    head = torch.nn.Linear(policy.family.head_weight.size(1), 1, device=device, dtype=dtype)
    for name, parameter in head.named_parameters(_VALUE_HEAD_PREFIX):
        value = policy.given.get(name, first_value(name, parameter.shape, seed))
        parameter.data.copy_(value() if callable(value) else value)
    return head


def _loss(
    config: Config, policy: Model, model: Any, value_head: Any, records: Sequence[Record], choices: Choices
) -> Tensor:
    method = assembly.make_method(config)
    side_rows = method.side_rows(records)

    def score_tokens(model: Any, records: Sequence[Record], value_head: Any = None) -> TokenScores:
        with choices.watching(model):
            return _score_records(model, records, policy.rules, value_head)

    def score(model: Any, records: Sequence[Record]) -> Tensor:
        scores = score_tokens(model, records)
        return _sum_by_answer(scores.values, scores, len(records))

    with torch.no_grad():
        if isinstance(method, WithReference) and method.needs_reference:
            frozen = load_plain(*assembly.open_reference(config, policy), model.dtype).to(model.device)
            reference_sums = ReferenceSums(identity="")
            reference_sums.add(records, score(frozen, records))
            if side_rows:
                reference_sums.add(side_rows, score(frozen, side_rows))
            method = replace(method, sums=reference_sums)
            del frozen
        side = Scored(side_rows, score(model, side_rows)) if side_rows else None

    tokens = torch.tensor([[stream.targets for stream in record.streams] for record in records])
    values = {"tokens": tokens} | method.constants(records, side)
    scores = score_tokens(model, records, value_head)
    values |= {name: _sum_by_answer(term, scores, len(records)) for name, term in method.terms(scores, values).items()}
    total_weight = tokens.sum() if method.averages_tokens else len(records)
    loss = method.losses(values).losses.sum() / total_weight
    if policy.balance:
        loss = loss + policy.balance.weight * choices.balancing_loss(model, policy.balance, records)
    return loss


def _distillation_loss(
    config: Config, policy: Model, model: Any, records: Sequence[Record], choices: Choices
) -> Tensor:
    temperature = rollout_settings(config).temperature
    sft_weight = 0 if config.samples_completions else config.sft_alpha
    teacher = StockTeacher.beside(model, config)
    with choices.watching(teacher.model):
        of_teacher = [logits for record in records for logits in teacher.logits(record)]
    streams = [stream for record in records for stream in record.streams]
    total = torch.zeros(())
    with choices.watching(model):
        for stream, wanted in zip(counting(streams, "Running transformers", "answers"), of_teacher, strict=True):
            logits = answer_logits(model, stream, policy.rules)
            of_answer = divergence(logits / temperature, wanted / temperature, config.beta, config.gkd_logits_topk)
            total = total + (of_answer - sft_weight * log_probabilities(logits, stream).sum()).cpu()
    loss = total / sum(stream.targets for stream in streams)
    if policy.balance:
        loss = loss + policy.balance.weight * choices.balancing_loss(model, policy.balance, records)
    return loss


def _terms_of_completions(config: Config, policy: Model, model: Any, sampled: Sampled, choices: Choices) -> Tensor:
    """Returns the terms that add up to the loss of a step on the sampled completions."""
    streams = [stream for record in sampled.records for stream in record.streams]

    def score(model: Any) -> list[Tensor]:
        with choices.watching(model):
            running = counting(streams, "Running transformers", "completions")
            return [score_answer(model, stream, policy.rules, config.temperature) for stream in running]

    reference = None
    if assembly.make_method(config).needs_reference:
        with torch.no_grad():
            reference = score(load_plain(*assembly.open_reference(config, policy), model.dtype).to(model.device))
    of_teacher = None
    if config.has_teacher:
        teacher = StockTeacher.beside(model, config)
        with choices.watching(teacher.model):
            of_teacher = [each for record in sampled.records for each in teacher.scores(record, config.temperature)]
    terms = weighted_losses(config, sampled, score(model), reference, of_teacher).flatten()
    if policy.balance:
        balancing_loss = policy.balance.weight * choices.balancing_loss(model, policy.balance, sampled.records)
        terms = torch.cat([terms, balancing_loss[None]])
    return terms


def _score_records(model: Any, records: Sequence[Record], rules: VisionRules | None, value_head: Any) -> TokenScores:
    """Returns the scores of all answers' tokens, on the host."""
    rows = counting(records, "Running transformers", "rows")
    by_answer = [_score_stream(model, stream, rules, value_head) for record in rows for stream in record.streams]
    answers = torch.repeat_interleave(torch.tensor([len(values) for values in by_answer]))
    places = torch.cat([torch.arange(len(values)) for values in by_answer])
    nothing = torch.empty(0)
    return TokenScores(torch.cat(by_answer).cpu(), answers, places, nothing, nothing, nothing)


def _sum_by_answer(terms: Tensor, scores: TokenScores, rows: int) -> Tensor:
    """Returns [rows, answers in a row]."""
    by_answer = terms.split(scores.answers.bincount().tolist())
    return torch.stack([of_answer.sum() for of_answer in by_answer]).view(rows, -1)


def _score_stream(model: Any, stream: Stream, rules: VisionRules | None, value_head: Any) -> Tensor:
    """Returns the targets' log-probabilities, or with a `value_head` the reward at the last token."""
    sample = make_sample(stream, answer=0, rules=rules)
    inputs = model_inputs(stream, torch.from_numpy(sample.ids), rules)
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    if value_head is not None:
        hidden = model.model(**inputs, use_cache=False).last_hidden_state
        return value_head(hidden[0, -1]).float()
    targets = torch.from_numpy(sample.targets).to(model.device)
    scored = torch.nonzero(targets != NO_TARGET).squeeze(1)
    logits = model(**inputs, use_cache=False, logits_to_keep=scored).logits[0]
    return -torch.nn.functional.cross_entropy(logits.float(), targets[scored], reduction="none")
