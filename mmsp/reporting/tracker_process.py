"""Runs one tracker's library in a process of its own.

There it can be ended when it hangs. It also has no terminal to prompt on, cannot take over the trainer's signals, and
sees neither the trainer's command line nor its console, both of which wandb and SwanLab would upload.
"""

import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from mmsp.reporting.tracker_clients import CLIENTS
from mmsp_processors.media.secrets import without_secrets

_IMPORT_SECONDS = 120.0
_ORPHAN_SECONDS = 180  # A call that takes longer has outlived the trainer, whose own limits are shorter.


class TrackerFailure(Exception):
    """The tracker raised an error, ended, or did not answer in time."""


class TrackerProcess:
    """Starts a tracker's process and calls it, as a context manager.

    `shows_output` passes on what the library prints, without secrets.
    """

    def __init__(self, name: str, shows_output: bool) -> None:
        self._connection, child_end = multiprocessing.Pipe()
        # MLflow would retry for minutes before it reports a failure, and the caller retries anyway.
        environment = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"} | dict(os.environ)
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "mmsp.reporting.tracker_process", name, str(child_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[child_end.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C is for the trainer, which then closes its trackers in good order.
                text=True,
                errors="replace",
            )
        self._reader = threading.Thread(target=self._read_output, args=(shows_output,), daemon=True)
        self._reader.start()
        self._has_imported = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._process.wait()
        self._reader.join(timeout=1)
        self._connection.close()

    def kill(self) -> None:
        self._process.kill()

    def call(self, action: str, *arguments: Any, seconds: float) -> None:
        """Waits for `check`, `open`, `write` or `close` to succeed. The library's import does not count as its time."""
        try:
            if not self._has_imported:
                self._await_answer(_IMPORT_SECONDS)
                self._has_imported = True
            self._connection.send((action, arguments))
            self._await_answer(seconds)
        except (EOFError, OSError):
            raise TrackerFailure("its process ended") from None

    def _await_answer(self, seconds: float) -> None:
        if not self._connection.poll(seconds):
            raise TrackerFailure(f"no answer within {seconds:g} s")
        error = self._connection.recv()
        if error:
            raise TrackerFailure(error)

    def _read_output(self, shows_output: bool) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                if shows_output:
                    with suppress(OSError):
                        sys.stderr.write(without_secrets(line))


def _serve(name: str, connection: Connection) -> None:
    """Runs in the tracker's process, and answers each call with None, or with the error that ends the process."""
    client = CLIENTS[name]
    with ExitStack() as stack:
        try:
            importlib.import_module(client.module)
            while True:
                connection.send(None)
                signal.alarm(0)
                action, arguments = connection.recv()
                signal.alarm(_ORPHAN_SECONDS)
                if action == "check" and client.check:
                    client.check(*arguments)
                elif action == "open":
                    write = stack.enter_context(client.open(*arguments))
                elif action == "write":
                    write(*arguments)
                elif action == "close":
                    stack.close()
        except Exception as error:
            # If it is the trainer that has gone, the tracker still gets some time to upload what it has.
            signal.alarm(_ORPHAN_SECONDS)
            with suppress(OSError):
                connection.send(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals all processes, and the trainer has a step to finish.
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
