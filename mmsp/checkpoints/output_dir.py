"""`output_dir`: one run at a time, and a record of what that run is and what it wrote."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmsp.checkpoints.reference_sums import REFERENCE_FILE
from mmsp.config.keys import OutputKeys
from mmsp.console import say
from mmsp.errors import UserError, writing
from mmsp_processors.store.folder import StoreFolder
from mmsp_processors.store.reading import Store

RUN_FILE = "mmsp_run.json"
RUN_VERSION = 1
LOG_FILE, STATE_FILE, PLOT_FILE = "trainer_log.jsonl", "trainer_state.json", "training_loss.png"
LOG_STATE_FILE, HELD_OUT_FILE, ANSWERS_FILE = "log_state.json", "held_out_rows.jsonl", "mmsp_answers.jsonl"
PREDICTION_FILES = ("generated_predictions.jsonl", "predict_results.json")
_LIBRARIES = ("mmsp", "torch", "transformers", "peft", "deepspeed", "av", "pillow", "flash-attn")
_REPORTS = (LOG_FILE, STATE_FILE, PLOT_FILE, REFERENCE_FILE, HELD_OUT_FILE, ANSWERS_FILE, *PREDICTION_FILES)
_RESULTS = ("train_results.json", "eval_results.json", "all_results.json")
_SCRATCH = re.compile(r"(checkpoint-\d+|final|removed)\.tmp")


def write_json(path: Path, value: Any) -> None:
    """Whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    with writing(path):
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


def is_finished(folder: Path) -> bool:
    """Whether the model in it is the outcome of its run, which has not gone on since."""
    run = read_run(folder)
    is_there = run.get("files") and all((folder / name).exists() for name in run["files"])
    return bool(is_there and run.get("finished", True) and run["step"] >= max(checkpoints_in(folder), default=0))


def remove_folder(path: Path) -> None:
    """It loses its name first, so that no half of it is ever mistaken for a checkpoint."""
    shutil.rmtree(path.with_name("removed.tmp"), ignore_errors=True)
    shutil.rmtree(path.rename(path.with_name("removed.tmp")))


def _named_step(keys: OutputKeys) -> int | None:
    """The step of the checkpoint that `resume_from_checkpoint` names, if that is one of `output_dir`'s own."""
    asked, own = keys.resume_from_checkpoint, checkpoints_in(Path(keys.output_dir))
    named = Path(asked).resolve() if isinstance(asked, str) else None
    return next((step for step, path in own.items() if path.resolve() == named), None)


def continues(keys: OutputKeys) -> bool:
    """Whether the run goes on from a checkpoint in its own `output_dir`."""
    if keys.resume_from_checkpoint is None:
        return not keys.overwrite_output_dir and bool(checkpoints_in(Path(keys.output_dir)))
    return keys.resume_from_checkpoint is True or _named_step(keys) is not None


def locked(folder: Path, key: str, name: str) -> AbstractContextManager[Any]:
    """Makes the folder that `key` names. The lock ends with its process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / name, blocking=False).acquire()
    except Timeout:
        raise UserError(f"Another run is using {key} {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {key} {folder}: {error.strerror}.") from None


@contextmanager
def claim(keys: OutputKeys, trains: bool, models: Iterable[tuple[str, str | None]]) -> Iterator[None]:
    """For the first rank. `models` are the inputs, each after its key."""
    folder = Path(keys.output_dir)
    for key, name in models:
        if name and Path(name).resolve() == folder.resolve():
            raise UserError(f"output_dir {folder} is the model's own folder ({key}). Choose another.")
        if name and Path(name).resolve() in (path.resolve() for path in checkpoints_in(folder).values()):
            raise UserError(f"{key} {name} is a checkpoint in output_dir, which this run would remove. Choose another.")
    with locked(folder, "output_dir", "mmsp.lock"):
        if any(folder.glob("*config.json")) or checkpoints_in(folder):
            if not read_run(folder):
                raise UserError(f"output_dir {folder} holds a model or checkpoints that mmsp did not write.")
            if not trains:
                raise UserError(
                    f"output_dir {folder} holds a run. To evaluate that, give it as model_name_or_path or "
                    "adapter_name_or_path, with another output_dir."
                )
            if not (keys.overwrite_output_dir or continues(keys)):
                state = ", which has already finished" * is_finished(folder)
                advice = "Choose another, or set overwrite_output_dir."
                raise UserError(f"output_dir {folder} already holds a run{state}. {advice}")
        yield


def begin(keys: OutputKeys, stores: Sequence[Store], resumed: Path | None, changes: list[Any], facts: Any) -> None:
    """Once the config has proved sound: clears away what an earlier run left, and records this one.

    `stores` are those that it uses, the one to train on first. `changes` and `facts` go into the record.
    """
    folder = Path(keys.output_dir)
    earlier, before = read_run(folder), read_run(resumed) if resumed else {}
    files = earlier.get("files", [])
    for path in folder.iterdir() if earlier else ():
        if _SCRATCH.fullmatch(path.name):
            shutil.rmtree(path)
    if (named := _named_step(keys)) is not None:
        # Going back abandons the later ones, which the next start would otherwise resume from.
        for path in (path for step, path in checkpoints_in(folder).items() if step > named):
            path.rename(path.with_name(f"abandoned-{os.urandom(2).hex()}-{path.name}"))
    if earlier and keys.overwrite_output_dir and not continues(keys):
        for path in checkpoints_in(folder).values():
            if (path / RUN_FILE).exists():
                remove_folder(path)
        for name in (*files, *_REPORTS, *_RESULTS):
            (folder / Path(name).name).unlink(missing_ok=True)
        files = []
    versions = {name: found[0].version for name in _LIBRARIES if (found := list(metadata.distributions(name=name)))}
    record = {
        "version": RUN_VERSION,
        **facts,
        "changes": before.get("changes", []) + changes,
        "began_with_format_1": before.get("began_with_format_1", bool(before)),
        "store": {"folder": str(stores[0].home), "build": stores[0].manifest["build"]},
        "libraries": versions,
        "files": files,
        "finished": False,
    }
    write_json(folder / RUN_FILE, earlier | record)
    # The builds that no checkpoint needs any more may go.
    kept = {store.manifest["build"] for store in stores}
    for path in checkpoints_in(folder).values():
        with suppress(UserError, KeyError):
            kept.add(read_run(path)["store"]["build"])
    for home in {*(store.home for store in stores), Path(earlier.get("store", record["store"])["folder"])}:
        StoreFolder(home, folder.resolve(), say).release(kept)


def list_held_out(folder: Path, rows: dict[str, list[int]]) -> None:
    lines = (
        json.dumps({"dataset": dataset, "row": row}) + "\n" for dataset, numbers in rows.items() for row in numbers
    )
    with writing(folder / HELD_OUT_FILE):
        (folder / HELD_OUT_FILE).write_text("".join(lines))


def publish(scratch: Path, ending: dict[str, Any]) -> None:
    """Moves a finished model's files up into `output_dir`, in place of an earlier one's, the config last.

    `ending` goes into the record, and holds the run's last `step`.
    """
    folder = scratch.parent
    names = sorted(os.listdir(scratch), key=lambda name: name in ("config.json", "adapter_config.json"))
    run = read_run(folder)
    for name in reversed(run["files"]):
        (folder / Path(name).name).unlink(missing_ok=True)
    write_json(folder / RUN_FILE, run | {"files": names} | ending)
    for name in names:
        (scratch / name).replace(folder / name)
    scratch.rmdir()
    write_json(folder / RUN_FILE, read_run(folder) | {"finished": True})
