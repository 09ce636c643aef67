"""Lets work end in good order on Ctrl-C or SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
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

    with handling_signals(note):
        yield caught


@contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Gives Ctrl-C and SIGTERM to the handler. Python allows that only in the main thread."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)
