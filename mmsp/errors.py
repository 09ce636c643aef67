"""Mistakes that a user can mend. They end a command with one message and exit status 2."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from mmsp_models.errors import ModelError
from mmsp_processors.errors import DataError


class UserError(Exception):
    """The message names the key, file or row, what was found, and what to do."""


class Problems(UserError):
    """Several mistakes, each of which gets its own line."""

    def __str__(self) -> str:
        return " ".join(self.args)


class RankFailure(Exception):
    """One rank has met something that a user can mend, at a point where the others cannot be told."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the run in good order."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.status = 128 + number


USER_ERRORS = (UserError, DataError, ModelError)


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Names the file, which the system's error for a full disk does not."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise OSError(f"Cannot write {path}: {reason}. Make room or fix that, and run the command again.") from None


def require_extra(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UserError(f'{purpose} needs the package {module}. In a clone of mmsp, run: pip install ".[{extra}]"')
