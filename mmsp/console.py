"""Lines for the user."""

import os
import sys

from mmsp_processors.media.secrets import without_secrets


def printable(text: str) -> str:
    """Messages quote users' data, which must not reach a terminal as control codes, nor a log with its secrets."""
    public = without_secrets(text)
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in public)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def say(message: str) -> None:
    """One line for the user, from each node's first rank alone."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"mmsp: {printable(message)}", file=sys.stderr, flush=True)
