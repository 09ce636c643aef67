"""Names the files of `output_dir`, tells what it holds, and decides whether a run may use it."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmsp.checkpoints.migrations import upgrade_run
from mmsp.config.keys import OutputKeys
from mmsp.errors import UserError
from mmsp.files import write_json
from mmsp.scoring.folder import ANSWERS, PREDICT_RESULTS

RUN_FILE = "mmsp_run.json"
LOG_FILE = "trainer_log.jsonl"
STATE_FILE = "trainer_state.json"
PLOT_FILE = "training_loss.png"
LOG_STATE_FILE = "log_state.json"
REFERENCE_FILE = "reference_sums.npz"
ROLLOUTS_FILE = "rollouts.json"
COMPLETIONS_FILE = "completions.jsonl"
HELD_OUT_FILE = "held_out_rows.jsonl"
ANSWERS_FILE = "mmsp_answers.jsonl"
REWARDS_FILE = "mmsp_rewards.jsonl"
PREDICTION_FILES = (ANSWERS, PREDICT_RESULTS)
RESULT_FILES = ("train_results.json", "eval_results.json", "all_results.json")
# What a run writes beside its log and its model.
REPORT_FILES = (STATE_FILE, PLOT_FILE, REFERENCE_FILE, HELD_OUT_FILE, COMPLETIONS_FILE, *RESULT_FILES)
FINAL_SCRATCH = "final.tmp"
TEACHER_FOLDER = "mmsp_teacher"
SAMPLES_FOLDER = "mmsp_samples"
_CONFIG_FILES = ("config.json", "adapter_config.json")
_MODEL_PATTERNS = (
    *_CONFIG_FILES,
    "base_config.json",
    "generation_config.json",
    "*processor_config.json",
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "adapter_model.*",
    "value_head.safetensors",
    "tokenizer*.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
)


def read_run(folder: Path) -> dict[str, Any]:
    """Returns the record of the run or the checkpoint in a folder. It is empty if mmsp did not write the folder."""
    try:
        return upgrade_run(json.loads((folder / RUN_FILE).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / RUN_FILE} is damaged: {error}.") from None


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Returns the folder's checkpoints by their step, oldest first."""
    found = {}
    for path in folder.glob("checkpoint-*"):
        match = re.fullmatch(r"checkpoint-(\d+)", path.name)
        if match and path.is_dir():
            found[int(match[1])] = path
    return dict(sorted(found.items()))


def is_finished(folder: Path) -> bool:
    """Returns whether the model in the folder is the outcome of its run, which has not gone on since."""
    run = read_run(folder)
    if not run.get("files") or not all((folder / name).exists() for name in run["files"]):
        return False
    return run["finished"] and run["step"] >= max(checkpoints_in(folder), default=0)


def remove_folder(path: Path) -> None:
    """Removes a checkpoint. It loses its name first, so that no half of it is ever taken for a whole one."""
    removed = path.with_name("removed.tmp")
    shutil.rmtree(removed, ignore_errors=True)
    path.rename(removed)
    shutil.rmtree(removed)


def named_step(keys: OutputKeys) -> int | None:
    """Returns the step of the checkpoint that `resume_from_checkpoint` names, if that lies in `output_dir`."""
    if not isinstance(keys.resume_from_checkpoint, str):
        return None
    named = Path(keys.resume_from_checkpoint).resolve()
    for step, path in checkpoints_in(Path(keys.output_dir)).items():
        if path.resolve() == named:
            return step
    return None


def continues(keys: OutputKeys) -> bool:
    """Whether the run goes on from a checkpoint in its own `output_dir`."""
    if keys.resume_from_checkpoint is None:
        return not keys.overwrite_output_dir and bool(checkpoints_in(Path(keys.output_dir)))
    return keys.resume_from_checkpoint is True or named_step(keys) is not None


def locked(folder: Path, key: str, name: str) -> AbstractContextManager[Any]:
    """Makes the folder that `key` names. The lock ends with its process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / name, blocking=False).acquire()
    except Timeout:
        raise UserError(f"Another run is using {key} {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {key} {folder}: {error.strerror}.") from None


def move_model_up(folder: Path) -> None:
    """Moves the files of a complete model from `final.tmp` into the folder, the config last, and records that."""
    run = read_run(folder)
    scratch = folder / FINAL_SCRATCH
    for name in sorted(run["files"], key=lambda name: name in _CONFIG_FILES):
        if (scratch / name).exists():
            (scratch / name).replace(folder / name)
    shutil.rmtree(scratch, ignore_errors=True)
    del run["moving_model"]
    write_json(folder / RUN_FILE, run | {"finished": True})


def _files_of_others(folder: Path) -> list[str]:
    """Returns the names in the folder that a run would write to, and that mmsp did not write."""
    run = read_run(folder)
    found = {path.name for pattern in _MODEL_PATTERNS for path in folder.glob(pattern)}
    found -= set(run.get("files", ()))
    if not run:
        # Only mmsp writes reference sums, and a user may copy them in to spare a run its reference pass.
        reports = {LOG_FILE, *REPORT_FILES} - {REFERENCE_FILE}
        found |= {name for name in reports if (folder / name).exists()}
        found |= {path.name for path in checkpoints_in(folder).values()}
    return sorted(found)


def _refuse_inputs(folder: Path, models: Iterable[tuple[str, str | None]]) -> None:
    checkpoints = [path.resolve() for path in checkpoints_in(folder).values()]
    for key, name in models:
        if name and Path(name).resolve() == folder.resolve():
            raise UserError(f"output_dir {folder} is the model's own folder ({key}). Choose another.")
        if name and Path(name).resolve() in checkpoints:
            raise UserError(f"{key} {name} is a checkpoint in output_dir, which this run would remove. Choose another.")


def _refuse_earlier_run(keys: OutputKeys, trains: bool) -> None:
    folder = Path(keys.output_dir)
    if not trains:
        raise UserError(
            f"output_dir {folder} holds a run. To evaluate that, give it as model_name_or_path or "
            "adapter_name_or_path, with another output_dir."
        )
    # The same command may follow a run that finished without a checkpoint. Its config is compared later.
    may_be_repeated = is_finished(folder) and not checkpoints_in(folder) and not keys.resume_from_checkpoint
    if not (keys.overwrite_output_dir or continues(keys) or may_be_repeated):
        state = ", which has already finished" if is_finished(folder) else ""
        raise UserError(f"output_dir {folder} already holds a run{state}. Choose another, or set overwrite_output_dir.")


def holds_saved_work(folder: Path) -> bool:
    """Whether the folder has a checkpoint, or a file of a run's model."""
    model_files = read_run(folder).get("files", ())
    return bool(checkpoints_in(folder)) or any((folder / name).exists() for name in model_files)


@contextmanager
def claim(keys: OutputKeys, trains: bool, models: Iterable[tuple[str, str | None]]) -> Iterator[None]:
    """Locks `output_dir` for the first rank, unless a run there would destroy something.

    `models` are the run's inputs, each after its key.
    """
    folder = Path(keys.output_dir)
    _refuse_inputs(folder, models)
    with locked(folder, "output_dir", "mmsp.lock"):
        if read_run(folder).get("moving_model"):
            move_model_up(folder)
        if names := _files_of_others(folder):
            raise UserError(
                f"output_dir {folder} holds files that mmsp did not write, and that a run would replace: "
                f"{', '.join(names)}. Choose another folder, or move those away."
            )
        if holds_saved_work(folder):
            _refuse_earlier_run(keys, trains)
        yield
