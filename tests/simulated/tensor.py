"""The device's tensors, and the rules that CUDA has for mixing them with the host's."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

from simulated.attention import OPERATORS
from simulated.state import STATE, host_wait

aten = torch.ops.aten
NAME = "sim"
# CUDA stages a copy from pageable memory, and may wait once that passes 64 KiB. The tests' tensors are far smaller.
_PAGEABLE_BYTES = 64
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READS_VALUES = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero, aten._unique2)
_UNWRITTEN = (aten.empty_like, aten.new_empty, aten.new_empty_strided)


def values(tensor):
    return tensor.value if isinstance(tensor, DeviceTensor) else tensor


def _tensors_in(value):
    """torch's pytrees would take half of a simulated run's time."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in _tensors_in(item)] if isinstance(value, list | tuple) else []


def _map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    return tuple([_map_tensors(function, item) for item in value]) if isinstance(value, tuple) else value


def poison(tensor):
    if tensor.is_floating_point():
        tensor.data.fill_(torch.nan)
    return tensor


def pin(tensor):
    tensor.untyped_storage().simulated_pin = True
    return tensor


def is_pinned(tensor):
    return not isinstance(tensor, DeviceTensor) and hasattr(tensor.untyped_storage(), "simulated_pin")


def check_transfer(host, to_host, non_blocking):
    direction = "to" if to_host else "from"
    if not non_blocking:
        host_wait(f"a blocking copy {direction} the host")
    elif not is_pinned(host) and (to_host or host.nbytes > _PAGEABLE_BYTES):
        host_wait(f"a copy {direction} pageable memory")


def _check(operator, arguments, keywords):
    packet, tensors = operator.overloadpacket, _tensors_in((arguments, keywords))
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    if packet is aten.copy_:
        if on_host:
            non_blocking = arguments[2] if arguments[2:] else keywords.get("non_blocking")
            check_transfer(on_host[0], on_host[0] is arguments[0], non_blocking)
    elif packet in _INDEXING and isinstance(arguments[0], DeviceTensor):
        indices = [index for index in arguments[1] if index is not None]
        if any(not isinstance(index, DeviceTensor) or index.dtype == torch.bool for index in indices):
            host_wait("indexing by a mask or by a tensor of the host")
    elif any(tensor.dim() for tensor in on_host) or (
        on_host and operator._schema.is_mutable and on_host[0] is arguments[0]
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME} and cpu")
    if packet in _READS_VALUES or (operator is aten.repeat_interleave.Tensor and not keywords.get("output_size")):
        host_wait(str(packet))
    if packet in (aten.mm, aten.addmm) and tensors[0].element_size() == 2:
        STATE.unaligned_widths.update(max(t.stride()) for t in tensors[-2:] if max(t.stride()) % 8)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, value):
        layout = {"strides": value.stride(), "storage_offset": value.storage_offset(), "dtype": value.dtype}
        return cls._make_wrapper_subclass(cls, value.shape, device=torch.device(NAME, 0), **layout)

    def __init__(self, value):
        STATE.memory.allocate(value.untyped_storage())
        self.value = value

    def __repr__(self):
        return f"DeviceTensor({self.value})"

    def tolist(self):
        host_wait("tolist")
        return self.value.tolist()

    def record_stream(self, stream):
        """There are no streams to keep its memory for."""

    @property
    def data(self):
        with torch.no_grad():
            return DeviceTensor(self.value.data)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.value = other.value

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        if any(kind is not cls for kind in types):
            return NotImplemented  # A DTensor goes first.
        keywords = dict(keywords or {})
        _check(operator, arguments, keywords)
        target, pinned = keywords.pop("device", None), keywords.pop("pin_memory", False)
        leaves = target is not None and torch.device(target).type != NAME
        inner, inner_keywords = _map_tensors(values, (arguments, keywords))
        result = OPERATORS.get(operator.overloadpacket, operator)(*inner, **inner_keywords)
        if operator.overloadpacket in _UNWRITTEN:
            poison(result)
        elif not operator.is_view:
            STATE.spend(_tensors_in((inner, result)))
        if leaves:
            # torch pins the target of a non-blocking `to`.
            result = pin(result) if pinned or keywords.get("non_blocking") else result
            if operator.overloadpacket is aten._to_copy:
                check_transfer(result, True, keywords.get("non_blocking"))
            return result.to(target)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return return_and_correct_aliasing(operator, arguments, keywords, _map_tensors(cls, result))
        if not (operator._schema.is_mutable or operator.namespace == "c10d"):
            return _map_tensors(cls, result)
        given = {id(values(tensor)): tensor for tensor in _tensors_in((arguments, keywords))}
        return _map_tensors(lambda value: given[id(value)] if id(value) in given else cls(value), result)
