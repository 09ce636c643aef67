"""`output_dir`: one run at a time, and a record of what that run is and what it wrote."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmsp.config import Config
from mmsp.errors import UserError

RUN_FILE = "mmsp_run.json"
RUN_VERSION = 1
_LIBRARIES = ("mmsp", "torch", "transformers", "peft", "deepspeed", "av", "pillow", "flash-attn")
_REPORTS = ("trainer_log.jsonl", "trainer_state.json", "training_loss.png", "reference_sums.npz")
_RESULTS = ("train_results.json", "eval_results.json", "all_results.json")
_SCRATCH = re.compile(r"(checkpoint-\d+|final|removed)\.tmp")


def write_json(path: Path, value: Any) -> None:
    """Whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(value, indent=1))
    partial.replace(path)


def read_run(folder: Path) -> dict[str, Any]:
    """Empty for a folder that mmsp did not write."""
    try:
        return json.loads((folder / RUN_FILE).read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise UserError(f"{folder / RUN_FILE} is damaged: {error}.") from None


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = [(re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in folder.glob("checkpoint-*")]
    return dict(sorted((int(match[1]), path) for match, path in found if match and path.is_dir()))


def remove_folder(path: Path) -> None:
    """It loses its name first, so that no half of it is ever mistaken for a checkpoint."""
    shutil.rmtree(path.with_name("removed.tmp"), ignore_errors=True)
    shutil.rmtree(path.rename(path.with_name("removed.tmp")))


@contextmanager
def claim(config: Config, model_folder: Path) -> Iterator[None]:
    """For the first rank. The lock ends with its process, however that ends."""
    folder = Path(config.output_dir)
    if folder.resolve() == model_folder.resolve():
        raise UserError(f"output_dir {folder} is the model's own folder. Choose another.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "mmsp.lock", blocking=False).acquire()
    except Timeout:
        raise UserError(f"Another run is using output_dir {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}.") from None
    with lock:
        has_model, has_checkpoints = any(folder.glob("*config.json")), bool(checkpoints_in(folder))
        if (has_model or has_checkpoints) and not read_run(folder):
            raise UserError(
                f"output_dir {folder} holds a model or checkpoints that mmsp did not write. Choose another."
            )
        resumes = config.resume_from_checkpoint not in (None, False) or (
            has_checkpoints and config.resume_from_checkpoint is None
        )
        if (has_model or has_checkpoints) and not (config.overwrite_output_dir or resumes):
            raise UserError(f"output_dir {folder} already holds a run. Choose another, or set overwrite_output_dir.")
        yield


def begin(config: Config) -> None:
    """Once the config has proved sound: clears away what an earlier run left, and records this one."""
    folder = Path(config.output_dir)
    earlier = read_run(folder)
    files = earlier.get("files", [])
    for path in folder.iterdir() if earlier else ():
        if _SCRATCH.fullmatch(path.name):
            shutil.rmtree(path)
    if earlier and config.overwrite_output_dir and not config.resume_from_checkpoint:
        if config.adapter_name_or_path and Path(config.adapter_name_or_path).resolve() == folder.resolve():
            raise UserError(f"output_dir {folder} is the adapter's own folder. Choose another.")
        for path in checkpoints_in(folder).values():
            if (path / RUN_FILE).exists():
                remove_folder(path)
        for name in (*files, *_REPORTS, *_RESULTS):
            (folder / Path(name).name).unlink(missing_ok=True)
        files = []
    keys = config.model_dump(mode="json")
    if Path(config.model_name_or_path).is_dir():
        keys["model_name_or_path"] = os.path.abspath(config.model_name_or_path)
    versions = {name: found[0].version for name in _LIBRARIES if (found := list(metadata.distributions(name=name)))}
    write_json(folder / RUN_FILE, {"version": RUN_VERSION, "config": keys, "libraries": versions, "files": files})


def publish(scratch: Path) -> None:
    """Moves a finished model's files up into `output_dir`, in place of an earlier one's, the config last."""
    folder, names = (
        scratch.parent,
        sorted(os.listdir(scratch), key=lambda name: name in ("config.json", "adapter_config.json")),
    )
    run = read_run(folder)
    for name in reversed(run["files"]):
        (folder / Path(name).name).unlink(missing_ok=True)
    write_json(folder / RUN_FILE, run | {"files": names})
    for name in names:
        (scratch / name).replace(folder / name)
    scratch.rmdir()
