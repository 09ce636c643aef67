"""Scores answers against their labels, and keeps both on disk. It needs neither a model nor torch."""
