"""The memory of generation: the planner's, and what `mmsp plan` says about a prediction."""

import json
from functools import cache

import numpy as np
import pytest

from mmsp import plan as plan_command
from mmsp.commands import assembly
from mmsp.commands.answer.loading import build_frozen
from mmsp.commands.assembly import plans
from mmsp.commands.plan.describing_prediction import describe_prediction
from mmsp.commands.plan.prediction import forecast_prediction
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp.planning.generation_planner import Demand
from mmsp.planning.generation_time import forecast_micro_batch
from mmsp.planning.hardware import PROFILES
from mmsp.planning.memory import USABLE
from mmsp.planning.types import Cluster, Workload
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer
from support import commands
from support.data import MEDIA_ROWS, chat
from support.predictions import predict
from support.runs import flags

H100 = PROFILES["h100"]
NODE = Cluster(8, 8)
MODEL_TYPES = {"8B": "qwen3", "9B": "qwen3_5", "72B": "qwen2"}


@pytest.fixture(scope="module")
def real_config(tmp_path_factory):
    @cache
    def folder_of(size):
        folder = tmp_path_factory.mktemp(size)
        make_config(MODEL_TYPES[size], REAL_SHAPES[size], make_tokenizer()).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return str(folder)

    return lambda size, **keys: load_config(model_name_or_path=folder_of(size), bf16=True, **keys)


@pytest.fixture(scope="module")
def planner_of(real_config):
    """Returns the planner that `mmsp predict` would make on one node."""
    frozen = cache(lambda size: build_frozen(real_config(size)))

    def planner(size, demand, **keys):
        config = assembly.with_answering_engine(real_config(size, **keys), frozen(size), NODE, H100, demand)
        return assembly.plan_generation(config, frozen(size), NODE, H100, demand)

    return planner


def forecast(**keys):
    config = load_config(**{key: str(value) for key, value in keys.items()})
    return forecast_prediction(config)


def allocated_bytes():
    """Watches a rank's prompt cache and slots, whose buffers exist once a pass has run."""
    from mmsp.attention.cached.slots import Slots

    seen = {}
    advance = Slots.advance

    def watched(slots, count):
        seen.update({"prompts' cache": slots.cache.nbytes, "answers' cache": slots.nbytes})
        advance(slots, count)

    Slots.advance = watched
    return seen


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "keys"), [("qwen2", {}), ("qwen3", {"sliding_window": 40}), ("qwen3_5", {}), ("qwen4", {})]
)
def test_the_predicted_caches_are_those_that_a_prediction_allocates(family, keys, tiny, dataset, tmp_path):
    keys = keys | dataset([chat("Count the letters. " * 20, "Many.")]) | {"model_name_or_path": tiny(family)}
    keys |= {"sequence_parallel_size": 2, "num_return_sequences": 3, "do_sample": True, "max_new_tokens": 48}
    predicted = forecast(**keys, world_size=2)["memory_bytes"]
    owner, other = predict(2, tmp_path, allocated_bytes, **keys).watched
    assert other["answers' cache"] == 0 and len(owner) == 2
    for name, allocated in owner.items():
        assert allocated >= other[name]
        # The planner takes a row's length for its prompt's, though the label and the last token are not cached.
        assert predicted[name] == pytest.approx(allocated, rel=0.03)


@pytest.mark.parametrize(
    ("size", "sp_size", "new_tokens", "keys"),
    [("9B", 1, 1024, {}), ("8B", 4, 8192, {}), ("9B", "auto", 4096, {}), ("8B", 2, 8192, {"sliding_window": 16384})],
)
def test_every_micro_batch_of_prompts_fits_with_its_answers(size, sp_size, new_tokens, keys, real_config):
    random = np.random.default_rng(0)
    lengths = [*random.integers(100_000, 150_000, 6), *random.integers(20, 30_000, 50), *[50] * 2000]
    samples = [Workload(int(tokens), int(tokens) ** 2 // 2, scored=1) for tokens in lengths]
    config = real_config(size, sequence_parallel_size=sp_size, engine="replicated", **keys)
    demand = Demand(max(lengths), "row", new_tokens, answers_per_prompt=4, answers_at_once=4096)
    planner = assembly.plan_generation(config, build_frozen(config), NODE, H100, demand)

    plan = planner(samples)
    assert sorted(number for groups in plan for group in groups for number in group.samples) == [*range(len(samples))]
    loads = [load for groups in plan for load in forecast_micro_batch(planner, samples, groups).loads]
    fullest = max(sum(planner.memory.parts(*load).values()) for load in loads)
    assert 0.75 < fullest / (USABLE * H100.memory_bytes) <= 1
    # By their tokens alone they would all have gone into one micro-batch.
    assert sum(lengths) < NODE.ranks * planner.max_tokens and len(plan) > 1


def test_questions_on_one_video_are_divided_if_their_states_would_not_fit(tiny, dataset):
    rows = [chat(f"<video>Part {number}?", "Noise.", videos=["long.mp4"]) for number in range(4)]
    keys = dataset(rows) | {"model_name_or_path": tiny("qwen3_5"), "world_size": 1, "max_new_tokens": 2**20}
    roomy = forecast(**keys)
    slot_gib = roomy["memory_bytes"]["answers' cache"] / 4 / 2**30
    total_gib = sum(roomy["memory_bytes"].values()) / 2**30
    tight = forecast(**keys, gpu_memory_gib=(total_gib - slot_gib / 2) / USABLE)
    assert (roomy["slots_per_rank"], tight["slots_per_rank"]) == (4, 2) and tight["fits"]
    assert tight["run_seconds"] == pytest.approx(2 * roomy["run_seconds"], rel=0.01)


def test_a_prompt_is_measured_by_its_cache_and_not_by_trainings_activations(real_config, planner_of):
    config = real_config("8B", finetuning_type="full")
    policy = assembly.make_policy(config)
    demand = Demand(1000, "row", new_tokens=1024)
    of_training = assembly.make_planner(config, policy, NODE, H100, longest=1000)
    in_evaluation = assembly.plan_generation(config, policy, NODE, H100, demand)
    in_prediction = planner_of("8B", demand)
    assert of_training.max_tokens * 1.5 < in_evaluation.max_tokens < in_prediction.max_tokens
    assert in_evaluation.memory.prefill.fixed["optimiser"] == of_training.memory.fixed["optimiser"] > 0

    # Gathered weights give way to a prompt that needs their room.
    too_long = demand._replace(longest=in_evaluation.max_tokens + 1)
    without_weights = assembly.plan_generation(config, policy, NODE, H100, too_long)
    assert in_evaluation.holds_weights and not without_weights.holds_weights and without_weights.fits


def test_the_weights_are_sharded_only_for_a_prompt_that_needs_their_room(planner_of):
    replicated = planner_of("8B", Demand(1000, "row", 1024))
    sharded = planner_of("8B", Demand(replicated.room + 1, "row", 1024))
    assert (replicated.sizes.zero_stage, sharded.sizes.zero_stage) == (0, 3) and sharded.fits
    assert planner_of("72B", Demand(1000, "row", 1024)).sizes.zero_stage == 3
    assert planner_of("72B", Demand(1000, "row", 1024), tensor_parallel_size=4).sizes.zero_stage == 0


def test_fewer_answers_run_at_once_if_those_of_one_row_would_not_fit(planner_of):
    demand = Demand(50_000, "row", new_tokens=32_768, answers_per_prompt=64)
    planner = planner_of("8B", demand)
    assert planner.fits and 1 < planner.answers_at_once < 64
    assert planner.memory.of_one_prompt(50_000) + planner.memory.slot_bytes > USABLE * H100.memory_bytes
    assert planner_of("8B", demand._replace(new_tokens=1024)).answers_at_once == 32 * 8


def test_the_advice_for_a_prompt_that_is_too_long_works(planner_of):
    demand = Demand(900_000, "rows row 7", new_tokens=1024)
    message = "rows row 7 has 900000 tokens.* Use 4 ranks in a group.* set max_tokens_per_rank to 900000"
    with pytest.raises(UserError, match=message):
        planner_of("8B", demand).require_room()
    assert planner_of("8B", demand, sequence_parallel_size=4).fits
    overridden = planner_of("8B", demand, max_tokens_per_rank=900_000)
    assert overridden.room == 900_000 and not overridden.fits

    short, long = (Workload(tokens, tokens**2 // 2, scored=1) for tokens in (1000, 900_000))
    plan = planner_of("8B", demand, sequence_parallel_size="auto")([short, long])
    assert max(len(group.ranks) for groups in plan for group in groups if 1 in group.samples) >= 4


def test_a_prediction_refuses_a_prompt_that_its_device_cannot_hold(tiny, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "device_capacity", lambda *_: 2**30)
    keys = dataset([chat("Count. " * 200, "No.")]) | {"model_name_or_path": tiny("qwen2"), "cutoff_len": 4096}
    with pytest.raises(UserError, match=r"rows row 0 has 14.. tokens.*lower max_new_tokens"):
        commands.predict(tmp_path / "out", **keys)


@pytest.mark.parametrize("words", [["predict"], ["do_predict=true", "dataset=null", "eval_dataset=rows"]])
def test_the_command_plans_a_prediction(words, tiny, dataset, tmp_path, capsys):
    keys = dataset(MEDIA_ROWS) | {"model_name_or_path": tiny("qwen3_5"), "plan_dir": tmp_path, "world_size": 2}
    arguments = [*words, *flags(keys)] if words == ["predict"] else [*flags(keys), *words]
    assert plan_command.main([*arguments, "num_return_sequences=4", "max_new_tokens=100"]) == 0
    facts = json.loads((tmp_path / "plan.json").read_text())
    assert (facts["rows"], facts["answers_per_row"], facts["answers_at_once"]) == (len(MEDIA_ROWS), 4, 64)
    prefill = facts["rows"] * facts["prefill_seconds_per_row"]
    assert facts["run_seconds"] == pytest.approx(prefill + 100 * facts["new_token"]["seconds"])
    assert list(facts["seconds_per_row_by_size"]) == ["1", "2", "auto"]
    printed = capsys.readouterr().out
    assert printed.startswith("Predicted, not measured") and "answers' cache" in printed


def test_a_forecast_gives_a_tokens_bytes_and_the_gpus_that_a_prompt_needs(real_config):
    def facts(**keys):
        return forecast_prediction(real_config("8B", world_size=1, **keys))

    alone = facts(cutoff_len=100_000, generation_batch_size=1, max_new_tokens=2)
    layers_and_head = 2 * (8.19e9 - 151_936 * 4096)
    keys_and_values = 100_000 * 36 * 2 * 8 * 128 * 2
    # The planner puts two such prompts on the rank, and only one is answered at a time.
    assert alone["new_token"]["read_bytes"] == pytest.approx(layers_and_head + keys_and_values, rel=0.01)

    halves = forecast_prediction(real_config("8B", cutoff_len=100_000, world_size=2, tensor_parallel_size=2))
    assert halves["longest_that_fits"] > 1.5 * alone["longest_that_fits"]

    too_long = facts(cutoff_len=alone["longest_that_fits"] * 3)
    assert not too_long["fits"] and too_long["ranks_needed"] == 4
    assert "DOES NOT FIT" in describe_prediction(too_long) and "world_size=4" in describe_prediction(too_long)
