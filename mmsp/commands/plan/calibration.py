"""Measures a hardware profile on real ranks, all busy at once, with a few random layers of the user's model."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
from mmsp.kernel_choice.choice import Kernels, choose_kernels
from mmsp.planning.cost import copying_seconds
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

_ROUNDS = 8
# These amounts are so large that the time to launch the work does not count.
_TOKENS = {"cpu": 2048, "gpu": 16384}
_VALUES = {"cpu": 2**22, "gpu": 2**27}
_FP32_BYTES = 4
_FRAME_SIDE = 16  # In patches.
Work = Callable[[], object]
Random = Callable[..., Tensor]  # Returns a random tensor of the given shape.


class _Benchmark(NamedTuple):
    """Work to time, and its amount in the unit of the rate that it measures: FLOPs, bytes or updated values."""

    work: Work
    amount: float


class _NoAttention(Kernel):
    """Stands in for attention, so that only a layer's token-local work is timed."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, shapes: Shapes, scale: float) -> tuple[Tensor, Tensor]:
        return q.contiguous(), q.new_empty(q.shape[:2])

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Gradients:
        return grad, k, v


class _TokenLocalMixers(DecoderMixers):
    """Skips indexed attention too, which does not go through the kernel."""

    def indexed_attention(self, layer: Hashable, tensors: Sequence[Tensor], *_: Any, **__: Any) -> Tensor:
        return tensors[0]


def calibrate(config: Config) -> None:
    """Measures the cluster, and writes `profile.json` into `plan_dir`. All ranks must call it."""
    with join_world(config.ddp_timeout) as world:
        return_freed_tensors(world.device.type)
        with working("Calibrating"):
            profile = _measure_profile(config, world)
        path = Path(config.plan_dir) / "profile.json"
        with world.raising_on_all_ranks():
            if world.rank == 0:
                write_profile(profile, path)
                say(f"Measured on {world.size} ranks. Use it with cost_profile={path}")


def _measure_profile(config: Config, world: World) -> Profile:
    with world.raising_on_all_ranks():
        policy = assembly.make_policy(config)
        sizes = assembly.measure(config, policy)
    sizes = replace(sizes, offload_activations=False, input_stride=1)  # The timed layers run this way.
    family = policy.family
    dtype = policy.precision.compute
    known_profile = assembly.local_profile(config.profile_name, world)
    kernels = choose_kernels(config.part(ComputeKeys), policy.source, dtype, world)
    fuse(family, kernels.fused)

    random: Random = partial(torch.randn, device=world.device, dtype=dtype)
    device_kind = "gpu" if is_gpu(world.device) else "cpu"
    tokens = _TOKENS[device_kind]
    values = _VALUES[device_kind]
    layer_count = sizes.layers // max(1, sizes.attention_layers)  # One period of the model's kinds of layers.
    _fill_randomly(family.decoder.layers[:layer_count], random, world.device)
    layers = partial(_layers, family.decoder, layer_count, random=random, world=world, kernel=kernels.delta_rule)

    # The keys are the names of the profile's rates.
    benchmarks = _links(world, values)
    benchmarks["linear_flops"] = _Benchmark(layers(tokens), layer_count * tokens * sum(sizes.linear_flops))
    benchmarks["attention_flops"] = _attention(kernels.decoder, sizes, tokens, random)
    benchmarks["updates"] = _update(config.part(OptimizerKeys), values, world.device)
    if isinstance(family, VisionLanguageFamily):
        _fill_randomly(family.tower, random, world.device)
        benchmarks["tower_flops"] = _tower(family, kernels, sizes, tokens, random)

    works = {name: benchmark.work for name, benchmark in benchmarks.items()}
    seconds = _mean_seconds(works | {"latency": layers(tokens=1)}, world)
    latency = seconds["latency"]
    priced_apart = latency + layer_count * tokens * copying_seconds(sizes, known_profile)
    seconds["linear_flops"] = max(seconds["linear_flops"] - priced_apart, seconds["linear_flops"] / 10)
    rates: dict[str, Any] = {name: benchmark.amount / seconds[name] for name, benchmark in benchmarks.items()}
    return replace(known_profile, layer_seconds=latency / layer_count, **rates)


def _mean_seconds(works: dict[str, Work], world: World) -> dict[str, float]:
    """Returns each work's mean time on the slowest rank, which is what a step waits for.

    The works take turns, so that a busy spell of the machine hits them all.
    """
    totals = dict.fromkeys(works, 0.0)
    for round_number in counting(range(_ROUNDS + 1), "Timing the layers and the links", "rounds"):
        is_warm_up = round_number == 0
        for name, work in works.items():
            world.barrier()
            started = time.perf_counter()
            work()
            torch.get_device_module(world.device).synchronize()
            if not is_warm_up:
                totals[name] += world.max_over_ranks(time.perf_counter() - started)
    return {name: total / _ROUNDS for name, total in totals.items()}


def _fill_randomly(module: torch.nn.Module, random: Random, device: torch.device) -> None:
    for parameter in module.parameters():
        filled = torch.nn.Parameter(random(*parameter.shape) / 50, parameter.requires_grad)
        torch.utils.swap_tensors(parameter, filled)
    module.to(device)


def _layers(decoder: Any, count: int, tokens: int, random: Random, world: World, kernel: DeltaKernel) -> Work:
    """Returns a forward and a backward pass through the first `count` layers, without attention."""
    segments = [Segment(0, tokens)]
    alone = Group(segments, deal(segments, 1), [world.rank], world, _NoAttention(), kernel)
    mixers = _TokenLocalMixers(ZigzagRing(), alone, np.ones(tokens, bool), Stash())
    residual_streams = getattr(decoder.config, "hc_count", 1)
    inputs = random(1, tokens, decoder.config.hidden_size * residual_streams)
    rope = random(1, tokens, 2 * len(decoder.rotary_emb.inv_freq))
    for layer in decoder.layers:
        layer.table = None  # Calibration reads no weights, so it has no n-gram table.

    def work() -> None:
        hidden = inputs.detach().requires_grad_()
        for layer in decoder.layers[:count]:
            hidden = layer(hidden, position_embeddings=(rope, rope), mixers=mixers, output_rows=None)
        hidden.backward(inputs)

    return work


def _attention(backend: Backend, sizes: Sizes, tokens: int, random: Random) -> _Benchmark:
    q = random(tokens, sizes.heads, sizes.head_size)
    k = random(tokens, sizes.kv_heads, sizes.head_size)
    # A ring has both causal blocks, in which a kernel does some needless work, and full ones.
    causal = Block(range(tokens), range(tokens), causal=True)
    full = Block(range(tokens // 2, tokens), range(tokens))
    return _Benchmark(partial(attend, backend, [causal, full], (q, k, k, q)), sizes.pair_flops * tokens**2)


def _tower(family: VisionLanguageFamily, kernels: Kernels, sizes: Sizes, patches: int, random: Random) -> _Benchmark:
    pixels = random(patches, sizes.pixel_bytes // 4)  # A token is four patches.
    grid = (patches // _FRAME_SIDE**2, _FRAME_SIDE, _FRAME_SIDE)
    chunks = [FrameChunk(pixels.detach, [grid], partial(to_device, device=pixels.device))]
    encode = partial(family.encode, random(1), chunks, partial(TowerAttention, kernels.tower), SaveLevel.ALL)
    return _Benchmark(torch.no_grad()(encode), 2 * sizes.tower_weights * patches)


def _update(keys: OptimizerKeys, values: int, device: torch.device) -> _Benchmark:
    weight = torch.nn.Parameter(torch.zeros(values, device=device))
    weight.grad = torch.ones_like(weight)
    return _Benchmark(make_optimizer(keys, {"weight": weight}).step, values)


def _links(world: World, values: int) -> dict[str, _Benchmark]:
    """Returns a benchmark for each kind of link that this world has, under the name of its rate in the profile."""
    sent = torch.zeros(values, device=world.device)
    received = torch.zeros(values, device=world.device)

    def ring(first_rank: int, size: int, stride: int) -> _Benchmark:
        position = world.rank - first_rank
        receiver = first_rank + (position + stride) % size
        sender = first_rank + (position - stride) % size
        return _Benchmark(lambda: world.exchange([(receiver, sent)], [(sender, received)]).wait(), _FP32_BYTES * values)

    links = {}
    if world.node_size > 1:
        links["bytes_in_node"] = ring(first_rank=world.rank - world.local_rank, size=world.node_size, stride=1)
    if world.size > world.node_size:
        links["bytes_between_nodes"] = ring(first_rank=0, size=world.size, stride=world.node_size)
    return links
