"""Does one rank's part in `mmsp train`: it reads the data, joins the others, claims the folder, trains and predicts."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from mmsp.checkpoints import output_dir
from mmsp.commands import assembly
from mmsp.commands.answer.journal import check_own_predictions
from mmsp.commands.answer.predicting import predict
from mmsp.commands.joining import agree_on, attempt, joining
from mmsp.commands.results.finding import find_answering
from mmsp.commands.train import resuming
from mmsp.commands.train.inputs import Inputs, read_inputs
from mmsp.commands.train.launches import is_restart
from mmsp.commands.train.preparing import Launch, Overrides, prepare_and_train
from mmsp.config import Config
from mmsp.config.keys import LogKeys, OutputKeys, ParallelKeys
from mmsp.distributed.device import release_cached_memory
from mmsp.distributed.restart import Restart
from mmsp.distributed.world import World
from mmsp.errors import require_extra
from mmsp.events import PredictResult, TrainResult
from mmsp.generation.questions import Questions
from mmsp.progress import working
from mmsp.reporting.trackers import check_trackers
from mmsp.trainer.callbacks import Notify
from mmsp.trainer.checkpointing import condition_for_resuming
from mmsp.trainer.recovery import Recovery
from mmsp_models.weights.source import read_settings


def run(
    stated: Config,
    overrides: Overrides | None = None,
    restart: Restart | None = None,
    has_saved: bool = False,
    notify: Notify | None = None,
) -> TrainResult:
    """Runs this rank from the config to the last file.

    `restart` replaces this process by the same command with more keys. It serves after running out of memory, and
    `has_saved` says that the start before this one did that with work of the run in `output_dir`.
    """
    with ExitStack() as stack:
        starting = stack.enter_context(ExitStack())
        starting.enter_context(working("Starting the run"))
        read = attempt(partial(_read, stated, has_saved))
        claimed = stack.enter_context(ExitStack())  # It outlasts the watchdog, whose rescue writes to the folder.
        keys = stated.part(ParallelKeys)
        make_recovery = partial(Recovery, keys=keys, restart=restart)
        world, recovery = stack.enter_context(joining(keys, keys.parallel_sizes, make_recovery))
        stack.enter_context(recovery.of_lone_rank())
        inputs, goes_on = agree_on(read, world)
        config = inputs.start.config
        if any(world.all_gather(goes_on)):  # A node that has taken a lost one's place cannot tell.
            config = resuming.going_on(config)
            recovery.has_saved = True
        with world.raising_on_all_ranks():
            if world.rank == 0:
                claimed.enter_context(_claiming_folders(config))
        launch = Launch(world, recovery, overrides or Overrides(), stated, starting, notify)
        with ExitStack() as parts:
            prepare_and_train(config, inputs, launch, parts)
        starting.close()
        recovery.release_engine()
        predicted = _predict(config, stated, inputs.test_set, world).metrics if inputs.test_set else {}
        result = _read_result(Path(config.output_dir), predicted) if world.rank == 0 else None
        return next(filter(None, world.all_gather(result)))


def _read_result(folder: Path, predicted: dict[str, float]) -> TrainResult:
    """Reads the outcome from the run's files, which are also there for a run that had finished before this start."""
    state = read_settings(folder / output_dir.STATE_FILE)
    metrics = read_settings(folder / "all_results.json") | predicted
    best = state.get("best_model_checkpoint")
    return TrainResult(folder, metrics, Path(best) if best else None)


def _read(stated: Config, has_saved: bool) -> tuple[Inputs, bool]:
    """Returns the run's inputs, and whether it goes on from its newest checkpoint whatever the config says."""
    _check_packages(stated)
    goes_on = has_saved or is_restart(stated) or resuming.repeats_named_resume(stated)
    return read_inputs(resuming.going_on(stated) if goes_on else stated), goes_on


@contextmanager
def _claiming_folders(config: Config) -> Iterator[None]:
    with output_dir.claim(config.part(OutputKeys), config.do_train, _models_read(config)):
        check_own_predictions(Path(config.output_dir))
        if config.do_predict and config.predict_dir:
            check_own_predictions(Path(config.predict_dir))
        yield


def _predict(config: Config, stated: Config, questions: Questions, world: World) -> PredictResult:
    """Loads the saved model as `mmsp predict` would, once the memory of training is free."""
    gc.collect()
    release_cached_memory(world.device)
    with world.raising_on_all_ranks():
        of_result = config.with_values({"resume_from_checkpoint": None})
        trained = find_answering(of_result, refuses_other_base=False, takes_reward_model=True)
    condition = condition_for_resuming(stated.part(OutputKeys)) if config.do_train else ""
    may_replace = config.do_train or config.overwrite_output_dir
    return predict(trained, questions, world, may_replace, condition)


def _check_packages(config: Config) -> None:
    for tracker in config.trackers:
        require_extra(tracker, tracker, f"report_to {tracker}")
    assembly.check_installed(config)
    if os.environ.get("RANK", "0") == "0":
        check_trackers(config.part(LogKeys))


def _models_read(config: Config) -> list[tuple[str, str | None]]:
    """Returns the models and adapters that the run reads, each after its key."""
    models = [("model_name_or_path", config.model_name_or_path), ("ref_model", config.ref_model)]
    if config.has_rewards:
        models.append(("reward_model", config.reward_model))
    if config.has_teacher:
        models.append(("teacher_model", config.teacher_model))
        models += [("teacher_adapters", name) for name in config.teacher_adapters]
    models += [("adapter_name_or_path", name) for name in config.adapters]
    return models + [("ref_model_adapters", name) for name in config.ref_model_adapters]
