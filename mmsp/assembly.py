"""Everything that a config settles before any weights load: the data, its order, and how steps are planned."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mmsp.attention.modes.base import Scheme
from mmsp.config import Config
from mmsp.data.batch import Batcher
from mmsp.data.order import Bundle, Order, bundle_by_media, bundle_into_packs
from mmsp.data.preprocessing import Rows, load_rows
from mmsp.data.skipping import Skips
from mmsp.distributed.device import is_gpu
from mmsp.distributed.world import World
from mmsp.engines.base import Precision
from mmsp.engines.deepspeed_config import own_schedule, resolve
from mmsp.engines.optimizer import count_warmup, make_schedule
from mmsp.errors import UserError
from mmsp.model.building import Policy, design_policy, open_source
from mmsp.objectives.base import Objective
from mmsp.objectives.stages import choose_objective
from mmsp.planning.hardware import Profile, read_profile
from mmsp.planning.planner import Planner, make_planner, make_scheme, measure
from mmsp.planning.types import Cluster
from mmsp_models.weights.source import Source
from mmsp_processors.media.rules import VisionRules, read_vision_rules
from mmsp_processors.samples.stream import Record


@dataclass(frozen=True)
class Job:
    config: Config
    source: Source
    reference: Source
    policy: Policy
    rules: VisionRules | None
    objective: Objective
    precision: Precision
    deepspeed: dict[str, Any] | None
    training: Rows
    evaluation: Rows
    skips: Skips
    longest: int
    batch_size: int
    order: Order
    steps: int
    schedule: Callable[[int], float]
    planner: Planner
    scheme: Scheme
    batcher: Batcher

    def training_rows(self, first_step: int = 0) -> Iterator[tuple[list[Record], float]]:
        """Each step's records, and the epochs that are done after it."""
        for rows, epoch in self.order.batches(first_step, self.steps):
            yield self._unskipped(self.training, rows), epoch

    def evaluation_rows(self) -> Iterator[list[Record]]:
        order = Order(_bundles(self.config, self.evaluation), self.batch_size, None, self.config.packs)
        for rows, _ in order.batches(0, order.count_steps(1)):
            if records := self._unskipped(self.evaluation, rows):
                yield records

    def _unskipped(self, source: Rows, rows: list[int]) -> list[Record]:
        return [record for row in rows if (record := source[row]) not in self.skips]


def host_share(world: World) -> int:
    """The bytes of a node's memory for each of its ranks."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // world.node_size


def local_profile(config: Config, world: World) -> Profile:
    """The config's profile, or the nearest built-in one, with the memory of the smallest device. All ranks call it."""
    if is_gpu(world.device):
        device = torch.get_device_module(world.device).get_device_properties(world.device)
        name, memory = "h100" if device.major >= 9 else "a100", device.total_memory
    else:
        name, memory = "cpu", host_share(world)
    with world.raising_on_all_ranks():
        profile = read_profile(config.cost_profile or name)
    return replace(world.all_gather(profile)[0], memory_bytes=-world.max_over_ranks(-memory))


def prepare_job(
    config: Config, cluster: Cluster, profile: Profile, rows: tuple[Rows, Rows] | None = None, strict: bool = True
) -> Job:
    """Unless `strict`, a sample may be too long for `max_tokens_per_rank`."""
    config.check_world(cluster.ranks)
    source, objective, precision = open_source(config), choose_objective(config), choose_precision(config)
    text, rules = source.config.get_text_config(), read_vision_rules(source.folder, source.config)
    reference = _reference(config, source, rules) if objective.needs_reference else source
    deepspeed = resolve(config, text.hidden_size, cluster.ranks) if config.deepspeed else None
    policy = design_policy(config, source)

    training, evaluation = rows or load_rows(config, source)
    _check_vocabulary(source, [training, evaluation])
    batch_size = config.batch_size(cluster.ranks)
    order = Order(
        _bundles(config, training),
        batch_size,
        None if config.disable_shuffling else config.seed,
        config.packs,
        config.dataloader_drop_last,
    )
    steps = config.max_steps if config.max_steps > 0 else order.count_steps(config.num_train_epochs)
    schedule = own_schedule(config, count_warmup(config, steps), steps) or make_schedule(config, max(1, steps))

    longest, name = max(_longest(part, config.shares) for part in (training, evaluation))
    planner = make_planner(
        config, measure(config, policy.adapter, rules, precision, deepspeed), cluster, profile, longest
    )
    if strict and longest > planner.room:
        sp_size = planner.sp_size or cluster.ranks
        raise UserError(
            f"{name} has {longest} tokens, and {sp_size} ranks hold {planner.room}. "
            f"It needs {math.ceil(longest / planner.max_tokens)} ranks in a group, "
            f"or max_tokens_per_rank {math.ceil(longest / sp_size)}, or cutoff_len below {planner.room}."
        )
    scheme = replace(make_scheme(config, text, cluster.node_size), max_tokens=planner.max_tokens)
    batcher = Batcher(objective, rules, planner, config.shares, config.group_by_media, config.cutoff_len, planner.room)
    return Job(
        config=config,
        source=source,
        reference=reference,
        policy=policy,
        rules=rules,
        objective=objective,
        precision=precision,
        deepspeed=deepspeed,
        training=training,
        evaluation=evaluation,
        skips=Skips(config, list(dict.fromkeys([training.store, evaluation.store]))),
        longest=longest,
        order=order,
        steps=steps if config.do_train else 0,
        batch_size=batch_size,
        schedule=schedule,
        planner=planner,
        scheme=scheme,
        batcher=batcher,
    )


def choose_precision(config: Config) -> Precision:
    if config.pure_bf16:
        return Precision(torch.bfloat16, torch.bfloat16)
    return Precision(torch.float16 if config.fp16 else torch.bfloat16 if config.bf16 else torch.float32, torch.float32)


def _reference(config: Config, source: Source, rules: VisionRules | None) -> Source:
    if config.ref_model in (None, source.name):
        return source
    reference = replace(source, name=config.ref_model or "", revision=None)
    if read_vision_rules(reference.folder, reference.config) != rules:
        raise UserError(f"ref_model {reference.name} turns pictures into other tokens than {source.name} does.")
    ours, theirs = source.tokenizer.get_vocab(), reference.tokenizer.get_vocab()
    differs = any(theirs.get(token, number) != number for token, number in ours.items())
    if differs or len(ours) > reference.config.get_text_config().vocab_size:
        raise UserError(f"ref_model {reference.name} has another vocabulary than {source.name}.")
    return reference


def _check_vocabulary(source: Source, parts: Sequence[Rows]) -> None:
    """A token may have been added to the tokenizer alone."""
    size = source.config.get_text_config().vocab_size
    if len(source.tokenizer) > size and (highest := max(rows.store.highest_token for rows in parts)) >= size:
        raise UserError(
            f"The data holds the token {source.tokenizer.convert_ids_to_tokens(highest)}, whose id is {highest}, and "
            f"{source.name} has embeddings for only {size} tokens. Resize them with resize_token_embeddings."
        )


def _bundles(config: Config, rows: Rows) -> Sequence[Bundle]:
    singles: Any = np.arange(len(rows))[:, None]
    bundles = bundle_by_media(rows.prefix_keys) if config.group_by_media else singles
    return bundle_into_packs(bundles, rows.lengths, config.cutoff_len) if config.packs else bundles


def _longest(rows: Rows, share: bool) -> tuple[int, str]:
    """The tokens and the name of the longest row, once its prefix is shared."""
    longest, lengths = (0, ""), rows.lengths
    for row in np.argsort(-lengths, kind="stable").tolist():
        if lengths[row] <= longest[0]:
            break
        record = rows[row]
        longest = max(longest, (record.shared_length if share else int(lengths[row]), record.name))
    return longest
