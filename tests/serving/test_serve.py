"""The command that `mmsp serve` starts vLLM with, and what it says of models that vLLM cannot serve."""

import json
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch

from mmsp import serve
from mmsp.checkpoints.servable import about_serving
from mmsp_models.weights.source import Source
from stock import reference
from stock.layouts import transposed
from support import commands
from support.data import TEXT_ROWS


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    """`printed(*arguments)` gives the variables, the folder and the flags of the command that is printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(serve, "_vllm_version", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        assert serve.main(list(map(str, arguments))) == 0, capsys.readouterr().err
        words = shlex.split(capsys.readouterr().out)
        start = words.index("vllm")
        _, _, folder, *flags = words[start:]
        values = [json.loads(value) if value.startswith("{") else value for value in flags[1::2]]
        assert len(set(flags[::2])) == len(values)
        return dict(word.split("=") for word in words[:start]), folder, dict(zip(flags[::2], values, strict=True))

    return run


@pytest.fixture
def train(tiny, dataset):
    def run(family, folder="run", **keys):
        commands.train(Path(folder), model_name_or_path=tiny(family), max_steps=1, **dataset(TEXT_ROWS) | keys)

    return run


def test_a_long_run_gets_every_flag_that_it_needs(printed, train):
    train("qwen2_5_vl", "my run", finetuning_type="full", rope_scaling="yarn", cutoff_len=200_000, video_maxlen=2048)
    variables, folder, flags = printed("my run")
    assert folder == flags["--served-model-name"] == "my run"
    assert (flags["--host"], variables["VLLM_HOST_IP"], flags["--tokenizer-mode"]) == ("127.0.0.1", "127.0.0.1", "mmsp")
    assert flags["--override-generation-config"] == {"temperature": 0}
    assert int(flags["--max-num-batched-tokens"]) >= 1024 * (256 // 28) ** 2
    assert int(variables["VLLM_MAX_MEDIA_PREPROCESSING_BYTES"]) >= 2 * 4 * 2048 * 256 * 256 * 3
    assert not flags.keys() & {"--additional-config", "--allowed-local-media-path"}
    rope = flags["--hf-overrides"]["text_config"]["rope_parameters"]
    stored = json.loads(Path("my run/config.json").read_bytes())["text_config"]["rope_parameters"]
    assert rope == stored | {"beta_fast": 128, "beta_slow": 4} and "beta_fast" not in stored

    theirs = ["--host", "0.0.0.0", "--hf_overrides", '{"text_config": {"a": 1}}', "--nnodes", "2"]
    variables, _, flags = printed("my run", "video_fps=1", "top_p=0.5", "media_dir=.", *theirs)
    assert (flags["--host"], flags["--nnodes"], flags["--allowed-local-media-path"]) == ("0.0.0.0", "2", ".")
    assert flags["--hf-overrides"] == {"text_config": {"rope_parameters": rope, "a": 1}}
    assert flags["--additional-config"] == {"mmsp": {"video_fps": 1}} and "VLLM_HOST_IP" not in variables
    assert flags["--override-generation-config"] == {"temperature": 0.95, "top_p": 0.5, "top_k": 50}


def test_a_model_that_mmsp_has_not_trained_gets_its_settings_from_the_command(printed, tiny):
    _, folder, flags = printed(tiny("qwen3_vl"), "cutoff_len=300000", "default_system=It's $HOME")
    assert folder == str(tiny("qwen3_vl")) and "--model-class-overrides" not in flags
    assert (
        flags["--additional-config"]["mmsp"].items() >= {"cutoff_len": 300_000, "default_system": "It's $HOME"}.items()
    )
    assert flags["--hf-overrides"] == {"text_config": {"max_position_embeddings": 300_000 + 1024}}


def test_an_adapter_is_merged_once_for_each_state_of_its_weights(printed, train, tiny):
    folders = []
    for rate in (0.1, 0.2):
        train("qwen2", learning_rate=rate, overwrite_output_dir=True)
        folders.append(Path(printed("run")[1]))
        written = folders[-1].stat().st_mtime_ns
        assert printed("run")[1] == str(folders[-1]) and folders[-1].stat().st_mtime_ns == written
        ids = torch.arange(9)[None]
        with_adapter = reference.load_with_adapter(tiny("qwen2"), Path("run"))
        torch.testing.assert_close(reference.load(folders[-1])(ids).logits, with_adapter(ids).logits, atol=1e-4, rtol=0)
    assert not folders[0].exists()
    assert Path(printed("run/checkpoint-1")[1], "model.safetensors").exists()


@pytest.mark.parametrize(
    ("family", "keys", "reason"),
    [
        ("qwen3", {"sliding_window": 4, "max_window_layers": 1}, "only some of its layers have a sliding window"),
        ("qwen2_vl", {"rope_scaling": "linear", "cutoff_len": 100_000}, "no linear rope scaling"),
        ("qwen4", {}, "no class for the model type qwen4"),
    ],
)
def test_what_vllm_cannot_serve_is_said_at_the_start_and_at_export(family, keys, reason, printed, train, capsys):
    train(family, **keys)
    said = capsys.readouterr().err
    assert said.index(reason) < said.index("step 1/1")
    commands.export(Path("export"), output_dir="run")
    assert reason in capsys.readouterr().err
    assert serve.main(["export"]) == 2 and reason in capsys.readouterr().err


def test_vllm_takes_the_place_of_the_process_and_the_users_variables_stay(printed, tiny, monkeypatch, capsys):
    monkeypatch.setattr(serve, "_vllm_version", lambda: "0.37.0")
    monkeypatch.setenv("VLLM_HOST_IP", "10.0.0.1")
    with mock.patch("os.execve") as replace_process:
        serve.main([str(tiny("qwen2")), "--api-key", "secret"])
    _, arguments, variables = replace_process.call_args.args
    assert arguments[-2:] == ["--api-key", "secret"] and variables["VLLM_HOST_IP"] == "10.0.0.1"
    said = capsys.readouterr().err
    assert "made for vLLM 0.36, and this is 0.37.0" in said and "secret" not in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rope_scaling=yarn", "cutoff_len=100000"], "cannot follow rope_scaling"),
        (["media_dir=absent"], "is not a folder"),
        (["--override-generation-config.top_p", "1"], "as one JSON object"),
        (["--override-generation-config", "warm"], "must be followed by a JSON object"),
    ],
)
def test_a_mistake_is_named(arguments, message, printed, tiny, capsys):
    assert serve.main([str(tiny("qwen2")), *arguments]) == 2 and message in capsys.readouterr().err


def test_vllm_reads_only_qwens_own_layout_of_qwen3_vls_experts(tiny, tmp_path):
    (line,) = about_serving(Source(str(tiny("qwen3_vl_moe"))), "sft")
    assert "as transformers 5 saves them" in line
    assert not list(about_serving(Source(str(transposed(tiny("qwen3_vl_moe"), tmp_path / "base"))), "sft"))
