"""Shows that slow work goes on: with bars on a terminal, and with a line now and then in a log.

A thread does the showing, so work that cannot count its parts is not silent either. Quick work shows nothing.
"""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mmsp.console import printable, say, show

T = TypeVar("T")
SECONDS_BEFORE_BAR = 1.0
SECONDS_BEFORE_LINE = 8.0
MOST_SECONDS_BETWEEN_LINES = 60.0
_SECONDS_BETWEEN_LOOKS = 0.2
_BAR_WIDTH = 24


@dataclass(eq=False)
class Task:
    """One piece of work. Its owner may change any field while it runs."""

    title: str  # An example is "Loading the model".
    total: float | None = None
    unit: str = ""  # What `total` counts, in the plural.
    done: float = 0
    status: str = ""  # If set, it is shown in place of the time taken so far.
    in_log: bool = True  # False for a part whose enclosing task says more in a log.
    started: float = field(default_factory=time.monotonic)

    def advance(self, amount: float = 1) -> None:
        self.done += amount

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def describe(self) -> str:
        timing = self.status or f"{timedelta(seconds=round(self.seconds))} so far"
        if self.total:
            return f"{self.done:,.0f} of {self.total:,.0f} {self.unit}, {timing}"
        if self.done:
            return f"{self.done:,.0f} {self.unit}, {timing}"
        return timing


class _Display:
    """The tasks that are under way, outermost first. A process has one, since it has one standard error."""

    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._finished = threading.Event()
        self._thread: threading.Thread | None = None
        self.last_line = 0.0  # At this time the log last showed that work goes on.

    def add(self, task: Task) -> None:
        self._tasks.append(task)
        if self._thread is None and os.environ.get("LOCAL_RANK", "0") == "0":
            console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
            self._finished.clear()
            self._thread = threading.Thread(target=self._show, args=(console,), daemon=True)
            self._thread.start()

    def remove(self, task: Task) -> None:
        self._tasks.remove(task)
        if not self._tasks:
            self.close()

    def close(self) -> None:
        thread = self._thread
        self._thread = None
        if thread:
            self._finished.set()
            thread.join()

    def _show(self, console: Console) -> None:
        # A notebook sets FORCE_COLOR, which rich takes for a terminal, and cannot move a cursor.
        if console.file.isatty() and console.is_terminal and not console.is_dumb_terminal:
            self._draw_bars(console)
        else:
            self._print_lines()

    def _draw_bars(self, console: Console) -> None:
        if self._finished.wait(SECONDS_BEFORE_BAR):
            return
        with Live(console=console, get_renderable=self._bars, transient=True, redirect_stdout=False):
            self._finished.wait()

    def _bars(self) -> RenderableType:
        table = Table.grid(padding=(0, 1))
        for task in list(self._tasks):
            if task.seconds >= SECONDS_BEFORE_BAR:
                bar = ProgressBar(total=task.total, completed=task.done, width=_BAR_WIDTH)
                table.add_row(Text(printable(task.title), no_wrap=True), bar, Text(task.describe()))
        return table

    def _print_lines(self) -> None:
        """Names the innermost task that has become slow. The longer the work takes, the rarer the lines become."""
        announced: set[str] = set()
        while not self._finished.wait(_SECONDS_BETWEEN_LOOKS):
            slow = [task for task in list(self._tasks) if task.in_log and task.seconds >= SECONDS_BEFORE_LINE]
            if not slow:
                continue
            outermost = slow[0]
            task = slow[-1]
            pause = SECONDS_BEFORE_LINE
            if task.title in announced:
                pause = min(max(pause, outermost.seconds / 4), MOST_SECONDS_BETWEEN_LINES)
            if time.monotonic() - self.last_line >= pause:
                say(f"{task.title}: {task.describe()}.")
                announced.add(task.title)
                self.last_line = time.monotonic()

    def forget_in_child(self) -> None:
        """A forked worker has no display thread, but that thread may have held standard error's lock at the fork."""
        if self._thread:
            sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        self._tasks = []
        self._finished = threading.Event()
        self._thread = None


_DISPLAY = _Display()
os.register_at_fork(after_in_child=_DISPLAY.forget_in_child)


@contextmanager
def working(title: str, total: float | None = None, unit: str = "", in_log: bool = True) -> Iterator[Task]:
    """Shows the work in its body once that has become slow, on each node's first rank. Tasks may be nested."""
    task = Task(title, total, unit, in_log=in_log)
    _DISPLAY.add(task)
    try:
        yield task
    finally:
        _DISPLAY.remove(task)


def counting(items: Iterable[T], title: str, unit: str, total: int | None = None) -> Iterator[T]:
    """Yields the items, and shows how many of them the caller has finished."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with working(title, total, unit) as task:
        for item in items:
            yield item
            task.advance()


def report(line: str) -> None:
    """Prints a line of results, which shows that the work goes on as well as a line of progress would."""
    show(printable(line))
    _DISPLAY.last_line = time.monotonic()


def close_display() -> None:
    """Gives the terminal its cursor back, for a process that ends without leaving its tasks."""
    _DISPLAY.close()
