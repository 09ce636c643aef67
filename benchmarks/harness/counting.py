"""Counts a GPU's work by source line, from the operators that run on tensors without values, and prices it.

An operator reads its inputs once and writes its outputs once. So does a kernel that torch compiles or Triton launches.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

# An H100's rates for one second, in bf16.
MATMUL_FLOPS = 700e12
ATTENTION_FLOPS = 550e12
BYTES = 2.6e12

aten = torch.ops.aten
_ONLY_ALLOCATE = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view)
_ONLY_WRITE = (aten.zero_, aten.fill_, aten.zeros_like, aten.new_zeros, aten.new_ones, aten.new_full, aten.full_like)
_PICK_FROM_FIRST = (aten.embedding, aten.index, aten.index_select, aten.gather, aten.searchsorted)
_WRITE_INTO_FIRST = (aten.index_copy_, aten.index_put_, aten.scatter_, aten.copy_)
_MATMULS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_, aten._grouped_mm)
_COUNTED_SOURCES = ("/mmsp/", "/mmsp_models/", "/mmsp_processors/", "/fla/", "/transformers/", "/peft/")


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.is_meta]


def bytes_in(value: Any) -> int:
    """Returns the bytes of the device's tensors in `value`. What a tensor repeats by a stride of 0 counts once."""
    total = 0
    for tensor in tensors_in(value):
        sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
        total += math.prod(sizes) * tensor.itemsize
    return total


def moved_bytes(operator: Any, arguments: tuple, keywords: dict, result: Any) -> int:
    kind = operator.overloadpacket
    if operator.is_view or kind in _ONLY_ALLOCATE:
        return 0
    if kind in _ONLY_WRITE:
        return bytes_in(result)
    if kind in _PICK_FROM_FIRST:  # It reads as much of its table as it returns.
        return bytes_in(arguments[1:]) + 2 * bytes_in(result)
    if kind in _WRITE_INTO_FIRST:
        return bytes_in(arguments[1:]) + min(bytes_in(result), bytes_in(arguments[1:]))
    if kind is aten.index_add_:
        return 3 * bytes_in(arguments[1:])
    inputs = [value for name, value in keywords.items() if name != "out"]
    return bytes_in((arguments, inputs)) + bytes_in(result)


def _is_dense_convolution(operator: Any, arguments: tuple) -> bool:
    """A tower embeds its patches by one, whose kernel is as large as a patch."""
    return operator.overloadpacket is aten.convolution and arguments[-1] == 1


def _matmul_flops(operator: Any, arguments: tuple) -> int:
    if _is_dense_convolution(operator, arguments):
        patches, weight = arguments[:2]
        return 2 * patches.numel() * len(weight)
    is_grouped = operator.overloadpacket is aten._grouped_mm
    left, right = arguments[:2] if is_grouped else tensors_in(arguments)[-2:]
    return 2 * left.numel() * right.size(-1)


def _source_line() -> str:
    frame = sys._getframe()
    while frame and not any(folder in frame.f_code.co_filename for folder in _COUNTED_SOURCES):
        frame = frame.f_back
    if frame is None:
        return "autograd"
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def seconds_of(work: Counter[str]) -> float:
    return math_seconds(work) + (work["bytes"] + work["waited bytes"]) / BYTES


def math_seconds(work: Counter[str]) -> float:
    return work["matmul FLOPs"] / MATMUL_FLOPS + work["attention FLOPs"] / ATTENTION_FLOPS


class Count(TorchDispatchMode):
    """Adds up `launches`, `matmul FLOPs`, `attention FLOPs` and the `bytes` of all other work.

    A narrow matmul takes longer to move its operands than to multiply them. That excess is its `waited bytes`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.by_line: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @property
    def total(self) -> Counter[str]:
        return sum(self.by_line.values(), Counter())

    def add(self, name: str, amounts: dict[str, float]) -> None:
        self.by_line[name].update(amounts, launches=1)

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        keywords = keywords or {}
        result = operator(*arguments, **keywords)
        moved = moved_bytes(operator, arguments, keywords, result)
        if not moved or not tensors_in(result):
            return result
        name = f"{_source_line()} {operator.overloadpacket.__name__}"
        if operator.overloadpacket not in _MATMULS and not _is_dense_convolution(operator, arguments):
            self.add(name, {"bytes": moved})
            return result
        flops = _matmul_flops(operator, arguments)
        self.add(name, {"matmul FLOPs": flops, "waited bytes": max(0, moved - flops / MATMUL_FLOPS * BYTES)})
        return result

    def as_one_kernel(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function as if it were compiled."""
        inputs = tensors_in(arguments)
        versions = [tensor._version for tensor in inputs]
        with torch.no_grad(), _disable_current_modes():
            result = function(*arguments)
        changed = [tensor for tensor, version in zip(inputs, versions, strict=True) if tensor._version != version]
        outputs = set(tensors_in(result))  # Two gradients may be one tensor.
        self.add(f"fused {function.__name__}", {"bytes": bytes_in((inputs, changed, list(outputs)))})
        return result

    @contextmanager
    def with_triton(self) -> Iterator[None]:
        """Within it, Triton's kernels are counted and not launched."""
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.jit import JITFunction

        def launch(kernel: Any, *arguments: Any, **keywords: Any) -> None:
            function = getattr(kernel, "base_fn", kernel.fn)
            self.add(f"Triton {function.__name__}", {"bytes": bytes_in((arguments, keywords))})

        real = Autotuner.run, JITFunction.run
        Autotuner.run = JITFunction.run = launch
        try:
            yield
        finally:
            Autotuner.run, JITFunction.run = real

    def report(self, lines: int) -> str:
        """Returns a table of the source lines that take the most time or have the most launches."""
        slowest = sorted(self.by_line, key=lambda name: seconds_of(self.by_line[name]), reverse=True)
        busiest = sorted(self.by_line, key=lambda name: self.by_line[name]["launches"], reverse=True)
        rows = [f"{'ms':>9}{'TFLOP':>9}{'GB':>9}{'launches':>10}"]
        for name in dict.fromkeys(slowest[:lines] + busiest[: lines // 2]):
            work = self.by_line[name]
            flops = work["matmul FLOPs"] + work["attention FLOPs"]
            moved = work["bytes"] + work["waited bytes"]
            rows.append(
                f"{1e3 * seconds_of(work):9.1f}{flops / 1e12:9.1f}{moved / 1e9:9.1f}{work['launches']:10}  {name}"
            )
        return "\n".join(rows)
