"""Real ranks over gloo. They are forked from one server that has done the slow imports."""

import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

from mmsp.trainer.launch import free_port

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "mmsp.trainer.run",
        "matplotlib.figure",
        "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
        "transformers.models.qwen2_vl.modeling_qwen2_vl",
        "transformers.models.qwen3.modeling_qwen3",
        "deepspeed",
        "peft",
        "pytest",
    ]
)


def _rank(pipe, environment, function, arguments):
    import torch

    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        pipe.send((True, function(*arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def on_ranks(size, function, *arguments, timeout=240, cuda=False):
    """What `function(*arguments)` returns on each rank."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    shared |= {} if cuda else {"CUDA_VISIBLE_DEVICES": ""}
    processes, waiting, results = [], {}, {}
    try:
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe(duplex=False)
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
            processes.append(CONTEXT.Process(target=_rank, args=(theirs, environment, function, arguments)))
            processes[-1].start()
            theirs.close()
            waiting[ours] = rank
        deadline = time.monotonic() + timeout
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for pipe in ready:
                rank = waiting.pop(pipe)
                succeeded, results[rank] = pipe.recv()
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
        return [results[rank] for rank in range(size)]
    finally:
        for process in processes:
            process.kill()
            process.join()
