"""Starts this node's ranks, and ends them all when one fails.

torch's `elastic_launch` would not do. When it is killed, its ranks go on running and hold their GPUs. And in torch 2.11
it kills them 30 seconds after a SIGTERM, which is too soon to finish a long step and save.
"""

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
from mmsp.distributed.caller import FAILURE, Caller
from mmsp.distributed.cores import usable_cores
from mmsp.distributed.restart import set_parent_death_signal
from mmsp.distributed.sizes import ParallelSizes
from mmsp.errors import UserError
from mmsp.signals import handling_signals

_GRACE_SECONDS = 5  # After one rank has failed, the others have this long to report and leave by themselves.
_OUT_OF_MEMORY = "The system does this when the host or the container runs out of memory."


@dataclass(frozen=True)
class Nodes:
    count: int
    number: int  # This node's index among them.
    ranks_each: int

    @property
    def world_size(self) -> int:
        return self.count * self.ranks_each


def _read_number(variables: Sequence[str], default: int, least: int) -> int:
    """Returns the value of the first of the environment variables that is set to a number, or else the default."""
    for variable in variables:
        text = os.environ.get(variable, "")
        if text in ("", "auto", "gpu"):
            continue
        if not text.isdecimal() or int(text) < least:
            raise UserError(f"{variable} is {text!r}, but it must be a whole number of {least} or more.")
        return int(text)
    return default


def is_rank() -> bool:
    """Returns whether a launcher has started this process as one rank of a run."""
    return "RANK" in os.environ and "LOCAL_RANK" in os.environ


def ranks_to_start(sizes: ParallelSizes) -> Nodes:
    """Returns the nodes and their ranks, from the environment and the node's GPUs."""
    from mmsp.distributed.device import gpu_count

    count_variables = ["NNODES"]
    number_variables = ["NODE_RANK"]
    ranks_variables = ["NPROC_PER_NODE"]
    if "RANK" in os.environ and not is_rank():
        # Kubeflow and Volcano start one process a node, and count nodes in RANK and WORLD_SIZE or in PET_ variables.
        count_variables += ["PET_NNODES", "WORLD_SIZE"]
        number_variables += ["PET_NODE_RANK", "RANK"]
        ranks_variables += ["PET_NPROC_PER_NODE"]

    gpus = gpu_count()
    count = _read_number(count_variables, default=1, least=1)
    number = _read_number(number_variables, default=0, least=0)
    ranks_each = _read_number(ranks_variables, default=gpus or math.ceil(sizes.least_ranks / count), least=1)
    nodes = Nodes(count, number, ranks_each)
    if number >= count:
        raise UserError(f"NODE_RANK is {number}, and with NNODES {count} it must be below that.")
    if count > 1 and not os.environ.get("MASTER_ADDR"):
        raise UserError("With NNODES above 1, set MASTER_ADDR to the address of the first node.")
    if 0 < gpus < nodes.ranks_each:
        raise UserError(f"NPROC_PER_NODE is {nodes.ranks_each}, and this node has {gpus} GPUs.")
    sizes.check_divides(nodes.world_size)
    return nodes


def launch_id() -> str | None:
    """Returns, under torchrun, a name that is the same on this node through all restarts, and for no other launch.

    torchrun's own run id is not unique.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    return error_file.rpartition("/attempt_")[0] or None


def free_port() -> int:
    """Returns a free port below the range of outgoing connections, which could take it before rank 0 listens."""
    for port in random.SystemRandom().sample(range(10000, 29000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise UserError("No free port was found. Set MASTER_PORT.")


def launch(
    nodes: Nodes,
    command: str,
    keys: dict[str, Any],
    variables: dict[str, str] | None = None,
    caller: Caller | None = None,
) -> int:
    """Runs an mmsp command once for each rank of this node. Returns the status of the first that fails.

    Meanwhile `caller` answers the ranks' calls.
    """
    variables = (variables or {}) | (caller.variables if caller else {})
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(keys, file)
        file.flush()
        return _start(nodes, ["-m", f"mmsp.{command}", file.name], variables, caller)


def _node_environment(nodes: Nodes, variables: dict[str, str]) -> dict[str, str]:
    """Returns the environment that all of this node's ranks share."""
    defaults = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port() if nodes.count == 1 else 29500),
        "OMP_NUM_THREADS": str(max(1, usable_cores() // nodes.ranks_each)),
    }
    sizes = {"WORLD_SIZE": str(nodes.world_size), "LOCAL_WORLD_SIZE": str(nodes.ranks_each)}
    return defaults | os.environ | variables | sizes


def _start(nodes: Nodes, arguments: list[str], variables: dict[str, str], caller: Caller | None) -> int:
    node_environment = _node_environment(nodes, variables)
    ranks: dict[int, subprocess.Popen[bytes]] = {}
    was_signalled = False

    def pass_on(number: int, _: object) -> None:
        """Lets the ranks finish their step and save. A second signal ends them at once."""
        nonlocal was_signalled
        if was_signalled:
            sys.exit(128 + number)
        was_signalled = True
        for process in ranks.values():
            process.send_signal(number)

    with handling_signals(pass_on):
        try:
            for local_rank in range(nodes.ranks_each):
                rank = nodes.number * nodes.ranks_each + local_rank
                environment = node_environment | {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
                command = [sys.executable, *arguments]
                ranks[rank] = subprocess.Popen(command, env=environment, preexec_fn=_end_with_launcher)
            return _watch(ranks, caller)
        finally:
            for process in ranks.values():
                process.kill()
                process.wait()


def _end_with_launcher() -> None:
    set_parent_death_signal(signal.SIGKILL)


def _watch(ranks: dict[int, subprocess.Popen[bytes]], caller: Caller | None) -> int:
    """Waits until all ranks have ended, or until shortly after one has failed. Returns the launcher's exit status."""
    status = 0
    deadline = math.inf
    while time.monotonic() < deadline:
        codes = {rank: process.poll() for rank, process in ranks.items()}
        failures = [(code, rank) for rank, code in codes.items() if code]
        if failures and not status:
            code, rank = min(failures)  # A death by a signal has a negative code, and so comes first.
            if code < 0:
                return _report_signal(rank, signal.Signals(-code), caller)
            status = code
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in codes.values():
            break
        wait = caller.serve if caller else time.sleep
        wait(0.05)
    return status


def _report_signal(rank: int, killer: signal.Signals, caller: Caller | None) -> int:
    """Tells the user that a signal has ended a rank, and returns the launcher's exit status."""
    if killer == signal.SIGTERM:  # A rank catches it whenever it has something to save.
        say("Stopped by SIGTERM.")
        return 128 + signal.SIGTERM
    cause = f" {_OUT_OF_MEMORY}" if killer == signal.SIGKILL else ""
    reason = f"rank {rank} was killed by {killer.name}.{cause}"
    say(f"error: {reason}")
    if caller:
        caller.functions[FAILURE](reason=reason)
    return 1
