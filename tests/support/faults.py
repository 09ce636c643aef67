"""Ranks that are killed, frozen or broken at a chosen moment."""

import os
import signal
import sys
import time

import torch

from mmsp.distributed.launch import free_port
from support import watchers
from support.ranks import CONTEXT
from support.runs import flags, run_keys


def at_call(owner, name, call, rank, action):
    """Runs `action` on `rank` just before that call of the function, counted from 1."""

    def count(*_, **__):
        if len(seen) + 1 == call and os.environ["RANK"] == str(rank):
            action()

    seen = watchers._calls(owner, name, count)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail_in_nccl():
    raise torch.distributed.DistBackendError("NCCL error in: NCCLUtils.cpp\nunhandled system error")


def in_step(step, rank, what):
    from mmsp.trainer.step import Step

    actions = {"stall": lambda: time.sleep(600), "nccl": fail_in_nccl}
    at_call(Step, "train", step, rank, actions.get(what) or (lambda: os.kill(os.getpid(), what)))


def in_backward(step, rank, action):
    """Halfway through that step's backward pass, when the other ranks wait for this one in a collective."""
    from mmsp.trainer.step import Step
    from mmsp_models.layers.decoder import DecoderLayer

    steps, forward = watchers._calls(Step, "train", lambda _, state, *rest: state.global_step + 1), DecoderLayer.forward

    def failing(layer, *arguments, **keywords):
        hidden = forward(layer, *arguments, **keywords)
        if steps[-1:] == [step] and os.environ["RANK"] == str(rank) and layer._number == 0 and hidden.requires_grad:
            hidden.register_hook(lambda _: action())
        return hidden

    DecoderLayer.forward = failing


def killed_in_save(number):
    """When the rank's own part is written, and before the checkpoint has its name."""
    from mmsp.reporting.log import Log

    at_call(Log, "save", number, 0, die)


def _rank(environment, arguments, errors, fault):
    from mmsp import train

    os.environ.update(environment)
    torch.set_num_threads(1)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
    if fault:
        fault()
    sys.exit(train.main(arguments))


def start(world, model, folder, fault=None, **keys):
    """The processes, and the file of all their error output. No launcher looks after them."""
    keys = run_keys(model, folder, keys)
    (errors := folder.with_suffix(".errors")).write_text("")
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(world),
        "CUDA_VISIBLE_DEVICES": "",
    }
    places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]
    processes = [CONTEXT.Process(target=_rank, args=(place, flags(keys), str(errors), fault)) for place in places]
    for process in processes:
        process.start()
    return processes, errors


def suffer(world, model, folder, fault=None, victim=None, **keys):
    """Each rank's exit status, and the lines that report an error. All but `victim` must end by themselves."""
    processes, errors = start(world, model, folder, fault, **keys)
    try:
        for rank, process in enumerate(processes):
            process.join(0 if rank == victim else 180)
        return [process.exitcode for process in processes], [
            line for line in errors.read_text().splitlines() if "error" in line.lower() or "Stopped" in line
        ]
    finally:
        for process in processes:
            process.kill()
            process.join()
