"""A run budgets from the memory that is free and allowed, corrects itself by its peaks, and survives running out."""

import os
import weakref
from functools import partial

import pytest
import torch

import simulated
from mmsp import api
from mmsp.checkpoints import writing
from mmsp.distributed import memory
from mmsp.planning.hardware import nearest_profile
from mmsp.sharded_model.memory_budget import MemoryBudget
from mmsp.trainer.step import Step
from mmsp_models.sizes import SaveLevel
from stock import curves, reference
from support import faults, watchers
from support.data import chat
from support.ranks import on_ranks
from support.runs import read_log, run_keys, train
from test_simulated_device import ON_TWO_GPUS

GIB = 2**30
CAPACITY = 6_000_000
ROWS = [chat(f"Question {number}? " * 20, f"Answer {number}.") for number in range(6)]
STEPS = {"optim": "adamw_torch", "learning_rate": 2e-3, "max_grad_norm": 1, "adam_epsilon": 1e-6, "max_steps": 3}
STEPS |= {"global_batch_size": 2, "disable_shuffling": True, "full_recomputation": False}
QUICK_START = {"attention_kernel": "efficient", "enable_liger_kernel": False}


@pytest.fixture
def job(dataset):
    return dataset(ROWS) | STEPS | QUICK_START


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen2", layers=4)


@pytest.fixture(scope="module")
def truth(model):
    return curves.sft(reference.load(model), model, curves.in_order(ROWS, STEPS), STEPS)


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/step", "job", {"memory.max": 900, "memory.current": 700, "step/memory.max": "max"}),
        ("4:cpu,memory:/hidden", "cpu,memory", {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 700}),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_does_not(line, folder, files, tmp_path, monkeypatch):
    statistics = "anon 400\nactive_file 100\ninactive_file 200\ntotal_active_file 100\ntotal_inactive_file 200"
    for name, value in (files | {"memory.stat": statistics}).items():
        (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / name).write_text(f"{value}\n")
    (tmp_path / "own").write_text(f"3:pids:/other\n{line}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.free_host_bytes() == 900 - 700 + 300


def test_a_gpu_gets_the_profile_of_its_kind():
    names = {"NVIDIA H200": 9, "NVIDIA L40S": 8, "NVIDIA GeForce RTX 5090": 12, "NVIDIA A800-SXM4-80GB": 8}
    names |= {"NVIDIA GB200": 10, "NVIDIA H100 80GB HBM3": 9, "Unknown": 10}
    profiles = [nearest_profile(name, capability) for name, capability in names.items()]
    assert profiles == ["h200", "l40s", "rtx4090", "a100", "b200", "h100", "b200"]


def _layers_that_keep_all():
    """Returns a list that gains an entry with each micro-batch."""
    counts, choose = [], MemoryBudget.choose

    def counting(*arguments):
        recomputation = choose(*arguments)
        counts.append(sum(recomputation.of_layer(layer) is SaveLevel.ALL for layer in range(4)))
        return recomputation

    MemoryBudget.choose = counting
    return counts


def on_a_gpu(at_start, in_first_step):
    """Both hold settings of the last rank's memory."""
    own = simulated.STATE.memory
    own.capacity = 8 * GIB

    def add(amounts):
        for name, amount in amounts.items():
            setattr(own, name, getattr(own, name) + amount)

    if os.environ["RANK"] == "1":
        add(at_start)
    faults.at_call(Step, "train", 1, 1, partial(add, in_first_step))
    return _layers_that_keep_all()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("at_start", "in_first_step", "kept"),
    [
        ({"taken": 7 * GIB}, {}, [0, 0, 4]),  # Two steps show that the prediction is too high.
        ({"allowed_fraction": -0.9}, {}, [0]),
        ({}, {"taken": 7 * GIB}, [4, 0]),
        ({}, {"allocated": 7 * GIB}, [4, 0, 0]),
    ],
    ids=["another program", "a limit", "another program comes", "the prediction is too low"],
)
def test_all_ranks_keep_what_the_fullest_has_room_for(at_start, in_first_step, kept, job, model, truth, tmp_path):
    job |= {"max_steps": len(kept)}
    result = train(2, model, tmp_path / "out", partial(on_a_gpu, at_start, in_first_step), "simulated", False, **job)
    assert list(result.watched) == [kept, kept]
    curves.assert_follows(result.log, truth[: len(kept)])


def _train_with_a_neighbour(keys, room):
    """In the second step, another program takes all of the GPU but `room` bytes."""
    own = simulated.STATE.memory
    own.capacity = 8 * GIB
    faults.at_call(Step, "train", 2, 0, lambda: setattr(own, "taken", own.capacity - room))
    steps, said = watchers._calls(Step, "train", lambda _, state, *rest: state.global_step + 1), watchers.said()
    api.train(api.load_config(**keys))
    return steps, said


@pytest.mark.ranks
def test_after_running_out_a_run_goes_on_from_its_last_good_step_with_less_kept(job, model, truth, tmp_path):
    job |= {"save_strategy": None}
    least = run_keys(model, tmp_path / "least", job | {"full_recomputation": True})
    on_ranks(1, _train_with_a_neighbour, least, 8 * GIB, device="simulated")
    room = int(1.1 * read_log(tmp_path / "least")[-1]["peak_memory_bytes"])
    keys = run_keys(model, tmp_path / "out", job | {"overwrite_output_dir": True})
    ((steps, said),) = on_ranks(1, _train_with_a_neighbour, keys, room, device="simulated")
    assert steps == [1, 2, 2, 3] and any("Going on with full_recomputation=true" in line for line in said)
    curves.assert_follows(read_log(tmp_path / "out"), truth)


def on_small_gpus():
    """The program that replaces this process finds them too."""
    os.environ |= ON_TWO_GPUS | {"SIMULATED_BYTES": str(CAPACITY)}
    simulated.install().memory.capacity = CAPACITY


@pytest.mark.ranks
def test_the_ranks_of_a_command_start_again_with_smaller_micro_batches(dataset, model, tmp_path):
    """The memory model is of no use on so small a GPU. The third step's rows are too long to be computed together."""
    rows = [chat("Hi", f"Hello {number}") for number in range(8)] + [chat("Well? " * 60, "Yes.")] * 4
    steps = STEPS | {"global_batch_size": 4}
    keys = dataset(rows) | steps | QUICK_START | {"save_strategy": None, "sequence_parallel_size": 2}
    statuses, errors = faults.suffer(2, model, tmp_path / "out", on_small_gpus, **keys)
    said = (tmp_path / "out.errors").read_text()
    assert statuses == [0, 0] and not errors, said
    assert "is out of memory" in said and "Going on with max_tokens_per_rank=" in said and said.count("step 2/3") == 1
    wanted = curves.sft(reference.load(model), model, curves.in_order(rows, steps), steps)
    curves.assert_follows(read_log(tmp_path / "out"), wanted)


def exhaust():
    torch.empty(2**60, dtype=torch.bool)


@pytest.mark.ranks
def test_where_nothing_can_be_given_up_the_run_saves_and_says_so(job, model, tmp_path):
    job |= {"save_memory": True, "sequence_parallel_size": 2, "global_batch_size": 1}
    fault = partial(faults.in_backward, 2, 1, exhaust)
    statuses, (line,) = faults.suffer(2, model, tmp_path / "out", fault, **job)
    assert statuses == [2, 2] and "rank 1: out of memory in a micro-batch with" in line and "cutoff_len" in line
    assert "resumes from checkpoint-1" in (tmp_path / "out.errors").read_text()


def host_copies_in_a_save():
    """Returns a list of the bytes that are on the host at once, each time that a tensor is written."""
    from torch.distributed.checkpoint import filesystem

    writing.FILE_BYTES, alive = 100_000, weakref.WeakValueDictionary()

    def held(_, stream, tensor, *rest):
        assert not tensor.is_pinned()
        alive[id(tensor)] = tensor
        return sum(each.nbytes for each in alive.values())

    return watchers._calls(filesystem, "_write_item", held)


@pytest.mark.ranks
def test_a_checkpoint_passes_through_the_host_a_file_at_a_time(job, model, truth, tmp_path):
    job |= {"save_strategy": None}
    first = train(1, model, tmp_path / "out", host_copies_in_a_save, "simulated", **job | {"max_steps": 1})
    files = list(first.folder.glob("checkpoint-1/*.distcp"))
    assert max(first.watched[0]) <= 100_000 < sum(file.stat().st_size for file in files) / 10
    curves.assert_follows(train(2, model, tmp_path / "out", **job).log, truth)
