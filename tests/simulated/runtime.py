"""Registers the device with torch: what `torch.cuda` offers, the operators that make tensors, and pinned memory."""

import contextlib
import os
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from simulated.state import STATE, host_wait
from simulated.tensor import NAME, DeviceTensor, is_pinned, pin, poison, values

_LIBRARY = torch.library.Library("aten", "IMPL")


class Event:
    def __init__(self, enable_timing=False):
        self._seconds = STATE.seconds

    def record(self, stream=None):
        self._seconds = STATE.seconds

    def wait(self, stream=None):
        """All work is done when it is issued."""

    def synchronize(self):
        host_wait("synchronize")

    def elapsed_time(self, later):
        return 1000 * (later._seconds - self._seconds)


class Stream(contextlib.nullcontext):
    def __init__(self, priority=0):
        super().__init__()

    def record_event(self):
        return Event()

    wait_stream = wait_event = Event.wait
    synchronize = Event.synchronize


def _nothing(*_, **__):
    """The device has no such state."""


def _module():
    stream = Stream()
    return SimpleNamespace(
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: stream,
        stream=contextlib.nullcontext,
        device=contextlib.nullcontext,
        synchronize=lambda device=None: host_wait("synchronize"),
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: int(os.environ.get("SIMULATED_GPUS", 1)),
        get_device_properties=lambda device: SimpleNamespace(
            name=STATE.name, major=STATE.major, total_memory=STATE.memory.total
        ),
        mem_get_info=lambda device=None: (STATE.memory.free, STATE.memory.total),
        memory_reserved=lambda device=None: STATE.memory.allocated,
        max_memory_allocated=lambda device=None: STATE.memory.peak,
        reset_peak_memory_stats=STATE.memory.reset_peak,
        get_per_process_memory_fraction=lambda device=None: STATE.memory.allowed_fraction,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        **dict.fromkeys(["set_device", "set_rng_state", "manual_seed_all", "empty_cache"], _nothing),
    )


def _made_on_host(function):
    def make(*arguments, device=None, pin_memory=None, layout=None, **keywords):
        return DeviceTensor(function(*arguments, **keywords))

    return make


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=)` comes this way."""
    host_wait("a blocking copy from the host")
    values(target).copy_(values(source))
    return target


def register():
    _setup_privateuseone_for_python_backend(NAME, _module())
    torch.autograd.set_multithreading_enabled(False)  # Its threads need a driver.
    empty = torch.empty
    makers = dict.fromkeys(["arange", "arange.start", "arange.start_step"], torch.arange)
    makers["empty.memory_format"] = lambda *sizes, **options: poison(empty(*sizes, **options))
    makers["empty_strided"] = lambda *sizes, **options: poison(torch.empty_strided(*sizes, **options))
    for name, function in makers.items():
        _LIBRARY.impl(name, _made_on_host(function), "PrivateUse1")
    _LIBRARY.impl("_copy_from", _copy_from, "PrivateUse1")
    _LIBRARY.impl("_local_scalar_dense", DeviceTensor.tolist, "PrivateUse1")

    backward = torch.autograd.backward

    def backward_within_capacity(*arguments, **keywords):
        backward(*arguments, **keywords)
        if torch._C._current_graph_task_id() == -1:
            STATE.memory.raise_if_refused()

    torch.autograd.backward = backward_within_capacity

    def empty_or_pinned(*sizes, pin_memory=False, **options):
        return pin(empty(*sizes, **options)) if pin_memory else empty(*sizes, **options)

    torch.empty = empty_or_pinned
    torch.jit._builtins._register_builtin(empty_or_pinned, "aten::empty")  # ring-flash-attn scripts a call of it.
    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.pin_memory = lambda tensor: tensor if is_pinned(tensor) else pin(tensor.clone())
