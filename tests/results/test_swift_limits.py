"""The limits that a command for ms-swift states or leaves open become those of its model."""

import json

import pytest

from mmsp.commands.results.finding import find_answering, find_start
from mmsp.errors import UserError
from support import commands
from support.data import chat


@pytest.mark.parametrize(("family", "side"), [("qwen2_5_vl", 28), ("qwen3_vl", 32)])
def test_tokens_become_the_models_pixels(family, side, tiny):
    limits = {"video_max_token_num": 16, "video_min_token_num": 2, "image_min_token_num": 1}
    stated = commands.config_of(model=tiny(family), image_max_token_num=9, max_pixels=8000, **limits)
    config = find_start(stated).config
    assert (config.video_min_pixels, config.video_max_pixels) == (2 * side**2, 16 * side**2)
    assert (config.image_min_pixels, config.image_max_pixels) == (side**2, min(8000, 9 * side**2))
    assert find_start(config).config.stated() == config.stated()


def test_open_limits_are_those_of_qwen_vl_utils(tiny):
    from qwen_vl_utils import vision_process as utils

    config = find_start(commands.config_of(model=tiny("qwen3_vl"))).config
    areas = [config.image_min_pixels, config.image_max_pixels, config.video_min_pixels, config.video_max_pixels]
    tokens = [
        utils.IMAGE_MIN_TOKEN_NUM,
        utils.IMAGE_MAX_TOKEN_NUM,
        utils.VIDEO_MIN_TOKEN_NUM,
        utils.VIDEO_MAX_TOKEN_NUM,
    ]
    assert areas == [count * 32**2 for count in tokens]
    assert (config.video_fps, config.video_maxlen) == (utils.FPS, utils.FPS_MAX_FRAMES)
    text_config = json.loads((tiny("qwen3_vl") / "config.json").read_text())["text_config"]
    assert config.cutoff_len == text_config["max_position_embeddings"]
    assert find_start(commands.config_of(model=tiny("qwen3_vl"), default_limits="mmsp")).config.cutoff_len == 2048


def test_a_run_drops_long_rows_and_its_result_keeps_its_limits(tiny, dataset, tmp_path, monkeypatch, capsys):
    rows = [chat("Why?", "So."), chat("Why? " * 200, "So."), chat("How?", "Thus.")]
    keys = dataset(rows) | {"model": tiny("qwen2_5_vl"), "torch_dtype": "float32", "num_train_epochs": 1}
    monkeypatch.setenv("FPS_MAX_FRAMES", "6")
    commands.train(tmp_path / "run", max_length=150, **keys)
    said = capsys.readouterr().err
    assert "leaving out 1 row" in said and "2 samples" in said
    with pytest.raises(UserError, match=r"No row .* fits max_length 150"):
        commands.train(tmp_path / "none", max_length=150, truncation_strategy="delete", **keys | dataset(rows[1:2]))

    monkeypatch.setenv("FPS_MAX_FRAMES", "8")
    with pytest.raises(UserError, match=r"Cannot resume.* video_maxlen changed from 6 to 8"):
        commands.train(tmp_path / "run", max_length=150, **keys)
    monkeypatch.delenv("FPS_MAX_FRAMES")
    config = find_answering(commands.config_of(adapters=tmp_path / "run"), refuses_other_base=False).config
    assert (config.cutoff_len, config.video_maxlen) == (150, 6)
