"""Records a rank's communication, and replays all ranks' as if every call blocked, as it may on NCCL."""

import inspect
from collections import defaultdict, deque
from functools import wraps
from itertools import product

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

_COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_gather_tensor",
    "all_gather_object",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "reduce_scatter_single",
    "all_to_all_single",
    "broadcast",
    "reduce",
    "barrier",
)


def record():
    """Returns the list to which this process's calls are added from now on."""
    events = []

    def recording(name, function):
        signature = inspect.signature(function)

        @wraps(function)
        def call(*arguments, **keywords):
            bound = signature.bind(*arguments, **keywords).arguments
            group = bound.get("group") or dist.group.WORLD
            if isinstance(group, tuple):  # A DTensor names a mesh and its axis.
                group = group[0].get_group(group[1])
            sizes = tuple((v.numel(), str(v.dtype)) for v in bound.values() if isinstance(v, torch.Tensor))
            event = name, group.group_name, tuple(dist.get_process_group_ranks(group)), sizes
            if bound.get("input_split_sizes"):
                rows = tuple(bound["input"].shape[1:]), str(bound["input"].dtype)
                event = *event[:3], rows, (bound["input_split_sizes"], bound["output_split_sizes"])
            events.append(event)
            return function(*arguments, **keywords)

        return call

    for module, name in product((dist, functional), _COLLECTIVES):
        if hasattr(module, name):
            setattr(module, name, recording(name, getattr(module, name)))
    batch = dist.batch_isend_irecv

    def recording_batch(operations):
        events.append(("exchange", [(op.op.__name__, op.peer, op.tensor.nbytes) for op in operations]))
        return batch(operations)

    dist.batch_isend_irecv = recording_batch
    return events


def replay(events_by_rank):
    """Fails if some rank would wait forever, or if the two ends of a message differ in size."""
    queues = [deque(events) for events in events_by_rank]
    posted = defaultdict(lambda: {"isend": [], "irecv": []})  # By sender and receiver: the sizes, in order.
    started = {}  # By rank: for each message of its current exchange, the other end's list and its place there.

    def advance(rank):
        event = queues[rank][0]
        if event[0] != "exchange":
            if all(queues[member] and queues[member][0][:4] == event[:4] for member in event[2]):
                if event[4:]:
                    sent, received = zip(*(queues[member][0][4] for member in event[2]), strict=True)
                    assert list(zip(*sent, strict=True)) == list(map(tuple, received)), f"sizes differ: {event}"
                return [queues[member].popleft() for member in event[2]]
            return False
        if rank not in started:
            started[rank] = []
            for kind, peer, size in event[1]:
                assert size > 0 and peer != rank
                link = posted[(rank, peer) if kind == "isend" else (peer, rank)]
                started[rank].append((link["irecv" if kind == "isend" else "isend"], len(link[kind]), size))
                link[kind].append(size)
            return True
        if any(len(other) <= place for other, place, _ in started[rank]):
            return False
        assert all(other[place] == size for other, place, size in started.pop(rank)), f"sizes differ: {event}"
        return queues[rank].popleft()

    while any(queues):
        progress = [advance(rank) for rank in range(len(queues)) if queues[rank]]
        assert any(progress), f"deadlock at {[queue[0] if queue else None for queue in queues]}"


def bytes_sent(events):
    return sum(size for event in events if event[0] == "exchange" for kind, _, size in event[1] if kind == "isend")
