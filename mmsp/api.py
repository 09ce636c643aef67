"""The public Python interface. Everything in `__all__` keeps working in later releases."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmsp import export as exporting
from mmsp import predict as predicting
from mmsp import train as training
from mmsp.commands.calling import Callback, call, notify_all
from mmsp.config import Config
from mmsp.config.parsing import load_for_command
from mmsp.config.paths import check_paths
from mmsp.data.given_rows import as_dataset_names
from mmsp.distributed.caller import CALLBACK
from mmsp.distributed.environment import prepare_environment
from mmsp.distributed.launch import is_rank
from mmsp.errors import USER_ERRORS, UserError
from mmsp.events import Event, PredictResult, TrainResult
from mmsp.scoring.folder import ANSWERS, read_lines

if TYPE_CHECKING:
    import numpy as np
    from transformers import BatchFeature

__all__ = [
    "USER_ERRORS",
    "Config",
    "Event",
    "PredictResult",
    "RankShare",
    "TrainResult",
    "export",
    "load_config",
    "model_inputs",
    "predict",
    "shard_sample",
    "train",
]
ConfigOrPath = Config | str | os.PathLike[str] | None
_DATASET_KEYS = ("dataset", "eval_dataset", "val_dataset")


def load_config(path: ConfigOrPath = None, /, **keys: Any) -> Config:
    """Returns the keys of a YAML file or of another config, if any, with `keys` on top.

    `dataset` and `eval_dataset` may be rows, and `eval_metrics` and `reward_funcs` may hold functions.
    """
    return _load("train", path, keys)


def _load(command: str, config: ConfigOrPath, keys: dict[str, Any]) -> Config:
    values = {key: _plain(key, value) for key, value in keys.items()}
    if not isinstance(config, Config):
        return load_for_command(command, config, values)
    if not values:
        return config
    kept = [key for key in Config.model_fields if key in config.model_fields_set and key not in values]
    return load_for_command(command, None, {key: getattr(config, key) for key in kept} | values)


def _plain(key: str, value: Any) -> Any:
    """Returns a value as a config file would have it."""
    if key in _DATASET_KEYS:
        return as_dataset_names(key, value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _prepared(command: str, config: ConfigOrPath, keys: dict[str, Any]) -> Config:
    loaded = _load(command, config, keys)
    check_paths(loaded, command)
    os.environ.update(loaded.secrets)
    prepare_environment()
    return loaded


def train(config: ConfigOrPath = None, *, callbacks: Sequence[Callback] | Callback = (), **keys: Any) -> TrainResult:
    """Trains as `mmsp train` does. It joins a launcher's world, or else starts its own ranks if it needs several.

    Each callback gets each `Event` in this process. If it returns True, the run ends there and saves its model.
    """
    loaded = _prepared("train", config, keys)
    if loaded.only_predicts:
        predicted = predict(loaded)
        return TrainResult(predicted.folder, predicted.metrics, best_checkpoint=None)
    training.check(loaded)
    listed = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    for callback in listed:
        if not callable(callback):
            raise UserError(f"callbacks holds a {type(callback).__name__}. A callback is a function of one api.Event.")
    functions = {CALLBACK: partial(notify_all, listed)} if listed else {}
    work = partial(training.run_rank, restart=None, notify=functions.get(CALLBACK))
    result = call(loaded, "train", work, functions)
    state = result.folder / "trainer_state.json"  # A node that does not share the folder has none.
    return replace(result, log=json.loads(state.read_bytes())["log_history"]) if state.exists() else result


def predict(config: ConfigOrPath = None, **keys: Any) -> PredictResult:
    """Answers and scores as `mmsp predict` does, with the same ways of getting ranks as `train`."""
    loaded = _prepared("predict", config, keys)
    predicting.check(loaded)
    result = call(loaded, "predict", predicting.run_rank, functions={})
    answers = result.folder / ANSWERS  # A node that does not share the folder has none.
    return replace(result, answers=read_lines(answers)) if answers.exists() else result


def export(config: ConfigOrPath = None, **keys: Any) -> Path:
    """Exports as `mmsp export` does, and returns `export_dir`. Under a launcher the others wait for the first rank."""
    loaded = _prepared("export", config, keys)
    loaded.require("export_dir")
    if is_rank():
        exporting.export_on_first_rank(loaded)
    else:
        exporting.export(loaded)
    return Path(loaded.export_dir or "")


def model_inputs(
    model: str | os.PathLike[str], messages: Sequence[Any], *, tools: Sequence[Any] | None = None, **keys: Any
) -> "BatchFeature":
    """Returns what a `transformers` model's `generate` takes for these messages, exactly as training would have it.

    `model` is any result of mmsp, whose trained settings apply unless `keys` override them.
    """
    from mmsp.commands.answer.stock_inputs import stock_inputs

    return stock_inputs(_prepared("chat", None, {"model_name_or_path": model} | keys), messages, tools)


@dataclass(frozen=True, eq=False)
class RankShare:
    """One rank's part of a sample."""

    places: "np.ndarray"  # [tokens]: where each stands in the whole sample.
    ids: "np.ndarray"  # [tokens]
    targets: "np.ndarray"  # [tokens]: the next token where that is supervised, else -100.
    positions: "np.ndarray"  # [3, tokens]: rope's t, h and w.
    media: list[tuple[tuple[str, ...], tuple[int, ...]]]  # Files, and which of their frame pairs to decode.


def shard_sample(config: Config, row: int = 0) -> list[RankShare]:
    """Divides a row of the first dataset among `sequence_parallel_size` ranks. It decodes nothing."""
    from mmsp.commands.assembly import make_preprocessor, open_source
    from mmsp.commands.preview.inspection import inspect_record
    from mmsp.commands.preview.rows import RowReader
    from mmsp.commands.results.finding import find_start

    config.require("dataset")
    os.environ.update(config.secrets)
    config = find_start(config).config
    source = open_source(config)
    name = config.dataset[0]
    with tempfile.TemporaryDirectory() as scratch:
        found = RowReader(make_preprocessor(config, source), name, Path(scratch)).rows([row])[row]
    if found.fault:
        raise UserError(f"{name} row {row}: {found.fault}.")
    view = inspect_record(config, source, found.records[0])
    sample = view.sample
    shares = []
    for rank in view.ranks:
        places = rank.selection.places
        media = [(item.sources, frame_pairs) for item, frame_pairs in rank.selection.frame_pairs]
        shares.append(RankShare(places, sample.ids[places], sample.targets[places], sample.positions[:, places], media))
    return shares
