"""What every command shares: its arguments, its help, and how it reports a user's mistake."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from mmsp.config import Config, parse_arguments
from mmsp.errors import USER_ERRORS, Interrupted, RankFailure


def printable(text: str) -> str:
    """Messages quote users' data, which must not reach a terminal as control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(message: str) -> None:
    """One line for the user, from each node's first rank alone."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"mmsp: {printable(message)}", file=sys.stderr, flush=True)


def run_command(action: Callable[[Config], int], usage: str | None, arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(usage)
        return 0
    try:
        return action(parse_arguments(arguments))
    except (*USER_ERRORS, RankFailure, OSError) as error:
        say(f"error: {error}")
        return 2
    except Interrupted as stop:
        say(str(stop))
        return stop.status
    except KeyboardInterrupt:
        return 130


def leave(status: int) -> NoReturn:
    """Ends a process that was a rank, whose files are all closed by now.

    In an ordinary shutdown a gloo thread may still be releasing its last tensor, and would then abort the process.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
