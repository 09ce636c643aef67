"""One rank's whole run: check, load, train, save."""

import math
import resource
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmsp.command import say
from mmsp.config import Config
from mmsp.errors import UserError
from mmsp.objectives.sft import Sft
from mmsp.parallel.kernels import choose_kernel
from mmsp.parallel.world import World, join_world
from mmsp.planning.fixed import plan_fixed
from mmsp.trainer.batch import make_batch
from mmsp.trainer.data import load_records
from mmsp.trainer.feed import Feed
from mmsp.trainer.log import Log
from mmsp.trainer.loop import train_step
from mmsp.trainer.model import choose_precision, load_model, save_final
from mmsp.trainer.optimizer import make_schedule
from mmsp.trainer.order import Order
from mmsp.trainer.shards import Sharder
from mmsp_models.source import Source
from mmsp_processors.vision import read_vision_rules


def run(config: Config) -> None:
    with join_world(config.ddp_timeout) as world:
        _train(config, world)


def _train(config: Config, world: World) -> None:
    degree = config.sequence_parallel_size
    source = Source(config.model_name_or_path, config.model_revision, config.cache_dir)
    with world.agreeing():
        config.check_world(world.size)
        rules = read_vision_rules(source.folder, source.config)
        records = load_records(config, source, rules)
        rows_per_group = config.per_device_train_batch_size * config.gradient_accumulation_steps
        batch_size = config.global_batch_size or rows_per_group * world.size // degree
        order = Order(len(records), batch_size, None if config.disable_shuffling else config.seed)
        steps = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * order.steps_per_epoch)
        schedule = make_schedule(config, steps)
        max_tokens = config.max_tokens_per_rank or math.ceil(
            config.per_device_train_batch_size * config.cutoff_len / degree
        )
        longest = max(records, key=lambda record: len(record.streams[0]))
        if (length := len(longest.streams[0])) > max_tokens * degree:
            raise UserError(
                f"{longest.name} has {length} tokens, more than max_tokens_per_rank {max_tokens} x degree {degree}."
            )
        if world.rank == 0:
            _claim_output(config, source)
    for notice in config.notices:
        say(notice)
    if getattr(source.config.get_text_config(), "attention_dropout", 0):
        say("The model's attention dropout is set to 0.")
    if shortened := sum(bool(record.shortened) for record in records):
        say(f"{shortened} rows were shortened to fit cutoff_len.")
    say(f"{len(records)} rows, {batch_size} a step, {steps} steps, {world.size} ranks at degree {degree}.")

    kernel = choose_kernel(world.device, choose_precision(config).compute)
    adapter, engine = load_model(config, source, rules, kernel, world)
    token_cost = _token_cost(source.config.get_text_config())
    planner = partial(plan_fixed, world_size=world.size, degree=degree, max_tokens=max_tokens, token_cost=token_cost)
    batches = (make_batch([records[row] for row in rows], rules, planner) for rows in order.batches(0, steps))
    decoders = max(1, config.dataloader_num_workers)
    sharder = Sharder(world, kernel, rules, token_cost, max_tokens, config.vision_scope == "replicated", decoders)
    with ExitStack() as stack:
        feed = stack.enter_context(Feed(batches, sharder))
        log = Log(Path(config.output_dir), steps, order.steps_per_epoch, config.logging_steps)
        if world.rank == 0:
            stack.enter_context(log)
        started = time.perf_counter()
        for done, batch in enumerate(feed):
            outcome = train_step(batch, feed, engine, Sft(), world, schedule(done))
            if not math.isfinite(outcome.grad_norm):
                raise UserError(f"The gradient of step {done + 1} is not finite. Lower learning_rate.")
            memory = int(world.largest(_peak_memory(world.device)))
            seconds, started = time.perf_counter() - started, time.perf_counter()
            if world.rank == 0:
                averaged = {"loss": outcome.loss, "step_seconds": seconds, "tokens": batch.tokens}
                log.step(
                    done + 1,
                    averaged,
                    {"lr": schedule(done), "grad_norm": outcome.grad_norm, "peak_memory_bytes": memory},
                )
    save_final(config, source, adapter, engine, world)
    if world.rank == 0 and config.plot_loss:
        log.plot()
    say(f"Saved the model to {config.output_dir}.")


def _token_cost(text: Any) -> float:
    """A token's work in a layer's matrices, in query-key pairs."""
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    width, key_width = text.num_attention_heads * head_size, text.num_key_value_heads * head_size
    return text.hidden_size * (2 * width + 2 * key_width + 3 * text.intermediate_size) / (2 * width)


def _claim_output(config: Config, source: Source) -> None:
    folder = Path(config.output_dir)
    if folder.resolve() == source.folder.resolve():
        raise UserError(f"output_dir {folder} is the model's own folder. Choose another.")
    if (folder / "config.json").exists() and not config.overwrite_output_dir:
        raise UserError(f"output_dir {folder} already holds a model. Choose another, or set overwrite_output_dir.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make output_dir {folder}: {error.strerror}.") from None


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
