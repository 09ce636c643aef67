"""Writes down the ids and the rope positions with which vLLM's runner starts each request, and its latest logits."""

import json

import numpy as np
from vllm import _cpu_ops
from vllm.v1.worker.cpu.rope import RopeState


def record_to(path):
    start_request = RopeState.init_prefill_positions

    def recorded(self, slot, model, ids, mm_features):
        start_request(self, slot, model, ids, mm_features)
        positions = self.read_prefill_positions(slot, len(ids))
        with open(path, "a") as file:
            print(json.dumps({"ids": list(ids), "positions": positions.tolist()}), file=file)

    def sampled(logits, *others):
        np.save(f"{path}.npy", logits.float().numpy())
        return sample(logits, *others)

    sample = _cpu_ops.gumbel_sample_cpu
    RopeState.init_prefill_positions = recorded
    _cpu_ops.gumbel_sample_cpu = sampled
