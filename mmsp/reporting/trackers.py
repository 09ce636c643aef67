"""Sends the log's lines to the trackers in `report_to`: TensorBoard, Weights & Biases, SwanLab and MLflow.

A tracker never raises into the trainer, and never makes a step wait. Its lines queue up until it takes them.
"""

import textwrap
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mmsp.config.keys import LogKeys
from mmsp.console import counted, say
from mmsp.progress import working
from mmsp.reporting.tracker_clients import CLIENTS, Target
from mmsp.reporting.tracker_process import TrackerFailure, TrackerProcess
from mmsp_processors.media.secrets import without_nested_secrets, without_secrets

Tracker = Callable[[int, dict[str, float]], None]

CHECK_SECONDS = 20.0
ANSWER_SECONDS = 60.0
CLOSE_SECONDS = 60.0
FIRST_RETRY_SECONDS = 5.0
_LONGEST_RETRY_SECONDS = 300.0
_LONGEST_REASON = 300  # In characters.
# The trackers that have an offline mode, and the commands that upload their files.
_UPLOADS = {"wandb": "wandb sync {folder}/wandb/*run-*", "swanlab": "swanlab sync {folder}/run-*"}


class TrackedRun(NamedTuple):
    id: str
    folder: Path
    first_step: int
    stated: dict[str, Any]  # The keys that its config sets.


def check_trackers(keys: LogKeys) -> None:
    """Tells the user of a missing login or an unreachable server. It does not raise, and leaves no thread behind."""
    names = [name for name in keys.trackers if CLIENTS[name].check]
    if not names:
        return
    with working(f"Connecting to {', '.join(names)}"), ThreadPoolExecutor() as pool:
        for name in names:
            pool.submit(_passes_check, name, _stated_mode(name, keys))


def open_trackers(keys: LogKeys, run: TrackedRun, stack: ExitStack) -> list[Tracker]:
    """Starts the trackers without waiting for them. Closing `stack` waits, for at most `CLOSE_SECONDS`."""
    senders = [_Sender(name, _stated_mode(name, keys), _target(name, keys, run)) for name in keys.trackers]
    if senders:
        stack.callback(_close, senders)
    return [sender.add for sender in senders]


def _stated_mode(name: str, keys: LogKeys) -> str | None:
    if name != "swanlab":
        return None
    return "online" if keys.swanlab_mode == "cloud" else keys.swanlab_mode


def _target(name: str, keys: LogKeys, run: TrackedRun) -> Target:
    target = Target(
        id=run.id,
        name=keys.run_name,
        folder=run.folder,
        first_step=run.first_step,
        config=without_nested_secrets(run.stated),
        options={},
    )
    if name == "tensorboard":
        # It may be a URL, such as that of a bucket, which a `Path` would spoil.
        return target._replace(folder=keys.logging_dir or run.folder / "runs")
    if name == "swanlab":
        return target._replace(
            name=keys.swanlab_run_name or keys.run_name,
            folder=keys.swanlab_logdir or run.folder / "swanlog",
            options={"project": keys.swanlab_project, "workspace": keys.swanlab_workspace},
        )
    return target


@cache  # So the user is told once, and opening the tracker does not wait for the same answer again.
def _passes_check(name: str, mode: str | None) -> bool:
    if not CLIENTS[name].check:
        return True
    try:
        with TrackerProcess(name, shows_output=False) as process:
            process.call("check", mode, seconds=CHECK_SECONDS)
    except (TrackerFailure, OSError) as error:
        if name in _UPLOADS:
            advice = f"The run goes on with {name} offline. To upload it later, run `{name} login` and `{name} sync`."
        else:
            advice = f"The run goes on, and {name} gets the log as soon as it answers."
        say(f"Cannot connect to {name} ({_reason(error)}). {advice}")
        return False
    return True


def _reason(error: Exception) -> str:
    return textwrap.shorten(without_secrets(str(error)), _LONGEST_REASON, placeholder=" ...").rstrip(".")


class _Sender:
    """Hands the lines to one tracker in order, from a thread. After a failure it opens the tracker again."""

    def __init__(self, name: str, mode: str | None, target: Target) -> None:
        self.name = name
        self._mode = mode
        self._target = target
        self._lines: deque[tuple[int, dict[str, float]]] = deque()
        self._has_news = threading.Event()
        self._is_ending = threading.Event()
        self._process: TrackerProcess | None = None
        self._has_opened = False
        self._has_closed = False
        self._is_abandoned = False
        self._is_behind = False
        self._has_reported_failure = False
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._thread.start()

    def add(self, step: int, values: dict[str, float]) -> None:
        self._lines.append((step, values))
        self._has_news.set()

    def end(self) -> None:
        """Says that no more lines will come."""
        self._is_ending.set()
        self._has_news.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def abandon(self) -> None:
        """Ends the tracker's process, and says what is left for the user to do."""
        self._is_abandoned = True
        if self._process:
            self._process.kill()
        upload = _UPLOADS.get(self.name, "").format(folder=self._target.folder)
        if not self._has_closed:
            lost = f", and lacks the last {counted(len(self._lines), 'line')}" if self._lines else ""
            say(f"{self.name} did not finish{lost}. The whole log is in trainer_log.jsonl.")
        if upload and self._has_opened and (self._mode == "offline" or not self._has_closed):
            say(f"To upload what {self.name} has saved, run: {upload}")

    def _keep_sending(self) -> None:
        if not _passes_check(self.name, self._mode):
            if self.name in _UPLOADS:
                self._mode = "offline"
            else:
                self._is_behind = True
                self._has_reported_failure = True
        pause = FIRST_RETRY_SECONDS
        while not self._is_abandoned:
            is_last_try = self._is_ending.is_set()
            try:
                self._send_all()
                return
            except (TrackerFailure, OSError) as error:
                if self._is_abandoned:
                    return
                if self.name in _UPLOADS and not self._has_opened and self._mode != "offline":
                    say(f"Cannot start {self.name} ({_reason(error)}). The run goes on with {self.name} offline.")
                    self._mode = "offline"
                    continue
                self._note_failure(error)
            if is_last_try:
                return
            self._is_ending.wait(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def _note_failure(self, error: Exception) -> None:
        if not self._has_reported_failure:
            say(f"{self.name} failed ({_reason(error)}). The run goes on, and {self.name} catches up if it comes back.")
            self._has_reported_failure = True
            self._is_behind = True

    def _send_all(self) -> None:
        with TrackerProcess(self.name, shows_output=not self._has_opened) as process:
            self._process = process
            process.call("open", self._mode, self._target, seconds=ANSWER_SECONDS)
            self._has_opened = True
            while self._await_line():
                step, values = self._lines[0]
                process.call("write", step, values, seconds=ANSWER_SECONDS)
                self._lines.popleft()
                # TensorBoard drops whatever follows the step at which it is opened again.
                self._target = self._target._replace(first_step=step)
                if self._is_behind and not self._lines:
                    say(f"{self.name} has caught up.")
                    self._is_behind = False
            process.call("close", seconds=CLOSE_SECONDS)
            self._has_closed = True

    def _await_line(self) -> bool:
        """Returns False once all lines are sent and no more will come."""
        while not self._lines and not self._is_ending.is_set():
            self._has_news.wait()
            self._has_news.clear()
        return bool(self._lines)


def _close(senders: Sequence[_Sender]) -> None:
    deadline = time.monotonic() + CLOSE_SECONDS
    for sender in senders:
        sender.end()
    try:
        for sender in senders:
            with working(f"Waiting up to {CLOSE_SECONDS:g} s for {sender.name} to finish"):
                sender.wait(deadline)
    finally:
        for sender in senders:
            sender.abandon()
