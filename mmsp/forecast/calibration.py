"""Measures a profile on real ranks, all busy at once, with one random layer, and the tower, of the user's model."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmsp.assembly import choose_precision, local_profile
from mmsp.attention.kernels.base import Backend, Kernel
from mmsp.attention.mixers import DecoderAttention, WindowAttention
from mmsp.command import say
from mmsp.config import Config
from mmsp.distributed.device import is_gpu, to_device
from mmsp.distributed.environment import return_freed_tensors
from mmsp.distributed.world import World, join_world
from mmsp.engines.optimizer import make_optimizer
from mmsp.model.building import design_policy, open_source
from mmsp.planning.hardware import Profile, write_profile
from mmsp.planning.planner import measure
from mmsp.planning.sizes import Sizes
from mmsp.selfcheck.attention import attend
from mmsp.selfcheck.choice import choose_kernels
from mmsp.sharding.blocks import Block
from mmsp_models.families.text import QwenVLAdapter
from mmsp_models.layers.fusing import fuse
from mmsp_models.layers.tower import Chunk
from mmsp_processors.media.rules import read_vision_rules

_TURNS = 8
# Enough that launching the work does not count.
_TOKENS, _VALUES = {"cpu": 2048, "gpu": 16384}, {"cpu": 2**22, "gpu": 2**27}
Work = Callable[[], object]
Random = Callable[..., torch.Tensor]  # From a shape.


class _NoAttention:
    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return q.contiguous(), q.new_empty(0)

    def backward(
        self, grad: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object
    ) -> tuple[torch.Tensor, ...]:
        return grad, k, v


def _seconds(works: dict[str, Work], world: World) -> dict[str, float]:
    """Means of the slowest rank's, as in a step. They take turns, so that a busy spell of the machine hits them all."""
    totals = dict.fromkeys(works, 0.0)
    for turn in range(_TURNS + 1):
        for name, work in works.items():
            world.barrier()
            started = time.perf_counter()
            work()
            torch.get_device_module(world.device).synchronize()
            totals[name] += world.max_over_ranks(time.perf_counter() - started) if turn else 0  # The first warms up.
    return {name: total / _TURNS for name, total in totals.items()}


def _fill(module: torch.nn.Module, random: Random, device: torch.device) -> None:
    for parameter in module.parameters():
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(random(*parameter.shape) / 50, parameter.requires_grad))
    module.to(device)


def _layer(layer: torch.nn.Module, sizes: Sizes, tokens: int, random: Random) -> Work:
    hidden, rope = random(1, tokens, sizes.hidden), random(1, tokens, sizes.head_size)

    def work() -> None:
        attention, given = DecoderAttention(_NoAttention(), tokens), hidden.detach().requires_grad_()  # type: ignore[arg-type]
        layer(given, position_embeddings=(rope, rope), attend=attention, kept_rows=None).backward(hidden)

    return work


def _attention(backend: Backend, sizes: Sizes, tokens: int, random: Random) -> Work:
    q, k = random(tokens, sizes.heads, sizes.head_size), random(tokens, sizes.kv_heads, sizes.head_size)
    # A causal block, in which a kernel does some needless work, and a full one: a ring has both.
    blocks = [Block(range(tokens), range(tokens), causal=True), Block(range(tokens // 2, tokens), range(tokens))]
    return partial(attend, backend, blocks, (q, k, k, q))


def _tower(adapter: QwenVLAdapter, kernel: Kernel, sizes: Sizes, patches: int, random: Random) -> Work:
    chunks = [Chunk(random(patches, sizes.pixel_bytes // 4).detach, [(patches // 256, 16, 16)], to_device)]
    return torch.no_grad()(partial(adapter.encode, random(1), chunks, partial(WindowAttention, kernel), False))


def _update(config: Config, values: int, device: torch.device) -> Work:
    weight = torch.nn.Parameter(torch.zeros(values, device=device))
    weight.grad = torch.ones_like(weight)
    return make_optimizer(config, [weight]).step


def _links(world: World, values: int) -> dict[str, Work]:
    """By the profile's names, for the links that this world has."""
    sent, received = (torch.zeros(values, device=world.device) for _ in range(2))

    def ring(first: int, size: int, stride: int) -> Work:
        after, before = (first + (world.rank - first + step) % size for step in (stride, -stride))
        return lambda: world.exchange([(after, sent)], [(before, received)]).wait()

    links = {"bytes_in_node": ring(world.rank - world.local_rank, world.node_size, 1)} if world.node_size > 1 else {}
    return links | (
        {"bytes_between_nodes": ring(0, world.size, world.node_size)} if world.size > world.node_size else {}
    )


def _measure_profile(config: Config, world: World) -> Profile:
    with world.raising_on_all_ranks():
        source, precision = open_source(config), choose_precision(config)
        adapter, rules = design_policy(config, source).adapter, read_vision_rules(source.folder, source.config)
    sizes, known = measure(config, adapter, rules, precision, None), local_profile(config, world)
    kernels, kind = choose_kernels(config, source, precision.compute, world), "gpu" if is_gpu(world.device) else "cpu"
    fuse(adapter, kernels.fused)
    random: Random = partial(torch.randn, device=world.device, dtype=precision.compute)
    tokens, values, layer = _TOKENS[kind], _VALUES[kind], adapter.decoder.layers[0]
    _fill(layer, random, world.device)
    # For each rate of the profile: some work, and how much it is.
    rates: dict[str, tuple[Work, float]] = {name: (work, 4 * values) for name, work in _links(world, values).items()}
    rates["linear_flops"] = _layer(layer, sizes, tokens, random), tokens * sum(sizes.linear_flops)
    rates["attention_flops"] = _attention(kernels.decoder, sizes, tokens, random), sizes.pair_flops * tokens**2
    rates["updates"] = _update(config, values, world.device), values
    if isinstance(adapter, QwenVLAdapter):
        _fill(adapter.tower, random, world.device)
        rates["tower_flops"] = _tower(adapter, kernels.tower, sizes, tokens, random), 2 * sizes.tower_weights * tokens
    works = {name: work for name, (work, _) in rates.items()}
    seconds = _seconds(works | {"latency": _layer(layer, sizes, 1, random)}, world)
    seconds["linear_flops"] = max(seconds["linear_flops"] - seconds["latency"], seconds["linear_flops"] / 10)
    measured: dict[str, Any] = {name: amount / seconds[name] for name, (_, amount) in rates.items()}
    return replace(known, layer_seconds=seconds["latency"], **measured)


def calibrate(config: Config) -> None:
    with join_world(config.ddp_timeout) as world:
        return_freed_tensors(world.device.type)
        profile, path = _measure_profile(config, world), Path(config.plan_dir) / "profile.json"
        with world.raising_on_all_ranks():
            if world.rank == 0:
                write_profile(profile, path)
                say(f"Measured on {world.size} ranks. Use it with cost_profile={path}")
