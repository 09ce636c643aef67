"""Writes an export's weights, one tensor at a time, into a folder that `transformers` or peft loads."""

import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from mmsp.checkpoints.export_dir import require_room
from mmsp.checkpoints.format import Checkpoint
from mmsp.checkpoints.sharded import ShardedWeights, is_sharded
from mmsp.progress import Task, working
from mmsp_models.adapters.config import CONFIG_FILE
from mmsp_models.adapters.files import PICKLED_FILE, WEIGHTS_FILE, read_tensors, value_head_file, weights_file
from mmsp_models.adapters.lora import Lora, adapter_name, save_lora
from mmsp_models.adapters.reading import lora_to_merge
from mmsp_models.loading.edited import EditedSource
from mmsp_models.weights.model_config import write_config
from mmsp_models.weights.saving import BASE_CONFIG_FILE, VALUE_HEAD_FILE, save_model
from mmsp_models.weights.source import Source
from mmsp_models.weights.stored import AnyStored, write_weights

_LEAST_VALUE_BYTES = 2  # An export keeps the dtype that it finds, and none is narrower than bf16.


def write_merged(source: EditedSource, made: Path, pickled: bool) -> None:
    """Writes the model with all its adapters merged in. `made` is an empty folder."""
    with working("Reading the weights"):
        tensors = source.tensors
    values = sum(math.prod(stored.shape) for stored in tensors.values())
    require_room(made, values * _LEAST_VALUE_BYTES)
    dtype = ShardedWeights(source.trained.folder).dtype if source.trained else None
    with working("Writing the model", len(tensors), "tensors") as task:
        save_model(source, _read_each(tensors, task), made, dtype, pickled)
    _write_value_head(source.value_head(), made)


def _read_each(tensors: Mapping[str, AnyStored], task: Task) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors.items():
        yield name, tensor.read()
        task.advance()


def write_adapter(base: Source, folder: Path, made: Path, pickled: bool) -> None:
    """Writes the adapter in `folder` as it is, without a checkpoint's optimiser."""
    with working("Writing the adapter"):
        if is_sharded(folder):
            readers = Checkpoint(folder, {}).weights()
            tensors = ((name, read()) for name, read in readers.items() if adapter_name(name))
            save_lora(Lora(ShardedWeights(folder).lora, {}), tensors, base, made)
            _write_value_head({name: read() for name, read in readers.items() if name.startswith("v_head.")}, made)
        else:
            lora_to_merge(folder, base)  # It refuses an adapter that does not suit the base.
            for file in (weights_file(folder), folder / CONFIG_FILE, value_head_file(folder)):
                if file:
                    shutil.copyfile(file, made / file.name)
            if base.has_other_config:
                write_config(base, made / BASE_CONFIG_FILE)
        if pickled and not (made / PICKLED_FILE).exists():
            write_weights(read_tensors(made / WEIGHTS_FILE), made / PICKLED_FILE)


def _write_value_head(head: dict[str, torch.Tensor], made: Path) -> None:
    if head:
        write_weights(head, made / VALUE_HEAD_FILE)
