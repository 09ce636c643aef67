"""Defines the errors that a user's data can cause."""


class DataError(Exception):
    """A mistake in the data or its description. The message is for the user."""


class RowError(DataError):
    """A mistake in one row. The caller adds the dataset and the row's number."""
