"""Counts the memory of tensors that have no values."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Live(TorchDispatchMode):
    """Counts the storages that operators return, until they are freed."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.peak = 0
        self._seen: weakref.WeakSet = weakref.WeakSet()

    def leave_out(self, tensor: torch.Tensor) -> None:
        self._seen.add(tensor.untyped_storage())

    def _free(self, size: int) -> None:
        self.bytes -= size

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        for tensor in (tensor for tensor in tree_leaves(arguments) if isinstance(tensor, torch.Tensor)):
            self.leave_out(tensor)
        result = operator(*arguments, **keywords or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.untyped_storage() not in self._seen:
                self.leave_out(tensor)
                self.bytes += (size := tensor.untyped_storage().nbytes())
                self.peak = max(self.peak, self.bytes)
                weakref.finalize(tensor.untyped_storage(), self._free, size)
        return result
