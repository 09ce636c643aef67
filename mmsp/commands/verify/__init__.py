"""Checks exactness on a user's own config and data."""
