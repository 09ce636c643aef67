"""Measures a profile on real ranks, all busy at once, with a few random layers, and the tower, of the user's model."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmsp.attention.kernels.base import Backend, Gradients, Kernel, Shapes
from mmsp.attention.linear.kernels import DeltaKernel
from mmsp.attention.mixers import DecoderMixers, TowerAttention
from mmsp.attention.modes.base import Group
from mmsp.attention.modes.ring import ZigzagRing
from mmsp.attention.offloading import Stash
from mmsp.commands import assembly
from mmsp.config import Config
from mmsp.config.keys import ComputeKeys, OptimizerKeys
from mmsp.console import say
from mmsp.distributed.device import is_gpu, to_device
from mmsp.distributed.environment import return_freed_tensors
from mmsp.distributed.world import World, join_world
from mmsp.engines.updating import make_optimizer
from mmsp.kernel_choice.attention import attend
from mmsp.kernel_choice.choice import choose_kernels
from mmsp.planning.hardware import Profile, write_profile
from mmsp.planning.inputs import Sizes
from mmsp.progress import counting, working
from mmsp.sharding.blocks import Block
from mmsp.sharding.layout import deal
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.layers.fusing import fuse
from mmsp_models.layers.tower import FrameChunk
from mmsp_models.sizes import SaveLevel
from mmsp_processors.samples.sample import Segment

_TURNS = 8
# Enough that launching the work does not count.
_TOKENS, _VALUES = {"cpu": 2048, "gpu": 16384}, {"cpu": 2**22, "gpu": 2**27}
Work = Callable[[], object]
Random = Callable[..., torch.Tensor]  # From a shape.


class _NoAttention(Kernel):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]:
        return q.contiguous(), q.new_empty(q.shape[:2])

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Gradients:
        return grad, k, v


class _TokenLocalMixers(DecoderMixers):
    def indexed_attention(self, layer: Hashable, tensors: Sequence[Tensor], *_: Any, **__: Any) -> Tensor:
        return tensors[0]


def _seconds(works: dict[str, Work], world: World) -> dict[str, float]:
    """Means of the slowest rank's, as in a step. They take turns, so that a busy spell of the machine hits them all."""
    totals = dict.fromkeys(works, 0.0)
    for turn in counting(range(_TURNS + 1), "Timing the layers and the links", "rounds"):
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


def _layers(decoder: Any, count: int, tokens: int, random: Random, world: World, kernel: DeltaKernel) -> Work:
    segments = [Segment(0, tokens)]
    alone = Group(segments, deal(segments, 1), [world.rank], world, _NoAttention(), kernel)
    mixers = _TokenLocalMixers(ZigzagRing(), alone, np.ones(tokens, bool), Stash())
    hidden, rope = (
        random(1, tokens, decoder.config.hidden_size * getattr(decoder.config, "hc_count", 1)),
        random(1, tokens, 2 * len(decoder.rotary_emb.inv_freq)),
    )

    for layer in decoder.layers:
        layer.table = None  # Calibration reads no weights, so it has no n-gram table.

    def work() -> None:
        given = hidden.detach().requires_grad_()
        for layer in decoder.layers[:count]:
            given = layer(given, position_embeddings=(rope, rope), mixers=mixers, output_rows=None)
        given.backward(hidden)

    return work


def _attention(backend: Backend, sizes: Sizes, tokens: int, random: Random) -> Work:
    q, k = random(tokens, sizes.heads, sizes.head_size), random(tokens, sizes.kv_heads, sizes.head_size)
    # A causal block, in which a kernel does some needless work, and a full one: a ring has both.
    blocks = [Block(range(tokens), range(tokens), causal=True), Block(range(tokens // 2, tokens), range(tokens))]
    return partial(attend, backend, blocks, (q, k, k, q))


def _tower(family: VisionLanguageFamily, kernel: Kernel, sizes: Sizes, patches: int, random: Random) -> Work:
    pixels = random(patches, sizes.pixel_bytes // 4)
    chunks = [FrameChunk(pixels.detach, [(patches // 256, 16, 16)], partial(to_device, device=pixels.device))]
    return torch.no_grad()(partial(family.encode, random(1), chunks, partial(TowerAttention, kernel), SaveLevel.ALL))


def _update(keys: OptimizerKeys, values: int, device: torch.device) -> Work:
    weight = torch.nn.Parameter(torch.zeros(values, device=device))
    weight.grad = torch.ones_like(weight)
    return make_optimizer(keys, {"weight": weight}).step


def _links(world: World, values: int) -> dict[str, Work]:
    """By the profile's names, for the links that this world has."""
    sent, received = (torch.zeros(values, device=world.device) for _ in range(2))

    def ring(first: int, size: int, stride: int) -> Work:
        after, before = (first + (world.rank - first + step) % size for step in (stride, -stride))
        return lambda: world.exchange([(after, sent)], [(before, received)]).wait()

    links = {"bytes_in_node": ring(world.rank - world.local_rank, world.node_size, 1)} if world.node_size > 1 else {}
    between = {"bytes_between_nodes": ring(0, world.size, world.node_size)} if world.size > world.node_size else {}
    return links | between


def _measure_profile(config: Config, world: World) -> Profile:
    with world.raising_on_all_ranks():
        policy = assembly.make_policy(config)
        family, sizes, dtype = policy.family, assembly.measure(config, policy), policy.precision.compute
    sizes = replace(sizes, offload_activations=False, input_stride=1)  # As `_layers` runs them.
    known, kind = assembly.local_profile(config.cost_profile, world), "gpu" if is_gpu(world.device) else "cpu"
    kernels = choose_kernels(config.part(ComputeKeys), policy.source, dtype, world)
    fuse(family, kernels.fused)
    random: Random = partial(torch.randn, device=world.device, dtype=dtype)
    tokens, values, count = _TOKENS[kind], _VALUES[kind], sizes.layers // max(1, sizes.attention_layers)
    _fill(family.decoder.layers[:count], random, world.device)
    layers = partial(_layers, family.decoder, count, random=random, world=world, kernel=kernels.delta_rule)
    # For each rate of the profile: some work, and how much it is.
    rates: dict[str, tuple[Work, float]] = {name: (work, 4 * values) for name, work in _links(world, values).items()}
    rates["linear_flops"] = layers(tokens), count * tokens * sum(sizes.linear_flops)
    rates["attention_flops"] = _attention(kernels.decoder, sizes, tokens, random), sizes.pair_flops * tokens**2
    rates["updates"] = _update(config.part(OptimizerKeys), values, world.device), values
    if isinstance(family, VisionLanguageFamily):
        _fill(family.tower, random, world.device)
        rates["tower_flops"] = _tower(family, kernels.tower, sizes, tokens, random), 2 * sizes.tower_weights * tokens
    works = {name: work for name, (work, _) in rates.items()}
    seconds = _seconds(works | {"latency": layers(1)}, world)
    seconds["linear_flops"] = max(seconds["linear_flops"] - seconds["latency"], seconds["linear_flops"] / 10)
    measured: dict[str, Any] = {name: amount / seconds[name] for name, (_, amount) in rates.items()}
    return replace(known, layer_seconds=seconds["latency"] / count, **measured)


def calibrate(config: Config) -> None:
    with join_world(config.ddp_timeout) as world:
        return_freed_tensors(world.device.type)
        with working("Calibrating"):
            profile = _measure_profile(config, world)
        path = Path(config.plan_dir) / "profile.json"
        with world.raising_on_all_ranks():
            if world.rank == 0:
                write_profile(profile, path)
                say(f"Measured on {world.size} ranks. Use it with cost_profile={path}")
