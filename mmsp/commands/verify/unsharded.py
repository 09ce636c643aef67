"""A step in unmodified `transformers` and peft, one whole sample at a time. The model finds its own positions."""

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


def _inputs(stream: Stream, ids: Tensor, rules: VisionRules | None) -> dict[str, Tensor]:
    inputs = {"input_ids": ids[None]}
    if rules is None or not stream.media_spans:
        return inputs
    inputs["mm_token_type_ids"] = ((ids == rules.image_token_id) + 2 * (ids == rules.video_token_id))[None]
    for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if media := [span.media for span in stream.media_spans if span.media.kind == kind and span.offset == 0]:
            patches = torch.cat([load_patches(item, range(item.frame_pairs), rules) for item in media])
            inputs[name] = normalise(patches, rules, torch.float32)
            grids = [(m.frame_pairs, m.rows * rules.merge_size, m.columns * rules.merge_size) for m in media]
            inputs[f"{kind}_grid_thw"] = torch.tensor(grids)
            if kind == "video" and rules.steps_per_second:
                inputs["second_per_grid_ts"] = torch.tensor([item.seconds_per_unit for item in media])
    return inputs


def _sums(model: Any, records: Sequence[Record], rules: VisionRules | None, value_head: Any = None) -> Tensor:
    def one(stream: Stream) -> Tensor:
        sample = make_sample(stream, 0, rules)
        inputs = {name: t.to(model.device) for name, t in _inputs(stream, torch.from_numpy(sample.ids), rules).items()}
        if value_head is not None:
            return value_head(model.model(**inputs, use_cache=False).last_hidden_state[0, -1]).squeeze().float()
        targets = torch.from_numpy(sample.targets).to(model.device)
        places = torch.nonzero(targets != NO_TARGET).squeeze(1)
        logits = model(**inputs, use_cache=False, logits_to_keep=places).logits[0]
        return -torch.nn.functional.cross_entropy(logits.float(), targets[places], reduction="sum")

    sums = []
    for record in counting(records, "Running transformers", "rows"):
        sums.append(torch.stack([one(stream) for stream in record.streams]))
    return torch.stack(sums).cpu()


def _loss(
    config: Config, policy: Model, model: Any, value_head: Any, records: Sequence[Record], choices: Choices
) -> Tensor:
    method = assembly.make_method(config)
    side_rows = method.side_rows(records)

    def sums(model: Any, records: Sequence[Record], value_head: Any = None) -> Tensor:
        with choices.watching(model):
            return _sums(model, records, policy.rules, value_head)

    with torch.no_grad():
        if isinstance(method, WithReference) and method.needs_reference:
            frozen = load_plain(*assembly.open_reference(config, policy), model.dtype).to(model.device)
            reference_sums = ReferenceSums(identity="")
            for rows in filter(None, (records, side_rows)):
                reference_sums.add(rows, sums(frozen, rows))
            method = replace(method, sums=reference_sums)
            del frozen
        side = Scored(side_rows, sums(model, side_rows)) if side_rows else None

    tokens = torch.tensor([[stream.targets for stream in record.streams] for record in records])
    values = {"tokens": tokens, "score": sums(model, records, value_head)} | method.constants(records, side)
    total_weight = tokens.sum() if method.averages_tokens else len(records)
    loss = method.losses(values).losses.sum() / total_weight
    if policy.balance:
        loss = loss + policy.balance.weight * choices.balancing_loss(model, policy.balance, records)
    return loss


@in_plain_torch()
def unsharded_step(
    config: Config, policy: Model, records: Sequence[Record], device: torch.device, dtype: torch.dtype, choices: Choices
) -> tuple[StepOutcome, dict[str, Tensor]]:
    """A step on `records`, and the weights that train, all in fp32 on the host."""
    trains = to_peft({name: p for name, p in policy.family.model.named_parameters() if p.requires_grad})
    model = load_plain(policy.source, assembly.find_adapter(config), dtype).to(device)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad_(name in trains).requires_grad}
    value_head = None
    if policy.family.v_head:
        value_head = torch.nn.Linear(policy.family.head_weight.size(1), 1, device=device, dtype=dtype)
        for name, parameter in value_head.named_parameters("v_head.summary"):
            value = policy.given.get(name, first_value(name, parameter.shape, config.seed))
            parameter.data.copy_(value() if callable(value) else value)
            trained[name] = parameter
    loss = _loss(config, policy, model, value_head, records, choices)
    scale = FP16_LOSS_SCALE if dtype == torch.float16 else 1
    (loss * scale).backward()
    gradients = {n: torch.zeros(()) if p.grad is None else p.grad.cpu().float() / scale for n, p in trained.items()}
    return StepOutcome(loss.item(), gradients), {name: p.detach().cpu().float() for name, p in trained.items()}
