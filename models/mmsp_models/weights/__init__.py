"""Finds, reads and saves models on disk."""
