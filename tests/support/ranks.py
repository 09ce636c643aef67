"""Real ranks, on the CPU, the simulated GPU or real ones."""

import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.connection import wait

import torch

import simulated
from mmsp.distributed.environment import prepare_environment
from mmsp.distributed.launch import free_port
from support.marks import require_ranks

# Ranks are forked from one server that has done the slow imports. Its import of DeepSpeed starts CUDA, which neither
# survives a fork nor can be hidden afterwards, so on a machine with a GPU all ranks are spawned.
CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
CONTEXT.set_forkserver_preload(
    [
        "mmsp.commands.train.startup",
        "mmsp.commands.verify.trial",
        "matplotlib.figure",
        "nltk.translate.bleu_score",
        "jieba",
        "transformers.models.qwen2.modeling_qwen2",
        "transformers.models.qwen3_vl.modeling_qwen3_vl",
        "transformers.models.qwen4.modeling_qwen4",
        "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
        "transformers.models.qwen2_vl.modeling_qwen2_vl",
        "transformers.models.qwen3.modeling_qwen3",
        "transformers.models.qwen3_5.modeling_qwen3_5",
        "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
        "transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe",
        "transformers.models.qwen4_moe.modeling_qwen4_moe",
        "tests.support.preloaded",
        "deepspeed",
        "peft",
        "pytest",
    ]
)


def _rank(pipe, environment, device, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        if device == "simulated":
            simulated.install()
        elif device == "cuda":
            prepare_environment()
            _forbid_host_waits()
        pipe.send((True, function(*arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def _forbid_host_waits():
    """In the forward pass. The simulated GPU watches the backward pass too, where FSDP's offloading has to wait."""
    from mmsp.sharded_model.scorer import Scorer

    forward = Scorer.forward

    def guarded(self, shard):
        # These two libraries wait by themselves.
        is_exempt = "ring_flash_attn" in sys.modules or any(hasattr(p, "ds_id") for p in self.parameters())
        # So does expert parallelism, and torch's loop over experts where it has no grouped kernel.
        is_exempt = is_exempt or self.family.experts()
        torch.cuda.set_sync_debug_mode("default" if is_exempt else "error")
        sums = forward(self, shard)
        torch.cuda.set_sync_debug_mode("default")
        return sums

    Scorer.forward = guarded


def _place(rank, size, device):
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
    if device == "cuda" and torch.cuda.device_count() < size:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        hosts = {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return place | hosts | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return place | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})


def on_ranks(size, function, *arguments, timeout=240, device="cpu"):
    """What `function(*arguments)` returns on each rank."""
    require_ranks()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    processes, waiting, results = [], {}, {}
    try:
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe(duplex=False)
            environment = shared | _place(rank, size, device)
            processes.append(CONTEXT.Process(target=_rank, args=(theirs, environment, device, function, arguments)))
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
