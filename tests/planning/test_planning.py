"""Plans as pure functions, exactness under `auto`, and `mmsp.plan`."""

import json
import math
import time
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from mmsp import plan as plan_command
from mmsp.commands.plan.calibration import calibrate
from mmsp.commands.plan.estimate import forecast
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp.planning import milp_thread
from mmsp.planning.adaptive_groups import plan_auto
from mmsp.planning.cost import CostModel
from mmsp.planning.fixed_groups import plan_fixed
from mmsp.planning.hardware import read_profile
from mmsp.planning.milp import bucket, plan_by_program
from mmsp.planning.milp_thread import SolverAhead
from mmsp.planning.planner import Planner
from mmsp.planning.prices import Prices
from mmsp.planning.types import Assignment, Cluster, Workload
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer
from stock import preferences, reference
from stock.preferences import PAIR_COLUMNS, pair
from support import watchers
from support.data import MEDIA_ROWS, chat
from support.ranks import on_ranks
from support.runs import assert_exact, flags, train

VL, LIMIT = "qwen2_5_vl", 100
COST = CostModel(1e-4, 1e-2, lambda sp_size, spans: 5e-2 if spans else 2e-3, scored=1e-3, media=5e-3, micro_batch=0.2)
clusters = st.sampled_from([Cluster(1, 1), Cluster(3, 3), Cluster(8, 4), Cluster(12, 6), Cluster(6, 1), Cluster(24, 8)])


@st.composite
def steps(draw):
    cluster, model = draw(clusters), replace(COST, waits=draw(st.booleans()), overlapped=draw(st.booleans()))
    lengths = draw(st.lists(st.integers(1, 60) | st.integers(1, cluster.ranks * LIMIT), min_size=1, max_size=40))
    samples = [
        Workload(n, n * n // draw(st.sampled_from([2, 8])), n // 5, n * draw(st.integers(0, 1))) for n in lengths
    ]
    return Prices(model, samples, cluster)


def assert_valid(plan, prices, within_nodes=True):
    node = prices.cluster.node_size
    assert sorted(n for groups in plan for group in groups for n in group.samples) == list(range(len(prices.tokens)))
    for groups in plan:
        assert [rank for group in groups for rank in group.ranks] == list(range(prices.cluster.ranks))
        assert all(sum(prices.tokens[n] for n in group.samples) <= LIMIT * len(group.ranks) for group in groups)
        if within_nodes and len({len(group.ranks) for group in groups}) > 1:
            assert all(g.ranks[0] // node == g.ranks[-1] // node for g in groups if len(g.ranks) <= node)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(steps())
def test_plans_are_valid_and_auto_is_never_slower_than_a_fixed_sp_size(prices):
    plan, size = plan_auto(prices, LIMIT), prices.cluster.ranks
    assert_valid(plan, prices)
    assert prices.of_plan(plan) >= prices.lower_bound(LIMIT) * (1 - 1e-9)
    for sp_size in (d for d in range(math.ceil(max(prices.tokens) / LIMIT), size + 1) if size % d == 0):
        assert_valid(fixed := plan_fixed(prices, sp_size, LIMIT), prices, within_nodes=False)
        assert prices.of_plan(plan) <= prices.of_plan(fixed) * (1 + 1e-9)


def text_samples(*lengths):
    return [Workload(n, n * n // 2) for n in lengths]


def test_sp_sizes_are_any_integers():
    (groups,) = plan_auto(
        Prices(replace(COST, traffic=lambda sp_size, _: sp_size * 1e-2), text_samples(290, 480), Cluster(8, 8)), LIMIT
    )
    assert sorted(len(group.ranks) for group in groups) == [3, 5]


def test_buckets_round_up_as_little_as_can_be():
    lengths = [1, 2, 2, 9, 10, 11, 40, 41, 90]

    def added(ends):
        return sum(lengths[stop - 1] - length for start, stop in pairwise([0, *ends]) for length in lengths[start:stop])

    assert added(bucket(lengths, 3)) == min(added([*ends, 9]) for ends in combinations(range(1, 9), 2))


def test_the_program_finds_the_best_groups():
    prices = Prices(COST, text_samples(390, 190, 90, 50, 40), Cluster(8, 4))
    assert_valid(plan := plan_by_program(prices, LIMIT, 60), prices)
    assert [len(group.ranks) for group in plan[0] if 0 in group.samples] == [4] and len(plan) == 1


def test_the_first_to_write_a_plan_decides_it_for_all_ranks():
    store, cluster, samples = dist.HashStore(), Cluster(2, 2), text_samples(30, 30, 20, 20, 20)

    class Poor(Planner):
        def __call__(self, samples):
            return plan_fixed(self.prices(samples), 2, 40)

    planner, late = Poor(cluster, None, None, COST, None, None, LIMIT, LIMIT, None, ()), text_samples(50, 50)
    assert SolverAhead(planner, [], store, 1)(late) == planner(late)
    with SolverAhead(planner, [late, late, samples], store, 0) as solver:
        deadline = time.monotonic() + 120
        while store.num_keys() < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert solver(late) == planner(late)
        assert solver(samples) == SolverAhead(planner, [], store, 1)(samples) != planner(samples)


def plans():
    from mmsp.data.shard import Sharder

    return watchers._calls(
        Sharder, "decode", lambda _, samples, groups: [(len(g.ranks), len(g.samples)) for g in groups]
    )


ZERO_3 = str(Path(__file__).parents[2] / "examples/deepspeed/z3.json")


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "stage", "keys"),
    [
        (3, "sft", {}),
        (4, "dpo", {"sequence_parallel_mode": "ulysses"}),
        (4, "sft", {"deepspeed": ZERO_3, "sequence_parallel_mode": "ulysses"}),
        (3, "dpo", {"deepspeed": ZERO_3}),
    ],
)
def test_auto_is_exact(world, stage, keys, tiny, media, dataset, tmp_path):
    """On links so slow that a sample is split only if it must be."""
    slow = vars(read_profile("cpu")) | {"version": 1, "bytes_in_node": 1e5, "layer_seconds": 1e-9}
    (tmp_path / "slow.json").write_text(json.dumps(slow))
    model, texts = tiny(VL), ["<video>" + "Look. " * 12, "<video>" + "Again. " * 9, "Hi"]
    videos = [{"videos": ["long.mp4"]}, {"videos": ["long.mp4"]}, {}]
    if world == 4:
        texts, videos = ["<video>" + "Look. " * 30, "Again. " * 6, "More. " * 7], [videos[0], {}, {}]
    if stage == "sft":
        rows = [chat(text, "Yes.", **video) for text, video in zip(texts, videos, strict=True)]
        keys, expected = keys | dataset(rows), reference.sft(model, rows, media)
    else:
        rows = [pair(text, "Yes.", "No.", **video) for text, video in zip(texts, videos, strict=True)]
        keys = keys | dataset(rows, **PAIR_COLUMNS) | {"stage": "dpo", "ref_model": str(tiny(VL, 1))}
        expected, _ = preferences.dpo(reference.load(model), reference.load(tiny(VL, 1)), model, rows, media)
    keys |= {"sequence_parallel_size": "auto", "max_tokens_per_rank": 90, "cost_profile": str(tmp_path / "slow.json")}
    result = train(world, model, tmp_path / "out", watch=plans, **keys)
    assert_exact(result, model, expected)
    assert all(micro_batches == result.watched[0] for micro_batches in result.watched)
    groups = [group for groups in result.watched[0] for group in groups]
    assert len({sp_size for sp_size, samples in groups if samples}) > 1
    assert (1, 0) in groups


def test_the_program_can_beat_the_heuristic():
    prices = Prices(COST, text_samples(180, 100, 90, 70, 60), Cluster(2, 2))
    plan = plan_by_program(prices, LIMIT, 60)
    assert_valid(plan, prices)
    assert prices.of_plan(plan) < 0.98 * prices.of_plan(plan_auto(prices, LIMIT))


def plans_against_a_poor_heuristic():
    """Makes the heuristic give each sample a micro-batch of its own, and makes each step wait for the solver.

    Returns the micro-batches that the rank runs, and each step's predicted seconds as a share of the heuristic's.
    """
    shares = []
    solved_plan = SolverAhead.__call__

    def one_sample_at_a_time(planner, samples):
        return tuple((Assignment(range(planner.cluster.ranks), (sample,)),) for sample in range(len(samples)))

    def after_waiting(solver, samples):
        # The store's own `wait` would keep the solver's thread from writing.
        deadline = time.monotonic() + 30
        while not solver._store.check([milp_thread._key(samples)]) and time.monotonic() < deadline:
            time.sleep(0.05)
        plan = solved_plan(solver, samples)
        prices = solver._planner.prices(samples)
        shares.append(prices.of_plan(plan) / prices.of_plan(solver._planner(samples)))
        return plan

    Planner.__call__ = one_sample_at_a_time
    SolverAhead.__call__ = after_waiting
    return plans(), shares


@pytest.mark.ranks
def test_training_follows_the_programs_quicker_plans(tiny, mixed, truth, tmp_path):
    keys = mixed("sft") | {"sequence_parallel_size": "auto", "plan_solver": "milp", "max_steps": 4, "learning_rate": 0}
    result = train(2, tiny(VL), tmp_path / "out", watch=plans_against_a_poor_heuristic, **keys)
    assert [line["loss"] for line in result.log] == pytest.approx([truth("sft")[0]] * 4, rel=1e-4)
    assert result.watched[0] == result.watched[1]
    micro_batches, shares = result.watched[0]
    assert len(shares) == 4 and max(shares) < 1
    assert len(micro_batches) < 4 * len(MEDIA_ROWS)


@pytest.mark.ranks
def test_a_sample_too_long_for_the_world_is_named(tiny, mixed, tmp_path):
    with pytest.raises(
        UserError, match=r"rows row 0 has \d+ tokens.* Use 6 ranks .* raise max_tokens_per_rank to 1\d\d"
    ):
        train(2, tiny(VL), tmp_path / "out", sequence_parallel_size="auto", max_tokens_per_rank=50, **mixed("sft"))


@pytest.mark.ranks
def test_a_run_that_may_not_fit_is_warned_of(tiny, mixed, tmp_path):
    result = train(1, tiny(VL), tmp_path / "out", max_tokens_per_rank=10**9, watch=watchers.said, **mixed("sft"))
    assert ["host memory" in line for line in result.watched[0] if "may not fit" in line] == [False, True]


@pytest.mark.ranks
def test_the_command_after_a_calibration(tiny, dataset, tmp_path, capsys):
    keys = dataset(MEDIA_ROWS) | {"model_name_or_path": str(tiny(VL)), "plan_dir": str(tmp_path)}
    on_ranks(2, calibrate, load_config(**keys))
    keys |= {"cost_profile": tmp_path / "profile.json", "world_size": 6, "node_size": 3, "max_tokens_per_rank": 100}
    assert plan_command.main(flags(keys | {"full_recomputation": True})) == 0
    facts = json.loads((tmp_path / "plan.json").read_text())
    assert facts["least_degree"] == 3 and list(facts["step_seconds"]) == ["3", "6", "auto"]
    assert facts["step_seconds"]["auto"] == min(facts["step_seconds"].values())
    assert str(facts["recommended"]["sequence_parallel_size"]) in facts["step_seconds"]
    assert "that fits: 3" in capsys.readouterr().out and (tmp_path / "plan.png").stat().st_size


def real_model(folder):
    make_config(VL, REAL_SHAPES["7B"], make_tokenizer()).save_pretrained(folder)
    return {"model_name_or_path": str(folder), "bf16": True, "world_size": 1, "cutoff_len": 65536}


def test_offloading_packs_no_more_into_a_micro_batch_than_fits_without_it(tmp_path):
    keys = real_model(tmp_path) | {"full_recomputation": True, "host_memory_gib": 1024}
    plain, saving = (forecast(load_config(**keys, save_memory=on)).facts for on in (False, True))
    assert saving["longest_that_fits"] > 4 * plain["longest_that_fits"]
    assert saving["tokens_per_rank"] == plain["tokens_per_rank"] == 65536
    assert saving["recommended"]["max_tokens_per_rank"] < 2 * 65536


def test_a_limit_that_does_not_fit_is_not_recommended(tmp_path):
    facts = forecast(load_config(**real_model(tmp_path), max_tokens_per_rank=10**6)).facts
    assert not facts["fits"] and facts["recommended"]["max_tokens_per_rank"] == facts["longest_that_fits"]


@pytest.mark.parametrize(
    "keys", [{"do_train": False, "eval_dataset": "rows"}, {"skip_rows": "rows:1", "global_batch_size": 1}]
)
def test_a_forecast_of_steps_that_train_nothing(keys, tiny, dataset):
    facts = forecast(load_config(**dataset(MEDIA_ROWS) | keys, model_name_or_path=str(tiny(VL)))).facts
    assert min(facts["step_seconds"].values()) > 0


def test_a_lone_short_sample_pays_for_its_traffic():
    model, cluster = replace(COST, whole_below=50), Cluster(2, 2)
    alone, among_many = (Prices(model, text_samples(*[40] * count), cluster).seconds(2)[0] for count in (1, 8))
    assert alone - among_many == pytest.approx(40 * COST.traffic(2, False) / 2)
