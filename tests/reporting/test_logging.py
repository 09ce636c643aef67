"""The keys that choose the log's lines, and the trackers that get them."""

import json
import os
from functools import partial

import pytest

from mmsp.commands.assembly import make_sampler, open_source
from mmsp.config import load_config
from support.data import TEXT_ROWS, chat
from support.runs import train


@pytest.mark.ranks
def test_the_first_step_the_tokens_seen_and_local_trackers(tiny, dataset, tmp_path, monkeypatch):
    places = {"MLFLOW_TRACKING_URI": f"file:{tmp_path}/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    places |= {"MLFLOW_DISABLE_TELEMETRY": "true", "SWANLAB_SAVE_DIR": str(tmp_path / "swanlab")}
    keys = dataset(TEXT_ROWS) | {"learning_rate": 0.01, "logging_steps": 3, "logging_first_step": True, "save_steps": 3}
    keys |= {"include_num_input_tokens_seen": True, "report_to": "mlflow", "run_name": "first"}
    keys |= {"use_swanlab": True, "swanlab_mode": "offline", "watch": partial(set_environment, places)}
    train(1, tiny("qwen2"), tmp_path / "out", max_steps=3, **keys)
    result = train(1, tiny("qwen2"), tmp_path / "out", max_steps=4, **keys)
    seen = {line["current_steps"]: line["num_input_tokens_seen"] for line in result.log}
    assert seen == {step: step * result.log[0]["tokens"] for step in (1, 3, 4)}
    for name in ("trainer_state.json", "train_results.json"):
        assert json.loads((result.folder / name).read_text())["num_input_tokens_seen"] == seen[4]
    (losses,) = (tmp_path / "mlruns").glob("*/*/metrics/loss")  # The resumed run is the same one.
    logged = [line.split()[1:3] for line in losses.read_text().splitlines()]
    assert logged == [[str(line["loss"]), str(line["current_steps"])] for line in result.log]
    assert any(b"train/loss" in file.read_bytes() for file in (result.folder / "swanlog").rglob("*.swanlab"))


def set_environment(variables):
    os.environ.update(variables)


def test_all_is_the_trackers_that_are_installed():
    assert load_config(report_to="all").trackers == ["tensorboard", "wandb", "swanlab", "mlflow"]


def test_data_seed_alone_chooses_the_order(tiny, dataset):
    keys = dataset([chat(str(number), "Yes") for number in range(9)]) | {"model_name_or_path": str(tiny("qwen2"))}

    def order(**seeds):
        config = load_config(global_batch_size=1, num_train_epochs=1, **keys, **seeds)
        return [records[0].row for records, _ in make_sampler(config, open_source(config), 1).training_rows()]

    assert order(seed=1, data_seed=0) == order(seed=0) != order(seed=1)
