"""`report_to`: the log's lines, sent on to TensorBoard and Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mmsp.config import Config

Tracker = Callable[[int, dict[str, float]], None]


def _named(values: dict[str, float]) -> dict[str, float]:
    """As `transformers` names them."""
    return {
        key.replace("eval_", "eval/", 1) if key.startswith("eval_") else f"train/{key}": value
        for key, value in values.items()
    }


@contextmanager
def _tensorboard(config: Config, run_id: str, first_step: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def track(step: int, values: dict[str, float]) -> None:
        for name, value in _named(values).items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(
        config.logging_dir or str(Path(config.output_dir) / "runs"), purge_step=first_step + 1
    ) as writer:
        yield track


@contextmanager
def _wandb(config: Config, run_id: str, first_step: int) -> Iterator[Tracker]:
    import wandb

    options: dict[str, Any] = {"name": config.run_name, "dir": config.output_dir, "config": config.stated()}
    with wandb.init(id=run_id, resume="allow", **options) as run:
        # wandb's own step never goes back, so it would drop the steps that a resumed run does again.
        run.define_metric("*", step_metric="train/global_step")
        yield lambda step, values: run.log(_named(values) | {"train/global_step": step})


def open_trackers(config: Config, run_id: str, first_step: int, stack: ExitStack) -> list[Tracker]:
    kinds = {"tensorboard": _tensorboard, "wandb": _wandb}
    return [stack.enter_context(kinds[name](config, run_id, first_step)) for name in config.report_to if name in kinds]
