"""Lines for the user."""

import os
import sys


def printable(text: str) -> str:
    """Messages quote users' data, which must not reach a terminal as control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def say(message: str) -> None:
    """One line for the user, from each node's first rank alone."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"mmsp: {printable(message)}", file=sys.stderr, flush=True)
