"""Lets a rank start again as a new program under its old process id, so that its launcher notices nothing.

Ranks that wait in a collective cannot be called back from it, and only a new program gets rid of their communicators.
"""

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from mmsp.console import flush_output

# These are Linux's numbers for two options of `prctl`.
_PR_SET_PDEATHSIG = 1
_PR_GET_PDEATHSIG = 2
_HAS_SAVED = "MMSP_RESTARTED_AFTER_SAVING"


def set_parent_death_signal(number: int) -> None:
    """Has Linux send this process that signal when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


class Restart:
    """Replaces this process by the same command when it is called. Make it in the main thread, and call it from any."""

    def __init__(self, module: str, arguments: Sequence[str]) -> None:
        self._command = [sys.executable, "-m", module, *arguments]
        self.follows_a_save = _HAS_SAVED in os.environ  # Whether this program replaced one that had saved its run.
        # The signal that ends a rank with its launcher belongs to one thread, and only the calling thread's survives.
        self._parent_death_signal = ctypes.c_int(0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_GET_PDEATHSIG, ctypes.byref(self._parent_death_signal))

    def __call__(self, keys: Mapping[str, Any], has_saved: bool) -> NoReturn:
        """Runs the same command with these keys on top."""
        set_parent_death_signal(self._parent_death_signal.value)
        for descriptor in map(int, os.listdir("/dev/fd")):
            if descriptor > 2:
                with suppress(OSError):  # The listing's own descriptor is closed by now.
                    os.set_inheritable(descriptor, False)
        if has_saved:
            os.environ[_HAS_SAVED] = "1"
        flush_output()
        os.execv(sys.executable, [*self._command, *(f"--{key}={value}" for key, value in keys.items())])
