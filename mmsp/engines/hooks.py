"""Turns off the hooks by which an engine gathers and frees weights, for as long as those stay gathered."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def without_forward_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Even a hook with nothing to gather costs as much time as a small layer's work on one token."""
    saved = [(module, module._forward_pre_hooks, module._forward_hooks) for module in modules]
    for module, _, _ in saved:
        module._forward_pre_hooks = OrderedDict()
        module._forward_hooks = OrderedDict()
    try:
        yield
    finally:
        for module, pre_hooks, hooks in saved:
            module._forward_pre_hooks = pre_hooks
            module._forward_hooks = hooks
