"""Lets ranks call functions in the Python program that started them, such as a notebook's callbacks and metrics.

The functions stay where they are, so they need not be pickled, and they can change that program's variables. The calls
go through a socket file in a folder that only the user can open.
"""

import os
import select
import socket
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from mmsp.errors import UserError
from mmsp_processors.media.secrets import without_secrets

Functions = Mapping[str, Callable[..., Any]]
_SOCKET = "MMSP_CALLER_SOCKET"
_NAMES = "MMSP_CALLER_FUNCTIONS"
# The names under which `mmsp.api` offers its own functions.
CALLBACK = "callback"
OUTCOME = "outcome"
FAILURE = "failure"
IS_ASYNC = "is async"


class Caller:
    """The program's end. Its functions run in the thread that calls `serve`, and may raise only a `UserError`.

    Those named `in_threads` get a thread for each call, so that they can run together, and one that hangs is left.
    """

    def __init__(self, functions: Functions, in_threads: Collection[str], listener: socket.socket) -> None:
        self.functions = functions
        self._in_threads = in_threads
        self._listener = listener
        self.variables = {_SOCKET: listener.getsockname(), _NAMES: "\n".join(functions)}  # The ranks need these.
        self.cause: BaseException | None = None  # The latest error in the user's own code.

    def serve(self, seconds: float) -> None:
        """Answers one call, if one comes within that time."""
        if not select.select([self._listener], [], [], seconds)[0]:
            return
        accepted, _ = self._listener.accept()
        connection = Connection(accepted.detach())
        try:
            name, arguments = connection.recv()
        except (EOFError, ConnectionError):  # A rank may be killed at any moment, which the launcher then reports.
            connection.close()
            return
        if name in self._in_threads:
            threading.Thread(target=self._answer, args=(connection, name, arguments), daemon=True).start()
        else:
            self._answer(connection, name, arguments)

    def _answer(self, connection: Connection, name: str, arguments: Mapping[str, Any]) -> None:
        with connection, suppress(ConnectionError):
            try:
                reply = self.functions[name](**arguments)
            except UserError as error:
                self.cause = error.__cause__
                reply = error
            connection.send(reply)


@contextmanager
def offering(functions: Functions, in_threads: Collection[str]) -> Iterator[Caller]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(Path(folder) / "s"))
        listener.listen(socket.SOMAXCONN)
        yield Caller(functions, in_threads, listener)


def function_of_caller(name: str) -> Callable[..., Any] | None:
    """Returns a function that calls the one of that name in the program that started this rank, if that has one."""
    if name not in os.environ.get(_NAMES, "").split("\n"):
        return None
    return partial(_call, name)


def tell_caller_of_failure(reason: str) -> None:
    if take_reason := function_of_caller(FAILURE):
        with suppress(OSError, EOFError):  # The program may be gone, which is no reason to end differently.
            take_reason(reason=without_secrets(reason))


def _call(name: str, /, **arguments: Any) -> Any:
    with Client(os.environ[_SOCKET], "AF_UNIX") as connection:
        connection.send((name, arguments))
        reply = connection.recv()
    if isinstance(reply, UserError):
        raise reply
    return reply
