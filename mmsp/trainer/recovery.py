"""Saves the last good step when one rank fails alone, and goes on if the cause was a lack of memory."""

import gc
import math
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from mmsp.config.keys import ComputeKeys, ParallelKeys
from mmsp.console import say
from mmsp.distributed.memory import is_out_of_memory, out_of_memory_message
from mmsp.distributed.restart import Restart
from mmsp.distributed.world import World
from mmsp.errors import USER_ERRORS, RankFailure, UserError
from mmsp.planning.planner import Planner
from mmsp.progress import close_display
from mmsp.sharded_model.feed import OutOfMemory
from mmsp.trainer.checkpointing import Checkpointer, spelled

Keys = dict[str, Any]


class StartAgain(UserError):
    """A lone rank ran out of memory, and the run can go on with `keys`."""

    def __init__(self, keys: Keys, has_saved: bool) -> None:
        super().__init__(f"Set {spelled(keys)}, and run again.")
        self.keys = keys
        self.has_saved = has_saved


@dataclass(frozen=True)
class MemoryOptions:
    """The ways in which a run can use less memory. None of them changes a result."""

    compute: ComputeKeys
    planner: Planner
    longest: int  # The tokens of the longest sample.
    can_shard_weights: bool

    def after(self, error: BaseException) -> Keys:
        """Returns the keys of the cheapest way that can help against this error, or none."""
        if isinstance(error, OutOfMemory):
            if error.trains and not self.compute.recomputes:
                return {"gradient_checkpointing": True, "disable_gradient_checkpointing": False}
            if error.trains and error.kept_more and self.compute.keeps_more:
                return {"full_recomputation": True}
            fewer = max(error.tokens // 2, math.ceil(self.longest / self.planner.largest_group))
            if fewer < min(error.tokens, self.planner.max_tokens):
                return {"max_tokens_per_rank": fewer}
            if error.trains and not self.compute.save_memory:
                return {"save_memory": True}
        return {"engine": "fsdp"} if self.can_shard_weights else {}


class Recovery:
    """The watchdog's rescue for a training run. The run fills in its parts as it makes them."""

    def __init__(self, world: World, keys: ParallelKeys, restart: Restart | None) -> None:
        """All ranks make it together. `restart` replaces this process, where that is the command's own."""
        self.options: MemoryOptions | None = None
        self.checkpointer: Checkpointer | None = None
        self.has_saved = False  # Whether `output_dir` holds work of this run, apart from what `checkpointer` knows.
        self._keys = keys
        self._restart = restart
        self._is_stopping = False
        # The ranks' other groups may hang in the middle of a collective, so a rescue has one of its own.
        control = dist.new_group(timeout=timedelta(seconds=keys.ddp_timeout), backend="gloo")
        self._world = replace(world, control=control)

    def release_engine(self) -> None:
        """Lets go of the engine, whose memory a prediction or a new start needs."""
        if self.checkpointer:
            self.has_saved |= self.checkpointer.has_saved
        self.checkpointer = None

    def remedy(self, error: BaseException) -> Keys:
        is_full = isinstance(error, OutOfMemory) or is_out_of_memory(error, self._world.device)
        if not is_full:
            return {}
        # The frames that failed hold the micro-batch's activations, and saving needs a little memory too.
        for cause in (error, error.__context__):
            traceback.clear_frames(cause.__traceback__ if cause else None)
        gc.collect()
        return self.options.after(error) if self.options else {}

    def __call__(self, remedy: Keys) -> None:
        """Saves what can be saved, and starts again if there is a remedy. Returns if the ranks are to end."""
        self._save()
        if remedy and self._restart and not self._is_stopping:
            self._start_again(remedy)
        if self.checkpointer:
            say(self.checkpointer.how_to_resume())
        if remedy:
            say(f"To use less memory, set {spelled(remedy)}.")

    @contextmanager
    def of_lone_rank(self) -> Iterator[None]:
        """Does the same for the only rank of a run, which has no watchdog and can raise its error as it is."""
        try:
            yield
        except USER_ERRORS:
            raise
        except Exception as error:
            if self._world.size > 1:
                raise
            remedy = self.remedy(error)
            self._save()
            if remedy and not self._is_stopping:
                say("The run is out of memory.")
                self._start_again(remedy)
            outcome = self.checkpointer.how_to_resume() if self.checkpointer else ""
            if is_out_of_memory(error, self._world.device):
                raise UserError(f"{out_of_memory_message(error)} {outcome}".strip()) from None
            if isinstance(error, RankFailure | OSError):
                raise UserError(f"{error} {outcome}".strip()) from None
            if outcome:
                error.add_note(f"mmsp: {outcome}")
            raise

    def _start_again(self, remedy: Keys) -> NoReturn:
        say(f"Going on with {spelled(remedy)}, which needs less memory and changes no result.")
        self.release_engine()
        if not self._restart:
            raise StartAgain(remedy, self.has_saved)
        close_display()
        self._restart(remedy, self.has_saved)

    def _save(self) -> None:
        """A save that hangs is given up after `ddp_timeout`."""
        self._is_stopping = True  # Unless all ranks answer, and none has been asked to stop.
        thread = threading.Thread(target=self._save_in_thread, daemon=True)
        thread.start()
        thread.join(self._keys.ddp_timeout)

    def _save_in_thread(self) -> None:
        world = self._world
        checkpointer = self.checkpointer
        try:
            dist.monitored_barrier(world.control, timedelta(seconds=self._keys.rank_timeout))
            signal = checkpointer.position.caught.number if checkpointer else 0
            is_training, signals = zip(*world.all_gather((checkpointer is not None, signal)), strict=True)
            if checkpointer and all(is_training):
                device = torch.get_device_module(world.device)
                device.set_device(world.device)
                # A GPU's usual stream may be waiting for a collective that will never end.
                with device.stream(device.Stream()):
                    checkpointer.rescue(world)
            world.barrier()
            self._is_stopping = any(signals)
        except Exception as failure:  # Whatever it is, the earlier checkpoints are still there.
            say(f"The last good step is not saved. {failure}")
