"""Checks the promise on a user's own config and data."""
