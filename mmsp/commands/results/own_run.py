"""Decides whether the run in `output_dir` is the one that a config stands for, by what that run started from."""

from pathlib import Path
from typing import Any

from mmsp.checkpoints.format import MANIFEST
from mmsp.checkpoints.model_record import read_record
from mmsp.checkpoints.output_dir import read_run
from mmsp.checkpoints.stacking import identify_weights, is_whole_model
from mmsp.commands.results.locating import Stack, is_same_place, locate, named_model, saved_model, sits_on_a_base
from mmsp.config import Config
from mmsp.config.keys import ModelKeys
from mmsp.errors import UserError
from mmsp_models.errors import ModelError


def run_of(config: Config, refuses_other_base: bool) -> Path | None:
    """Returns the model of the run in `output_dir`, unless the config names one that the run did not start from."""
    folder = Path(config.output_dir)
    run = read_run(folder) if config.output_dir else {}
    if config.output_dir and (not run or (folder / MANIFEST).exists()):
        return _result_in(folder, config, refuses_other_base)
    if not (run and run["config"]["do_train"]):
        return None
    began = ModelKeys.model_construct(**run["config"])
    if _has_same_places(config.model_name_or_path, config.adapters, began):  # They need not exist any more.
        return saved_model(folder)
    named = locate(named_model(config), config.adapters)
    if not _has_same_adapters(named, began, run):
        return None
    if _has_same_places(named.base.name, list(named.adapters), began) or _has_same_base(named, began, run, folder):
        return saved_model(folder)
    if refuses_other_base and not read_record(named.base.folder):
        names = " and ".join([named.base.name, *named.adapters])
        raise UserError(
            f"The run in output_dir {folder} was not trained on what is now {names}. To use that run, set "
            "model_name_or_path to the model that it was trained on. To use this model, choose another output_dir."
        )
    return None


def _result_in(folder: Path, config: Config, refuses_other_base: bool) -> Path | None:
    """Returns `folder` if it is an export or a checkpoint, unless the config names a trained model of its own."""
    if not (is_whole_model(folder) or sits_on_a_base(folder)):
        return None
    if not (config.model_name_or_path or config.adapters):
        return folder
    named = locate(named_model(config), config.adapters)
    if named.adapters or read_record(named.base.folder) or is_same_place(named.base.name, folder):
        return None
    if sits_on_a_base(folder):  # Its base is checked against the named one later.
        return folder
    if refuses_other_base:
        raise UserError(
            f"output_dir {folder} holds a model, and model_name_or_path names another. To use the first, give it as "
            "model_name_or_path. To use the second, choose another output_dir."
        )
    return None


def _has_same_places(model: str, adapters: list[str], began: ModelKeys) -> bool:
    """The config may leave out what the run started from, as that of an earlier stage does."""
    if model and not is_same_place(model, began.model_name_or_path):
        return False
    return not adapters or (len(adapters) == len(began.adapters) and all(map(is_same_place, adapters, began.adapters)))


def _has_same_adapters(named: Stack, began: ModelKeys, run: dict[str, Any]) -> bool:
    if not named.adapters:
        return True
    if len(named.adapters) != len(began.adapters):
        return False
    digests = {run.get("identity", {}).get("the adapter"), *run.get("model", {}).get("includes", ())}
    for name, folder, recorded in zip(named.adapters, named.folders, began.adapters, strict=True):
        if not (is_same_place(name, recorded) or identify_weights(folder) in digests):
            return False
    return True


def _has_same_base(named: Stack, began: ModelKeys, run: dict[str, Any], folder: Path) -> bool:
    if "base" not in run:  # The first runs recorded no digests, so any model that mmsp did not train may be the base.
        return not read_record(named.base.folder)
    trained = saved_model(folder)
    if named.adapters:
        merged = named.adapters[: len(began.merged_adapters)]
    elif is_whole_model(trained):
        merged = tuple(began.merged_adapters)
    else:
        merged = locate(named.base, [str(trained)]).adapters[:-1]
    try:
        return not Stack(named.base, merged).differences_from(run["base"], trained)
    except ModelError:  # The run's tokens or adapters do not even suit this model.
        return False
