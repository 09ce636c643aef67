"""Prints lines for the user, without control codes or secrets."""

import logging
import os
import sys
import traceback
from contextlib import suppress
from typing import Any

from mmsp_processors.media.secrets import without_secrets


def printable(text: str) -> str:
    """Messages quote users' data, which must not reach a terminal as control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def show(text: str) -> None:
    """Prints to standard error. A pipe that has closed, or a log on a full disk, must not keep a run from saving."""
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


def say(message: str) -> None:
    """Prints one line for the user, from each node's first rank alone."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        show(f"mmsp: {printable(without_secrets(message))}")


def hide_secrets_from_libraries() -> None:
    """Takes secrets out of tracebacks and libraries' warnings too, which quote the URLs that they failed on."""
    sys.excepthook = _print_traceback
    logging.setLogRecordFactory(_log_record)


def _print_traceback(kind: object, error: BaseException, trace: object) -> None:
    sys.stderr.write(without_secrets("".join(traceback.format_exception(error))))


def _log_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
    record = logging.LogRecord(*arguments, **keywords)
    with suppress(TypeError, ValueError, KeyError):  # `logging` itself reports a message that cannot be formatted.
        message = record.getMessage()
        public = without_secrets(message)
        if public != message:
            record.msg = public
            record.args = ()
    return record
