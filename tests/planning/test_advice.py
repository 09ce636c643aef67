"""The advice of `mmsp plan` holds when it is applied, and nothing that its search covers does better."""

import json
import random
from itertools import product

import pytest

from mmsp import plan
from mmsp.commands.plan.describing import describe
from mmsp.commands.plan.estimate import forecast
from mmsp.commands.plan.job import Trial
from mmsp.commands.plan.reading import read_job
from mmsp.commands.plan.search import Search, divisors
from mmsp.config import load_config
from mmsp.planning.hardware import nearest_profile
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer
from mmsp_processors.media.synthetic import write_video
from support.data import chat, pictures
from support.runs import flags

pytestmark = pytest.mark.slow
MODELS = {"9B": "qwen3_5", "7B": "qwen2_5_vl", "30B-A3B": "qwen3_vl_moe"}
ONE_HOUR_ON_4090S = {"size": "9B", "finetuning_type": "lora", "cost_profile": "rtx4090", "world_size": 2}
ONE_HOUR_ON_4090S |= {"cutoff_len": 300_000, "val_size": 4, "predict_with_generate": True}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """`real(size, **keys)` gives the keys with a model of that real shape, which has no weights."""
    folders = {size: tmp_path_factory.mktemp(size) for size in MODELS}
    for size, folder in folders.items():
        make_config(MODELS[size], REAL_SHAPES[size], make_tokenizer()).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
    return lambda size, **keys: {"model_name_or_path": str(folders[size]), "bf16": True} | keys


def random_keys(seed):
    choice = random.Random(seed).choice
    keys = {
        "size": choice(list(MODELS)),
        "finetuning_type": choice(["lora", "full"]),
        "cost_profile": choice(["rtx4090", "l40s", "h20", "h100"]),
        "world_size": choice([1, 2, 4]),
        "cutoff_len": choice([4000, 60_000, 300_000, 3_000_000]),
        "global_batch_size": choice([1, 4]),
    }
    further = [{}, {"save_memory": True}, {"engine": "fsdp", "fsdp_offload": True}, {"max_tokens_per_rank": 2000}]
    further += [{"val_size": 4, "predict_with_generate": True}, {"stage": "dpo"}, {"host_memory_gib": 64}]
    return keys | choice(further) | choice(further)


def as_configured(keys):
    config = load_config(**keys)
    return Trial.of(read_job(config), config)


def longest_by_brute_force(keys):
    config = load_config(**keys | {"max_tokens_per_rank": None})
    search = Search.of(read_job(config), config)
    ranks = search.job.cluster.ranks
    names = ("engine", "save_memory", "fsdp_offload", "expert_parallel_size", "sequence_parallel_size")
    choices = (
        [None, "fsdp", "replicated"],
        [False, True],
        [False, True],
        search.expert_sizes() or [1],
        divisors(ranks),
    )
    trials = [
        search.trial(shape | dict(zip(names, values, strict=True)))
        for shape in search.shapes()
        for values in product(*choices)
    ]
    return max(trial.reach * trial.planner.largest_group for trial in trials if trial)


def assert_advice_holds(keys, advice):
    applied = as_configured(keys | advice["changes"])
    assert applied.fits and applied.held_tokens <= applied.most_tokens
    assert applied.seconds == pytest.approx(advice["with_changes"]["seconds_per_step"], rel=1e-9)
    return applied


@pytest.mark.parametrize("case", [ONE_HOUR_ON_4090S, *map(random_keys, range(10))])
def test_the_advice_fits_in_its_time_and_nothing_beats_the_longest(case, real):
    keys = real(**case)
    facts = forecast(load_config(**keys)).facts
    describe(facts)
    if facts["recommended"]:
        assert_advice_holds(keys, facts)
        return
    longest = facts["longest_possible"] or {"tokens": 0}
    assert longest["tokens"] == longest_by_brute_force(keys)
    assert facts["longest_that_fits"] <= longest["tokens"] < facts["longest_sample"]
    if facts["ranks_needed"]:
        config = load_config(**keys | {"world_size": facts["ranks_needed"], "max_tokens_per_rank": None})
        assert Search.of(read_job(config), config).longest().planner.room >= facts["longest_sample"]
    if longest["tokens"]:
        assert as_configured(keys | longest["changes"] | {"cutoff_len": longest["tokens"]}).fits


@pytest.fixture
def shared_videos(real, dataset, tmp_path):
    """Gives the keys of four questions on each of two videos of 6,400 tokens."""
    videos = [str(write_video(tmp_path / f"{seed}.mp4", pictures(200, 224, 224, seed), rate=2)) for seed in range(2)]
    rows = [chat(f"<video>Question {number}?", "Yes.", videos=[video]) for video in videos for number in range(4)]
    return real("7B", **dataset(rows), cutoff_len=10**6, video_maxlen=10**4, global_batch_size=4)


@pytest.mark.parametrize("further", [{}, {"gpu_memory_gib": 22, "save_memory": True}], ids=["roomy", "at the limit"])
def test_group_by_media_is_advised_apart_from_the_keys_that_change_no_result(further, shared_videos):
    keys = shared_videos | {"global_batch_size": 8, "world_size": 1} | further
    facts = forecast(load_config(**keys)).facts
    grouped = facts["with_group_by_media"]
    assert "group_by_media" not in facts["changes"] and grouped["speed_up"] > 2
    assert "changes which rows share a step" in describe(facts)
    assert len(assert_advice_holds(keys, grouped).job.steps[0]) == 2
    assert not forecast(load_config(**keys | grouped["changes"])).facts["with_group_by_media"]


def test_where_nothing_fits_a_frame_rate_does(shared_videos):
    keys = shared_videos | {"world_size": 1, "gpu_memory_gib": 8, "quantization_bit": 4}
    facts = forecast(load_config(**keys)).facts
    assert not facts["recommended"]
    slower = facts["with_lower_video_fps"]
    assert f"video_fps: {slower['changes']['video_fps']}" in describe(facts)
    applied = assert_advice_holds(keys, slower)
    assert applied.job.longest > 0.8 * facts["longest_possible"]["tokens"]


def test_lists_give_one_table_whose_rows_are_the_single_plans(real, tmp_path, capsys):
    keys = real("7B", cutoff_len=30_000, max_steps=10, global_batch_size=4, sequence_parallel_size=2, plan_dir=tmp_path)
    assert plan.main(flags(keys | {"cost_profile": "h20,h800", "world_size": "1,2"})) == 0
    table = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[3:7]]
    assert table == [["h20", "1"], ["h20", "2"], ["h800", "1"], ["h800", "2"]]
    del keys["plan_dir"]
    for row in json.loads((tmp_path / "plan.json").read_text())["hardware"]:
        assert_advice_holds(keys | {"cost_profile": row["profile"], "world_size": row["world_size"]}, row)


def test_cards_with_like_names_get_their_own_profiles():
    names = ("NVIDIA H20", "NVIDIA H200", "NVIDIA H800", "NVIDIA H100 80GB HBM3")
    assert [nearest_profile(name, 9) for name in names] == ["h20", "h200", "h800", "h100"]
