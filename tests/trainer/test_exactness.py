"""SFT's loss and every gradient equal those of unmodified `transformers`, however the step is split."""

import math
from functools import cache

import pytest
import torch

from stock import curves, reference
from support import lockstep, watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.runs import assert_exact, shuffled, step_gradients, train

pytestmark = pytest.mark.ranks


def rows_for(family):
    return MEDIA_ROWS if family.endswith("_vl") else TEXT_ROWS


@pytest.fixture(scope="module")
def expected(tiny, media):
    return cache(lambda family: reference.sft(tiny(family), rows_for(family), media))


@pytest.fixture
def check(tiny, media, dataset, tmp_path):
    def run(family, rows, world, sp_size, **keys):
        result = train(world, tiny(family), tmp_path / "out", sequence_parallel_size=sp_size, **dataset(rows), **keys)
        assert_exact(result, tiny(family), reference.sft(tiny(family), rows, media))
        return result

    return run


@pytest.mark.parametrize(
    ("family", "world", "sp_size"),
    [
        *(("qwen2_5_vl", *ranks) for ranks in [(1, 1), (2, 2), (3, 3), (4, 4), (4, 2)]),
        *((family, 3, 3) for family in ("qwen2_vl", "qwen3")),
    ],
)
def test_every_sp_size(family, world, sp_size, tiny, dataset, expected, tmp_path):
    result = train(world, tiny(family), tmp_path / "out", sequence_parallel_size=sp_size, **dataset(rows_for(family)))
    assert_exact(result, tiny(family), expected(family))
    assert all(lockstep.bytes_sent(events) > 0 for events in result.events) == (sp_size > 1)


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_other_text_models(family, check):
    check(family, TEXT_ROWS, 2, 2)


def test_several_micro_batches_with_an_idle_group(check):
    rows = [chat(f"Row {number}. " * 9, "Yes.") for number in range(3)]
    result = check("qwen3", rows, 4, 2, max_tokens_per_rank=60, watch=watchers.shards)
    assert [len(micro_batches) for micro_batches in result.watched] == [2] * 4
    assert sorted(micro_batches[1]["tokens"] == 0 for micro_batches in result.watched) == [False, False, True, True]
    assert max(shard["tokens"] for micro_batches in result.watched for shard in micro_batches) <= 60


def test_ranks_with_no_supervised_token(check):
    result = check("qwen3", [chat("word " * 800, "a")], 4, 4, watch=watchers.shards)
    assert [micro_batches[0]["scored"] for micro_batches in result.watched] == [3, 0, 0, 0]
    assert sum(micro_batches[0]["tokens"] for micro_batches in result.watched) == result.log[0]["tokens"] > 4000


@pytest.mark.quick
def test_an_image_that_straddles_ranks(check):
    result = check(
        "qwen2_5_vl", [chat("<image>", "Noise, and nothing else.", images=["large.png"])], 2, 2, watch=watchers.shards
    )
    assert all(micro_batches[0]["media"] > 0 for micro_batches in result.watched)


def test_three_frame_pairs_on_four_ranks(check):
    check("qwen2_5_vl", [chat("<video>", "Short.", videos=["short.mkv"])], 4, 4)


def test_a_text_row_beside_a_video_row(check):
    result = check("qwen2_5_vl", [MEDIA_ROWS[2], TEXT_ROWS[1]], 2, 1, watch=watchers.shards)
    assert sorted(micro_batches[0]["media"] > 0 for micro_batches in result.watched) == [False, True]


def test_packed_videos_and_clips_of_one_and_three_frames(check):
    rows = [chat("<video>?", "Noise.", videos=[name]) for name in ("long.mp4", "short.mkv", "one.mp4", "three.mp4")]
    result = check("qwen2_5_vl", rows, 2, 2, watch=watchers.shards)
    assert len(result.watched[0]) == 1


@pytest.mark.parametrize("scope", ["local", "replicated"])
def test_a_rank_decodes_only_its_own_frames(scope, check):
    rows = [chat("<video>", "a", videos=["long.mp4"])]
    result = check(
        "qwen2_vl", rows, 3, 3, vision_scope=scope, dataloader_num_workers=2, watch=watchers.decoded_frame_pairs
    )
    frame_pairs = [sorted(frame_pair for _, listed in calls for frame_pair in listed) for calls in result.watched]
    assert frame_pairs == ([list(range(7))] * 3 if scope == "replicated" else [[0], [0, 1, 2, 6], [2, 3, 4, 5, 6]])


def test_recomputation_repeats_neither_attention_nor_its_traffic(check):
    on, off = (
        check(
            "qwen2_5_vl",
            MEDIA_ROWS,
            2,
            2,
            gradient_checkpointing=flag,
            overwrite_output_dir=True,
            watch=watchers.kernel_calls,
        )
        for flag in (True, False)
    )
    assert on.watched == off.watched
    assert [lockstep.bytes_sent(events) for events in on.events] == [
        lockstep.bytes_sent(events) for events in off.events
    ]


@pytest.mark.parametrize(
    ("tower", "projector", "language_model"), [(True, True, False), (True, False, True), (False, True, True)]
)
def test_freezing(tower, projector, language_model, tiny, dataset, expected, tmp_path):
    def is_frozen(name):
        return projector if ".merger." in name else tower if ".visual." in name else language_model

    keys = {
        "freeze_vision_tower": tower,
        "freeze_multi_modal_projector": projector,
        "freeze_language_model": language_model,
    }
    result = train(3, tiny("qwen2_5_vl"), tmp_path / "out", **dataset(MEDIA_ROWS), **keys)
    loss, gradients = expected("qwen2_5_vl")
    assert_exact(result, tiny("qwen2_5_vl"), (loss, {n: g * (not is_frozen(n)) for n, g in gradients.items()}))


@pytest.mark.parametrize("key", ["bf16", "pure_bf16"])
def test_bf16_stays_close_to_fp32(key, tiny, dataset, expected, tmp_path):
    model = tiny("qwen2_5_vl")
    result = train(2, model, tmp_path / "out", sequence_parallel_size=2, **dataset(MEDIA_ROWS), **{key: True})
    loss, wanted = expected("qwen2_5_vl")
    found = step_gradients(reference.load(model), reference.load(result.folder))
    assert result.log[0]["loss"] == pytest.approx(loss, rel=5e-3)
    assert result.log[0]["loss"] != pytest.approx(loss, rel=1e-6)
    error = torch.cat([(found[name] - wanted[name]).flatten() for name in wanted]).norm()
    assert error < 0.05 * torch.cat([gradient.flatten() for gradient in wanted.values()]).norm()


def test_shuffled_adamw_steps_with_clipping_and_a_schedule(tiny, dataset, tmp_path):
    rows = [chat(f"Question {number}? " * (number + 1), f"Answer {number}.") for number in range(5)]
    keys = {"optim": "adamw_torch", "learning_rate": 1e-2, "weight_decay": 0.5, "max_grad_norm": 1, "max_steps": 6}
    keys |= {"lr_scheduler_type": "cosine", "warmup_ratio": 0.3, "global_batch_size": 2, "dataloader_num_workers": 2}
    log = train(2, tiny("qwen3"), tmp_path / "out", sequence_parallel_size=2, **dataset(rows), **keys).log
    curves.assert_follows(log, curves.sft(reference.load(tiny("qwen3")), tiny("qwen3"), shuffled(rows, keys), keys))


def test_no_norm_sees_more_than_a_tile(tiny, dataset, tmp_path):
    keys = dataset(MEDIA_ROWS) | {"freeze_vision_tower": True, "freeze_multi_modal_projector": True}
    result = train(1, tiny("qwen2_5_vl"), tmp_path / "out", watch=watchers.layer_norm_rows_in_small_tiles, **keys)
    assert max(result.watched[0]) == 50 < result.log[0]["tokens"]


def test_the_last_layer_makes_queries_only_for_the_answer(tiny, dataset, tmp_path):
    rows, model = [chat("A question that is longer than a tile. " * 4, "Yes, it is.")], tiny("qwen2")
    result = train(1, model, tmp_path / "out", watch=watchers.query_rows_in_small_tiles, **dataset(rows))
    assert_exact(result, model, reference.sft(model, rows))
    tiles = math.ceil(result.log[0]["tokens"] / 50)
    first, last = ([count for layer, count in result.watched[0] if layer == number][:tiles] for number in (0, 1))
    assert sum(first) == result.log[0]["tokens"] and sum(last) == len("Yes, it is.") + 2


def test_tiles_run_twice_and_the_last_layer_only_at_scored_tokens(tiny, dataset, expected, tmp_path):
    keys = dataset(MEDIA_ROWS) | {"freeze_vision_tower": True, "freeze_multi_modal_projector": True}
    result = train(1, tiny("qwen2_5_vl"), tmp_path / "out", watch=watchers.mlp_rows_in_small_tiles, **keys)
    loss, gradients = expected("qwen2_5_vl")
    assert_exact(result, tiny("qwen2_5_vl"), (loss, {n: g * ("visual" not in n) for n, g in gradients.items()}))
    answers = [message["content"] for row in MEDIA_ROWS for message in row["messages"][1::2]]
    assert max(result.watched[0]) == 50
    assert sum(result.watched[0]) == 2 * (result.log[0]["tokens"] + sum(len(answer) + 2 for answer in answers))
