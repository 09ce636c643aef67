"""Finds the model that a command is to use, and the settings that it was trained with."""
