"""Lays a run's trained tensors over its base, one tensor at a time, into a folder that `transformers` loads."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mmsp.checkpoints.export_dir import require_room
from mmsp.checkpoints.format import MANIFEST, Checkpoint, newest_whole, read_checkpoint
from mmsp.checkpoints.identity import differences, identify_source
from mmsp.checkpoints.output_dir import checkpoints_in, is_finished, read_run
from mmsp.config.keys import ModelKeys, OutputKeys
from mmsp.console import say
from mmsp.errors import UserError
from mmsp.progress import Task, working
from mmsp.serving.companions import Companions
from mmsp_models.adapters.config import CONFIG_FILE, read_lora_config
from mmsp_models.adapters.lora import PICKLED_FILE, WEIGHTS_FILE, Lora, adapter_name, fetch_adapter, save_lora
from mmsp_models.adapters.merging import overlay, unties
from mmsp_models.adapters.reading import lora_to_merge
from mmsp_models.weights.model_config import write_config
from mmsp_models.weights.saving import BASE_CONFIG_FILE, VALUE_HEAD_FILE, save_model
from mmsp_models.weights.source import Source, read_settings
from mmsp_models.weights.stored import AnyStored, write_weights

Readers = dict[str, Callable[[], torch.Tensor]]
_LEAST_VALUE_BYTES = 2  # An export keeps the dtype that it finds, and none is narrower than bf16.


def find_trained(output: OutputKeys, model: ModelKeys) -> Path:
    if isinstance(output.resume_from_checkpoint, str):
        return Path(output.resume_from_checkpoint)
    if output.output_dir and read_run(folder := Path(output.output_dir)):
        checkpoints = checkpoints_in(folder)
        if checkpoints and not is_finished(folder):
            return newest_whole(list(checkpoints.values())).folder
        if read_run(folder)["files"]:
            return folder
        raise UserError(f"output_dir {folder} holds neither a finished model nor a checkpoint.")
    if model.adapter_name_or_path:
        return fetch_adapter(model.adapters[-1], model.cache_dir)
    if model.model_name_or_path and read_run(Path(model.model_name_or_path)):
        return Path(model.model_name_or_path)
    raise UserError("Nothing to export. Set resume_from_checkpoint, a run's output_dir, or adapter_name_or_path.")


def check_base(base: Source, folder: Path, is_asked: bool) -> None:
    """`is_asked` says that the user has named both an adapter and a base, which may be another on purpose."""
    recorded = read_run(folder).get("base")
    if recorded and (changed := differences(recorded, identify_source(base))):
        message = f"{folder} was not trained on what is now {base.name}: {' and '.join(changed)} changed since."
        if not is_asked:
            raise UserError(f"{message} Set model_name_or_path to the model that it was trained on.")
        say(f"Warning: {message}")


def check_new_tokens(base: Source, folder: Path) -> None:
    """For an adapter that a run goes on with."""
    run, known = read_run(folder).get("config", {}), base.tokenizer.get_vocab()
    for key in ("add_tokens", "add_special_tokens"):
        if any(token not in known for token in run.get(key, ())):
            raise UserError(f"{folder} was trained with {key}: {','.join(run[key])}. Set that here too.")
    if not run:
        added = [token["content"] for token in read_settings(folder / "tokenizer.json").get("added_tokens", ())]
        if lacking := [token for token in added if token not in known]:
            say(
                f"Warning: the tokenizer of {folder} has tokens that the model's lacks: {','.join(lacking)}. "
                "If it was trained with them, list them in add_tokens or add_special_tokens."
            )


def _trained(folder: Path, base: Source) -> tuple[Readers, Any]:
    """By the names of a loaded model, with LoRA's as in an adapter's file. Also peft's config, if there is one."""
    is_plain = any((folder / name).exists() for name in (WEIGHTS_FILE, "config.json"))
    checkpoint = read_checkpoint(folder) if (folder / MANIFEST).exists() or not is_plain else None
    if isinstance(checkpoint, str):
        raise UserError(f"{folder} is not a complete checkpoint, adapter or model: {checkpoint}.")
    if (folder / WEIGHTS_FILE).exists():
        lora = lora_to_merge(folder, base)
        readers: Readers = {name: value.detach for name, value in lora.values.items()}
        config = lora.config
    elif checkpoint and checkpoint.manifest["kinds"]:
        config = read_lora_config(folder, to_train=False) if (folder / CONFIG_FILE).exists() else None
        return {adapter_name(name) or name: read for name, read in checkpoint.weights().items()}, config
    else:
        model = Source(str(folder))
        readers, config = {name: partial(model.read, name) for name in model.tensors}, None
    head = load_file(folder / VALUE_HEAD_FILE) if (folder / VALUE_HEAD_FILE).exists() else {}
    return readers | {name: value.detach for name, value in head.items()}, config


def _write_adapter(base: Source, folder: Path, lora: Any, made: Path) -> None:
    if not (folder / WEIGHTS_FILE).exists():  # A checkpoint of format version 1 has only its sharded files.
        readers = Checkpoint(folder, {}).weights()
        return save_lora(
            Lora(lora, {}), ((name, readers[name]()) for name in readers if adapter_name(name)), base, made
        )
    for name in (WEIGHTS_FILE, CONFIG_FILE):
        shutil.copyfile(folder / name, made / name)
    if base.has_other_config:
        write_config(base, made / BASE_CONFIG_FILE)


def export_into(made: Path, base: Source, folder: Path, companions: Companions, merges: bool, pickled: bool) -> None:
    """`folder` is a checkpoint, an adapter or a model. `made` is an empty folder for the result."""
    with working(f"Reading {folder}"):
        trained, lora = _trained(folder, base)
    if not (merges or lora):
        raise UserError(f"export_adapter is set, and {folder} holds no LoRA adapter. Remove that key.")
    if merges:
        tensors = overlay(base, trained, lora, folder)
        values = sum(math.prod(stored.shape) for stored in base.tensors.values())
        require_room(made, values * _LEAST_VALUE_BYTES)
        untied = bool(lora and unties(base, trained))
        with working("Writing the model", len(tensors), "tensors") as task:
            save_model(base, _read_each(tensors, task), made, None, untied, pickled)
    else:
        with working("Writing the adapter"):
            _write_adapter(base, folder, lora, made)
            if pickled:
                write_weights(load_file(made / WEIGHTS_FILE), made / PICKLED_FILE)
    companions.write(made)
    if head := {name: read() for name, read in trained.items() if name.startswith("v_head.")}:
        write_weights(head, made / VALUE_HEAD_FILE)


def _read_each(tensors: Mapping[str, AnyStored], task: Task) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors.items():
        yield name, tensor.read()
        task.advance()
