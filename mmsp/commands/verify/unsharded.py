"""Computes a step in unmodified `transformers` and peft, one whole sample at a time and with their own positions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mmsp.checkpoints.reference_sums import ReferenceSums
from mmsp.commands import assembly
from mmsp.commands.verify.choices import Choices
from mmsp.commands.verify.stock_model import in_plain_torch, load_plain
from mmsp.commands.verify.trial import FP16_LOSS_SCALE
from mmsp.commands.verify.verdict import StepOutcome
from mmsp.config import Config
from mmsp.methods.base import Scored
from mmsp.methods.reference import WithReference
from mmsp.progress import counting
from mmsp.sharded_model.building import Model
from mmsp_models.adapters.expert_lora import to_peft
from mmsp_models.adapters.lora import first_value
from mmsp_processors.media.pixels import load_patches, normalise
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.sample import NO_TARGET, make_sample
from mmsp_processors.samples.stream import Record, Stream

_PIXEL_ARGUMENTS = {"image": "pixel_values", "video": "pixel_values_videos"}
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

    loss = _loss(config, policy, model, value_head, records, choices)
    scale = FP16_LOSS_SCALE if dtype == torch.float16 else 1
    (loss * scale).backward()

    gradients = {}
    weights = {}
    for name, parameter in trained.items():
        gradients[name] = torch.zeros(()) if parameter.grad is None else parameter.grad.cpu().float() / scale
        weights[name] = parameter.detach().cpu().float()
    return StepOutcome(loss.item(), gradients), weights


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

    def score(model: Any, records: Sequence[Record], value_head: Any = None) -> Tensor:
        with choices.watching(model):
            return _score_records(model, records, policy.rules, value_head)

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
    values = {"tokens": tokens, "score": score(model, records, value_head)} | method.constants(records, side)
    total_weight = tokens.sum() if method.averages_tokens else len(records)
    loss = method.losses(values).losses.sum() / total_weight
    if policy.balance:
        loss = loss + policy.balance.weight * choices.balancing_loss(model, policy.balance, records)
    return loss


def _score_records(model: Any, records: Sequence[Record], rules: VisionRules | None, value_head: Any) -> Tensor:
    """Returns the score of each answer, with the shape (records, answers)."""
    scores = []
    for record in counting(records, "Running transformers", "rows"):
        scores.append(torch.stack([_score_stream(model, stream, rules, value_head) for stream in record.streams]))
    return torch.stack(scores).cpu()


def _score_stream(model: Any, stream: Stream, rules: VisionRules | None, value_head: Any) -> Tensor:
    """Returns the sum of the targets' log-probabilities, or with a `value_head` the reward at the last token."""
    sample = make_sample(stream, answer=0, rules=rules)
    inputs = _model_inputs(stream, torch.from_numpy(sample.ids), rules)
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    if value_head is not None:
        hidden = model.model(**inputs, use_cache=False).last_hidden_state
        return value_head(hidden[0, -1]).squeeze().float()
    targets = torch.from_numpy(sample.targets).to(model.device)
    scored = torch.nonzero(targets != NO_TARGET).squeeze(1)
    logits = model(**inputs, use_cache=False, logits_to_keep=scored).logits[0]
    return -torch.nn.functional.cross_entropy(logits.float(), targets[scored], reduction="sum")


def _model_inputs(stream: Stream, ids: Tensor, rules: VisionRules | None) -> dict[str, Tensor]:
    """Returns the arguments that the stock processor would give the model, as a batch of one."""
    inputs = {"input_ids": ids[None]}
    if rules is None or not stream.media_spans:
        return inputs
    token_types = torch.zeros_like(ids)
    token_types[ids == rules.image_token_id] = 1
    token_types[ids == rules.video_token_id] = 2
    inputs["mm_token_type_ids"] = token_types[None]
    for kind, argument in _PIXEL_ARGUMENTS.items():
        media = [span.media for span in stream.media_spans if span.media.kind == kind and span.offset == 0]
        if not media:
            continue
        patches = torch.cat([load_patches(item, range(item.frame_pairs), rules) for item in media])
        inputs[argument] = normalise(patches, rules, torch.float32)
        grids = [(item.frame_pairs, item.rows * rules.merge_size, item.columns * rules.merge_size) for item in media]
        inputs[f"{kind}_grid_thw"] = torch.tensor(grids)
        if kind == "video" and rules.steps_per_second:
            inputs["second_per_grid_ts"] = torch.tensor([item.seconds_per_unit for item in media])
    return inputs
