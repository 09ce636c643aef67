"""From a conversation to token streams."""
