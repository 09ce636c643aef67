"""Mistakes that a user can mend. They end a command with one message and exit status 2."""

from importlib.util import find_spec

from mmsp_models.errors import ModelError
from mmsp_processors.errors import DataError


class UserError(Exception):
    """The message names the key, file or row, what was found, and what to do."""


USER_ERRORS = (UserError, DataError, ModelError)


def require_extra(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UserError(f'{purpose} needs the package {module}. In a clone of mmsp, run: pip install ".[{extra}]"')
