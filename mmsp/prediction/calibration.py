"""Measures a profile on real ranks, all busy at once, with one random layer, and the tower, of the user's model."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch

from mmsp.command import say
from mmsp.config import Config
from mmsp.parallel.attention import DecoderAttention, WindowAttention
from mmsp.parallel.kernel_choice import choose_kernel
from mmsp.parallel.kernels import Shapes
from mmsp.parallel.world import World, join_world
from mmsp.planning.hardware import Profile, write_profile
from mmsp.trainer.job import choose_precision, local_profile
from mmsp.trainer.optimizer import make_optimizer
from mmsp.trainer.policy import design_policy, open_source
from mmsp.trainer.sizing import measure
from mmsp_models.adapters import QwenVLAdapter
from mmsp_models.tower import Chunk
from mmsp_processors.vision import read_vision_rules


class _NoAttention:
    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return q.contiguous(), q.new_empty(0)

    def backward(
        self, grad: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object
    ) -> tuple[torch.Tensor, ...]:
        return grad, k, v


def _seconds(work: Callable[[], object], world: World) -> float:
    """The slowest rank's, as in a step."""
    times = []
    for _ in range(5):
        world.largest(0)
        started = time.perf_counter()
        work()
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(world.largest(time.perf_counter() - started))
    return median(times[1:])


def _bandwidth(world: World, after: int, before: int) -> float:
    sent, received = (torch.zeros(2**22, device=world.device) for _ in range(2))
    return sent.nbytes / _seconds(lambda: world.exchange([(after, sent)], [(before, received)]).wait(), world)


def calibrate(config: Config) -> None:
    with join_world(config.ddp_timeout) as world:
        with world.agreeing():
            source, precision = open_source(config), choose_precision(config)
            adapter, rules = design_policy(config, source).adapter, read_vision_rules(source.folder, source.config)
        sizes, known = measure(config, adapter, rules, precision, None), local_profile(config, world)
        device = world.device
        dtype = precision.compute
        kernel = choose_kernel(world.device, precision.compute, (sizes.heads, sizes.key_heads, sizes.head_size))
        tokens = 16384 if device.type == "cuda" else 2048

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(*shape, device=device, dtype=dtype)

        def materialise(module: torch.nn.Module) -> None:
            for parameter in module.parameters():
                torch.utils.swap_tensors(
                    parameter, torch.nn.Parameter(random(*parameter.shape) / 50, parameter.requires_grad)
                )
            module.to(device)

        materialise(layer := adapter.decoder.layers[0])

        def run_layer(length: int) -> None:
            hidden, rope = random(1, length, sizes.hidden).requires_grad_(), random(1, length, sizes.head_size)
            attend = DecoderAttention(_NoAttention(), length)  # type: ignore[arg-type]
            layer(hidden, position_embeddings=(rope, rope), attend=attend, kept_rows=None).backward(hidden)

        q, k = random(tokens, sizes.heads, sizes.head_size), random(tokens, sizes.key_heads, sizes.head_size)
        shapes = Shapes([(tokens, tokens)], False, device)  # A short causal block wastes more than long ones do.
        attention = _seconds(
            lambda: kernel.backward(q, q, k, k, *kernel.forward(q, k, k, shapes, 0.1), shapes, 0.1), world
        )
        latency, linear = _seconds(lambda: run_layer(1), world), _seconds(lambda: run_layer(tokens), world)
        tower_flops = known.tower_flops
        if isinstance(adapter, QwenVLAdapter) and rules:
            materialise(adapter.tower)
            pixels = random(tokens, sizes.pixel_bytes // 4)
            chunks, windows = [Chunk(pixels.detach, [(tokens // 256, 16, 16)])], partial(WindowAttention, kernel)
            with torch.no_grad():
                seconds = _seconds(lambda: adapter.encode(random(1), chunks, windows, False), world)
            tower_flops = 2 * sizes.tower_weights * tokens / seconds
        weight = torch.nn.Parameter(torch.zeros(2**11, 2**11, device=device))
        weight.grad = torch.ones_like(weight)
        updates = weight.numel() / _seconds(make_optimizer(config, [weight]).step, world)
        node, first = world.node_size, world.rank - world.local_rank
        inside, between = known.bytes_in_node, known.bytes_between_nodes
        if node > 1:
            inside = _bandwidth(world, first + (world.local_rank + 1) % node, first + (world.local_rank - 1) % node)
        if world.size > node:
            between = _bandwidth(world, (world.rank + node) % world.size, (world.rank - node) % world.size)
        linear_flops = tokens * sizes.linear_flops(sizes.layer_weights) / max(linear - latency, linear / 10)
        attention_flops = sizes.pair_flops * tokens**2 / attention
        profile = Profile(
            known.name,
            linear_flops,
            attention_flops,
            tower_flops,
            inside,
            between,
            updates,
            latency,
            known.memory_bytes,
        )
        with world.agreeing():
            if world.rank == 0:
                write_profile(profile, path := Path(config.plan_dir) / "profile.json")
                say(f"Measured on {world.size} ranks. Use it with cost_profile={path}")
