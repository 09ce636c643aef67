"""Mistakes that a user can mend. They end a command with one message and exit status 2."""

from mmsp_models.errors import ModelError
from mmsp_processors.errors import DataError


class UserError(Exception):
    """The message names the key, file or row, what was found, and what to do."""


USER_ERRORS = (UserError, DataError, ModelError)
