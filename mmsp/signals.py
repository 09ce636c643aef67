"""Lets work end in good order on Ctrl-C or SIGTERM."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from mmsp.console import say


@dataclass
class Caught:
    number: int = 0  # The number of the latest signal, or 0.


@contextmanager
def catching_signals(message: str) -> Iterator[Caught]:
    caught = Caught()

    def note(number: int, _: object) -> None:
        is_first = not caught.number
        caught.number = number
        if is_first:
            with suppress(RuntimeError):  # The signal may have come in the middle of another line.
                say(message)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
