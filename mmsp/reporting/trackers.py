"""`report_to`: the log's lines, sent on to TensorBoard, Weights & Biases, SwanLab and MLflow."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.config.keys import LogKeys

Tracker = Callable[[int, dict[str, float]], None]


class TrackedRun(NamedTuple):
    id: str
    folder: Path
    first_step: int
    stated: dict[str, Any]  # The keys that its config sets.


def _named(values: dict[str, float]) -> dict[str, float]:
    """As `transformers` names them."""
    return {f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}": value for key, value in values.items()}


@contextmanager
def _tensorboard(keys: LogKeys, run: TrackedRun) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def track(step: int, values: dict[str, float]) -> None:
        for name, value in _named(values).items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(keys.logging_dir or str(run.folder / "runs"), purge_step=run.first_step + 1) as writer:
        yield track


@contextmanager
def _wandb(keys: LogKeys, run: TrackedRun) -> Iterator[Tracker]:
    import wandb

    options: dict[str, Any] = {"name": keys.run_name, "dir": str(run.folder), "config": run.stated}
    with wandb.init(id=run.id, resume="allow", **options) as tracked:
        # wandb's own step never goes back, so it would drop the steps that a resumed run does again.
        tracked.define_metric("*", step_metric="train/global_step")
        yield lambda step, values: tracked.log(_named(values) | {"train/global_step": step})


@contextmanager
def _swanlab(keys: LogKeys, run: TrackedRun) -> Iterator[Tracker]:
    import swanlab

    options: dict[str, Any] = {"project": keys.swanlab_project, "workspace": keys.swanlab_workspace}
    options |= {"name": keys.swanlab_run_name or keys.run_name, "config": run.stated}
    options |= {"mode": "online" if keys.swanlab_mode == "cloud" else keys.swanlab_mode}
    tracked = swanlab.init(log_dir=keys.swanlab_logdir or str(run.folder / "swanlog"), **options)
    try:
        yield lambda step, values: tracked.log(_named(values), step=step)
    finally:
        swanlab.finish()


@contextmanager
def _mlflow(keys: LogKeys, run: TrackedRun) -> Iterator[Tracker]:
    """MLflow's own environment variables name the server and the experiment. Metrics keep the log's names."""
    import mlflow

    def track(step: int, values: dict[str, float]) -> None:
        mlflow.log_metrics({re.sub(r"[^\w./ :-]", "_", name): value for name, value in values.items()}, step)

    earlier = mlflow.search_runs(filter_string=f"tags.mmsp_run = '{run.id}'", output_format="list")
    with mlflow.start_run(earlier[0].info.run_id if earlier else None, run_name=keys.run_name):
        if not earlier:  # Parameters cannot be changed.
            mlflow.set_tag("mmsp_run", run.id)
            mlflow.log_params(run.stated)
        yield track


def open_trackers(keys: LogKeys, run: TrackedRun, stack: ExitStack) -> list[Tracker]:
    kinds = {"tensorboard": _tensorboard, "wandb": _wandb, "swanlab": _swanlab, "mlflow": _mlflow}
    return [stack.enter_context(kinds[name](keys, run)) for name in keys.trackers]
