"""Starts this node's ranks, and ends them all when one fails.

torch's `elastic_launch` would not do. When it is killed, its ranks go on running and hold their GPUs. And in torch 2.11
it kills them 30 seconds after a SIGTERM, which is too soon to finish a long step and save.
"""

import itertools
import math
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from mmsp.console import say
from mmsp.distributed.cores import usable_cores
from mmsp.distributed.restart import set_parent_death_signal
from mmsp.distributed.sizes import ParallelSizes
from mmsp.errors import UserError

_GRACE_SECONDS = 5  # For the other ranks to report and leave by themselves.
_OUT_OF_MEMORY = "The system does this when the host or the container runs out of memory."


@dataclass(frozen=True)
class Nodes:
    count: int
    number: int
    ranks_each: int

    @property
    def world_size(self) -> int:
        return self.count * self.ranks_each


def _number(variables: Sequence[str], default: int, least: int) -> int:
    """From the first of them that is set."""
    variable = next((name for name in variables if os.environ.get(name, "") not in ("", "auto", "gpu")), None)
    if variable is None:
        return default
    if not (text := os.environ[variable]).isdecimal() or int(text) < least:
        raise UserError(f"{variable} is {text!r}, but it must be a whole number of {least} or more.")
    return int(text)


def is_rank() -> bool:
    return "RANK" in os.environ and "LOCAL_RANK" in os.environ


def ranks_to_start(sizes: ParallelSizes) -> Nodes:
    """Kubeflow and Volcano start one process a node, and count nodes in RANK and WORLD_SIZE or in PET_ variables."""
    from mmsp.distributed.device import gpu_count

    gpus, in_pod = gpu_count(), "RANK" in os.environ and not is_rank()
    count = _number(["NNODES", *["PET_NNODES", "WORLD_SIZE"] * in_pod], 1, 1)
    number = _number(["NODE_RANK", *["PET_NODE_RANK", "RANK"] * in_pod], 0, 0)
    least = sizes.least_ranks
    each = _number(["NPROC_PER_NODE", *["PET_NPROC_PER_NODE"] * in_pod], gpus or math.ceil(least / count), 1)
    nodes = Nodes(count, number, each)
    if number >= count:
        raise UserError(f"NODE_RANK is {number}, and with NNODES {count} it must be below that.")
    if count > 1 and not os.environ.get("MASTER_ADDR"):
        raise UserError("With NNODES above 1, set MASTER_ADDR to the address of the first node.")
    if 0 < gpus < nodes.ranks_each:
        raise UserError(f"NPROC_PER_NODE is {nodes.ranks_each}, and this node has {gpus} GPUs.")
    sizes.check_divides(nodes.world_size)
    return nodes


def launch_id() -> str | None:
    """Under torchrun: the same on this node through all restarts, and for no other launch. Its run id is not unique."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    return error_file.rpartition("/attempt_")[0] or None


def free_port() -> int:
    """Below the range of outgoing connections, one of which could take it before the first rank listens."""
    for port in random.SystemRandom().sample(range(10000, 29000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise UserError("No free port was found. Set MASTER_PORT.")


def launch(nodes: Nodes, command: str, keys: dict[str, Any], variables: dict[str, str] | None = None) -> int:
    """Runs an mmsp command once for each rank of this node. Returns the status of the first that fails."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(keys, file)
        file.flush()
        return _start(nodes, ["-m", f"mmsp.{command}", file.name], variables)


def _start(nodes: Nodes, arguments: list[str], variables: dict[str, str] | None) -> int:
    threads = max(1, usable_cores() // nodes.ranks_each)
    port = free_port() if nodes.count == 1 else 29500
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": str(threads)}
    shared |= os.environ | (variables or {})
    shared |= {"WORLD_SIZE": str(nodes.world_size), "LOCAL_WORLD_SIZE": str(nodes.ranks_each)}
    ranks: dict[int, subprocess.Popen[bytes]] = {}
    signals = itertools.count()

    def pass_on(number: int, _: object) -> None:
        """The ranks finish their step and save. A second signal ends them at once."""
        if next(signals):
            sys.exit(128 + number)
        for process in ranks.values():
            process.send_signal(number)

    earlier = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for local_rank in range(nodes.ranks_each):
            rank = nodes.number * nodes.ranks_each + local_rank
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            ranks[rank] = subprocess.Popen([sys.executable, *arguments], env=environment, preexec_fn=_end_with_launcher)
        return _watch(ranks)
    finally:
        for process in ranks.values():
            process.kill()
            process.wait()
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _end_with_launcher() -> None:
    set_parent_death_signal(signal.SIGKILL)


def _watch(ranks: dict[int, subprocess.Popen[bytes]]) -> int:
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        codes = {rank: process.poll() for rank, process in ranks.items()}
        if not status and (failed := [(code, rank) for rank, code in codes.items() if code]):
            code, rank = min(failed)
            if -code == signal.SIGTERM:  # A rank catches it whenever it has something to save.
                say("Stopped by SIGTERM.")
                return 128 + signal.SIGTERM
            if code < 0:
                cause = f" {_OUT_OF_MEMORY}" if -code == signal.SIGKILL else ""
                say(f"error: rank {rank} was killed by {signal.Signals(-code).name}.{cause}")
                return 1
            status, deadline = code, time.monotonic() + _GRACE_SECONDS
        if None not in codes.values():
            break
        time.sleep(0.05)
    return status
