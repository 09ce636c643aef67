"""Where real ranks listen, which groups they make, and that they can meet again."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch.distributed as dist

from mmsp.distributed.launch import free_port
from mmsp.distributed.sizes import ParallelSizes
from mmsp.distributed.world import join_world
from support.ranks import on_ranks

pytestmark = pytest.mark.ranks


def _listen_twice():
    found = []
    for sizes in (ParallelSizes(), ParallelSizes(sequence=1)):
        with join_world(60, sizes) as world:
            sockets = [own for own in psutil.Process().net_connections() if own.status == psutil.CONN_LISTEN]
            found.append(({own.laddr.ip for own in sockets}, dist.get_pg_count()))
            world.barrier()
    return found, os.environ["NCCL_SOCKET_IFNAME"]


def test_one_node_listens_on_loopback_alone_and_makes_no_idle_group():
    for (first, second), nccl_interface in on_ranks(2, _listen_twice):
        assert first == ({"127.0.0.1"}, 3)  # The engine's, attention's, and the one for agreeing on things.
        assert second[0] == {"127.0.0.1"}
        assert "127.0.0.1" in [entry.address for entry in psutil.net_if_addrs()[nccl_interface]]


# The first rank replaces itself only when the second one's new process has reached its old store.
REPLACED = """
import os, sys, time
from mmsp.distributed import rendezvous
store, rank, size = rendezvous.meet(60)
if sys.argv[1] == "first":
    if rank == 0:
        raw = store.underlying_store
        asked = raw.get("question 1")
        store.set("go", "")
        while raw.get("question 1") == asked:
            time.sleep(0.05)
    store.get("go")
    os.execv(sys.executable, [sys.executable, sys.argv[0], "second"])
store.set(f"from {rank}", str(rank))
print(store.get(f"from {1 - rank}").decode(), flush=True)
store.set(f"done {rank}", "")
if rank == 0:
    store.get("done 1")
"""


def test_ranks_that_replace_themselves_meet_again_on_the_same_port(tmp_path):
    (tmp_path / "replaced.py").write_text(REPLACED)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    arguments = [sys.executable, tmp_path / "replaced.py", "first"]
    ranks = [
        subprocess.Popen(arguments, env=os.environ | shared | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"
    ]
    try:
        assert [json.loads(rank.communicate(timeout=90)[0]) for rank in ranks] == [1, 0]
    finally:
        for rank in ranks:
            rank.kill()
