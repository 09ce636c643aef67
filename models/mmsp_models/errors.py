"""What can be wrong with a user's model."""


class ModelError(Exception):
    """A checkpoint that is missing or cannot be trained exactly. The message is for the user."""
