"""Writes a Hugging Face folder from tensors that arrive one at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from mmsp_models.weights.model_config import write_config
from mmsp_models.weights.source import PICKLED, SAFETENSORS, Source
from mmsp_models.weights.stored import write_weights

VALUE_HEAD_FILE = "value_head.safetensors"
BASE_CONFIG_FILE = "base_config.json"  # It lies beside an adapter that was trained with rope scaling or a window.
_FILE_BYTES = 4 * 2**30
_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
_MODEL_FILES = (*_TOKENIZER_FILES, "chat_template.*", "*processor_config.json", "generation_config.json")


def save_model(
    source: Source,
    tensors: Iterable[tuple[str, torch.Tensor]],
    folder: Path,
    dtype: torch.dtype | None,
    pickled: bool = False,
) -> None:
    """Writes a model into an empty folder. `tensors` come under their loaded names, and leave in the source's layout.

    At most one file's worth is held. With no `dtype` they keep their own. The source's other tensors, which
    `transformers` does not load but another program may, are carried over as they are.
    """
    single_file = PICKLED if pickled else SAFETENSORS
    names_by_file: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    pending_bytes = 0
    total_bytes = 0

    def flush() -> None:
        write_weights(pending, folder / f"partial-{len(names_by_file)}{single_file.suffix}")
        names_by_file.append(list(pending))
        pending.clear()

    for name, tensor in _in_stored_layout(source, tensors, dtype):
        if pending_bytes >= _FILE_BYTES:
            flush()
            pending_bytes = 0
        pending[name] = tensor.clone(memory_format=torch.contiguous_format)
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    _publish(names_by_file, total_bytes, folder, single_file)
    write_config(source, folder / "config.json", dtype)
    if (source.folder / VALUE_HEAD_FILE).is_file():
        shutil.copyfile(source.folder / VALUE_HEAD_FILE, folder / VALUE_HEAD_FILE)


def _in_stored_layout(
    source: Source, tensors: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype | None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors under the source's names and in its layout, and then the source's that were not among them."""
    unwritten = dict(source.tensors)
    for name, tensor in tensors:
        if name in unwritten:  # A tied head is stored only if the source stores it.
            yield from unwritten.pop(name).as_stored(tensor.detach().to("cpu", dtype))
    for stored in unwritten.values():
        yield from stored.as_stored(stored.read())


def _publish(names_by_file: list[list[str]], total_bytes: int, folder: Path, single_file: Path) -> None:
    """Gives the files their final names, which hold the number of files, and writes the index if there are several."""
    count = len(names_by_file)
    suffix = single_file.suffix
    if count == 1:
        (folder / f"partial-0{suffix}").rename(folder / single_file)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(names_by_file):
        file = f"{single_file.stem}-{number + 1:05}-of-{count:05}{suffix}"
        (folder / f"partial-{number}{suffix}").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / f"{single_file}.index.json").write_text(json.dumps(index, indent=2))


def copy_model_files(source: Source, folder: Path) -> None:
    """Copies the tokenizer, the processor, the chat template and the generation config, byte for byte."""
    for pattern in _MODEL_FILES:
        for file in source.folder.glob(pattern):
            if file.is_file():
                shutil.copyfile(file, folder / file.name)
