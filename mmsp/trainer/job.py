"""Everything that a config settles before any weights load: the data, its order, and how steps are planned."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from mmsp.config import Config
from mmsp.engines.base import Precision
from mmsp.engines.deepspeed_config import own_schedule, resolve
from mmsp.errors import UserError
from mmsp.objectives.base import Objective
from mmsp.objectives.stages import choose_objective
from mmsp.parallel.modes import Scheme
from mmsp.parallel.ring_library import import_library
from mmsp.planning.fixed import plan_fixed
from mmsp.trainer.batch import Batcher
from mmsp.trainer.data import Rows, load_rows
from mmsp.trainer.optimizer import count_warmup, make_schedule
from mmsp.trainer.order import Bundle, Order, bundle_by_media, bundle_into_packs
from mmsp.trainer.policy import open_source
from mmsp.trainer.sizing import make_scheme
from mmsp_models.source import Source
from mmsp_processors.stream import Record
from mmsp_processors.vision import VisionRules, read_vision_rules


@dataclass(frozen=True)
class Job:
    config: Config
    source: Source
    reference: Source
    rules: VisionRules | None
    objective: Objective
    precision: Precision
    training: Rows
    evaluation: Rows
    batch_size: int
    order: Order
    steps: int
    schedule: Callable[[int], float]
    scheme: Scheme
    batcher: Batcher
    deepspeed: dict[str, Any] | None

    def training_rows(self, first_step: int = 0) -> Iterator[tuple[list[Record], float]]:
        """Each step's records, and the epochs that are done after it."""
        for rows, epoch in self.order.batches(first_step, self.steps):
            yield [self.training[row] for row in rows], epoch

    def evaluation_rows(self) -> Iterator[list[Record]]:
        order = Order(_bundles(self.config, self.evaluation), self.batch_size, None, self.config.packs)
        for rows, _ in order.batches(0, order.count_steps(1)):
            yield [self.evaluation[row] for row in rows]


def prepare_job(config: Config, world_size: int, node_size: int, rows: tuple[Rows, Rows] | None = None) -> Job:
    config.check_world(world_size)
    degree, source, objective = config.sequence_parallel_size, open_source(config), choose_objective(config)
    text, rules = source.config.get_text_config(), read_vision_rules(source.folder, source.config)
    reference = _reference(config, source, rules) if objective.needs_reference else source
    deepspeed = resolve(config, text.hidden_size, world_size) if config.deepspeed else None
    if config.sequence_parallel_mode == "ring-flash-attn":
        import_library()

    training, evaluation = rows or load_rows(config, source)
    rows_per_group = config.per_device_train_batch_size * config.gradient_accumulation_steps
    batch_size = config.global_batch_size or rows_per_group * world_size // degree
    order = Order(
        _bundles(config, training), batch_size, None if config.disable_shuffling else config.seed, config.packs
    )
    steps = config.max_steps if config.max_steps > 0 else order.count_steps(config.num_train_epochs)
    schedule = own_schedule(config, count_warmup(config, steps), steps) or make_schedule(config, max(1, steps))

    sides = 2 if objective.kind == "pair" and not config.shares else 1
    max_tokens = config.max_tokens_per_rank or math.ceil(
        config.per_device_train_batch_size * sides * config.cutoff_len / degree
    )
    scheme = replace(make_scheme(config, text, node_size), max_tokens=max_tokens)
    planner = partial(
        plan_fixed, world_size=world_size, degree=degree, max_tokens=max_tokens, token_cost=scheme.token_cost
    )
    batcher = Batcher(
        objective, rules, planner, config.shares, config.group_by_media, config.cutoff_len, max_tokens * degree
    )
    if config.max_tokens_per_rank:
        for part in (training, evaluation):
            _check_lengths(part, batcher, degree)
    data = training, evaluation, batch_size, order, steps if config.do_train else 0
    return Job(
        config, source, reference, rules, objective, _precision(config), *data, schedule, scheme, batcher, deepspeed
    )


def _precision(config: Config) -> Precision:
    if config.fp16:
        return Precision(torch.float16, torch.float32)
    if config.pure_bf16:
        return Precision(torch.bfloat16, torch.bfloat16)
    return Precision(torch.bfloat16 if config.bf16 else torch.float32, torch.float32)


def _reference(config: Config, source: Source, rules: VisionRules | None) -> Source:
    if config.ref_model in (None, source.name):
        return source
    reference = replace(source, name=config.ref_model or "", revision=None)
    if read_vision_rules(reference.folder, reference.config) != rules:
        raise UserError(f"ref_model {reference.name} turns pictures into other tokens than {source.name} does.")
    ours, theirs = source.tokenizer.get_vocab(), reference.tokenizer.get_vocab()
    if (
        any(theirs.get(token, number) != number for token, number in ours.items())
        or len(ours) > reference.config.get_text_config().vocab_size
    ):
        raise UserError(f"ref_model {reference.name} has another vocabulary than {source.name}.")
    return reference


def _bundles(config: Config, rows: Rows) -> Sequence[Bundle]:
    singles: Any = np.arange(len(rows))[:, None]
    bundles = bundle_by_media(rows.openings) if config.group_by_media else singles
    return bundle_into_packs(bundles, rows.lengths, config.cutoff_len) if config.packs else bundles


def _check_lengths(rows: Rows, batcher: Batcher, degree: int) -> None:
    for row in np.flatnonzero(rows.lengths > batcher.room).tolist():
        if (length := len(batcher.samples([rows[row]])[0])) > batcher.room:
            raise UserError(
                f"{rows[row].name} has {length} tokens, and {degree} ranks hold {batcher.room}. "
                f"It needs {math.ceil(length * degree / batcher.room)} ranks in a group, or "
                f"max_tokens_per_rank {math.ceil(length / degree)}, or a lower cutoff_len."
            )
