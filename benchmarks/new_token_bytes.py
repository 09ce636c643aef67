"""COUNTED: the bytes that a new token moves on one rank of 8, for 8 samples on 256k tokens of video, in Qwen3.5-9B.

The real code runs in bf16 on tensors that have no values, with a GPU's attention kernels and no fused operators. Each
operator reads its inputs once and writes its outputs once.
"""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from harness.counting import bytes_in, moved_bytes
from harness.figures import record
from harness.hollow import META, Hollow, blank_video, hollow_delta_rule, real_model, stand_for_a_gpu
from harness.lone_owner import LoneOwner
from harness.lone_rank import silent
from mmsp.attention.cached.attending import DecodingKernels
from mmsp.attention.cached.slots import Slots
from mmsp.attention.kernels.flash import TorchFlashKernel
from mmsp.attention.kernels.masked import efficient_masked
from mmsp.distributed.world import Transfer, World, join_world
from mmsp.generation import generator as generating
from mmsp.kernel_choice.choice import Kernels

RANKS = 8
SAMPLES = 8
FRAME_PAIRS = 2270  # With their time stamps, these make 256k tokens.
EARLIER_TOKENS = 500  # Each answer is about this long when its next token is counted.
LISTED_OPERATORS = 6


class Moved(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.by_operator: Counter[str] = Counter()

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        keywords = keywords or {}
        result = operator(*arguments, **keywords)
        name = operator.overloadpacket.__name__.lstrip("_")
        self.by_operator[name] += moved_bytes(operator, arguments, keywords, result)
        return result


class _Alone(World):
    """Stands for one rank of a group. A message is read or written once, and every new token is 0."""

    def exchange(self, sends, receives) -> Transfer:
        for _, tensor in sends:
            tensor.sum()
        return Transfer((), sends, [(peer, tensor.zero_()) for peer, tensor in receives])

    def sum_over_ranks(self, local: Tensor) -> Tensor:
        return torch.zeros(local.shape, dtype=local.dtype)


class Count(NamedTuple):
    moved: Counter[str]
    weights: int  # The layers, the last norm and the head. A new token reads only a row of the embedding.
    cache: int  # The prompt's cache and the slots.
    prompt_tokens: int


def count(keys: dict[str, Any], world: World) -> Count:
    rank = LoneOwner(keys, world)
    decoding = DecodingKernels(TorchFlashKernel(), efficient_masked)
    generator = rank.hollow_generator(Kernels(Hollow(), Hollow(), [], hollow_delta_rule, decoding=decoding))
    cache = generator.read(rank.work())

    # The answers so far are read as the end of the prompt, which takes few passes and leaves the slots the same.
    prompts = [replace(prompt, rest=prompt.rest + [0] * EARLIER_TOKENS) for prompt in rank.prompts()]
    made: list[Slots] = []
    generating.Slots = lambda *arguments: made.append(Slots(*arguments)) or made[0]
    passes = generator.tokens(cache, prompts, at_once=SAMPLES)
    next(filter(None, passes))
    next(passes)  # The first pass of one token also prepares what the later ones share.
    with Moved() as moved:
        next(passes)

    family = rank.model.family
    weights = [*family.decoder.layers.parameters(), *family.decoder.norm.parameters(), family.head_weight]
    keys_and_values = bytes_in(list(cache.keys.values()))  # The prompt's states are read only when an answer starts.
    return Count(moved.by_operator, bytes_in(weights), keys_and_values + made[0].nbytes, int(cache.lengths[0]))


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def main(folder: Path, alone: World) -> None:
    stand_for_a_gpu()
    keys = blank_video(folder, FRAME_PAIRS) | real_model(folder, "qwen3_5")
    keys |= {"num_return_sequences": SAMPLES, "max_new_tokens": 3}
    # The ranks that own no answer differ only in a few tokens of the prompt.
    worlds = [_Alone(**vars(silent(replace(alone, device=META), rank, RANKS))) for rank in (0, RANKS - 1)]
    busiest = max((count(keys, world) for world in worlds), key=lambda counted: counted.moved.total())

    moved = busiest.moved
    for name, size in moved.most_common():
        if size:
            print(f"  {name:45}{size / 1e6:12,.1f} MB")
    least = f"{_gb(busiest.weights)} of weights and {_gb(busiest.cache)} of cache"
    ratio = moved.total() / (busiest.weights + busiest.cache)
    record(
        "Counted: bytes that a new token moves, against reading the weights and the cache once",
        f"{ratio:.2f} at {busiest.prompt_tokens:,} tokens: {_gb(moved.total())}, against {least}",
    )
    largest = moved.most_common(LISTED_OPERATORS)
    others = moved.total() - sum(size for _, size in largest)
    listed = ", ".join(f"`{name}` {_gb(size)}" for name, size in largest)
    print(f"By operator: {listed}, all others {_gb(others)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, join_world(60) as world:
        main(Path(scratch), world)
