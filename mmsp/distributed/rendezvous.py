"""Lets the ranks find each other, and chooses the network interface on which they listen.

Neither torch's store nor gloo nor NCCL asks who connects, so a run on one node keeps them all on loopback.
"""

import ipaddress
import os
import socket
import time
from datetime import timedelta
from functools import cache
from typing import NamedTuple

import psutil
import torch.distributed as dist

from mmsp.errors import UserError

_LOOPBACK = "127.0.0.1"
_MASTER_ADDRESS = "master address"


class Meeting(NamedTuple):
    store: dist.Store
    rank: int
    size: int


def launched_ranks() -> int:
    """Returns how many ranks will meet."""
    return int(os.environ.get("WORLD_SIZE") or 1) if "RANK" in os.environ else 1


def meet(timeout_seconds: int) -> Meeting:
    """Connects to the ranks that the launcher's variables describe, and tells gloo and NCCL where to listen."""
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE") == "1":
        _listen_on_loopback()
        return Meeting(dist.HashStore(), rank=0, size=1)
    meeting = _connect(timeout_seconds)
    try:
        prefix = _fresh_prefix(meeting, timeout_seconds)
    except dist.DistNetworkError:
        # When the ranks replace themselves, a quick one may reach the store of the first rank's earlier process.
        meeting = _connect(timeout_seconds)
        prefix = _fresh_prefix(meeting, timeout_seconds)
    meeting = meeting._replace(store=dist.PrefixStore(prefix, meeting.store))
    if _is_one_node():
        _listen_on_loopback()
    else:
        _listen_towards_master(meeting)
    return meeting


def _is_one_node() -> bool:
    node_size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")  # The second is DeepSpeed's.
    if node_size:
        return node_size == os.environ.get("WORLD_SIZE")
    return os.environ.get("MASTER_ADDR") in (_LOOPBACK, "localhost")


def _connect(timeout_seconds: int) -> Meeting:
    missing = [name for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing:
        raise UserError(f"RANK is set, so this process is one rank of a run. Set {' and '.join(missing)} too.")
    timeout = timedelta(seconds=timeout_seconds)
    torchrun_has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if torchrun_has_store or not _is_one_node():
        return Meeting(*next(dist.rendezvous("env://", timeout=timeout)))
    rank = int(os.environ["RANK"])
    port = int(os.environ["MASTER_PORT"])
    if rank == 0:
        _serve_on_loopback(port)
    return Meeting(dist.TCPStore(_LOOPBACK, port, timeout=timeout), rank, int(os.environ["WORLD_SIZE"]))


@cache  # The store lasts as long as the process, which may join more than once.
def _serve_on_loopback(port: int) -> dist.Store:
    """Starts the store on a socket of its own. `TCPStore` would listen on all interfaces, whatever its host."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise UserError(f"Cannot listen on MASTER_PORT {port}: {os.strerror(error.errno or 0)}. Set another.") from None
    return dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _fresh_prefix(meeting: Meeting, timeout_seconds: int) -> str:
    """Returns a prefix for the store's keys that all ranks agree on, and that no earlier ranks have used.

    A store may outlive its ranks, as torchrun's does, and new ranks would read the dead ones' addresses from it.
    torchrun's count of restarts may differ between nodes. So each rank asks under a random key, which no dead rank can
    have answered, and the first rank answers every question that it sees until all have confirmed its prefix.
    """
    if meeting.rank == 0:
        return _announce_prefix(meeting, timeout_seconds)
    question = os.urandom(8).hex()
    meeting.store.set(f"question {meeting.rank}", question)
    prefix = meeting.store.get(f"answer {question}").decode()
    meeting.store.set(f"{prefix} has {meeting.rank}", "")
    return prefix


def _announce_prefix(meeting: Meeting, timeout_seconds: int) -> str:
    """Chooses the prefix on the first rank, and answers the other ranks' questions with it."""
    store = meeting.store
    prefix = os.urandom(8).hex()
    waiting = list(range(1, meeting.size))
    deadline = time.monotonic() + timeout_seconds
    while waiting:
        if time.monotonic() > deadline:
            raise UserError(f"Rank {waiting[0]} did not join within ddp_timeout, {timeout_seconds} s.")
        for rank in waiting:
            if store.check([f"question {rank}"]):
                question = store.get(f"question {rank}").decode()
                store.set(f"answer {question}", prefix)
        time.sleep(0.02)
        waiting = [rank for rank in waiting if not store.check([f"{prefix} has {rank}"])]
    return prefix


def _listen_on_loopback() -> None:
    interface = _interface_with(_LOOPBACK)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def _listen_towards_master(meeting: Meeting) -> None:
    """Makes gloo listen on the interface that leads to the first node.

    Left to itself, it listens on whatever the host's own name resolves to, which is often 127.0.1.1. On the first node
    MASTER_ADDR may resolve to loopback for the same reason, so that node asks the last one.
    """
    local_address, master_address = _route_to(os.environ["MASTER_ADDR"])
    if meeting.rank == meeting.size - 1:
        meeting.store.set(_MASTER_ADDRESS, master_address)
    if ipaddress.ip_address(local_address).is_loopback:
        local_address, _ = _route_to(meeting.store.get(_MASTER_ADDRESS).decode())
    interface = _interface_with(local_address)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _route_to(host: str) -> tuple[str, str]:
    """Returns this node's address on the route to the store at `host`, and the address of the other end."""
    with socket.create_connection((host, int(os.environ["MASTER_PORT"]))) as probe:
        return probe.getsockname()[0], probe.getpeername()[0]


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None
