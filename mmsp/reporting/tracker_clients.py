"""Calls each tracker's own library, in the process that `tracker_process.py` starts."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

Write = Callable[[int, dict[str, float]], None]


class Target(NamedTuple):
    """Says where a tracker puts a run."""

    id: str
    name: str | None
    folder: Path | str  # The tracker keeps its own files there.
    first_step: int
    config: dict[str, Any]
    options: dict[str, Any]  # SwanLab's project and workspace.


class Client(NamedTuple):
    """A tracker's library. Both calls take a mode such as "offline", and None leaves that to the tracker's settings."""

    module: str
    check: Callable[[str | None], None] | None  # Raises if the login or the server does not work.
    open: Callable[[str | None, Target], AbstractContextManager[Write]]


def _named(values: dict[str, float]) -> dict[str, float]:
    """Names the metrics as `transformers` does."""
    named = {}
    for key, value in values.items():
        group = "eval" if key.startswith("eval_") else "train"
        named[f"{group}/{key.removeprefix('eval_')}"] = value
    return named


@contextmanager
def _open_tensorboard(mode: str | None, target: Target) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in _named(values).items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(str(target.folder), purge_step=target.first_step + 1) as writer:
        yield write


def _check_wandb(mode: str | None) -> None:
    import wandb

    if wandb.setup().settings.mode in ("online", "shared"):
        wandb.login(verify=True)


@contextmanager
def _open_wandb(mode: Any, target: Target) -> Iterator[Write]:
    import wandb

    # The address of a git remote may hold a token. The process to measure is the trainer.
    settings = wandb.Settings(disable_git=True, x_stats_pid=os.getppid())
    run = wandb.init(
        id=target.id,
        resume="allow",
        name=target.name,
        dir=str(target.folder),
        config=target.config,
        mode=mode,
        settings=settings,
    )
    with run:
        # wandb's own step never goes back, so it would drop the steps that a resumed run does again.
        run.define_metric("*", step_metric="train/global_step")
        yield lambda step, values: run.log(_named(values) | {"train/global_step": step})


def _check_swanlab(mode: str | None) -> None:
    import swanlab

    if (mode or swanlab.Settings().mode) == "online":
        swanlab.login()


@contextmanager
def _open_swanlab(mode: str | None, target: Target) -> Iterator[Write]:
    import swanlab

    swanlab.merge_settings({"probe": {"git": False}})  # The address of a git remote may hold a token.
    run = swanlab.init(log_dir=str(target.folder), name=target.name, config=target.config, mode=mode, **target.options)
    try:
        yield lambda step, values: run.log(_named(values), step=step)
    finally:
        swanlab.finish()


def _check_mlflow(mode: str | None) -> None:
    import mlflow

    mlflow.search_experiments(max_results=1)


@contextmanager
def _open_mlflow(mode: str | None, target: Target) -> Iterator[Write]:
    """Logs the metrics under the log's names. MLflow's own environment variables name the server and experiment."""
    import mlflow

    def write(step: int, values: dict[str, float]) -> None:
        metrics = {re.sub(r"[^\w./ :-]", "_", name): value for name, value in values.items()}
        mlflow.log_metrics(metrics, step, synchronous=True)

    earlier = mlflow.search_runs(filter_string=f"tags.mmsp_run = '{target.id}'", output_format="list")
    earlier_id = earlier[0].info.run_id if earlier else None
    with mlflow.start_run(earlier_id, run_name=target.name, tags={"mmsp_run": target.id}) as run:
        if not run.data.params:  # Parameters cannot be changed.
            mlflow.log_params(target.config)
        yield write


CLIENTS = {
    "tensorboard": Client("torch.utils.tensorboard", None, _open_tensorboard),
    "wandb": Client("wandb", _check_wandb, _open_wandb),
    "swanlab": Client("swanlab", _check_swanlab, _open_swanlab),
    "mlflow": Client("mlflow", _check_mlflow, _open_mlflow),
}
