"""Finds the mistakes that a look at the disk and the environment shows, before anything heavy is imported.

Each would also be found later. So what a command may be able to do without is left to that later check.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mmsp.config.settings import Config
from mmsp.errors import Problems, UserError, require_extra
from mmsp_processors.errors import DataError

_RUN_FILE = "mmsp_run.json"
_USES_A_RESULT = ("predict", "chat", "export", "serve")


def check_paths(config: Config, command: str) -> None:
    """Raises `Problems` for all that the command needs and that does not exist."""
    if _has_several_nodes():  # A node that left alone would keep the others waiting.
        return
    if command in ("score", "compare"):  # They need only the stored answers, and are quick to say what is missing.
        return
    if command == "train" and config.only_predicts:
        command = "predict"
    problems = [*_in_models(config, command), *_in_datasets(config, command), *_in_other_files(config, command)]
    problems += _in_launch(config, command)
    if problems:
        raise Problems(*problems)


def _has_several_nodes() -> bool:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return os.environ["LOCAL_WORLD_SIZE"] != os.environ.get("WORLD_SIZE")
    return "RANK" in os.environ or os.environ.get("NNODES", "1") != "1"


def _holds_a_run(folder: str) -> bool:
    return bool(folder) and os.path.exists(os.path.join(folder, _RUN_FILE))


def _may_resume(config: Config) -> bool:
    if isinstance(config.resume_from_checkpoint, str):
        return True
    may_be_a_restart = "LOCAL_RANK" in os.environ or "SLURM_RESTART_COUNT" in os.environ
    starts_anew = config.overwrite_output_dir and not (config.resume_from_checkpoint or may_be_a_restart)
    return _holds_a_run(config.output_dir) and not starts_anew


def _is_missing_folder(name: str) -> bool:
    """A hub's name has at most one slash, and does not start as a path does."""
    parent, _, last = name.rpartition("/")
    is_checkpoint = last.startswith("checkpoint-") and os.path.isdir(parent)
    is_path = name.startswith(("/", ".", "~")) or "/" in parent or is_checkpoint
    return is_path and not os.path.isdir(name)


def _in_models(config: Config, command: str) -> Iterator[str]:
    may_take_a_run = config.resume_from_checkpoint or os.path.isdir(config.output_dir)
    if command in _USES_A_RESULT and may_take_a_run:  # It knows what it sits on, wherever the config says that was.
        return
    if command in _USES_A_RESULT and not (config.model_name_or_path or config.adapters or config.output_dir):
        yield "The config lacks model_name_or_path. See --help."
    named = [("model_name_or_path", config.model_name_or_path)]
    named += [("adapter_name_or_path", name) for name in config.adapters]
    if config.has_reference and command not in _USES_A_RESULT and not _may_resume(config):
        named.append(("ref_model", config.ref_model or ""))
        named += [("ref_model_adapters", name) for name in config.ref_model_adapters]
    if config.has_teacher and command in ("train", "plan", "verify"):
        named.append(("teacher_model", config.teacher_model or ""))
        named += [("teacher_adapters", name) for name in config.teacher_adapters]
    for key, name in named:
        if _is_missing_folder(name):
            yield f"{config.name_of(key)} {name} is not a local folder. Check the path."


def _needed_datasets(config: Config, command: str) -> tuple[str, ...]:
    """A store holds the rows of its datasets, and so does a run that is resumed."""
    if command in ("chat", "export", "serve") or (command == "plan" and config.calibrate):
        return ()
    is_stored = bool(config.tokenized_path) and os.path.exists(config.tokenized_path or "")
    if command == "predict":
        return config.eval_dataset or (() if is_stored or config.val_size else config.dataset)
    if is_stored or (command == "train" and _may_resume(config)):
        return ()
    if command in ("verify", "preview"):
        return config.dataset
    return (*config.dataset, *config.eval_dataset)


def _in_datasets(config: Config, command: str) -> Iterator[str]:
    names = _needed_datasets(config, command)
    if not names:
        return
    from mmsp_processors.formats.catalogue import find_dataset  # It imports pyarrow, which help need not wait for.

    problems = []
    for name in names:
        try:
            find_dataset(name, Path(config.dataset_dir))
        except DataError as error:
            may_be_on_a_hub = name.count("/") == 1 and not Path(name).suffix and not Path(name).parent.exists()
            advice = " For a hub's dataset, give it an entry or set dataset_dir ONLINE." if may_be_on_a_hub else ""
            problems.append(f"{error}{advice}")
    yield from dict.fromkeys(problems)


def _in_functions(key: str, functions: tuple[object, ...]) -> Iterator[str]:
    for place in dict.fromkeys(str(function).rpartition(":")[0] for function in functions):
        if place.endswith(".py") and not os.path.isfile(os.path.expanduser(place)):
            yield f"{key} names the file {place}, which does not exist."


def _in_other_files(config: Config, command: str) -> Iterator[str]:
    deepspeed = config.deepspeed
    if command in ("train", "verify") and deepspeed and isinstance(deepspeed, str) and not os.path.exists(deepspeed):
        yield f"deepspeed {deepspeed} is neither a file nor a name such as zero2, zero3 or zero3_offload."
    checkpoint = config.resume_from_checkpoint
    reads_it = command in _USES_A_RESULT or (command == "train" and not _holds_a_run(config.output_dir))
    if isinstance(checkpoint, str) and reads_it and not os.path.exists(checkpoint):
        yield f"resume_from_checkpoint {checkpoint} does not exist, so it is not a checkpoint of mmsp."
    if command in ("train", "predict"):
        yield from _in_functions("eval_metrics", config.eval_metrics)
    has_rewards = command == "train" and config.has_rewards
    if has_rewards:
        yield from _in_functions("reward_funcs", config.reward_funcs)
    predicts = command == "predict" or (command == "train" and config.do_predict)
    if (predicts or has_rewards) and _is_missing_folder(config.reward_model or ""):
        yield f"reward_model {config.reward_model} is not a local folder. Check the path."
    if command == "chat" and config.video and not os.path.isfile(config.video):
        yield f"The video {config.video} is not a file."


def _in_launch(config: Config, command: str) -> Iterator[str]:
    if command != "train":
        return
    try:
        with suppress(KeyError, ValueError):  # Starting the ranks counts the GPUs, and names a bad number.
            if "LOCAL_RANK" not in os.environ:
                config.parallel_sizes.check_divides(int(os.environ["NPROC_PER_NODE"]))
        for tracker in config.trackers:
            require_extra(tracker, tracker, f"report_to {tracker}")
        if config.deepspeed:
            require_extra("deepspeed", "deepspeed", "The key deepspeed")
    except UserError as error:
        yield str(error)
