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
BASE_CONFIG_FILE = "base_config.json"  # Beside an adapter whose base was trained with rope scaling or a window.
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
    """Into an empty folder. `tensors` come under their loaded names and leave in the source's names and layout.

    At most one file's worth is held. With no `dtype` they keep their own. The source's other tensors, which
    `transformers` does not load but another program may, are carried over as they are.
    """
    places, single = dict(source.tensors), PICKLED if pickled else SAFETENSORS
    files: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    held_bytes = total_bytes = 0

    def flush() -> None:
        write_weights(held, folder / f"partial-{len(files)}{single.suffix}")
        files.append(list(held))
        held.clear()

    def every_tensor() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            if name in places:  # A tied head is stored only if the source stores it.
                yield from places.pop(name).as_stored(tensor.detach().to("cpu", dtype))
        for place in places.values():
            yield from place.as_stored(place.read())

    for name, tensor in every_tensor():
        if held_bytes >= _FILE_BYTES:
            flush()
            held_bytes = 0
        held[name] = tensor.clone(memory_format=torch.contiguous_format)
        held_bytes, total_bytes = held_bytes + tensor.nbytes, total_bytes + tensor.nbytes
    flush()
    _publish(files, total_bytes, folder, single)
    write_config(source, folder / "config.json", dtype)
    if (source.folder / VALUE_HEAD_FILE).is_file():
        shutil.copyfile(source.folder / VALUE_HEAD_FILE, folder / VALUE_HEAD_FILE)


def _publish(files: list[list[str]], total_bytes: int, folder: Path, single: Path) -> None:
    """A file's name holds the number of files, which is known only now."""
    weight_map: dict[str, str] = {}
    for number, names in enumerate(files):
        file = single.stem + f"-{number + 1:05}-of-{len(files):05}" * (len(files) > 1) + single.suffix
        (folder / f"partial-{number}{single.suffix}").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(files) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / f"{single}.index.json").write_text(json.dumps(index, indent=2))


def copy_model_files(source: Source, folder: Path) -> None:
    """The tokenizer, processor, chat template and generation config, byte for byte."""
    for pattern in _MODEL_FILES:
        for file in source.folder.glob(pattern):
            if file.is_file():
                shutil.copyfile(file, folder / file.name)
