"""Defines the error for what can be wrong with a user's model."""


class ModelError(Exception):
    """Reports a checkpoint that is missing or cannot be trained exactly. The message is for the user."""
