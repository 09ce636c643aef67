"""Lays a run's trained tensors over its base, one tensor at a time, into a folder that `transformers` loads."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from mmsp.config import Config
from mmsp.errors import UserError
from mmsp.trainer.checkpoints import read_checkpoint
from mmsp.trainer.output import checkpoints_in, read_run
from mmsp.trainer.policy import open_source
from mmsp_models.lora import WEIGHTS_FILE, adapter_name, fetch_adapter, lora_scales, stored_lora
from mmsp_models.saving import VALUE_HEAD_FILE, copy_companions, save_model
from mmsp_models.source import Source
from mmsp_processors.media import MediaLimits

Readers = dict[str, Callable[[], torch.Tensor]]
_FROM_THE_RUN = ("model_name_or_path", "model_revision", "rope_scaling", "cutoff_len", *MediaLimits.__annotations__)


def _find(config: Config) -> Path:
    if isinstance(config.resume_from_checkpoint, str):
        return Path(config.resume_from_checkpoint)
    if config.output_dir and read_run(folder := Path(config.output_dir)):
        run, checkpoints = read_run(folder), checkpoints_in(folder)
        if run["files"] and run["step"] >= max(checkpoints, default=0):
            return folder
        if checkpoints:
            return checkpoints[max(checkpoints)]
        raise UserError(f"output_dir {folder} holds neither a finished model nor a checkpoint.")
    if config.adapter_name_or_path:
        return fetch_adapter(config.adapter_name_or_path, config.cache_dir)
    if config.model_name_or_path and read_run(Path(config.model_name_or_path)):
        return Path(config.model_name_or_path)
    raise UserError(
        "There is nothing to export. Set resume_from_checkpoint, a run's output_dir, or adapter_name_or_path."
    )


def _trained(folder: Path, base: Source) -> Readers:
    """By the names of a loaded model, with LoRA's as in an adapter's file."""
    if (folder / WEIGHTS_FILE).exists():
        readers: Readers = {name: value.detach for name, value in stored_lora(folder, base, 0.0).values.items()}
    elif (folder / "config.json").exists():
        model = Source(str(folder))
        readers = {name: partial(model.read, name) for name in model.tensors}
    elif isinstance(checkpoint := read_checkpoint(folder), str):
        raise UserError(f"{folder} is no whole checkpoint, adapter or model: {checkpoint}.")
    else:
        named = {
            name.removeprefix("adapter.").removeprefix("model."): read for name, read in checkpoint.weights().items()
        }
        return {adapter_name(name) or name: read for name, read in named.items()}
    head = load_file(folder / VALUE_HEAD_FILE) if (folder / VALUE_HEAD_FILE).exists() else {}
    return readers | {name: value.detach for name, value in head.items()}


def _merged(
    base: Source, trained: Readers, scale: Callable[[str], float] | None, untied: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    embedding = next(name for name in base.tensors if name.endswith("embed_tokens.weight"))
    for name in dict.fromkeys([*base.tensors, *["lm_head.weight"] * untied]):
        original, module = base.read(base.stored_as(name)), name.removesuffix(".weight")
        key = embedding if name == "lm_head.weight" and base.config.tie_word_embeddings and not untied else name
        value = trained[key]() if key in trained else original
        if scale and f"{module}.lora_A.weight" in trained:
            value = (
                value.float()
                + scale(module)
                * trained[f"{module}.lora_B.weight"]().float()
                @ trained[f"{module}.lora_A.weight"]().float()
            )
        if value.shape != original.shape:
            raise UserError(f"{name} has another shape in {base.name}, so that is not the model that was trained.")
        yield name, value.to(original.dtype)


def _save_media_settings(config: Config, folder: Path) -> None:
    from transformers import AutoProcessor

    if any(folder.glob("*processor_config.json")):
        processor: Any = AutoProcessor.from_pretrained(folder)
        for kind, part in (("image", processor.image_processor), ("video", processor.video_processor)):
            least, most = (getattr(config, f"{kind}_{end}_pixels") for end in ("min", "max"))
            # Qwen3-VL's processor limits a video's frames together.
            frames = config.video_maxlen if kind == "video" and "Qwen3" in type(part).__name__ else 1
            part.size = {"shortest_edge": min(least, most), "longest_edge": most * frames}
        processor.video_processor.fps, processor.video_processor.max_frames = config.video_fps, config.video_maxlen
        for stale in folder.glob("*processor_config.json"):
            stale.unlink()
        processor.save_pretrained(folder)
        processor.image_processor.save_pretrained(folder)  # Where older loaders look.


def export(config: Config) -> Path:
    """Returns the folder that it read. `export_dir` gets its name only when it is whole."""
    target, folder = Path(config.export_dir or ""), _find(config)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"export_dir {target} is not empty. Choose another.")
    run = read_run(folder).get("config", {})
    keys = {key: run[key] for key in _FROM_THE_RUN if key in run}
    if config.model_name_or_path and Path(config.model_name_or_path).resolve() != folder.resolve():
        keys["model_name_or_path"] = config.model_name_or_path  # The base may have moved.
    config = config.model_copy(update=keys)
    config.require("model_name_or_path")
    base = open_source(config)
    trained, is_lora = _trained(folder, base), (folder / "adapter_config.json").exists()
    modules = {name.rpartition(".")[0] for name in (*base.tensors, "lm_head.weight", "v_head.summary.weight")}
    if strange := [name for name in trained if name.rpartition(".")[0].split(".lora_")[0] not in modules]:
        raise UserError(f"{folder} has {strange[0]}, for which {base.name} has no place.")
    # peft trains its own copy of an embedding or head, which parts them.
    untied = (
        is_lora
        and base.config.tie_word_embeddings
        and any(name.endswith(("embed_tokens.weight", "lm_head.weight")) for name in trained)
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, suffix=".tmp") as scratch:
        (made := Path(scratch) / "model").mkdir()
        save_model(base, _merged(base, trained, lora_scales(folder) if is_lora else None, untied), made, None, untied)
        copy_companions(base, made)
        if head := {name: read() for name, read in trained.items() if name.startswith("v_head.")}:
            save_file(head, made / VALUE_HEAD_FILE, metadata={"format": "pt"})
        if run or config.model_fields_set & MediaLimits.__annotations__.keys():
            _save_media_settings(config, made)
        made.replace(target)
    return folder
