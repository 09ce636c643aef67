"""The truth over several steps: a stock model in a plain loop of torch and `transformers`, with nothing of mmsp."""

import math

import pytest
import torch
from transformers import Trainer, get_scheduler

from stock import preferences, reference


def in_order(rows, keys):
    """The global batches of a run with `disable_shuffling`."""
    size = keys.get("global_batch_size", len(rows))
    epoch = [rows[start : start + size] for start in range(0, len(rows), size)]
    return (epoch * keys["max_steps"])[: keys["max_steps"]]


def steps(model, losses, keys):
    """Takes a step for each of the lazily computed `losses`, and yields what a trainer would log after it.

    `keys` are those of the run. Where they are silent, there is no clipping, weight decay, warm-up or schedule.
    """
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    decayed = Trainer.get_decay_parameter_names(None, model)
    groups = [
        {"params": [p for name, p in trained.items() if (name in decayed) == decays], "weight_decay": decay}
        for decays, decay in ((True, keys.get("weight_decay", 0)), (False, 0))
    ]
    if keys.get("optim") == "adamw_torch":
        optimizer = torch.optim.AdamW(groups, keys["learning_rate"], eps=keys.get("adam_epsilon", 1e-8))
    else:
        optimizer = torch.optim.SGD(groups, keys["learning_rate"])
    warmup = math.ceil(keys.get("warmup_ratio", 0) * keys["max_steps"])
    scheduler = get_scheduler(keys.get("lr_scheduler_type", "constant"), optimizer, warmup, keys["max_steps"])
    for parameter in trained.values():
        # As in any distributed trainer, a batch without media gives the tower a gradient of zero, and Adam counts it.
        parameter.grad = torch.zeros_like(parameter)
    for loss in losses:
        if loss is None:  # All rows of its batch are skipped. The schedule moves on all the same.
            scheduler.step()
            continue
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), keys.get("max_grad_norm") or math.inf)
        line = {"loss": loss.item(), "grad_norm": norm.item(), "lr": scheduler.get_last_lr()[0]}
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
        yield line


def sft(model, folder, batches, keys, media=None, held_out=()):
    """The log of SFT. The `held_out` rows are evaluated every `eval_steps`, or else at the end."""

    def loss(rows):
        batch = [reference.model_inputs(folder, row, media) for row in rows]
        return reference.sft_loss(model, batch) if batch else None

    log = []
    for done, line in enumerate(steps(model, map(loss, batches), keys), 1):
        log.append(line)
        if held_out and done % keys.get("eval_steps", len(batches)) == 0:
            log.append({"eval_loss": loss(held_out).item()})
    return log


def dpo(model, folder, batches, keys, media=None):
    """The log of DPO, whose reference model is the one in `folder`."""
    frozen = reference.load(folder)

    def loss(rows):
        pairs = (list(preferences.sides(folder, row, media)) for row in rows)
        return sum(preferences.pair_loss(model, frozen, sides)[0] for sides in pairs) / len(rows)

    return list(steps(model, map(loss, batches), keys))


def assert_follows(log, wanted):
    found = [{key: line[key] for key in true} for line, true in zip(log, wanted, strict=True)]
    assert found == [pytest.approx(true, rel=1e-4) for true in wanted]
