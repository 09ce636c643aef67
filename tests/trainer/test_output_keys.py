"""Keys that show in a run's other files, or in another command, and not in the weights."""

import pytest

from mmsp import plan
from mmsp.checkpoints.output_dir import checkpoints_in
from mmsp.commands.preview.app import serve
from mmsp.commands.verify.check import check
from mmsp.config.keys import LogKeys
from mmsp.errors import UserError
from mmsp.planning.hardware import read_profile
from mmsp.reporting import trackers
from mmsp_models.weights import hub
from support import commands
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import flags


@pytest.fixture
def keys(tiny, dataset):
    return dataset(TEXT_ROWS) | {"model_name_or_path": tiny("qwen3")}


def test_when_to_log_and_to_save(keys, tmp_path):
    keys |= {"global_batch_size": 1, "num_train_epochs": 2, "logging_strategy": "epoch", "save_minutes": 1e-9}
    saved = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmsp.checkpoints.saver.Saver.save_checkpoint", lambda _, step, *rest: saved.append(step))
        log = commands.train(tmp_path / "out", **keys)
    assert [line["current_steps"] for line in log] == [3, 6]
    assert saved == [1, 2, 3, 4, 5, 6]
    log = commands.train(tmp_path / "kept", eval_dataset="rows", eval_strategy="epoch", **keys)
    assert list(checkpoints_in(tmp_path / "kept")) == [6]
    assert [line["current_steps"] for line in log if "eval_loss" in line] == [3, 6]


def test_a_slow_decoder_is_given_up(tiny, dataset, tmp_path):
    with pytest.raises(UserError, match="took longer than decode_timeout"):
        commands.train(tmp_path, model_name_or_path=tiny("qwen2_vl"), decode_timeout=1e-9, **dataset(MEDIA_ROWS[2:]))


def test_where_the_trackers_put_a_run(tmp_path):
    run = trackers.TrackedRun("abc", tmp_path, 0, {})
    keys = LogKeys(
        logging_dir="board", swanlab_logdir="swan", swanlab_run_name="try", swanlab_project="p", swanlab_workspace="w"
    )
    assert trackers._target("tensorboard", keys, run).folder == "board"
    target = trackers._target("swanlab", keys, run)
    assert (target.folder, target.name, target.options) == ("swan", "try", {"project": "p", "workspace": "w"})


def test_each_token_goes_to_its_librarys_variable():
    config = commands.config_of(hf_hub_token="a", ms_hub_token="b", swanlab_api_key="c")
    assert config.secrets == {"HF_TOKEN": "a", "MODELSCOPE_API_TOKEN": "b", "SWANLAB_API_KEY": "c"}


def test_a_model_is_downloaded_at_its_revision_into_its_cache(keys, tmp_path, monkeypatch):
    asked = set()

    def download(name, revision, cache_dir, allow_patterns):
        asked.add((name, revision, cache_dir))
        return keys["model_name_or_path"]

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "list_repo_tree", lambda *_, **__: [])
    on_hub = {"model_name_or_path": "lab/model", "model_revision": "v2", "cache_dir": "cache"}
    commands.train(tmp_path / "out", max_steps=1, **keys | on_hub)
    assert asked == {("lab/model", "v2", "cache")}


@pytest.mark.slow
def test_calibrating_writes_a_profile(keys, tmp_path):
    assert plan.main(flags(keys | {"calibrate": True, "plan_dir": tmp_path})) == 0
    assert read_profile(str(tmp_path / "profile.json")) != read_profile("cpu")


@pytest.mark.slow
def test_the_preview_listens_where_it_is_told(keys, tmp_path, monkeypatch):
    def refuse(_, server_name, server_port, **others):
        raise OSError(f"asked for {server_name}:{server_port}")

    monkeypatch.setattr("gradio.Blocks.launch", refuse)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(UserError, match="asked for localhost:7861"):
        serve(commands.config_of(server_name="localhost", server_port=7861, **keys), tmp_path)


def test_verify_takes_only_some_rows_and_shortens_them(keys):
    seen = []

    def train(config, *_):
        seen.append((config.max_samples, config.cutoff_len))
        raise UserError("enough")

    with pytest.raises(UserError, match="enough"):
        check(commands.config_of(verify_rows=2, verify_cutoff_len=50, **keys), train)
    assert seen == [(2, 50)]
